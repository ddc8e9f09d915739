"""Printing answers as they grow."""

import dataclasses
import json
import sys
from collections.abc import Callable, Sequence


@dataclasses.dataclass(frozen=True)
class Answer:
    """A prompt's new tokens so far. `finish_reason` is `"running"` until it has ended."""

    tokens: list[int]
    finish_reason: str
    target_calls: int
    score: float | None = None


class Printer:
    """Prints answers in the order of their prompts. The first unfinished one streams."""

    def __init__(
        self, prompts: Sequence[str], decode: Callable[[list[int]], str], as_json: bool
    ) -> None:
        self._prompts, self._decode, self._as_json = prompts, decode, as_json
        self._current, self._shown = 0, 0

    def update(self, answers: Sequence[Answer]) -> None:
        """Prints what is new and can no longer change."""
        for answer in answers[self._current :]:
            text, running = self._decode(answer.tokens), answer.finish_reason == "running"
            if not self._as_json:
                # A token can end in the middle of a character.
                self._stream(text.rstrip("\ufffd") if running else text + "\n")
            elif not running:
                record = {"prompt": self._prompts[self._current], "text": text}
                record |= {name: value for name, value in vars(answer).items() if value is not None}
                print(json.dumps(record), flush=True)
            if running:
                return
            self._current, self._shown = self._current + 1, 0

    def _stream(self, text: str) -> None:
        if len(self._prompts) > 1:
            gap = "\n" if self._current else ""
            text = f"{gap}>>> {self._prompts[self._current]}\n{text}"
        encoding = sys.stdout.encoding or "utf-8"
        print(text[self._shown :].encode(encoding, "replace").decode(encoding), end="", flush=True)
        self._shown = max(self._shown, len(text))
