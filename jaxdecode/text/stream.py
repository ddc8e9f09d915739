"""Turning tokens into text as they come."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import ArrayLike

from jaxdecode.text.token_bytes import TokenBytes

Tokens: TypeAlias = ArrayLike | Iterable[int]

# What Transformers' `clean_up_tokenization_spaces` takes the spaces out of, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class TextStream:
    """The text of one sequence, piece by piece. Get one from `Tokenizer.stream`.

    The pieces join to what `Tokenizer.decode` gives. None is ever taken back, so text waits while
    it is part of a character, or could be the start of a stop string.

    Attributes:
      tokens: those that were added, without padding, up to the one that completed a stop string.
      stopped: whether a stop string has come. Nothing is added after that.
    """

    def __init__(
        self,
        _bytes: TokenBytes,
        _after: Tokens,
        _stop: Sequence[str],
        _hidden: Mapping[int, str],
        _clean_up: bool,
    ) -> None:
        # A special token that a stop string names must be matched, but not shown. Until the text is
        # released, a lone surrogate stands for it, which no decoded text can hold.
        named = {t: text for t, text in _hidden.items() if any(text in each for each in _stop)}
        self._marks = {token: chr(0xD800 + i) for i, token in enumerate(named)}
        self._stop = list(_stop)
        for marked in _stop:
            for token in sorted(named, key=lambda token: -len(named[token])):
                marked = marked.replace(named[token], self._marks[token])
            self._stop.append(marked)
        self.tokens: list[int] = []
        self.stopped = False
        self._bytes = _bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._previous: int | None = None
        self._before_clean_up = dict.fromkeys(_SPACED if _clean_up else (), "")
        self._before_stop = ""
        # The prompt matters only through its last character, which is at most four tokens.
        self._characters(list(filter(_bytes.has_text, _as_row("after", _after)))[-4:])

    def add(self, tokens: Tokens) -> str:
        """The text that is settled by one more token, or several. -1 is padding."""
        row, pieces = _as_row("tokens", tokens), []
        for run in ([token] for token in row) if self._stop else [row]:
            if self.stopped:
                break
            self.tokens += run
            text = self._characters(list(filter(self._bytes.has_text, run)))
            marks = "".join(self._marks.get(token, "") for token in run)
            pieces.append(self._release(text + marks, is_last=False))
        return "".join(pieces)

    def finish(self) -> str:
        """The text that is still waiting, once no more tokens will come."""
        text = self._utf8.decode(b"", final=True)
        return "" if self.stopped else self._release(text, is_last=True)

    def _characters(self, tokens: list[int]) -> str:
        added = self._bytes.of(tokens, self._previous)
        self._previous = tokens[-1] if tokens else self._previous
        return self._utf8.decode(added)

    def _release(self, text: str, is_last: bool) -> str:
        for spaced, waiting in self._before_clean_up.items():
            *matched, rest = (waiting + text).split(spaced)
            rest, self._before_clean_up[spaced] = hold_back(rest, () if is_last else (spaced,))
            text = spaced.strip().join([*matched, rest])
        text = self._before_stop + text
        # The stop string that ends first wins, so that tokenization makes no difference.
        found = [(at + len(each), at) for each in self._stop if (at := text.find(each)) >= 0]
        if found:
            self.stopped = True
            text = text[: min(found)[1]]
        else:
            text, self._before_stop = hold_back(text, () if is_last else self._stop)
        return text.translate(dict.fromkeys(map(ord, self._marks.values())))


def hold_back(text: str, patterns: Sequence[str]) -> tuple[str, str]:
    """Splits off the longest ending that more text could turn into one of the patterns."""
    earliest = max(len(text) - max(map(len, patterns), default=0), 0)
    for start in range(earliest, len(text)):
        if any(pattern.startswith(text[start:]) for pattern in patterns):
            return text[:start], text[start:]
    return text, ""


def _as_row(name: str, tokens: Tokens) -> list[int]:
    array = np.atleast_1d(np.asarray(tokens))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must be one row of token ids, got {array.dtype} of shape {array.shape}. "
            "Decode a batch row by row."
        )
    return array[array >= 0].tolist()
