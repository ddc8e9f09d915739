"""Each notebook runs small, in a clean kernel, on the package that its first cell installs."""

import pytest
from huggingface_hub import constants

from tests.test_package import ROOT

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")


@pytest.mark.hub
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs."
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source = first.source.replace('SOURCE = ".."', f"SOURCE = {str(ROOT)!r}")
    notebook.cells.append(nbformat.v4.new_code_cell("import jaxdecode; print(jaxdecode.__file__)"))
    (site := tmp_path / "site").mkdir()
    first.source = first.source.replace("%pip install", f"%pip install --no-deps --target {site}")
    variables = {"JAXDECODE_SMALL": 1, "PYTHONPATH": site}
    variables |= {"XDG_CACHE_HOME": tmp_path, "HF_HOME": constants.HF_HOME}
    variables |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": 1}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    nbclient.execute(notebook, cwd=tmp_path, timeout=900)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert outputs[-1].text.startswith(str(site))
