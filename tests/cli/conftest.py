import pytest

from jaxdecode.cli import main
from tests import folders


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return folders.write(tmp_path_factory.mktemp("modèle"))


@pytest.fixture(autouse=True)
def cheap_wide_passes(pretend_costs):
    """So that how much the command drafts does not depend on the clock."""
    pretend_costs(0.02)


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.setattr("jaxdecode.cli.runtime.keep_compiled_code", lambda: None)

    def run(*arguments):
        status = main(["generate", "--model", str(folder), *arguments])
        return status, *capsys.readouterr()

    return run
