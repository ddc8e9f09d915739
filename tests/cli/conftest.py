import pytest

from jaxdecode.cli import main
from tests import folders


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return folders.write(tmp_path_factory.mktemp("modèle"))


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.setattr("jaxdecode.cli.runtime.keep_compiled_code", lambda: None)

    def run(*arguments):
        status = main(["generate", "--model", str(folder), *arguments])
        return status, *capsys.readouterr()

    return run
