"""Ids and texts against those that Transformers gave."""

import copy

import pytest

import jaxdecode as jd
from tests import references
from tests.references import text

RECORDED, CHATS = references.load("text"), references.load("chats")
NAMES = [
    pytest.param(name, marks=() if name in text.LLAMA2_FOLDERS else pytest.mark.hub)
    for name in RECORDED
    if name != "transformers"
]


@pytest.mark.parametrize("name", NAMES)
def test_ids_and_texts_equal_transformers(load, name):
    tokenizer, recorded = load(name), RECORDED[name]
    assert [tokenizer.encode(each) for each in text.STRINGS] == recorded["ids"]
    assert [tokenizer.decode(ids) for ids in recorded["ids"]] == recorded["texts"]
    assert [tokenizer.decode(ids, special=True) for ids in recorded["ids"]] == recorded["whole"]
    assert [tokenizer.encode(each, special=False) for each in text.STRINGS] == recorded["bare"]
    assert tokenizer.eos == (recorded["eos"],)


@pytest.mark.parametrize("name", text.CHATS)
def test_chats_equal_transformers(tmp_path, name):
    template, messages, options = text.CHATS[name]
    tokenizer = jd.models.load_tokenizer(text.write_llama2(tmp_path, chat_template=template))
    before = copy.deepcopy(messages)
    assert tokenizer.encode_chat(messages, **options) == CHATS[name]
    assert messages == before
