import json
import os
import subprocess
import sys

import jax
import pytest

import jaxdecode as jd
from jaxdecode.llm.device import Device
from jaxdecode.models.io.checkpoint import Checkpoint
from tests import folders, references


def test_json_and_text_equal_the_library(run, folder):
    prompts, flags = ["w1 w2 é", "w3"], ["--max-new-tokens", "9", "--top-k", "5", "--seed", "3"]
    model, tokenizer = jd.models.load_model(folder), jd.models.load_tokenizer(folder)
    expected = jd.generate(
        jax.random.key(3),
        model,
        [tokenizer.encode_chat(prompt) for prompt in prompts],
        jd.SamplingParams(temperature=0.7, top_k=5),
        max_new_tokens=9,
        eos=1,
    )
    status, out, err = run(*prompts, *flags, "--json")
    records = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and "tokens/s" in err
    for record, prompt, row in zip(records, prompts, expected.tokens.tolist(), strict=True):
        tokens = [token for token in row if token >= 0]
        assert record == {
            "prompt": prompt,
            "text": tokenizer.decode(tokens),
            "tokens": tokens,
            "finish_reason": "eos" if tokens[-1] == 1 else "length",
            "target_calls": len(tokens) - 1,
        }
    text = "\n".join(f">>> {record['prompt']}\n{record['text']}\n" for record in records)
    assert run(*prompts, *flags)[1] == text


def test_beams_equal_the_library(run, folder):
    model, params = jd.models.load_model(folder), jd.BeamParams(eos=1, length_penalty=-0.5)
    expected = jd.beam_search(model, [[7, 8]], params, num_beams=3, max_new_tokens=6)
    flags = ["--num-beams", "3", "--length-penalty", "-0.5", "--temperature", "0"]
    record = json.loads(run("w1 w2", "--raw", "--json", "--max-new-tokens", "6", *flags)[1])
    assert record["tokens"] == expected.tokens[0, 0, : expected.lengths[0, 0]].tolist()
    assert record["score"] == pytest.approx(float(expected.scores[0, 0]), abs=1e-4)
    assert record["target_calls"] == expected.steps[0] - 1
    stop = folders.WORDS[record["tokens"][0]]
    flags += ["--max-new-tokens=6", "--length-penalty=1", f"--stop={stop}"]
    cut = json.loads(run("w1 w2", "--raw", "--json", *flags)[1])
    logprobs = jd.score(model, [[7, 8]], [cut["tokens"]]).logprobs
    assert cut["score"] == pytest.approx(float(logprobs.mean()), abs=1e-4)


def test_speculation_gives_the_greedy_answer_in_fewer_passes(run, folder):
    def answer(*flags):
        return json.loads(
            run("w6", "--json", "--temperature", "0", "--max-new-tokens", "30", *flags)[1]
        )

    plain = answer()
    for flags in (["--prompt-lookup"], ["--draft-model", str(folder), "--drafts=2"]):
        fast = answer(*flags)
        assert fast["tokens"] == plain["tokens"] and fast["target_calls"] < plain["target_calls"]
    assert fast["target_calls"] == -(-plain["target_calls"] // 3)


def test_auto_is_the_default_unless_a_draft_model_samples(run, folder, monkeypatch):
    def stream(*_, drafts, **__):
        raise ValueError(f"drafts={drafts}")

    monkeypatch.setattr("jaxdecode.llm.LLM.stream", stream)
    small = f"--draft-model={folder}"
    assert "drafts=auto" in run("w6", "--prompt-lookup")[2]
    assert "drafts=auto" in run("w6", small, "--temperature=0")[2]
    assert "drafts=4" in run("w6", small)[2]
    assert "drafts=auto" in run("w6", small, "--drafts=auto")[2]


def test_a_draft_model_with_another_tokenizer_is_refused(run, tmp_path):
    path = folders.write(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text().replace('"w7"', '"other"'))
    status, _, err = run("w1", "--draft-model", str(tmp_path))
    assert status == 2 and "different tokenizers" in err


def test_a_prompts_file_as_windows_saves_it(run, tmp_path):
    path, flags = tmp_path / "déjà.txt", ["--max-new-tokens", "9", "--json"]
    path.write_text("\nw1 w2 é\n  \nw3", "utf-8-sig", newline="\r\n")
    assert run("--prompts-file", str(path), *flags)[1] == run("w1 w2 é", "w3", *flags)[1] != ""
    for content, cause in [
        (b"\n", "no prompts"),
        (b"\xff\xfew\0", "not UTF-8"),
        (b"w\n" * 1025, "1,024"),
    ]:
        path.write_bytes(content)
        status, _, err = run("--prompts-file", str(path))
        assert status == 2 and cause in err
    os.truncate(path, 2**24 + 1)
    assert "the limit is" in run("--prompts-file", str(path))[2]


def test_the_default_length_shrinks_to_fit(run):
    status, out, _ = run("w1 " * 64, "--raw", "--json")
    assert status == 0 and len(json.loads(out)["tokens"]) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["w1 " * 70], "Prompt 1 is too long"),
        (["w1", "--max-new-tokens", "62"], "room for 61"),
        (["w1", "", "--raw"], "Prompt 2 is empty"),
        (["\udcff"], "not valid UTF-8"),
        (["w1", "--top-p", "1.5"], "--top-p"),
        (["w1", "--temperature", "nan"], "--temperature"),
        (["w1", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["w1", "--dtype", "int8"], "--dtype"),
        (["w1", "--model", "/no/such/folder"], "/no/such/folder"),
        (["w1", "--temp", "1"], "--temp"),
        (["w1", "--num-beams", "2", "--top-k", "5"], "--top-k cannot be used with --num-beams"),
        (["w1", "--early-stopping", "never"], "--early-stopping needs --num-beams"),
        (["w1", "--prompt-lookup", "--num-beams", "2"], "not allowed with"),
        ([], "PROMPT"),
    ],
)
def test_an_error_is_one_line(run, arguments, cause):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.hub
def test_a_real_model_and_the_cache_of_compiled_code(tmp_path):
    from huggingface_hub import constants

    case = references.load("greedy")[references.GPT2][0]
    command = [sys.executable, "-m", "jaxdecode", "generate", "--model", references.GPT2]
    flags = ["--temperature", "0", "--max-new-tokens", "32"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": constants.HF_HOME}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)

    def run(*arguments):
        done = subprocess.run(
            [*command, *arguments], env=environment, capture_output=True, check=True
        )
        programs = {path.name for path in tmp_path.glob("jaxdecode/*-cache")}
        loops = {
            name for name in programs if name.startswith(("jit_read", "jit_start", "jit_step"))
        }
        return done.stdout.decode(), loops

    text, programs = run(case["prompt"], *flags)
    assert text == case["text"] + "\n" and len(programs) == 3
    assert run("Another prompt", "--temperature", "0.5", "--max-new-tokens", "5")[1] == programs


@pytest.mark.parametrize("scheme", [None, "int4"])
def test_the_weights_are_read_once_compiling_has_begun(run, folder, monkeypatch, scheme):
    order, read, compile_ = [], Checkpoint.read, Device._compile
    monkeypatch.setattr(Checkpoint, "read", lambda *x: (order.append(x[1]), read(*x))[1])
    monkeypatch.setattr(Device, "_compile", lambda *x: (order.append(None), compile_(*x))[1])
    flags = ["--raw", "--json", "--temperature=0", "--max-new-tokens=4"]
    tokens = json.loads(run("w1 w2", *flags, *["--quantize", scheme] * bool(scheme))[1])["tokens"]
    names = [name for name in order if name]
    assert order[0] is None and len(names) == len(set(names)) > 0
    model, greedy = jd.models.load_model(folder, quantize=scheme), jd.SamplingParams(temperature=0)
    expected = jd.generate(jax.random.key(0), model, [[7, 8]], greedy, max_new_tokens=4)
    assert tokens == expected.tokens[0, : expected.lengths[0]].tolist()
