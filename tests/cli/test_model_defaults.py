import json

import pytest

from jaxdecode.cli import main
from tests import folders, references

CASES = references.load("seq2seq")


def with_settings(folder, settings):
    (folders.write(folder) / "generation_config.json").write_text(json.dumps(settings))
    return "--model", str(folder), "--raw", "--json"


def test_the_models_settings_give_transformers_tokens_and_flags_override_them(run, tmp_path):
    case = next(case for case in CASES["settings"] if case["settings"].get("num_beams", 1) > 1)
    prompt = " ".join(folders.WORDS[token] for token in case["prompt"])
    flags = prompt, *with_settings(tmp_path, case["settings"] | {"dola_layers": "high"})
    status, out, err = run(*flags, "--model-defaults")
    assert status == 0 and json.loads(out)["tokens"] == case["tokens"][0]
    assert "dola_layers" in err
    short = json.loads(run(*flags, "--model-defaults", "--top-k=1", "--max-new-tokens=2")[1])
    assert len(short["tokens"]) == 2 and "score" not in short
    _, out, err = run(*flags, "--max-new-tokens=2")
    assert "score" not in json.loads(out) and "dola_layers" not in err


def test_audio_needs_whisper(run):
    status, _, err = run("--audio", str(references.CLIPS[0]))
    assert status and "reads no audio" in err


@pytest.mark.hub
def test_whisper_transcribes_each_clip(capsys, monkeypatch):
    monkeypatch.setattr("jaxdecode.cli.runtime.keep_compiled_code", lambda: None)
    clips = [flag for clip in references.CLIPS for flag in ("--audio", str(clip))]
    assert main(["generate", *clips, "--json"]) == 0
    texts = [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
    assert texts == [case["text"] for case in CASES[references.WHISPER]]
