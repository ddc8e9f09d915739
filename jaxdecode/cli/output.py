"""Printing answers as they grow."""

import json
import sys
from collections.abc import Sequence

from jaxdecode.llm import Answer, Event


class Printer:
    """Prints answers in the order of their prompts. The first unfinished one streams.

    Attributes:
      answers: those that have ended, by their prompt's place.
    """

    def __init__(self, prompts: Sequence[str], as_json: bool) -> None:
        self.answers: dict[int, Answer] = {}
        self._prompts, self._as_json, self._current = prompts, as_json, 0
        self._unprinted = [self._heading(row) for row in range(len(prompts))]
        self._is_reasoning = [False] * len(prompts)

    def add(self, event: Event) -> None:
        """Prints what is new, if it is this answer's turn."""
        row = event.index
        if event.answer:
            self.answers[row] = event.answer
        if not self._as_json:
            self._unprinted[row] += self._with_marks(event) + "\n" * bool(event.answer)
        elif event.answer:
            self._unprinted[row] = json.dumps(self._record(row, event.answer)) + "\n"
        while self._current < len(self._prompts):
            _print(self._unprinted[self._current])
            self._unprinted[self._current] = ""
            if self._current not in self.answers:
                return
            self._current += 1

    def _with_marks(self, event: Event) -> str:
        """Reasoning is shown too, or a model that thinks at length would seem to say nothing."""
        was, ends = self._is_reasoning[event.index], bool(event.text or event.answer)
        reasons = was or bool(event.reasoning)
        self._is_reasoning[event.index] = reasons and not ends
        start, end = "<think>\n" * (reasons and not was), "\n</think>\n\n" * (reasons and ends)
        return f"{start}{event.reasoning}{end}{event.text}"

    def _record(self, row: int, answer: Answer) -> dict[str, object]:
        record = {"prompt": self._prompts[row], "text": answer.text, "tokens": answer.tokens}
        record |= {"finish_reason": answer.finish_reason.name.lower()}
        more = {name: getattr(answer, name) for name in ("target_calls", "score", "reasoning")}
        if answer.segments is not None:
            more["segments"] = [
                {"start": x.start, "end": x.end, "text": x.text} for x in answer.segments
            ]
        return {**record, **{name: value for name, value in more.items() if value is not None}}

    def _heading(self, row: int) -> str:
        if self._as_json or len(self._prompts) == 1:
            return ""
        gap = "\n" if row else ""
        return f"{gap}>>> {self._prompts[row]}\n"


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
