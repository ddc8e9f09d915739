import numpy as np
import pytest

import jaxdecode as jd
from tests import folders
from tests.references import text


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


def rendered(folder, template, messages, **options):
    tokenizer = jd.models.load_tokenizer(text.write_llama2(folder, chat_template=template))
    return tokenizer.decode(tokenizer.encode_chat(messages, **options))


@pytest.mark.parametrize("name", ["tools", "documents"])
def test_tools_and_documents_never_vanish(tmp_path, name):
    template = "{% if false %}{{ tools }}{{ documents }}{% endif %}{{ messages[0].content }}"
    assert rendered(tmp_path, template, "fox", **{name: []}) == "fox"
    with pytest.raises(ValueError, match=f"ignores {name}="):
        rendered(tmp_path, template, "fox", **{name: [{"name": "f"}]})


def test_tool_calls_as_chat_apis_send_them(tmp_path):
    template = (
        "{% for m in messages %}{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}"
        "BODY{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )

    def calling(arguments):
        return [{"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}]

    for calls in (None, []):
        plain = [{"role": "assistant", "content": "fox", "tool_calls": calls}]
        assert rendered(tmp_path, template, plain) == "fox"
    for body in ("f.arguments | tojson", "f.arguments", "'' + f.arguments + ''"):
        asked = template.replace("BODY", f"{{{{ {body} }}}}")
        assert rendered(tmp_path, asked, calling('{"a": "b"}')) == '{"a": "b"}'
    with pytest.raises(ValueError, match="must be a JSON object"):
        rendered(tmp_path, template, calling("[1]"))


@pytest.mark.parametrize(
    ("stop", "special", "expected", "taken"),
    [
        ("</s>", False, "red", 2),
        ("</s>", True, "red", 2),
        ("</s> fox", False, "red red", 5),
        ("d</s>", False, "re", 2),
        (["</s>?", "s>"], False, "red red fox", 5),
        ("s> f", True, "red</s> red</", 5),
    ],
)
def test_a_stop_string_may_hold_a_special_token(load, stop, special, expected, taken):
    tokenizer = load("llama2")
    red, fox = tokenizer.encode("red fox", special=False)
    stream = tokenizer.stream(stop=stop, special=special)
    assert "".join(map(stream.add, [red, 2, red, 2, fox])) + stream.finish() == expected
    assert len(stream.tokens) == taken
