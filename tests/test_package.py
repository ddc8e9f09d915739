import ast
import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxdecode as jd
from scripts import api_reference

ROOT = Path(__file__).parent.parent
RECIPES = ROOT / "docs/other-libraries.md"  # test_recipes.py runs these.
SOURCES = sorted(
    path for name in ("jaxdecode", "pallas_kernels") for path in (ROOT / name).rglob("*.py")
)
# From the bottom up. A module may import its own layer and those before it.
LAYERS = ["pallas_kernels", "_core", "reductions", "trees", "processors", "sampling", "beam"]
LAYERS += ["speculative", "attention", "contract", "drafters", "loops", "slots", "text", "models"]
LAYERS += ["llm", "integrations", "training", "testing", "__init__", "cli", "__main__"]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))


def layer(name):
    parts = [*name.split("."), "__init__"]
    return LAYERS.index(parts[1] if parts[0] == "jaxdecode" else parts[0])


def test_imports_point_down_the_layers():
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    if name.startswith(("jaxdecode", "pallas_kernels")):
                        assert layer(name) <= layer(module_name(path)), (path, name)


def test_the_steps_load_neither_flax_nor_a_tokenizer_nor_pallas():
    code = (
        "import sys, jax, jaxdecode; "
        "jaxdecode.softmax(jax.numpy.zeros(3), implementation='xla'); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    heavy = ("flax", "tokenizers", "huggingface_hub", "pallas_kernels", "jax.experimental.pallas")
    assert [name for name in loaded if name.startswith(heavy)] == []


@pytest.mark.parametrize("path", [p for p in SOURCES if " >>> " in p.read_text()], ids=module_name)
def test_docstring_examples(path):
    module = importlib.import_module(module_name(path))
    result = doctest.testmod(module, extraglobs={"jax": jax, "jnp": jnp, "jd": jd})
    assert result.attempted and not result.failed


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_examples_in_the_docs_run(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
    if page != RECIPES:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            exec(examples(page), {"__name__": "__main__"})


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page(), (
        "run scripts.api_reference"
    )
