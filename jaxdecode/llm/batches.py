"""Sorting tasks into batches that can share compiled programs, and choosing their sizes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdecode._core.arguments import round_up
from jaxdecode._core.memory import free_memory, size_in_bytes
from jaxdecode._core.mesh import agreed
from jaxdecode._core.pytrees import replace
from jaxdecode.contract.paged_cache import pageable
from jaxdecode.llm import programs
from jaxdecode.llm.limits import Limits
from jaxdecode.llm.tasks import Settings, Task, is_on_device
from jaxdecode.loops.method import Method
from jaxdecode.loops.options import LoopRequest
from jaxdecode.processors.processor import BUILT_IN

# With pages, room for more tokens costs little, and spares a later job from compiling.
_LEAST_PAGED, _LEAST_UNPAGED = 1024, 64
_ROWS_SHARE = 0.25  # Of the free memory. A round may hold a second copy of the rows.
_BESIDE_THE_POOL = 3  # A drafter's caches get that much less, so that their copies fit beside it.


class Pace(NamedTuple):
    """What suits a kind of device.

    Attributes:
      widths: the numbers of rows that a step is compiled for.
      page: the tokens in a page. The attention kernel reads 64 at once.
      pieces: the pages of prompts that one pass reads.
      steps: those of a round, after which the host sees the tokens.
      few: so many rows cost a step little more than one does.
      long_steps: those of a round of a few rows, if no one waits for their tokens or their slots.
        Each round has a fixed cost, but an interrupt has to wait for its end.
    """

    widths: tuple[int, ...]
    page: int
    pieces: int
    steps: int
    few: int
    long_steps: int


def pace() -> Pace:
    """That of the default device."""
    if jax.default_backend() == "cpu":
        return Pace(widths=(1, 4, 16), page=16, pieces=16, steps=4, few=1, long_steps=16)
    return Pace(widths=(1, 16, 64, 128, 256), page=64, pieces=32, steps=16, few=16, long_steps=256)


class Sizes(NamedTuple):
    """The most requests at once, tokens of a prompt, and tokens of an answer."""

    slots: int
    length: int
    room: int


@dataclasses.dataclass(frozen=True)
class Batch:
    """Tasks whose options differ only in the values of their `Settings`.

    Attributes:
      kind: what they have in common.
      blank: the settings of one request that is all padding, which any of them fits in.
    """

    tasks: Sequence[Task]
    kind: Any
    blank: Settings

    def request(self, tasks: Sequence[Task], room: int) -> LoopRequest:
        """The loop's arguments for some of the tasks."""

        def stacked(blank: np.ndarray, *leaves: np.ndarray) -> np.ndarray:
            rows = blank.repeat(len(leaves), axis=0)
            for row, leaf in enumerate(leaves):
                rows[row, ...][*map(slice, leaf.shape[1:])] = leaf[0]
            return rows

        settings = jax.tree.map(stacked, self.blank, *(task.settings for task in tasks))
        settings = jax.tree.map(
            lambda x: x.tree if is_on_device(x) else x, settings, is_leaf=is_on_device
        )
        return replace(
            tasks[0].shared,
            **settings._asdict(),
            key=np.stack([task.key for task in tasks]),
            budget=np.array([task.budget for task in tasks], np.int32),
            max_new_tokens=room,
        )

    def sizes(self, method: Method, limits: Limits, earlier: Sizes | None) -> Sizes:
        """They never shrink from those of an earlier job, whose programs then serve this one."""
        first, rows = self.tasks[0], sum(len(task.places) for task in self.tasks)
        length = max(len(task.prompt) for task in self.tasks)
        room = max(1, *(task.budget for task in self.tasks))
        shared, widths = first.shared, pace().widths
        is_cheap = not first.holds_cache and not (
            shared.num_beams or shared.max_kept or shared.kept_bitmask
        )
        least = earlier or Sizes(1, *[_LEAST_PAGED if is_cheap else _LEAST_UNPAGED] * 2)
        most: Any = min(limits.max_length, limits.most_read)
        total = limits.most_padded + 1 - limits.places_for_drafts(shared)
        length = min(round_up(length, least.length), max(most, length), total - room)
        room = min(round_up(room, least.room), max(most, room), total - length)
        slots = next((each for each in widths if each >= max(rows, least.slots)), widths[-1])
        if (sizes := Sizes(slots, length, room)) == earlier:
            return sizes
        if earlier and earlier[1:] == sizes[1:] and earlier.slots not in widths:
            return earlier  # Memory set that number.
        return sizes._replace(slots=max(min(slots, self._fitting(method, limits, sizes)), 1))

    def _fitting(self, method: Method, limits: Limits, sizes: Sizes) -> int:
        """How many requests there is memory for. Tracing also shows any option that cannot run."""
        first = self.tasks[0]
        request, prompts = self.request([first], sizes.room), np.zeros((1, sizes.length), np.int32)
        given = request, prompts, first.places[:1], None
        start: Any = programs.start
        state = start.eval_shape(method, {}, None, None, None, *given, width=None)[0]["started"]
        size, beams = size_in_bytes(state), first.shared.num_beams or 0
        if first.is_paged:
            size -= size_in_bytes(pageable(state.cache))
            size *= _BESIDE_THE_POOL if first.holds_cache else 1
        elif limits.cache_tokens is not None:
            return limits.cache_tokens // (sizes.length + max(beams, 1) * sizes.room)
        return int(agreed(method, min(_ROWS_SHARE * free_memory(method) / size, 2**20)))


def batches(tasks: Sequence[Task], limits: Limits) -> Iterator[Batch]:
    """As few as there can be."""
    kinds, groups = dict[Any, Any](), dict[Any, list[Task]]()
    for task in tasks:
        if (objects := (id(task.shared), id(task.settings))) not in kinds:
            parts = filter(is_on_device, jax.tree.leaves(task.settings, is_leaf=is_on_device))
            kinds[objects] = _kind(task), tuple(id(each.tree) for each in parts)
        # A matcher has one set of EOS ids, and one rule for a space at the start.
        grammar = task.grammar and task.reading and (*task.reading.hidden, not task.reading.after)
        groups.setdefault((kinds[objects], grammar), []).append(task)
    for ((kind, _), grammar), alike in groups.items():
        blank = jax.tree.map(_blank, *{id(x.settings): x.settings for x in alike}.values())
        total = limits.most_padded + 1 - limits.places_for_drafts(alike[0].shared)
        for some in [alike] if total == math.inf else _fitting_together(alike, total):
            yield Batch(some, (kind, grammar), blank)


def _kind(task: Task) -> Any:
    shared, structure = jax.tree.flatten(task.shared)
    values = tuple(np.asarray(leaf).tobytes() for leaf in jax.device_get(shared))
    # Our own lists can be padded to a common length, and a user's arrays cannot.
    fixed = task.settings.inputs, [x for x in task.settings.processors if type(x) not in BUILT_IN]
    leaves, kinds = jax.tree.flatten(task.settings)
    shapes = tuple(leaf.shape for leaf in jax.tree.leaves(fixed))
    return structure, values, kinds, shapes, tuple((x.ndim, x.dtype) for x in leaves)


def _blank(*leaves: np.ndarray) -> np.ndarray:
    shape = [max(sizes) for sizes in zip(*(leaf.shape for leaf in leaves), strict=True)]
    dtype = leaves[0].dtype
    return np.full(shape, -1 if dtype.kind == "i" else 0, dtype)


def _fitting_together(tasks: Sequence[Task], total: int) -> Iterator[list[Task]]:
    """In a cache of a fixed length, the longest prompt and the longest answer must both fit."""
    some, room = list[Task](), 1
    for task in sorted(tasks, key=lambda task: len(task.prompt)):
        if some and len(task.prompt) + max(room, task.budget) > total:
            yield some
            some, room = [], 1
        some.append(task)
        room = max(room, task.budget)
    yield some
