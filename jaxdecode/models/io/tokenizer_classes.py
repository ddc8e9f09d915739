"""The rules that Transformers 5 puts in place of those in a `tokenizer.json`.

For the classes here it keeps only the file's vocabulary, and brings its own rules for splitting
and joining text. They differ from many published files, so equal ids need the same rules.
"""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

_SPACE = "\u2581"  # SentencePiece's mark for a space.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 counts a combining mark as a part of its word.
_QWEN3_5_WORDS = _QWEN2_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)
_BYTE_FALLBACK: tuple[Json, ...] = (
    {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
)
# The class of a model whose files name none.
_USUAL_CLASS = {"gpt2": "GPT2", "qwen2": "Qwen2", "qwen3": "Qwen2", "t5": "T5"}
_USUAL_CLASS |= {"gemma3": "Gemma", "gemma3_text": "Gemma", "qwen3_moe": "Qwen2"}


def rebuild(spec: Json, config: Json, model_config: Mapping[str, Any]) -> Json:
    """The contents of `tokenizer.json`, as its class amends them."""
    if (kind := _class_of(spec, config, model_config)) not in _CLASSES:
        return spec
    spec = spec | _CLASSES[kind][0](spec, config)
    return spec | {"added_tokens": []} if "added_tokens_decoder" in config else spec


def default_tokens(spec: Json, config: Json, model_config: Mapping[str, Any]) -> dict[str, str]:
    """The class's special tokens, as settings of `tokenizer_config.json`."""
    _, tokens = _CLASSES.get(_class_of(spec, config, model_config), (None, {}))
    return {f"{name}_token": text for name, text in tokens.items()}


def _class_of(spec: Json, config: Json, model_config: Mapping[str, Any]) -> str | None:
    model_type = str(model_config.get("model_type"))
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    # Files in a later format were saved from a tokenizer that already had its rules.
    if model_type == "mistral" or spec.get("version", "1.0") != "1.0":
        return None
    if model_type.startswith("qwen3_5"):  # Its published files name Qwen2's class.
        return "Qwen3_5"
    if model_type == "qwen2" or not declared:
        return _USUAL_CLASS.get(model_type)
    kind = declared.removesuffix("Fast").removesuffix("Tokenizer")
    # Some byte-level tokenizers are published under Llama's class, whose rules would break them.
    is_byte_level = "ByteLevel" in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
    return None if kind == "Llama" and is_byte_level else kind


def _gpt2(spec: Json, config: Json) -> Json:
    return {
        "model": _bpe(spec),
        "normalizer": None,
        "pre_tokenizer": _byte_level(config, use_regex=True),
        "decoder": _byte_level(config, use_regex=True),
    }


def _qwen(regex: str, spec: Json, config: Json) -> Json:
    pattern = {"Regex": regex}
    words = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    steps = [words, _byte_level(config, use_regex=False)]
    return _gpt2(spec, config) | {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }


def _llama(spec: Json, config: Json) -> Json:
    decoders = list(_BYTE_FALLBACK)
    if config.get("add_prefix_space") is False:
        scheme = "never"
    else:
        # The legacy rule also puts a space after each special token.
        scheme = "always" if config.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": _bpe(spec) | {"fuse_unk": True, "byte_fallback": True},
        "normalizer": None,
        "pre_tokenizer": _metaspace(scheme, split=False),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _gemma(spec: Json, config: Json) -> Json:
    return {
        "model": _bpe(spec) | {"fuse_unk": True, "byte_fallback": True},
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": list(_BYTE_FALLBACK)},
    }


def _t5(spec: Json, config: Json) -> Json:
    normalizer = spec.get("normalizer") or {}
    normalizers = normalizer.get("normalizers", [normalizer])
    steps = [{"type": "WhitespaceSplit"}, _metaspace("always", split=True)]
    return {
        "normalizer": next((n for n in normalizers if n.get("type") == "Precompiled"), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": _metaspace("always", split=True),
    }


def _bpe(spec: Json) -> Json:
    return {"type": "BPE", "vocab": spec["model"]["vocab"], "merges": spec["model"]["merges"]}


def _byte_level(config: Json, use_regex: bool) -> Json:
    flags = {"add_prefix_space": bool(config.get("add_prefix_space")), "use_regex": use_regex}
    return {"type": "ByteLevel", "trim_offsets": True, **flags}


def _metaspace(scheme: str, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": split}


_QWEN_TOKENS = dict.fromkeys(["eos", "unk", "pad"], "<|endoftext|>")
# Each class's rules, and the special tokens that it has unless the settings name others.
_CLASSES: dict[str | None, tuple[Callable[[Json, Json], Json], dict[str, str]]] = {
    "Gemma": (_gemma, {name: f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}),
    "GPT2": (_gpt2, dict.fromkeys(["bos", "eos", "unk"], "<|endoftext|>")),
    "Llama": (_llama, {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}),
    "Qwen2": (functools.partial(_qwen, _QWEN2_WORDS), _QWEN_TOKENS),
    "Qwen3_5": (functools.partial(_qwen, _QWEN3_5_WORDS), _QWEN_TOKENS),
    "T5": (_t5, {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}),
}
