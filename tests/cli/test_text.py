"""The text that the command prints, from models that are built to say known tokens."""

import json

import pytest

from tests import folders
from tests.marks import slow

RED_FOX = ["▁red", "▁fox", ".", "E", "N", "D", "!", "</s>"]


@pytest.fixture
def say(run, tmp_path):
    def say(pieces, *arguments, **tokenizer_config):
        """The record of a greedy answer to "red", once the stream is known to agree with it."""
        folders.write_speaker(tmp_path, pieces, **tokenizer_config)
        flags = ["red", "--model", str(tmp_path), "--temperature=0", *arguments]
        (status, out, err), streamed = run(*flags, "--json"), run(*flags)[1]
        record = json.loads(out)
        assert streamed == record["text"] + "\n"
        return record | {"status": status, "error": err}

    return say


def test_a_raw_answer_joins_its_prompt_and_a_chat_answer_stands_alone(say):
    assert say(RED_FOX)["text"] == " fox.END!"
    assert say(RED_FOX, chat_template="{{ messages[0].content }}")["text"] == "fox.END!"


def test_an_answer_cut_inside_a_character_keeps_the_others(say):
    pieces = ["▁red", "fox", *(f"<0x{byte:02X}>" for byte in "\n語🦊".encode())]
    assert say(pieces, "--max-new-tokens=8")["text"] == "fox\n語\ufffd"


def test_a_chat_ends_at_the_tokenizers_eos_too(say, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    template = "{{ eos_token }} {{ messages[0].content }}"
    record = say(["▁red", "▁fox", "</s>", "a", "<unk>"], chat_template=template)
    assert (record["text"], record["finish_reason"]) == ("fox", "eos")


@pytest.mark.parametrize("method", [[], ["--prompt-lookup"], ["--num-beams=2"]])
def test_a_stop_string_may_split_and_cross_tokens(say, method):
    record = say(RED_FOX, "--stop", "x.EN", "--stop", "ox?", "--max-new-tokens=9", *method)
    assert (record["text"], record["finish_reason"], len(record["tokens"])) == (" fo", "stop", 4)


def test_each_answer_of_a_batch_stops_for_itself(run, tmp_path):
    flags = ["--model", str(folders.write_speaker(tmp_path, RED_FOX)), "--temperature=0"]
    out = run("xE", "red", *flags, "--stop=.", "--json")[1]
    found = [(r["text"], r["finish_reason"]) for r in map(json.loads, out.splitlines())]
    assert found == [("ND!", "eos"), (" fox", "stop")]


def test_a_regex(say):
    record = say(RED_FOX, "--regex", r" fox\.E(ND|AR)")
    assert (record["text"], record["finish_reason"]) == (" fox.END", "eos")


@pytest.mark.parametrize("method", [[], slow(["--prompt-lookup"]), ["--num-beams=2"]])
def test_a_grammar_that_fails_is_an_error_with_its_own_message(say, tmp_path, method):
    schema = {"properties": {f"p{i}": {"type": "null"} for i in range(2500)}, "type": "object"}
    (tmp_path / "schema").write_text(json.dumps(schema))
    record = say(RED_FOX, "--json-schema", str(tmp_path / "schema"), *method)
    assert (record["status"], record["finish_reason"]) == (2, "invalid")
    assert "grammar failed" in record["error"] and "max is 2000" in record["error"]
