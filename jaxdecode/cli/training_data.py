"""What the commands train on: questions for the model to answer, a text, or conversations."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxdecode import models
from jaxdecode._core.textfiles import read_lines, read_pieces
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.text.tokenizer import Tokenizer
from jaxdecode.training import prompts
from jaxdecode.training.scale import scale

_SPARE_TOKENS = 64
_ROLES = ("system", "developer", "user", "assistant", "tool")


def arguments(model: LanguageModel, options: argparse.Namespace) -> dict[str, Any]:
    """The trainer's `prompts` and `eos`, or its `texts`."""
    tokenizer = models.load_tokenizer(options.model, revision=options.revision)
    wanted = options.tokens or scale().tokens
    if options.conversations is not None:
        return _conversations(options.conversations.expanduser(), tokenizer, wanted)
    if options.text is None:
        return {"prompts": _questions(model, tokenizer, options.seed, wanted), "eos": tokenizer.eos}
    if model.has_encoder:
        raise ValueError("A model with an encoder cannot train on plain text. Leave out --text.")
    return {"texts": [_text(options.text.expanduser(), tokenizer, wanted)]}


def _questions(model: LanguageModel, tokenizer: Tokenizer, seed: int, wanted: int) -> list[Any]:
    """Ours, and a chat model's own, which are more varied and less often sensible."""
    if not tokenizer.chat_template:
        return [*map(tokenizer.encode, prompts.questions(seed))]
    answers = -(-wanted // scale().length)
    own = prompts.own_questions(seed, model, tokenizer, tries=answers)
    mixed = own + prompts.questions(seed)[: 2 * answers - len(own)]
    return [
        tokenizer.encode_chat(mixed[i]) for i in np.random.default_rng(seed).permutation(len(mixed))
    ]


def _text(path: Path, tokenizer: Tokenizer, wanted: int) -> list[int]:
    text, tokens = "", list[int]()
    for piece in read_pieces(path, characters=8 * wanted):
        text += piece
        # A piece may end inside a word, so its last tokens are not yet the text's own.
        if len(tokens := tokenizer.encode(text)) > wanted + _SPARE_TOKENS:
            break
    if not text.strip():
        raise ValueError(f"{path} holds no text to train on.")
    if len(tokens) < 2:
        raise ValueError(f"{path} is too short to train on.")
    return tokens


def _conversations(path: Path, tokenizer: Tokenizer, wanted: int) -> dict[str, Any]:
    """They are learned as they are written if they end in an answer, and are answered if not."""
    found, are_answered = list[np.ndarray](), False
    for number, record in _records(path):
        messages = record["messages"]
        is_answered = messages[-1]["role"] == "assistant"
        if not found:
            are_answered = is_answered
        elif is_answered != are_answered:
            raise ValueError(
                f"Line {number} of {path} {'ends' if is_answered else 'does not end'} in the "
                "assistant's message, unlike the first. Give all of them answers, or none."
            )
        # A template cannot leave a message open after a tool call.
        is_open = is_answered and not messages[-1].get("tool_calls")
        try:
            tokens = tokenizer.encode_chat(
                messages, tools=record.get("tools") or None, continue_last=is_open
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"Line {number} of {path}: {error}") from error
        found.append(np.array(tokens, np.int32))
        if (wanted := wanted - len(tokens)) < 0:
            break
    if not found:
        raise ValueError(f"{path} holds no conversations.")
    if are_answered:
        return {"texts": found}
    return {"prompts": [each.tolist() for each in found], "eos": tokenizer.eos}


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path), 1):
        if not (line := line.removeprefix("\ufeff").strip()):  # Files are often joined end to end.
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Line {number} of {path} is not valid JSON: {error}.") from error
        record = record if isinstance(record, dict) else {"messages": record}
        messages: Any = record.get("messages")
        is_list = isinstance(messages, list) and messages
        if not (is_list and all(map(_is_message, messages))):
            raise ValueError(
                f'Line {number} of {path} must be {{"messages": [...]}}, where each message has a '
                f"content or tool_calls, and one of the roles {', '.join(_ROLES)}."
            )
        yield number, record


def _is_message(value: Any) -> bool:
    has_role = isinstance(value, dict) and value.get("role") in _ROLES
    return has_role and (value.get("content") is not None or bool(value.get("tool_calls")))
