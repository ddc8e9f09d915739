"""Holding answers to a JSON schema, with llguidance."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxdecode.models import files
from jaxdecode.textfiles import SMALL, read_json

# With free whitespace, a small model can spend its whole budget on it.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Where each row, beam or draft stands in the grammar. `None` is one that has left it."""

    def __init__(
        self, schema: Path, model: files.Name, vocab: int, eos: tuple[int, ...], rows: int
    ) -> None:
        try:
            import llguidance
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                '--json-schema needs llguidance: install it with `pip install ".[grammar]"`.'
            ) from error
        if not isinstance(wanted := read_json(schema.expanduser(), SMALL), dict | bool):
            raise ValueError(f"{schema} must hold a JSON schema, got {type(wanted).__name__}.")
        if not eos:
            raise ValueError("--json-schema needs a model with an EOS token, to end its answers.")
        source = json.dumps(files.read_settings(files.require(model, "tokenizer.json")))
        try:
            tokenizer = llguidance.LLTokenizer(source, n_vocab=vocab, eos_token=list(eos))
        except ValueError as error:
            raise ValueError(
                f"--json-schema cannot use the tokenizer of {model}: {error}"
            ) from error
        try:
            text = json.dumps(wanted, allow_nan=False)
        except ValueError as error:
            raise ValueError(f"{schema} holds NaN or infinity. Use a finite number.") from error
        grammar = llguidance.LLMatcher.grammar_from_json_schema(text, _LAYOUT)
        start = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        if start.is_error():
            raise ValueError(f"{schema} is not a schema that can be enforced: {start.get_error()}")
        self._words, self._matchers = -(-vocab // 32), [[start] for _ in range(rows)]

    def bitmask(self) -> Int32[np.ndarray, "rows places words"]:
        """What may come next at each place. One that has left the grammar allows nothing."""
        masks = np.zeros((len(self._matchers), len(self._matchers[0]), self._words), np.int32)
        for row, place in np.ndindex(masks.shape[:2]):
            if (matcher := self._matchers[row][place]) is not None:
                masks[row, place] = np.frombuffer(matcher.compute_bitmask(), np.int32)[
                    : self._words
                ]
        return masks

    def after(self, tokens: Any) -> "Grammar":
        """After a token for each row, or a run of them padded with -1."""
        runs = np.asarray(tokens).reshape(len(self._matchers), -1)
        return self._with(
            [[_advance(m, run[run >= 0])] for [m], run in zip(self._matchers, runs, strict=True)]
        )

    def after_beams(self, tokens: Any, parents: Any) -> "Grammar":
        """After each beam has extended its parent."""
        rows = zip(self._matchers, np.asarray(tokens), np.asarray(parents), strict=True)
        return self._with(
            [
                [_advance(old[p % len(old)], [t]) for t, p in zip(*new, strict=True)]
                for old, *new in rows
            ]
        )

    def along_drafts(self, tokens: Any, parents: Any) -> "Grammar":
        """At each position of a `Proposal`."""
        matchers = [list(row) for row in self._matchers]
        for row, *drafts in zip(
            matchers, np.asarray(tokens)[:, 1:], np.asarray(parents)[:, 1:], strict=True
        ):
            for token, parent in zip(*drafts, strict=True):
                row.append(_advance(row[parent], [token]))
        return self._with(matchers)

    def _with(self, matchers: list[list[Any]]) -> "Grammar":
        moved = copy.copy(self)
        moved._matchers = matchers
        return moved


def _advance(matcher: Any, tokens: Any) -> Any:
    if matcher is None or min(tokens, default=0) < 0:
        return None
    matcher = matcher.deep_copy()
    return matcher if matcher.consume_tokens([int(token) for token in tokens]) else None
