import json

import pytest

from jaxdecode.cli import main
from tests import folders, references
from tests.marks import slow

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
    _, out, err = run(*flags, "--no-model-defaults", "--max-new-tokens=2")
    assert "score" not in json.loads(out) and "dola_layers" not in err


def test_what_the_file_states_holds_and_our_defaults_fill_in_the_rest(run, tmp_path):
    def answer(settings, *flags):
        return json.loads(run("w1", *with_settings(tmp_path, settings), *flags)[1])

    short = {"max_new_tokens": 9, "eos_token_id": 2}
    assert answer(short) == answer(short, "--no-model-defaults", "--max-new-tokens=9")
    assert (
        answer(short) != answer(short, "--model-defaults") == answer(short | {"do_sample": False})
    )
    assert set(answer(short | {"suppress_tokens": [*range(38)]})["tokens"]) == {38, 39}
    assert "score" in answer(short | {"num_beams": 2}, "--length-penalty=2")
    assert len(answer(short, "--max-new-tokens=3")["tokens"]) == 3


@pytest.mark.parametrize("flags", [[], ["--prompt-lookup", "--drafts=3"], slow(["--num-beams=2"])])
def test_a_long_prompt_takes_no_room_from_a_short_one(run, tmp_path, flags):
    """The model has learned positions, and so gives NaN past the last."""
    settings = {"min_length": 60, "forced_eos_token_id": 1, "do_sample": False}
    flags = *with_settings(tmp_path, settings), *flags
    tiny = references.load("tiny")["gpt2"]
    folders.write(tmp_path, tokenizer_class="PreTrainedTokenizerFast")
    references.write_model(tmp_path, tiny["configs"][0], references.make_tensors(tiny["shapes"]))
    prompts = ["w1", "w2 " * (tiny["configs"][0]["n_positions"] - 8)]
    together, alone = (
        [
            json.loads(line)["tokens"]
            for each in batches
            for line in run(*each, *flags)[1].splitlines()
        ]
        for batches in ([prompts], [[prompt] for prompt in prompts])
    )
    assert together == alone and len(together[0]) > 30 > len(together[1])


def test_audio_needs_whisper(run):
    status, _, err = run("--audio", str(references.CLIPS[0]))
    assert status and "reads no audio" in err


@pytest.mark.hub
@pytest.mark.parametrize("count", [1, slow(2)])
def test_whisper_transcribes_each_clip(capsys, monkeypatch, tmp_path, count):
    monkeypatch.setattr("jaxdecode.cli.runtime.keep_compiled_code", lambda: None)
    clips = [flag for clip in references.CLIPS[:count] for flag in ("--audio", str(clip))]
    subtitles = ["--subtitles", str(tmp_path / "a.srt")] if count == 1 else []
    assert main(["generate", *clips, *subtitles, "--json"]) == 0
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    # Those were recorded with no timestamps, which can change a full stop.
    expected = [case["text"].rstrip(".") for case in CASES[references.WHISPER][:count]]
    assert [each["text"].rstrip(".") for each in records] == expected
    if subtitles:
        [segment, *_], lines = records[0]["segments"], (tmp_path / "a.srt").read_text().splitlines()
        assert segment["start"] == 0 < segment["end"] and lines[2] == segment["text"].strip()
        assert lines[1].startswith("00:00:00,000 --> 00:00:0")
