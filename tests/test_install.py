"""What users install runs the main command, in an empty environment outside the checkout."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from tests import folders
from tests.marks import slow
from tests.test_package import ROOT

pytestmark = pytest.mark.hub


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


@pytest.mark.parametrize("source", ["wheel", slow("git")])
def test_the_command_runs(source, tmp_path):
    if source == "wheel":
        uv("build", ROOT, "--out-dir", tmp_path)  # An sdist, and then a wheel from that.
        [sdist], [wheel] = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
        with tarfile.open(sdist) as archive:
            assert not [
                name for name in archive.getnames() if "/." in name and "ignore" not in name
            ]
        url = wheel.as_uri()
    elif (ROOT / ".git").exists():
        url = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a clone")
    uv("venv", "--python", sys.executable, tmp_path / "env")
    uv("pip", "install", "--python", tmp_path / "env", f"jaxdecode[models] @ {url}")

    command = [tmp_path / "env/bin/jaxdecode", "generate", "w1", "--max-new-tokens", "2", "--json"]
    variables = os.environ | {"PYTHONPATH": "", "XDG_CACHE_HOME": str(tmp_path)}
    (model := tmp_path / "model").mkdir()
    command += ["--model", folders.write(model)]
    assert json.loads(subprocess.check_output(command, cwd=tmp_path, env=variables))["tokens"]
