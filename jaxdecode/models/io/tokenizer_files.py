"""Reading a model's tokenizer files as Transformers 5 reads them."""

import functools
import hashlib
import json
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tokenizers

from jaxdecode._core.textfiles import read_text
from jaxdecode.models.io import tokenizer_classes
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.text.tokenizer import Tokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_FILES = "tokenizer.json, tokenizer_config.json or added_tokens.json"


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
    config, model_config = _read_config(repository, spec), repository.settings("config.json")
    special_tokens = _named_special_tokens(config)
    with repository.expecting(_FILES):
        spec = tokenizer_classes.rebuild(spec, config, model_config)
        added_tokens = _added_tokens(spec, config, special_tokens)
        # Transformers does not clean up BPE text, whose spaces are the writer's own.
        is_bpe = "merges" in spec["model"]
    backend = _build(repository, spec, added_tokens)
    templates = _chat_templates(repository, config)
    return Tokenizer(
        eos=_eos(repository, config, templates, backend.token_to_id),
        chat_template=templates.get("default"),
        _special_tokens=special_tokens,
        _backend=backend,
        _find_tool_template=functools.partial(_tool_template, repository, templates),
        _cleans_up_spaces=bool(config.get("clean_up_tokenization_spaces")) and not is_bpe,
    )


def eos_and_vocabulary(repository: Repository) -> tuple[tuple[int, ...], str | None]:
    """`Tokenizer.eos`, and a digest of the vocabulary, without the time to build a tokenizer.

    The digest is equal for models whose ids mean the same, added tokens aside. It is `None` for a
    model with no `tokenizer.json`.
    """
    spec = repository.settings("tokenizer.json")
    with repository.expecting("vocabulary in tokenizer.json"):
        vocab = spec.get("model", {}).get("vocab") or {}
        if not isinstance(vocab, dict):  # A Unigram vocabulary lists pieces with their scores.
            pieces = [piece for piece, _ in vocab]
            vocab = {piece: i for i, piece in enumerate(pieces)}
        else:
            pieces = sorted(vocab, key=vocab.__getitem__)
        ids = vocab | {token["content"]: token["id"] for token in spec.get("added_tokens", [])}
    config = _read_config(repository, spec)
    with repository.expecting(_FILES):
        ids |= {t["content"]: int(i) for i, t in config.get("added_tokens_decoder", {}).items()}
    digest = hashlib.sha256(json.dumps(pieces).encode()).hexdigest() if pieces else None
    return _eos(repository, config, _chat_templates(repository, config), ids.get), digest


def _read_config(repository: Repository, spec: dict[str, Any]) -> dict[str, Any]:
    """The contents of `tokenizer_config.json`, with what older exports keep in other files."""
    model_config = repository.settings("config.json")
    config, added = repository.settings("tokenizer_config.json"), {}
    if "added_tokens_decoder" not in config:
        config |= repository.settings("special_tokens_map.json")
        added = repository.settings("added_tokens.json")
    with repository.expecting(_FILES):
        if added:
            special = {*_named_special_tokens(config).values(), *_unnamed_special_tokens(config)}
            config["added_tokens_decoder"] = {
                i: {"content": text, "special": text in special, "normalized": text not in special}
                for text, i in added.items()
            } | {token["id"]: token for token in spec.get("added_tokens", [])}
        return tokenizer_classes.default_tokens(spec, config, model_config) | config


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


def _unnamed_special_tokens(config: Mapping[str, Any]) -> list[str]:
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    return list(map(_content, listed)) if isinstance(listed, list) else []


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
    known = {token["content"] for token in spec.get("added_tokens", [])}
    for content in [*named.values(), *_unnamed_special_tokens(config)]:
        if content not in known:
            tokens.setdefault(content, {"special": True, "normalized": False})
    return [
        tokenizers.AddedToken(
            content, **{flag: given[flag] for flag in given.keys() & _TOKEN_FLAGS}
        )
        for content, given in tokens.items()
    ]


def _eos(
    repository: Repository,
    config: Mapping[str, Any],
    templates: Mapping[str, str],
    token_to_id: Callable[[str], int | None],
) -> tuple[int, ...]:
    """The ids that the model's settings list, and the tokenizer's own if it ends chat turns."""
    generation, model = map(repository.settings, ("generation_config.json", "config.json"))
    with repository.expecting("eos_token_id"):
        found = (x.get("eos_token_id") for x in (generation, model, model.get("text_config") or {}))
        listed = next((each for each in found if each is not None), None)
        ids = [] if listed is None else list(map(operator.index, np.atleast_1d(listed).tolist()))
    if own := _named_special_tokens(config).get("eos_token"):
        template = templates.get("default", "")
        ends_turns = "eos_token" in template or own in template
        if (listed is None or ends_turns) and (own_id := token_to_id(own)) is not None:
            ids.append(own_id)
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
