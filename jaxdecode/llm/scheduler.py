"""Continuous batching: which rows start, step, pause and go on, and when."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import jax

from jaxdecode.llm.batches import pace
from jaxdecode.llm.device import Result
from jaxdecode.llm.engine import Engine, Piece
from jaxdecode.llm.pages import Allocator
from jaxdecode.llm.requests import Event
from jaxdecode.llm.rows import Row


class _Queued(NamedTuple):
    """A call whose tokens the host has yet to see, and the row at each place of its results."""

    results: Result
    rows: Sequence[Row | None]
    steps: int


class Scheduler:
    """Runs one batch of tasks to its end.

    It queues a round of steps before it looks at the last round's tokens, so the device never waits
    for it. A row that has ended is therefore listed once more, which changes nothing. Only a
    grammar needs every token before the next step.

    Args:
      engine: the compiled programs for these tasks.
      pages: the pool's, if the rows are paged.
      streams: whether to report tokens as they come, and not only answers.
    """

    def __init__(self, engine: Engine, pages: Allocator | None, streams: bool) -> None:
        self._engine, self._pages, self._streams = engine, pages, streams
        tasks = engine.batch.tasks
        self._waiting = deque(Row(task, i) for task in tasks for i in range(len(task.places)))
        self._running: list[Row] = []  # The oldest comes first, and is the last to be paused.
        self._paused: deque[Row] = deque()
        self._free_slots = list(range(engine.sizes.slots))[::-1]
        self._queued: deque[_Queued] = deque()
        self._is_watched = streams or any(task.reading and task.reading.stop for task in tasks)

    @property
    def _steps(self) -> int:
        """The length of the next round."""
        if self._engine.matcher:
            return 1
        is_awaited = self._is_watched or self._waiting or self._paused
        return pace().steps if is_awaited else self._engine.most_steps(len(self._running))

    def run(self) -> Iterator[Event]:
        """The events of all rows."""
        try:
            while self._waiting or self._paused or self._running:
                self._admit()
                if self._engine.matcher:
                    yield from self._receive(leave=0)
                rows = yield from self._rows_to_step()
                if rows:
                    call = self._engine.step(rows, self._steps, bool(self._paused))
                    self._queue(*call, self._steps)
                yield from self._receive(leave=int(bool(rows) and not self._engine.matcher))
        finally:  # A caller may leave a stream at any event.
            for row in self._running if self._pages else ():
                self._release_pages(row)

    def _admit(self) -> None:
        """Lets paused rows go on, and then starts new ones, for as long as there is room."""
        pieces: list[Piece] = []
        while self._paused and self._take_pages(self._paused[0], pieces):
            self._running.append(self._paused.popleft())
        # A pass over prompts has a fixed size, so it waits until it would start a few.
        enough = min(len(self._waiting), self._engine.sizes.slots // 8)
        may_start = not self._paused and len(self._free_slots) >= enough
        while may_start and self._waiting and self._free_slots:
            if self._pages and not self._take_pages(self._waiting[0], pieces):
                break
            self._running.append(row := self._waiting.popleft())
            row.slot = self._free_slots.pop()
            if not self._pages:
                self._start([row])
            self._read(pieces, least=self._engine.pieces)
        self._read(pieces, least=1)

    def _read(self, pieces: list[Piece], least: int) -> None:
        """Takes pieces off the list, a pass at a time, while it has so many."""
        while len(pieces) >= least:
            self._start(self._engine.read(pieces[: self._engine.pieces]))
            del pieces[: self._engine.pieces]

    def _start(self, rows: Sequence[Row]) -> None:
        for call in self._engine.start(rows):
            self._queue(*call, steps=1)

    def _take_pages(self, row: Row, pieces: list[Piece]) -> bool:
        """Gives a row pages for what it has read, and lists the pieces that they lack."""
        assert self._pages is not None
        tokens, is_new, size = row.read, row.slot < 0, self._pages.size
        # A new row reads its last token in any case, for the logits. And each running row is left
        # a page to grow into, or this row would be paused again at once.
        found = self._pages.take(tokens, len(tokens) - is_new, spare=len(self._running))
        if found is None:
            return False
        row.pages, cached, states = found
        row.cached_tokens = cached if is_new else row.cached_tokens
        for start, saved in zip(range(cached, len(tokens), size), pairwise(states), strict=True):
            starts_row = is_new and start + size >= len(tokens)
            pieces.append(Piece(row, start, tokens[start : start + size], starts_row, *saved))
        return True

    def _rows_to_step(self) -> Generator[Event, None, list[Row]]:
        """Those that have tokens to come, with the pages for a round. It pauses others for them."""
        while True:
            rows = [row for row in self._running if row.steps < row.task.budget]
            if all(map(self._has_room, rows)):
                return rows
            if self._queued:  # Rows may have ended, and pausing one needs all its tokens.
                yield from self._receive(leave=0)
            else:
                self._paused.appendleft(row := self._running.pop())
                self._release_pages(row)

    def _has_room(self, row: Row) -> bool:
        if self._pages is None or row.task.shared.num_beams:  # Beams hold their own new tokens.
            return True
        most = len(row.tokens) + (row.unseen + self._steps) * self._engine.most_per_step
        return self._pages.extend(row.pages, len(row.task.prompt) + min(most, row.task.budget) - 1)

    def _queue(self, results: Result, rows: Sequence[Row | None], steps: int) -> None:
        self._queued.append(_Queued(results, rows, steps))
        for row in filter(None, rows):
            row.steps += steps
            row.unseen += steps

    def _receive(self, leave: int) -> Iterator[Event]:
        """Waits for all but so many of the queued calls, and frees the rows that have ended."""
        while len(self._queued) > leave:
            results, rows, steps = self._queued.popleft()
            news, info = jax.device_get(results())
            errors, events = self._engine.advance(info, rows), list[Event]()
            for place, row in enumerate(rows):
                if row is None or row.is_done:
                    continue
                row.unseen -= steps
                own = {name: array[place] for name, array in news.items()}
                events += row.receive(own, self._streams, errors.get(row.slot))
                if row.is_done:
                    self._running.remove(row)
                    self._free_slots.append(row.slot)
                    self._release_pages(row)
            yield from events

    def _release_pages(self, row: Row) -> None:
        if self._pages:
            if self._engine.may_share_answers:  # The next turn of a chat will start with this one.
                self._pages.remember(row.pages, row.read)
            self._pages.release(row.pages)
