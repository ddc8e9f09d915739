"""Text to tokens and back."""

import dataclasses
import hashlib
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from jaxdecode.models import chat, files
from jaxdecode.textfiles import read_text


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer. Get one from `load_tokenizer`.

    Attributes:
      eos: the ids that end a generation.
      chat_template: the Jinja source of the chat template, if the model has one.
    """

    eos: tuple[int, ...]
    chat_template: str | None = dataclasses.field(repr=False)
    _special_tokens: Mapping[str, str] = dataclasses.field(repr=False)
    _tokenizer: Any = dataclasses.field(repr=False)

    def encode(self, text: str) -> list[int]:
        """The tokens of plain text, with any that the model expects round it, such as BOS."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: str | Sequence[Mapping[str, Any]]) -> list[int]:
        """The tokens of a user's message, or of `{"role": ..., "content": ...}` messages."""
        if self.chat_template is None:
            raise ValueError("This model has no chat template. Use `encode` for plain text.")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        text = chat.render(self.chat_template, messages, self._special_tokens)
        return self._encode(text, add_special_tokens=False)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of one row of tokens, without its padding and its special tokens."""
        ids = [token for token in np.asarray(tokens).tolist() if token >= 0]
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"The text is not valid UTF-8 at character {error.start}.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def load_tokenizer(name: files.Name) -> Tokenizer:
    """Loads the `tokenizer.json` and chat template of a model on the Hub or in a folder."""
    tokenizer = _open(files.require(name, "tokenizer.json"))

    def settings(filename: str) -> dict[str, Any]:
        return files.read_settings(files.find(name, filename))

    config = settings("tokenizer_config.json")
    special = _special_tokens(settings("special_tokens_map.json")) | _special_tokens(config)
    eos = settings("generation_config.json").get("eos_token_id")
    if eos is None:
        eos = settings("config.json").get("eos_token_id")
    if eos is None and "eos_token" in special:
        eos = tokenizer.encode(special["eos_token"], add_special_tokens=False).ids[-1]
    with files.expecting(name, "eos_token_id"):
        ids = () if eos is None else tuple(map(operator.index, np.atleast_1d(eos).tolist()))
    return Tokenizer(ids, _chat_template(name, config), special, tokenizer)


def vocabulary_digest(name: files.Name) -> str | None:
    """Equal for models whose ids mean the same, added tokens aside. `None` with no tokenizer."""
    settings = files.read_settings(files.find(name, "tokenizer.json"))
    with files.expecting(name, "vocabulary in tokenizer.json"):
        if (vocab := settings.get("model", {}).get("vocab")) is None:
            return None
        # A Unigram vocabulary is a list of pieces with their scores.
        pieces = (
            sorted(vocab, key=vocab.__getitem__)
            if isinstance(vocab, dict)
            else [p for p, _ in vocab]
        )
    return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()


def _open(path: Path) -> Any:
    source = json.dumps(files.read_settings(path) | {"truncation": None, "padding": None})
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(source)
        # From version 1 on, only a compiled tokenizer encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # Before version 1, the library raises nothing narrower.
        raise ValueError(f"{path} is not a valid tokenizer: {error}.") from error


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    texts = {name: v.get("content") if isinstance(v, dict) else v for name, v in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _chat_template(name: files.Name, config: Mapping[str, Any]) -> str | None:
    if path := files.find(name, "chat_template.jinja"):
        return read_text(path)
    template = config.get("chat_template")
    if template is None or isinstance(template, str):
        return template
    with files.expecting(name, "chat_template"):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
