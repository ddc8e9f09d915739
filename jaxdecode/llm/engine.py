"""The scheduler's rows as arrays for the programs, and the order in which those are called."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Int32

from jaxdecode._core.arguments import round_up, to_device
from jaxdecode._core.prompts import pad_lists
from jaxdecode._core.pytrees import replace
from jaxdecode.attention import PageTable
from jaxdecode.llm import programs
from jaxdecode.llm.batches import Batch, Sizes, pace
from jaxdecode.llm.device import Device, Result
from jaxdecode.llm.rows import Row
from jaxdecode.speculative.policies import is_auto
from jaxdecode.text.matcher import GrammarMatcher

Rows: TypeAlias = Sequence[Row | None]
_NARROWEST = 32  # A row's own cache is made of a prompt at this width times a power of two.
_FOR_ONE_ROW = 4  # It would leave most of a pass over prompts empty, so its passes are smaller.
_LEAST_COMMON_PAGES = 4  # Reading a shorter prefix once for all rows costs more than it saves.


class Piece(NamedTuple):
    """A page of a row's text that is to be read, and whether the row's first token follows it.

    `state_before` and `state_after` are the places of its saved recurrent states, or -1.
    """

    row: Row
    start: int
    tokens: list[int]
    starts_row: bool
    state_before: int
    state_after: int


class Engine:
    """Queues the calls for one batch of tasks.

    Attributes:
      pieces: how many of them a pass reads.
      matcher: where each slot stands in its grammar, if the tasks have grammars.
      most_per_step: the most tokens that a step can give a row.
      may_share_answers: whether a later prompt may use their pages. Steps leave no taps in them.
    """

    def __init__(self, device: Device, batch: Batch, sizes: Sizes, evidence: Any) -> None:
        self.batch, self.sizes, self._device, first = batch, sizes, device, batch.tasks[0]
        self.pieces = pace().pieces // (_FOR_ONE_ROW if sizes.slots == 1 else 1)
        self.most_per_step, self.matcher = 1, None
        self._is_paged, self._holds_cache = first.is_paged, first.holds_cache
        self.may_share_answers = not getattr(device.method.runner, "taps", None)
        self._has_slots, self._costed_width = False, 0
        self._is_auto, self._earlier_evidence = is_auto(first.shared.drafts), evidence
        prefix = first.prompt[: (least := _LEAST_COMMON_PAGES * pace().page)]
        self._has_common_prefix = all(task.prompt[:least] == prefix for task in batch.tasks)
        self._has_common_prefix &= len(prefix) == least
        self._starts = min(sizes.slots, self.pieces) if first.is_paged else 1
        # For a few rows, compiling a narrower step would take longer than it saves.
        widths = pace().widths if sizes.slots > pace().widths[1] else ()
        self._widths = [*(each for each in widths if each < sizes.slots), sizes.slots]
        if first.grammar and (reading := first.reading):
            options: Any = {"eos": reading.hidden, "continues_prompt": reading.after is not None}
            self.matcher = GrammarMatcher(reading.tokenizer, [None] * sizes.slots, **options)

    def most_steps(self, rows: int) -> int:
        """The longest round for so many rows."""
        if self._width(rows) <= pace().few:
            return pace().long_steps
        return pace().steps * (2 if self._is_auto else 1)  # Its nested loops make a round dearer.

    def read(self, pieces: Sequence[Piece]) -> list[Row]:
        """Reads pieces into their pages, and gives the rows that are then to `start`."""
        tokens = pad_lists([piece.tokens for piece in pieces], self.pieces, pace().page)
        ends = [place for place, piece in enumerate(pieces) if piece.starts_row]
        self._device.call(
            programs.read,
            {"most_tokens": self.sizes.length + self.sizes.room},
            tokens=tokens,
            lengths=pad_lists([[piece.start for piece in pieces]], 1, self.pieces)[0].clip(0),
            table=self._table([piece.row for piece in pieces], self.pieces),
            ends=pad_lists([ends], 1, self._starts)[0].clip(0),
            links=programs.Links(*pad_lists(_links(pieces), 3, self.pieces)),
        )
        return [pieces[place].row for place in ends]

    def start(self, rows: Sequence[Row]) -> Iterator[tuple[Result, Rows]]:
        """Takes the rows' first tokens, and moves the rows into their slots.

        Making a row's own cache costs as much for padding as for tokens. So such rows start with
        others of about their length, and only as many at once as a pass over prompts would hold.
        """
        waiting = sorted(enumerate(rows), key=lambda each: -len(each[1].task.prompt))
        while waiting:
            width, count = None, self._starts
            if self._holds_cache:
                least = pace().page if self._is_paged else _NARROWEST
                width = min(round_up(len(waiting[0][1].task.prompt), least), self.sizes.length)
                count = min(max(self.pieces * pace().page // width, 1), count)
            yield self._start(dict(waiting[:count]), count, width)
            del waiting[:count]

    def _start(self, ends: dict[int, Row], count: int, width: int | None) -> tuple[Result, Rows]:
        rows, spare, bitmask, which = [*ends.values()], count - len(ends), None, None
        placed, filled = [*rows, *[None] * spare], [*rows, *[rows[0]] * spare]
        if self.matcher:
            for row in rows:
                self.matcher.reset(row.slot, row.task.grammar)
            bitmask = self.matcher.bitmask(rows=_slots(placed)).reshape(count, -1)
        if table := self._table(filled, count):
            which = programs.Started(pad_lists([[*ends]], 1, count)[0].clip(0), table.pages)
        results = self._device.call(
            programs.start,
            {"width": width},
            which=which,
            request=self.batch.request([row.task for row in filled], self.sizes.room),
            prompts=pad_lists([row.task.prompt for row in rows], count, self.sizes.length),
            places=np.stack([row.task.places[row.sample] for row in filled]),
            bitmask=bitmask,
        )
        if is_new := not self._has_slots:
            self._device.call(programs.spread, {"slots": self.sizes.slots})
        self._device.call(programs.put, {}, slots=_slots(placed))
        if is_new:
            self._prepare()
        return results, placed

    def step(self, rows: Sequence[Row], steps: int, has_paused: bool) -> tuple[Result, Rows]:
        """Steps the rows, in the narrowest batch that holds them."""
        width = self._width(len(rows))
        in_place = self._is_in_place(width) and not has_paused  # That would end the paused rows.
        # A GPU starts the rows' attention in order, and so ends soonest if the longest are first.
        rows = sorted(rows, key=lambda row: -len(row.pages))
        placed: Rows = [*rows, *[None] * (width - len(rows))]
        if in_place:
            placed = list(map({row.slot: row for row in rows}.get, range(width)))
        order, bitmask, drafts = _slots(placed), None, None
        self._use_costs(width)
        if self.matcher:
            if rows[0].task.shared.drafts is not None:
                drafts = self._device.call(programs.propose, {}, order=order)()
            bitmask = self.matcher.bitmask(jax.device_get(drafts), rows=order)
        table = self._table(placed, width)
        static, given = self._step(order, table, np.int32(steps), bitmask, in_place)
        return self._device.call(programs.step, static, **given), placed

    def evidence(self) -> Any:
        """How drafts have fared under `"auto"`, so that the next job need not find out again."""
        self._device.wait()
        state = self._device.arrays["state"]
        return state._controller.evidence if self._is_auto else None

    def advance(self, info: Any, rows: Rows) -> dict[int, str | None]:
        """Moves the grammars on by a step's tokens, and gives any errors by slot."""
        if self.matcher is None:
            return {}
        self.matcher.advance(info, rows=_slots(rows))
        return dict(enumerate(self.matcher.errors)) if info.done.any() else {}

    def _step(
        self, order: Any, table: PageTable | None, steps: Any, bitmask: Any, in_place: bool
    ) -> tuple[Any, Any]:
        """The static arguments of `programs.step`, and the others."""
        given = {"order": order, "table": table, "steps": steps, "bitmask": bitmask}
        if table and len(order) > 1:
            given["table"] = replace(table, has_common_prefix=self._has_common_prefix)
        most_steps = self.most_steps(len(order)) if bitmask is None else 1
        return {"most_steps": most_steps, "in_place": in_place}, given

    def _is_in_place(self, width: int) -> bool:
        """Rows that hold caches of their own are costly to copy."""
        return self._holds_cache and width == self.sizes.slots

    def _width(self, rows: int) -> int:
        return next(each for each in self._widths if each >= rows)

    def _step_without_pages(self, width: int, steps: Any) -> tuple[Any, Any]:
        order = np.arange(width, dtype=np.int32)
        return self._step(order, self._table([], width), steps, None, self._is_in_place(width))

    def _prepare(self) -> None:
        """Compiles and times each width now, so that no later job has to."""
        device, self._has_slots = self._device, True
        widths = self._widths if device.is_first and not self.matcher else ()
        for width in reversed(widths):
            static, given = self._step_without_pages(width, np.int32(0))
            device.prepare(programs.step, static, **given)
        device.wait()
        self.most_per_step = getattr(state := device.arrays["state"], "_most_per_step", 1)
        if self._earlier_evidence is not None:
            # Steps use up the arrays of their state, and these must outlast a job that fails.
            evidence = programs.copy(to_device(self._earlier_evidence))
            controller = replace(state._controller, evidence=evidence)
            device.arrays["state"] = replace(state, _controller=controller)
        for width in widths:
            self._use_costs(width)

    def _use_costs(self, width: int) -> None:
        """Drafts cost more in a wider step, so `"auto"` gets the costs of the one that it is in."""
        device = self._device
        if width == self._costed_width or not self._is_auto:
            return

        def timed(_: Any, state: Any, steps: Any) -> Any:
            device.arrays["state"] = state
            static, given = self._step_without_pages(width, steps)
            device.call(programs.step, static, **given)()
            return device.arrays["state"]

        device.wait()
        device.arrays["state"] = device.method.with_costs(device.arrays["state"], timed, width)
        self._costed_width = width

    def _table(self, rows: Rows, count: int) -> PageTable | None:
        if not self._is_paged:
            return None
        page = pace().page
        most = -(-(self.sizes.length + self.sizes.room) // page)
        pages: Any = pad_lists([row.pages if row else [] for row in rows], count, most)
        return PageTable(pages, page)


def _links(pieces: Sequence[Piece]) -> list[list[int]]:
    """The fields of `programs.Links`, which give what reading the pieces in turn would."""
    follows, writers = [], dict[int, int]()
    for index, piece in enumerate(pieces):
        follows.append(writers.get(piece.state_before, -1) if piece.state_before >= 0 else -1)
        writers[piece.state_after] = index
    writes = [x.state_after if writers[x.state_after] == i else -1 for i, x in enumerate(pieces)]
    return [[piece.state_before for piece in pieces], follows, writes]


def _slots(rows: Rows) -> Int32[np.ndarray, " rows"]:
    return np.array([row.slot if row else -1 for row in rows], np.int32)
