"""Holding an answer to a grammar that starts only after its reasoning, or after a mark."""

import copy
from typing import Any, NamedTuple

import numpy as np


class Preamble(NamedTuple):
    """What comes before a grammar's text. Marks are often special tokens, which no grammar has.

    Attributes:
      reasoning: the tokens that start and end reasoning, if the answer may reason.
      is_open: whether it is reasoning already.
      mark: tokens that must come next.
    """

    reasoning: tuple[int, int] | None
    is_open: bool
    mark: tuple[int, ...]


class PreambleMatcher:
    """Has the methods of llguidance's matcher that `GrammarMatcher` calls.

    Args:
      preamble: what may come first.
      plain: llguidance's matcher for an answer with no preamble.
      spaced: one that allows the line breaks which follow a preamble.
      is_free: for each token, whether reasoning may hold it.
    """

    def __init__(self, preamble: Preamble, plain: Any, spaced: Any, is_free: np.ndarray) -> None:
        self._left, self._spaced, self._is_free = preamble, spaced, is_free
        self._inner = spaced if preamble.mark else plain

    def deep_copy(self) -> "PreambleMatcher":
        return copy.copy(self)  # `consume_token` changes nothing in place.

    def consume_token(self, token: int) -> None:
        left = self._left
        if left.reasoning and left.is_open:
            if token == left.reasoning[1]:
                self._left, self._inner = Preamble(None, False, left.mark), self._spaced
        elif left.reasoning and token == left.reasoning[0]:
            self._left = left._replace(is_open=True)
        else:
            self._left = Preamble(None, False, left.mark[1:])
            if not left.mark:
                self._inner = self._inner.deep_copy()
                self._inner.consume_token(token)

    def compute_bitmask(self) -> bytes:
        left, allowed = self._left, np.zeros_like(self._is_free)
        if left.is_open:
            allowed = self._is_free
        elif left.mark:
            allowed[left.mark[0]] = True
        elif not left.reasoning:
            return self._inner.compute_bitmask()
        else:
            words = np.frombuffer(self._inner.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(words, count=len(allowed), bitorder="little").astype(bool)
        if left.reasoning and not left.is_open:
            allowed[left.reasoning[0]] = True
        return np.packbits(allowed, bitorder="little").tobytes()

    def is_stopped(self) -> bool:
        return not (self._left.reasoning or self._left.mark) and self._inner.is_stopped()

    def is_error(self) -> bool:
        return self._inner.is_error()

    def get_error(self) -> str:
        return self._inner.get_error()
