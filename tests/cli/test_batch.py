import json
import os
import signal
import subprocess
import time

import jax
import pytest

import jaxdecode as jd
from jaxdecode.cli import batch_files, main
from tests import folders
from tests.cli.test_endings import COMMAND

CHAT = {"messages": [{"role": "user", "content": "w1 é"}], "max_tokens": 5}


def line(custom_id, url="/v1/chat/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def read(path):
    """By `custom_id`, without what differs between runs."""
    records = [json.loads(each) for each in path.read_text().splitlines()]
    for record in records:
        (record["response"]["body"] or {}).pop("created", None)
    return sorted(records, key=lambda record: (record["custom_id"], record["id"]))


@pytest.fixture
def batch(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxdecode.cli.runtime.keep_compiled_code", lambda: None)

    def batch(lines, *flags, out="out.jsonl"):
        data = b"\n".join(each if isinstance(each, bytes) else each.encode() for each in lines)
        (tmp_path / "in.jsonl").write_bytes(data)
        paths = [str(tmp_path / "in.jsonl"), "--out", str(tmp_path / out)]
        status, err = (
            main(["batch", *paths, "--model", str(folder), *flags]),
            capsys.readouterr().err,
        )
        return err if status else read(tmp_path / out)

    return batch


def test_chats_and_completions_equal_the_library(batch, folder):
    parts = [{"role": "user", "content": [{"type": "text", "text": "w1 é"}]}]
    lines = [
        line("a", **CHAT, model="any", logprobs=True, top_logprobs=2),
        line("b", "/v1/completions", prompt=["w3", [7, 8]], n=2.0, logprobs=0),
        "",
        json.dumps({"messages": parts, "max_tokens": 5.0, "stop": None}),
    ]
    bare, chat, texts = (
        record["response"]["body"]
        for record in batch(lines, "--temperature=0", "--max-new-tokens=3")
    )
    llm, greedy = jd.LLM(folder), jd.SamplingParams(temperature=0)
    [answer] = llm.chat(jax.random.key(0), ["w1 é"], greedy, max_new_tokens=5)
    [choice] = chat["choices"]
    assert choice["message"] == bare["choices"][0]["message"]
    assert choice["message"] == {"role": "assistant", "content": answer.text}
    assert (choice["finish_reason"], chat["object"]) == ("length", "chat.completion")
    assert chat["usage"] == {"prompt_tokens": 5, "completion_tokens": 5, "total_tokens": 10}
    entries = choice["logprobs"]["content"]
    assert [each["logprob"] for each in entries] == pytest.approx(answer.logprobs, abs=1e-5)
    assert all(each["top_logprobs"][0]["token"] == each["token"] for each in entries)

    answers = llm.generate(jax.random.key(0), ["w3", [7, 8]], greedy, max_new_tokens=3)
    assert [x["text"] for x in texts["choices"]] == [x.text for x in answers for _ in range(2)]
    assert (
        texts["usage"]["prompt_tokens"] == 3 and len(texts["choices"][3]["logprobs"]["tokens"]) == 3
    )


def test_a_bodys_settings_take_effect(batch):
    bodies = {
        "bias": {"logit_bias": {"9": 100}},
        "s1": {"seed": 1},
        "s2": {"seed": 1},
        "s3": {"seed": 2},
    }
    bodies |= {"stop": {"logit_bias": {"9": 100}, "stop": "w3 w3"}, "x": {}, "y": {}}
    records = batch([line(name, **CHAT, temperature=2, **body) for name, body in bodies.items()])
    said = {
        x["custom_id"]: x["response"]["body"]["choices"][0]["message"]["content"] for x in records
    }
    assert (said["bias"], said["stop"]) == ("w3 w3 w3 w3 w3", "")
    assert said["s1"] == said["s2"] != said["s3"] and said["x"] != said["y"]


def test_a_grammar(batch, tmp_path):
    model = folders.write_speaker(tmp_path, ["a", "b"], chat_template="{{ messages[0].content }}")
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [[1], [2]]}}}
    [record] = batch(
        [line("a", **CHAT | {"max_tokens": 9}, response_format=form)], f"--model={model}"
    )
    assert record["response"]["body"]["choices"][0]["message"]["content"] in ("[1]", "[2]")


def test_a_bad_line_gets_an_error_line_and_the_rest_run(batch):
    bad = {
        "not valid JSON": "{oops",
        "JSON object": "[1]",
        "not UTF-8": b'{"prompt": "\xe9"}',
        "url": line("url", "/v1/embeddings", input="a"),
        "needs messages": line("kind", prompt="a"),
        "best_of is not supported": line("unknown", **CHAT, best_of=2),
        "temperature has the wrong type": line("type", **CHAT, temperature="hot"),
        "top_p": line("range", **CHAT, top_p=2),
        "too long": line("long", **CHAT | {"max_tokens": 999}),
        "content must be text": line("image", messages=[{"role": "user", "content": [{"a": 1}]}]),
        "Got None": line("null", messages=[{"role": "user"}]),
        "ignores tools": line("tools", **CHAT, tools=[{"name": "f"}]),
        "num_samples": line("n", **CHAT, n=0),
        "response_format": line("form", **CHAT, response_format={"type": "json_schema"}),
        "repeats the custom_id": line("good", **CHAT),
    }
    records = batch([line("good", **CHAT), *bad.values()])
    errors = [record["error"]["message"] for record in records if record["error"]]
    assert len(records) == len(bad) + 1 == len(errors) + 1
    assert [cause for cause in bad if not any(cause in error for error in errors)] == []


def test_a_file_as_windows_saves_it(batch):
    lines = [line("a", **CHAT), line("b", **CHAT)]
    saved = ["\ufeff" + lines[0] + "\r", " \r", lines[1] + "\r", ""]
    assert batch(saved, out="other") == batch(lines)
    assert "not UTF-8" in batch(["\n".join(lines).encode("utf-16")])
    assert "no requests" in batch([""])


def test_a_run_goes_on_from_any_cut_and_never_spoils_another_file(batch, tmp_path):
    lines, out = [line(str(i), **CHAT) for i in range(3)] + ["{oops"], tmp_path / "out.jsonl"
    whole, data = batch(lines), out.read_bytes()
    first = data.index(b"\n")
    for size in (0, 5, first, first + 1, first + 40, len(data)):
        out.write_bytes(data[:size])
        assert batch(lines) == whole
    mended = batch([*lines[:3], line("4", **CHAT)])
    assert mended[:3] == whole[:3] and [record["error"] for record in mended] == [None] * 4

    data = out.read_bytes()
    assert "under other flags" in batch(lines, "--seed=1") and out.read_bytes() == data
    assert "not an answer of this command" in batch(lines, out="in.jsonl")
    out.write_text("my notes")
    assert "not an answer" in batch(lines) and out.read_text() == "my notes"


def test_a_second_run_on_the_same_output_is_refused(batch, tmp_path):
    with batch_files.only_writer(tmp_path / "out.jsonl"):
        assert "Another run is writing" in batch([line("a", **CHAT)])
    assert not (tmp_path / "out.jsonl").exists() and len(batch([line("a", **CHAT)])) == 1


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_batch_that_is_killed_and_run_again_gives_the_unbroken_file(batch, folder, tmp_path):
    lines = [line(str(i), **CHAT | {"max_tokens": 1 + i % 50}) for i in range(300)]
    whole, out = batch(lines, out="whole.jsonl"), tmp_path / "out.jsonl"
    command = [*COMMAND, "batch", tmp_path / "in.jsonl", "--out", out, "--model", folder]
    process = subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    while not (out.exists() and out.stat().st_size):
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL and out.read_text().count("\n") < len(lines)
    assert batch(lines) == whole
