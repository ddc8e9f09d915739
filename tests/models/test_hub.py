"""Loading through a local stand-in for the Hub, which fails on request."""

import hashlib
import http.server
import json
import shutil
import socket
import threading

import huggingface_hub
import pytest

import jaxdecode as jd
from jaxdecode.models.io.origin import COMPANIONS
from tests import folders, references

NAME = "some/model"
TOKENIZER_FILES = ["tokenizer.json", "config.json", "tokenizer_config.json"]
TOKENIZER_FILES += ["special_tokens_map.json", "generation_config.json", "chat_template.jinja"]
TOKENIZER_FILES += ["additional_chat_templates/tool_use.jinja", "added_tokens.json"]
MODEL_FILES = ["config.json", "model.safetensors", "model.safetensors.index.json"]
MODEL_FILES += ["part.safetensors", "tokenizer.json", "merges.txt"]
MEDUSA_FILES = ["medusa_lm_head.safetensors", "medusa_lm_head.pt"]
READS = [("tokenizer", name) for name in TOKENIZER_FILES]
READS += [("model", name) for name in MODEL_FILES] + [("medusa", name) for name in MEDUSA_FILES]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, (revision, _, filename) = self.server, self.path.split("/resolve/")[1].partition("/")
        hub.asked.add(filename)
        path, body = hub.root / revision / filename, b""
        if failure := hub.failures.get(filename, hub.failures.get("*")):
            status, code = failure
        elif not (hub.root / revision).exists():
            status, code = 404, "RevisionNotFound"
        elif not path.is_file():
            status, code = 404, "EntryNotFound"
        else:
            status, code, body = 200, None, path.read_bytes()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if status == 200 or code == "EntryNotFound":
            self.send_header("X-Repo-Commit", hub.commit if revision == "main" else "2" * 40)
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:0] if filename in hub.cut_off else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def point_at(port, monkeypatch):
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a model in shards, with Medusa heads. Each revision is a folder in `root`."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.failures, server.asked, server.cut_off = tmp_path, {}, set(), set()
    server.commit = "1" * 40
    (main := tmp_path / "main").mkdir()
    (folders.write(main) / "model.safetensors").rename(main / "part.safetensors")
    (main / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part.safetensors"}}')
    (main / "generation_config.json").write_text('{"eos_token_id": 7}')
    shutil.copy(references.FOLDER / "medusa_lm_head.pt", main)
    point_at(server.server_port, monkeypatch)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Between retries.
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def read(what, hub, **options):
    if what == "tokenizer":
        tokenizer = jd.models.load_tokenizer(NAME, **options)
        return tokenizer.eos, tokenizer.encode_chat("w0", tools=[])
    if what == "model":
        return jd.models.load_model(NAME, **options).vocab_size
    model = jd.models.load_model(hub.root / "main")
    return jd.models.load_medusa(NAME, model, **options).tree.depth


EXPECTED = {"tokenizer": ((7,), [0, 3, 6, 4]), "model": 40, "medusa": 2}


@pytest.mark.parametrize("what", EXPECTED)
def test_every_file_that_is_read_is_covered_here(hub, what):
    assert read(what, hub) == EXPECTED[what]
    companions = set(COMPANIONS) if what == "model" else set()  # All are read as merges.txt is.
    assert hub.asked == {filename for reader, filename in READS if reader == what} | companions


@pytest.mark.parametrize(("what", "filename"), READS)
@pytest.mark.parametrize(
    ("failure", "kind", "cause"),
    [
        ((401, None), OSError, r"\(401\).*hf auth login"),
        ((403, None), PermissionError, r"denied access.*\(403\)"),
        ((403, "GatedRepo"), PermissionError, r"gated \(403\).*licence"),
        ((404, "RepoNotFound"), FileNotFoundError, r"\(404\)\. Check the name"),
        ((429, None), ConnectionError, r"limiting your requests \(429\)"),
        ((503, None), ConnectionError, "failed with status 503"),
    ],
)
def test_a_failure_on_any_file_names_its_cause(hub, what, filename, failure, kind, cause):
    hub.failures[filename] = failure
    with pytest.raises(kind, match=cause):
        read(what, hub)


@pytest.mark.parametrize("code", ["EntryNotFound", None], ids=["hub", "mirror"])
@pytest.mark.parametrize(("what", "filename"), READS)
def test_a_404_is_as_if_a_folder_lacked_the_file(hub, what, filename, code):
    hub.failures[filename] = 404, code
    needed = {"tokenizer": ["tokenizer.json"], "medusa": ["medusa_lm_head.pt"]}
    if filename in needed.get(what, ["config.json", *MODEL_FILES[2:4]]):
        with pytest.raises((FileNotFoundError, ValueError), match=r"has no|holds no Medusa"):
            read(what, hub)
    elif filename == "tokenizer_config.json":
        assert jd.models.load_tokenizer(NAME).chat_template is None
    elif filename == "generation_config.json":
        assert read(what, hub)[0] == (1,)
    else:
        assert read(what, hub) == EXPECTED[what]


@pytest.mark.parametrize("outage", [429, 503, "no network", "offline"])
def test_in_an_outage_the_cache_serves_or_the_error_says_so(hub, monkeypatch, outage):
    assert {what: read(what, hub) for what in EXPECTED} == EXPECTED
    with socket.socket() as deaf:  # Bound and not listening, so it refuses connections.
        deaf.bind(("127.0.0.1", 0))
        if outage == "no network":
            point_at(deaf.getsockname()[1], monkeypatch)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", outage == "offline")
        hub.failures["*"] = outage, None
        assert {what: read(what, hub) for what in EXPECTED} == EXPECTED
        next(hub.root.glob("cache/*/snapshots/*/generation_config.json")).unlink()
        cause = {"no network": "the network", "offline": "HF_HUB_OFFLINE"}.get(outage, outage)
        with pytest.raises(ConnectionError, match=f"generation_config.json.*{cause}"):
            read("tokenizer", hub)


def test_a_download_that_breaks_off_is_a_connection_error_and_can_be_repeated(hub):
    hub.cut_off.add("part.safetensors")
    with pytest.raises(ConnectionError, match=r"part\.safetensors.*broke off"):
        read("model", hub)
    hub.cut_off.clear()
    assert read("model", hub) == EXPECTED["model"]


def test_a_file_that_was_added_since_the_first_load_is_found(hub):
    assert jd.models.load_tokenizer(NAME).chat_template == folders.TEMPLATE
    (hub.root / "main/chat_template.jinja").write_text("w1")
    hub.commit = "3" * 40
    assert jd.models.load_tokenizer(NAME).chat_template == "w1"


def test_a_repository_with_only_pytorch_weights(hub):
    (hub.root / "main/model.safetensors.index.json").rename(hub.root / "main/pytorch_model.bin")
    for name in (NAME, hub.root / "main"):
        with pytest.raises(FileNotFoundError, match=r"only PyTorch's pytorch_model\.bin, convert"):
            jd.models.load_model(name)


def test_revisions_and_subfolders(hub):
    inner = shutil.copytree(hub.root / "main", hub.root / "v2/inner")
    (inner / "generation_config.json").write_text(json.dumps({"eos_token_id": 8}))
    found = {what: read(what, hub, revision="v2", subfolder="inner") for what in EXPECTED}
    assert found == EXPECTED | {"tokenizer": ((8,), [0, 3, 6, 4])}
    assert jd.models.load_tokenizer(hub.root / "v2", subfolder="inner").eos == (8,)
    with pytest.raises(FileNotFoundError, match="no revision 'v3'"):
        read("model", hub, revision="v3")
    with pytest.raises(ValueError, match="revision is for the Hub"):
        jd.models.load_model(inner, revision="v2")
