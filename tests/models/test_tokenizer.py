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
