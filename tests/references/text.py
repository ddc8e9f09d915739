"""Tokenizer folders, strings and chats, on which Transformers' results are recorded."""

import dataclasses
import enum
import json
import string
from typing import Literal

STRINGS = [
    *("", " ", "  ", "\n", "red fox", " red fox", "red fox ", "  red   fox  ", "fox\n\nred\t.\r\n"),
    *("語", "fox\n語🦊", "日本語 の テキスト", "👩‍👩‍👧 é e\u0301 ﬁ", "a  12 345", "\ufffd"),
    *("<s>red", "red</s>fox", "red </s> fox", "<unk>", "<|endoftext|>", "a<|im_end|>\nb"),
    *("<extra_id_0> a", "<tool>red<tool> fox", "<pad>", "[END] red"),
    "Hello , do n't go ! It 's ' here ' . Is it ? I 'm sure we 've and they 're",
]
_FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
_SPECIAL = ["<unk>", "<s>", "</s>"]


def llama2_tokenizer():
    """A tokenizer.json as Llama 2's is published: SentencePiece BPE with byte fallback."""
    words = ["▁red", "▁fox", "▁▁", "fox", "▁{"]
    merges = list(dict.fromkeys((w[:i], w[i]) for w in words for i in range(1, len(w))))
    pieces = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [*string.ascii_letters, *string.digits, *string.punctuation, *map("".join, merges)]
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": True} | _FLAGS
            for i, token in enumerate(_SPECIAL)
        ],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, {"Sequence": text}],
            "pair": [bos, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": {piece: i for i, piece in enumerate(pieces)},
            "merges": [" ".join(merge) for merge in merges],
        },
    }


_SIZE = len(llama2_tokenizer()["model"]["vocab"])


def _decoder(*more):
    listed = {i: {"content": token, "special": True} for i, token in enumerate(_SPECIAL)}
    listed |= {_SIZE + i: token for i, token in enumerate(more)}
    return {"added_tokens_decoder": {str(i): _FLAGS | token for i, token in listed.items()}}


_ADDED = _decoder({"content": "<tool>", "special": False}, {"content": "[END]", "special": True})
_OTHER_EOS = {"special_tokens_map.json": {"eos_token": "[END]"}}
# Each has changes to tokenizer_config.json, and further files.
LLAMA2_FOLDERS = {
    "llama2": ({"legacy": False}, {}),
    "llama2 legacy": ({"legacy": True}, {}),
    "llama2 with no prefix space": ({"add_prefix_space": False}, {}),
    "llama2 with no class": ({"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
    "llama2 as mistral": ({"legacy": False}, {"config.json": {"model_type": "mistral"}}),
    "llama2 with added tokens": (_ADDED, {}),
    "llama2 with a token map": ({}, _OTHER_EOS),
    "llama2 with a token map and added tokens": (_decoder(), _OTHER_EOS),
    "llama2 with a file of added tokens": (
        {"additional_special_tokens": ["[END]"]},
        {"added_tokens.json": {"[END]": _SIZE + 1, "<tool>": _SIZE}},
    ),
    "llama2 with clean-up": ({"clean_up_tokenization_spaces": True}, {}),
}


def write_llama2(folder, name="llama2", **more):
    settings, files = LLAMA2_FOLDERS[name]
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    files = {"config.json": {"model_type": "llama"}, "tokenizer.json": llama2_tokenizer()} | files
    for filename, value in (files | {"tokenizer_config.json": config | settings | more}).items():
        (folder / filename).write_text(json.dumps(value))
    return folder


def write_qwen2(folder, byte_level_tokenizer):
    """Any byte-level vocabulary, under the rules that Transformers gives every Qwen2 model."""
    (folder / "tokenizer.json").write_bytes(byte_level_tokenizer.read_bytes())
    (folder / "config.json").write_text('{"model_type": "qwen2"}')
    return folder


class Unit(enum.Enum):
    CELSIUS = "c"
    KELVIN = "k"


def weather(
    city: str,
    days: list[int],
    unit: Unit,
    place: tuple[float, float] | None = None,
    detail: Literal["low", 2] = "low",
    limit: int | str = 1,
    more: dict[str, bool] | None = None,
    tone: str = "dry",
) -> float:
    """Looks up the weather.

    It takes a <while>.

    Args:
        city: Where to look, which is a line
            that goes on.
        days: Which days.
        unit: The unit.
        place: Coordinates.
        detail: How much.
        limit: How many.
        more: Flags.
        tone: How to say it. (choices: ["dry", "warm"])

    Returns:
        The temperature.
    """


def fetch(url: str, tries: int, mode: str, page: int = 1) -> str:
    """Fetches a page.

    Note:
        It may be slow.

    Args:
        url: Where it is, as in
            https://example.com/a.
            Note: only the  public ones.
        tries(int): How often.
        mode (str, optional): How. (Choices: ["fast", " whole "])
        page:
            Which one (choices: see the site) to take.

    Returns:
        str: The text,
        without tags.

    Raises:
        OSError: If it is gone.
    """


@dataclasses.dataclass
class Message:
    role: str
    content: str


_TURNS = "{% for m in messages %}[{{ m.role }}] BODY{{ eos_token }}\n{% endfor %}"
_TURNS += "{% if add_generation_prompt %}[assistant]{% endif %}"
_PLAIN = _TURNS.replace("BODY", "{{ m.content }}")
_ASKED = [{"role": "user", "content": "red?"}]
_BEGUN = [*_ASKED, {"role": "assistant", "content": "A red "}]
_BLOCKS = [{"role": "assistant", "content": [{"text": "A"}, {"text": " fox "}, {"image": "x"}]}]
_TOOLS = "{{ tools | tojson(indent=1) }}"
# Each has a template, messages and options.
CHATS = {
    "generation tag": (
        _TURNS.replace("BODY", "{% generation %}\n{{ m.content }}{%- endgeneration %} "),
        _BEGUN,
        {},
    ),
    "tool schemas": (_TOOLS, _ASKED, {"tools": [{"name": "é<", "parameters": {}}]}),
    "tool functions": (_TOOLS, _ASKED, {"tools": [weather]}),
    "tool docstrings": (_TOOLS, _ASKED, {"tools": [fetch]}),
    "template for tools": (
        [{"name": "default", "template": "fox"}, {"name": "tool_use", "template": "red"}],
        _ASKED,
        {"tools": []},
    ),
    "variables": (
        "{{ think }} {{ documents[0].text }} {{ bos_token }} {{ {'b': 1, 'a': 2} | tojson(0, 1) }}",
        _ASKED,
        {"think": False, "documents": [{"text": "fox"}], "bos_token": "B"},
    ),
    "no generation prompt": (_PLAIN, _BEGUN, {"add_generation_prompt": False}),
    "continued": (_PLAIN, _BEGUN, {"continue_last": True}),
    "continued and trimmed": (
        _TURNS.replace("BODY", "{{ m.content | trim }}"),
        _BEGUN,
        {"continue_last": True},
    ),
    "continued blocks": (
        _TURNS.replace("BODY", "{% for b in m.content %}{{ b.text }}{% endfor %}"),
        _BLOCKS,
        {"continue_last": True},
    ),
    "objects": (_PLAIN, [_ASKED[0], Message("user", "fox")], {}),
    "reasoning": (
        "{{ messages[0].reasoning_content }} {{ messages[0].thinking }}",
        [{"role": "assistant", "content": "", "reasoning": "red"}],
        {},
    ),
    "loop controls": (
        "{% set n = namespace(i=0) %}{% for m in messages %}{% set n.i = n.i + 1 %}{% break %}"
        "{% endfor %}{{ n.i }} {{ strftime_now('%%') }}",
        _BEGUN,
        {},
    ),
}
