"""Each notebook runs small, in a clean kernel, on the package that its first cell installs."""

import re
import shutil
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.test_package import ROOT

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")


@pytest.mark.hub
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    saved = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in each.get("data", {}) for each in saved), "Save it with its outputs."
    texts = [each.get("text", "") + each.get("data", {}).get("text/plain", "") for each in saved]
    assert not re.search(r"(?<![\w.])/\w+/\w", "\n".join(texts)), "An output holds a path."
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source = first.source.replace('SOURCE = ""', f"SOURCE = {str(ROOT)!r}")
    notebook.cells.append(nbformat.v4.new_code_cell("import jaxdecode; print(jaxdecode.__file__)"))
    (site := tmp_path / "site").mkdir()
    first.source = first.source.replace("%pip install", f"%pip install --no-deps --target {site}")
    first.source = first.source.replace(' "{jax_requirement}"', "")  # Keep the JAX under test.
    variables = {"JAXDECODE_SMALL": 1, "PYTHONPATH": site}
    variables |= {"XDG_CACHE_HOME": tmp_path, "HF_HOME": constants.HF_HOME}
    variables |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": 1}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    # A kernel may send one printed line in several pieces.
    assert "".join(each.text for each in notebook.cells[-1].outputs).startswith(str(site))


def first_cell(path):
    cells = nbformat.read(path, as_version=4).cells
    return next(cell.source for cell in cells if cell.cell_type == "code")


def run_first_cell():
    """It gives the arguments of each `%pip`."""
    from IPython.core.inputtransformer2 import TransformerManager

    [source] = set(map(first_cell, ROOT.glob("notebooks/*.ipynb")))
    commands, names = [], {}
    shell = SimpleNamespace(
        run_line_magic=lambda _, line: commands.append(eval(f"f'''{line} '''", names)),
    )
    names["get_ipython"] = lambda: shell
    exec(TransformerManager().transform_cell(source), names)
    return commands


def test_on_colab_the_first_cell_installs_an_uploaded_archive(monkeypatch, tmp_path):
    (project := tmp_path / "source/jaxdecode-main").mkdir(parents=True)
    (project / "pyproject.toml").touch()
    archive = shutil.make_archive(tmp_path / "upload", "zip", project.parent)
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    monkeypatch.setitem(
        sys.modules, "google.colab.files", SimpleNamespace(upload=lambda: [archive])
    )
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert "/jaxdecode-main[notebooks" in run_first_cell()[-1]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the kernels' JAX needs Python 3.12")
@pytest.mark.parametrize(
    ("jax", "plugins", "capability", "expected"),
    [
        ("0.11.1", [13], "9.0", ["[notebooks] jax[cuda13]==0.11.2"]),
        ("0.11.1", [13], "8.9", ["[notebooks,triton] jax[cuda13]==0.11.2"]),
        ("0.7.2", [12], "7.5", ["[notebooks,triton] jax[cuda12]==0.11.2"]),
        ("0.12.1", [12, 13], "9.0", ["jax-cuda12-plugin jax-cuda12-pjrt", "] jax[cuda13]"]),
        ("0.11.1", [], None, ["[notebooks] jax"]),
    ],
)
def test_the_first_cell_keeps_one_plugin(monkeypatch, capsys, jax, plugins, capability, expected):
    packages = [SimpleNamespace(name=f"jax_cuda{n}_plugin", version=jax) for n in plugins]
    packages.append(SimpleNamespace(name="jax", version=jax))
    monkeypatch.setattr("importlib.metadata.distributions", lambda: packages)
    monkeypatch.setattr("shutil.which", lambda name: capability)
    monkeypatch.setattr("subprocess.getoutput", lambda command: capability)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.chdir(ROOT / "notebooks")
    commands = run_first_cell()
    for command, ending in zip(commands, expected, strict=True):
        assert command.replace('"', "").strip().endswith(ending)
    assert "back end" in capsys.readouterr().out
