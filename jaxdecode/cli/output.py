"""Printing answers as they grow."""

import dataclasses
import json
import sys
from collections.abc import Collection, Sequence

from jaxdecode.text import TextStream


@dataclasses.dataclass(frozen=True)
class Answer:
    """A prompt's new tokens so far. `finish_reason` is `"running"` until it has ended.

    In a beam search, `scores` has the score up to each token, since a stop string may cut it short.
    """

    tokens: list[int]
    finish_reason: str
    target_calls: int
    scores: Sequence[float] = ()


class Printer:
    """Prints answers in the order of their prompts. The first unfinished one streams.

    Attributes:
      answers: the latest, each cut at its stop string if it has met one.
    """

    def __init__(
        self,
        prompts: Sequence[str],
        streams: Sequence[TextStream],
        hidden_tokens: Collection[int],
        as_json: bool,
    ) -> None:
        self.answers = [Answer([], "running", 0)] * len(prompts)
        self._prompts, self._streams, self._as_json = prompts, streams, as_json
        self._hidden_tokens = hidden_tokens
        self._unprinted = [self._heading(row) for row in range(len(prompts))]
        self._current = 0

    @property
    def done(self) -> bool:
        """Whether every answer has ended, and has been printed."""
        return self._current == len(self._prompts)

    def update(self, answers: Sequence[Answer]) -> None:
        """Prints what is new and can no longer change."""
        for row, answer in enumerate(answers):
            if self.answers[row].finish_reason == "running":
                self.answers[row] = self._read(row, answer)
        for row in range(self._current, len(answers)):
            answer, text = self.answers[row], self._unprinted[row]
            is_running = answer.finish_reason == "running"
            if not self._as_json:
                _print(text if is_running else text + "\n")
                self._unprinted[row] = ""
            elif not is_running:
                record: dict[str, object] = {"prompt": self._prompts[row], "text": text}
                record |= {name: value for name, value in vars(answer).items() if name != "scores"}
                if answer.scores:
                    record["score"] = answer.scores[len(answer.tokens) - 1]
                print(json.dumps(record), flush=True)
            if is_running:
                return
            self._current += 1

    def _read(self, row: int, answer: Answer) -> Answer:
        stream, new = self._streams[row], answer.tokens[len(self.answers[row].tokens) :]
        self._unprinted[row] += stream.add([t for t in new if t not in self._hidden_tokens])
        if answer.finish_reason != "running":
            self._unprinted[row] += stream.finish()
        if stream.stopped:
            return dataclasses.replace(answer, tokens=stream.tokens, finish_reason="stop")
        return answer

    def _heading(self, row: int) -> str:
        if self._as_json or len(self._prompts) == 1:
            return ""
        gap = "\n" if row else ""
        return f"{gap}>>> {self._prompts[row]}\n"


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
