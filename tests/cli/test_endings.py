"""What goes wrong outside the program ends it with one line at most, and no traceback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import folders

COMMAND = [sys.executable, "-c", "import _jaxdecode_command as c; raise SystemExit(c.main())"]


@pytest.fixture
def start(tmp_path):
    def start(*arguments, **variables):
        caches = {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": str(tmp_path / "hub")}
        return subprocess.Popen(
            [*COMMAND, "generate", "w1", *arguments],
            env=os.environ
            | caches
            | {"JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "3"}
            | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts its background jobs deaf to Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return start


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("loading", ["numpy", "tokenizers"])
def test_ctrl_c(start, folder, loading):
    process = start("--model", str(folder))
    while loading not in Path(f"/proc/{process.pid}/maps").read_text():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60) == ("", "") and process.returncode == -signal.SIGINT


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_closed_pipe(start, folder):
    process = start("--model", str(folder), "--num-beams", "1", "--max-new-tokens", "2")
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() == 141


@pytest.mark.filterwarnings("ignore:os.fork")
def test_no_network(start):
    with socket.socket() as deaf:  # Bound and not listening, so it refuses connections.
        deaf.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        process = start("--model", "some/model", HF_ENDPOINT=hub, NO_PROXY="127.0.0.1")
        out, err = process.communicate(timeout=120)
    assert (process.returncode, out, err.count("\n")) == (2, "", 1) and "the network" in err


@pytest.mark.filterwarnings("ignore:os.fork")
def test_without_flax(start, tmp_path):
    (tmp_path / "flax.py").write_text("raise ModuleNotFoundError(name='flax')")
    out, err = (process := start(PYTHONPATH=str(tmp_path))).communicate(timeout=60)
    assert (process.returncode, out, err.count("\n")) == (2, "", 1)
    assert "need the package flax" in err and "`models` extra" in err


def test_a_job_too_large_for_memory_is_refused_before_it_runs(run, monkeypatch):
    monkeypatch.setattr("jaxdecode._core.memory._memory", lambda: 10**6)
    status, out, err = run("w1", "--num-beams", "500")
    assert (status, out) == (2, "") and "GB of memory" in err


def test_a_model_folder_as_windows_saves_it(run, tmp_path):
    (folder := tmp_path / "mes modèles 模型").mkdir()
    folders.write(folder)
    (folder / "chat_template.jinja").write_text(folders.TEMPLATE)
    for path in folder.glob("*.j*"):
        text = path.read_text()
        if path.suffix == ".json":
            text = f"\n{json.dumps(json.loads(text), indent=2, ensure_ascii=False)}\n\n"
        path.write_text(text, "utf-8-sig", newline="\r\n")
    flags = ["é w2", "--max-new-tokens", "9", "--json"]
    assert run(*flags, "--model", str(folder))[1] == run(*flags)[1] != ""


def cut_short(path):
    os.truncate(path, path.stat().st_size - 5)


def setting(**values):
    def change(path):
        old = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(old | values))

    return change


def shard_badly(path):
    path.unlink()
    setting(weight_map=[1])(path.with_suffix(".safetensors.index.json"))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", Path.unlink, "has no model.safetensors"),
        ("model.safetensors", cut_short, "cut off"),
        ("model.safetensors", shard_badly, "weight_map"),
        ("config.json", cut_short, "config.json is not valid JSON"),
        ("config.json", setting(model_type=["llama"]), "model_type"),
        ("tokenizer.json", Path.unlink, "has no tokenizer.json"),
        ("tokenizer.json", setting(model=5), "vocabulary"),
        ("tokenizer_config.json", setting(chat_template=[5]), "chat_template"),
        ("generation_config.json", setting(eos_token_id="</s>"), "eos_token_id"),
    ],
)
def test_a_damaged_model_folder(run, tmp_path, file, damage, cause):
    damage(folders.write(tmp_path) / file)
    status, out, err = run("w1", "--model", str(tmp_path))
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
