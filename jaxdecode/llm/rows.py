"""One sequence of a task, as the host follows it from its prompt to its answer."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdecode._core.stopping import FinishReason
from jaxdecode.llm.requests import Answer, Event
from jaxdecode.llm.tasks import Task
from jaxdecode.loops.output import PADDING
from jaxdecode.text.reply import Reply

_NO_TOKEN = (
    "The model's logits held a NaN, or left no token to choose. A token or a position that the "
    "model lacks can cause that, and so can a bad setting in a JAX array."
)


@dataclasses.dataclass(eq=False)
class Row:
    """A sample of a task, or its search.

    Attributes:
      pages: those that it holds. It has none while it is paused.
      steps: how many have been queued for it, counting its start. Each gives a token at least.
      unseen: how many of those the host has yet to see.
    """

    task: Task
    sample: int
    slot: int = -1
    pages: list[int] = dataclasses.field(default_factory=list)
    cached_tokens: int = 0
    steps: int = 0
    unseen: int = 0
    is_done: bool = False
    tokens: list[int] = dataclasses.field(default_factory=list)
    _values: dict[str, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    _reply: Reply | None = None

    @property
    def read(self) -> list[int]:
        """The tokens that the cache has. It lacks the newest."""
        return self.task.prompt + self.tokens[:-1]

    def receive(self, news: dict[str, Any], streams: bool, error: str | None) -> Iterator[Event]:
        """Takes in this row of a `StreamInfo`'s fields. `error` is any that its grammar has."""
        error = f"The grammar failed: {error}" if error else _NO_TOKEN
        if self.task.shared.num_beams is None:
            yield from self._add(news, streams, error)
        elif news["finish_reason"].all():  # A search's hypotheses come whole, when it ends.
            self.is_done = True
            if found := (news["finish_reason"] != FinishReason.INVALID).sum():
                error = f"The search has no more hypotheses: it found only {found}."
            for rank in range(len(news["scores"])):
                own = {name: value[rank] for name, value in news.items()}
                yield from Row(self.task, rank, cached_tokens=self.cached_tokens)._add(
                    own, streams, error
                )

    def _add(self, news: dict[str, Any], streams: bool, error: str) -> Iterator[Event]:
        """`error` is what to say if the row turns out to be invalid."""
        tokens, reading = news["tokens"][news["tokens"] >= 0].tolist(), self.task.reading
        reason = FinishReason(news["finish_reason"])
        # Text is left to the end, unless someone waits for it or it could stop the row.
        if reading and (streams or reading.stop or reason):
            unread = [] if self._reply else self.tokens
            self._reply = self._reply or Reply(reading)
            tokens = tokens[: self._reply.add(unread + tokens) - len(unread)]
            reason = FinishReason.STOP if self._reply.stopped else reason
        self.tokens += tokens
        for name in news.keys() & PADDING.keys() - {"tokens"}:
            self._values.setdefault(name, []).append(news[name][: len(tokens)].copy())
        self.is_done = reason != FinishReason.RUNNING
        if self.is_done or (streams and tokens):
            reasoning, text = self._reply.settle(self.is_done) if self._reply else ("", None)
            answer = self._answer(news, reason, error) if self.is_done else None
            sample = None if self.task.samples is None else self.sample
            yield Event(self.task.index, sample, tokens, text, reasoning, answer)

    def _answer(self, news: dict[str, Any], reason: FinishReason, error: str) -> Answer:
        values: Any = {name: np.concatenate(parts) for name, parts in self._values.items()}
        if "scores" in news:
            values["score"] = news["scores"].item()
            if len(self.tokens) < (news["tokens"] >= 0).sum():  # A stop string has cut it short.
                penalty = self.task.settings.params.length_penalty.item()
                values["score"] = values["logprobs"].sum().item() / len(self.tokens) ** penalty
        if reason == FinishReason.INVALID:
            values["error"] = error
        if reply := self._reply:
            values |= {"reasoning": reply.reasoning, "tool_calls": reply.tool_calls}
        return Answer(
            text=reply.text if reply else None,
            tokens=self.tokens,
            finish_reason=reason,
            prompt_tokens=self.task.prompt,
            cached_tokens=self.cached_tokens,
            target_calls=int(news["target_calls"]),
            **values | {"logprobs": values["logprobs"].tolist()},
        )
