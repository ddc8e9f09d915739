"""Reading a model's tokenizer files as Transformers 5 reads them."""

import functools
import hashlib
import json
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import tokenizers

from jaxdecode._core.textfiles import read_text
from jaxdecode.models.io import tokenizer_classes
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.text.tokenizer import Tokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(
    name: Name, *, revision: str | None = None, subfolder: str | None = None
) -> Tokenizer:
    """Loads a model's tokenizer and chat template. Its ids are those of Transformers 5.

    Args:
      name: a name on the Hugging Face Hub, or a folder with a `tokenizer.json`.
      revision: a branch, tag or commit on the Hub.
      subfolder: where in the repository or folder the files lie.
    """
    repository = Repository(name, revision, subfolder)
    spec = repository.settings("tokenizer.json", required=True)
    model_config = repository.settings("config.json")
    config = repository.settings("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Older exports keep their special tokens apart.
        config |= repository.settings("special_tokens_map.json")
    with repository.expecting("tokenizer.json or tokenizer_config.json"):
        spec, config = tokenizer_classes.rebuild(spec, config, model_config)
        special_tokens = _named_special_tokens(config)
        added_tokens = _added_tokens(spec, config, special_tokens)
        # Transformers does not clean up BPE text, whose spaces are the writer's own.
        is_bpe = "merges" in spec["model"]
    backend = _build(repository, spec, added_tokens)
    templates = _chat_templates(repository, config)
    return Tokenizer(
        eos=_eos(repository, model_config, special_tokens, templates.get("default"), backend),
        chat_template=templates.get("default"),
        _special_tokens=special_tokens,
        _backend=backend,
        _find_tool_template=functools.partial(_tool_template, repository, templates),
        _cleans_up_spaces=bool(config.get("clean_up_tokenization_spaces")) and not is_bpe,
    )


def vocabulary_digest(repository: Repository) -> str | None:
    """Equal for models whose ids mean the same, added tokens aside. `None` with no tokenizer."""
    spec = repository.settings("tokenizer.json")
    with repository.expecting("vocabulary in tokenizer.json"):
        if (vocab := spec.get("model", {}).get("vocab")) is None:
            return None
        # A Unigram vocabulary is a list of pieces with their scores.
        pieces = (
            sorted(vocab, key=vocab.__getitem__)
            if isinstance(vocab, dict)
            else [piece for piece, _ in vocab]
        )
    return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()


def _build(repository: Repository, spec: dict[str, Any], added_tokens: list[Any]) -> Any:
    source = json.dumps(spec | {"truncation": None, "padding": None})
    try:
        backend: Any = tokenizers.Tokenizer.from_str(source)
        backend.add_tokens(added_tokens)
        # From version 1 on, only a compiled tokenizer encodes.
        return backend.compile() if hasattr(backend, "compile") else backend
    except Exception as error:  # Before version 1, the library raises nothing narrower.
        raise ValueError(f"The tokenizer.json of {repository} is not valid: {error}.") from error


def _content(token: Any) -> Any:
    """Files give a token as its text, or as an object with its text and flags."""
    return token.get("content") if isinstance(token, dict) else token


def _named_special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Those that a chat template can use, such as `bos_token`."""
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    return {name: _content(token) for name, token in named.items() if _is_token(token)}


def _is_token(token: Any) -> bool:
    return isinstance(_content(token), str)


def _added_tokens(
    spec: Mapping[str, Any], config: Mapping[str, Any], named: Mapping[str, str]
) -> list[Any]:
    """The tokens that the settings add to tokenizer.json, in the order of their ids."""
    by_id = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokens = {token["content"]: dict(token) for _, token in by_id}
    for content in tokens.keys() & named.values():
        tokens[content]["special"] = True
    unnamed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    known = {token["content"] for token in spec.get("added_tokens", [])}
    for token in [*named.values(), *(unnamed if isinstance(unnamed, list) else [])]:
        if _content(token) not in known:
            tokens.setdefault(_content(token), {"special": True, "normalized": False})
    return [
        tokenizers.AddedToken(
            content, **{flag: given[flag] for flag in given.keys() & _TOKEN_FLAGS}
        )
        for content, given in tokens.items()
    ]


def _eos(
    repository: Repository,
    model_config: Mapping[str, Any],
    special_tokens: Mapping[str, str],
    template: str | None,
    backend: Any,
) -> tuple[int, ...]:
    """The ids that the model's settings list, and the tokenizer's own if it ends chat turns."""
    listed = repository.settings("generation_config.json").get("eos_token_id")
    listed = model_config.get("eos_token_id") if listed is None else listed
    with repository.expecting("eos_token_id"):
        ids = [] if listed is None else list(map(operator.index, np.atleast_1d(listed).tolist()))
    if own := special_tokens.get("eos_token"):
        ends_turns = template is not None and ("eos_token" in template or own in template)
        if listed is None or ends_turns:
            ids.append(backend.token_to_id(own))
    return tuple(dict.fromkeys(ids))


def _chat_templates(repository: Repository, config: Mapping[str, Any]) -> dict[str, str]:
    """The templates by name. The one for plain chat is `"default"`."""
    if path := repository.find("chat_template.jinja"):
        return {"default": read_text(path)}
    if isinstance(template := config.get("chat_template") or [], str):
        return {"default": template}
    with repository.expecting("chat_template"):
        return {entry["name"]: entry["template"] for entry in template}


def _tool_template(repository: Repository, templates: Mapping[str, str]) -> str | None:
    """The template for chats with tools. Few models have one, so it is fetched only if needed."""
    path = repository.find("additional_chat_templates/tool_use.jinja")
    return read_text(path) if path else templates.get("tool_use")
