import numpy as np
import pytest

import jaxdecode as jd
from tests import folders


def test_text_chat_and_padding(tmp_path):
    tokenizer = jd.models.load_tokenizer(folders.write(tmp_path))
    assert tokenizer.encode("w0 é w1") == [6, 5, 7]
    assert tokenizer.encode_chat("w0") == [0, 3, 6, 4]
    assert tokenizer.encode_chat([{"role": "assistant", "content": "w1"}]) == [0, 4, 7, 4]
    assert tokenizer.decode(np.array([6, 5, 1, -1])) == "w0 é"


def test_eos_comes_from_the_generation_config_first(tmp_path):
    assert jd.models.load_tokenizer(folders.write(tmp_path)).eos == (1,)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [4, 9]}')
    assert jd.models.load_tokenizer(tmp_path).eos == (4, 9)


def test_templates_by_name_and_in_their_own_file(tmp_path):
    named = [{"name": "tool_use", "template": "w1"}, {"name": "default", "template": "w2"}]
    folders.write(tmp_path, chat_template=named)
    assert jd.models.load_tokenizer(tmp_path).encode_chat("") == [8]
    (tmp_path / "chat_template.jinja").write_text("w3", encoding="utf-8-sig")
    assert jd.models.load_tokenizer(tmp_path).encode_chat("") == [9]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "chat template failed"),
        (None, "no chat template"),
    ],
)
def test_templates_are_sandboxed_and_fail_clearly(tmp_path, template, message):
    tokenizer = jd.models.load_tokenizer(folders.write(tmp_path, chat_template=template))
    with pytest.raises(ValueError, match=message):
        tokenizer.encode_chat("w0")


def test_an_eos_that_ends_chat_turns_is_added_to_the_models(tmp_path):
    folders.write(tmp_path, chat_template="{{ messages[0].content }} {{ eos_token }}")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert jd.models.load_tokenizer(tmp_path).eos == (9, 1)


def test_a_template_for_tools_in_its_own_file(tmp_path):
    (folders.write(tmp_path) / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].name }}")
    tokenizer = jd.models.load_tokenizer(tmp_path)
    assert tokenizer.encode_chat("w0", tools=[{"name": "w2"}]) == [8]
    assert tokenizer.encode_chat("w0") == [0, 3, 6, 4]


def test_bad_chats_are_named(tmp_path):
    def undescribed(city: str):
        """Has no line for its argument."""

    tokenizer = jd.models.load_tokenizer(folders.write(tmp_path, chat_template="w1"))
    for messages, options, message in [
        (["w0"], {}, "messages must be like"),
        ("w0", {"tools": ["w1"]}, "tools must be"),
        ("w0", {"tools": [undescribed]}, "a line under `Args:` for city"),
        ([], {"continue_last": True}, "needs a last message"),
        ("w0", {"continue_last": True}, "leaves the last message out"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tokenizer.encode_chat(messages, **options)
