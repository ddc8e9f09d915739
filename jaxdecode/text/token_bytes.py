"""The bytes of text that tokens stand for."""

import functools
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

# Byte-level BPE writes each byte as a visible character: itself if it is one, or one from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")


class TokenBytes:
    """Decodes to bytes, where the tokenizers library decodes only to strings.

    A token can hold part of a character. The library then gives replacement marks, and with byte
    fallback it gives them for the whole characters beside that one too.
    """

    def __init__(self, backend: Any, special: bool | Collection[int]) -> None:
        """With `special`, all special tokens have text too, or those that it lists."""
        self._backend, self._special = backend, special
        self._has_text: dict[int, bool] = {}
        self._fragments: dict[int, bytes | None] = {}

    def has_text(self, token: int) -> bool:
        """False for a special token that is left out, and for an id that the tokenizer lacks."""
        if token not in self._has_text:
            self._has_text[token] = self._backend.id_to_token(token) is not None and (
                self._special is True
                or token in (self._special or ())
                or self._backend.decode([token], skip_special_tokens=True) == self._text([token])
            )
        return self._has_text[token]

    def of(self, tokens: Sequence[int], previous: int | None) -> bytes:
        """What these tokens, all of which have text, add to a text that ends in `previous`.

        That is `None` at the start of a text, where SentencePiece drops a leading space.
        """
        parts = []
        for is_whole, group in itertools.groupby(tokens, lambda t: self.fragment(t) is None):
            run = list(group)
            if is_whole:
                parts.append(self._decode(run, previous).encode())
            else:
                parts += [self.fragment(token) or b"" for token in run]
            previous = run[-1]
        return b"".join(parts)

    def fragment(self, token: int) -> bytes | None:
        """The bytes of a token that holds part of a character. `None` for any other token."""
        if token not in self._fragments:
            piece, found = self._backend.id_to_token(token), None
            if "\ufffd" in self._text([token]):
                if match := _BYTE_FALLBACK.fullmatch(piece):
                    found = bytes.fromhex(match[1])
                elif set(piece) <= _BYTE_OF_CHARACTER.keys():
                    found = bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece))
            self._fragments[token] = found
        return self._fragments[token]

    @functools.cached_property
    def plain_token(self) -> int:
        """Any token of whole characters, to stand for the text that comes before."""
        tokens = filter(self.has_text, range(self._backend.get_vocab_size()))
        return next(t for t in tokens if self.fragment(t) is None and self._backend.decode([t]))

    @functools.cached_property
    def table(self) -> list[bytes]:
        """What each id adds in the middle of a text."""
        return [
            self.of([token], self.plain_token) if self.has_text(token) else b""
            for token in range(max(self._backend.get_vocab().values()) + 1)
        ]

    def _decode(self, tokens: list[int], previous: int | None) -> str:
        if previous is None:
            return self._text(tokens)
        before = [previous if self.fragment(previous) is None else self.plain_token]
        return self._text(before + tokens)[len(self._text(before)) :]

    def _text(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)
