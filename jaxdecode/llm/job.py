"""One call of `LLM` from its prompts to its events, and what it leaves for the next."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxdecode._core.stopping import FinishReason
from jaxdecode.llm import programs
from jaxdecode.llm.batches import Batch, Sizes, batches, pace
from jaxdecode.llm.device import Device
from jaxdecode.llm.engine import Engine
from jaxdecode.llm.pages import Allocator
from jaxdecode.llm.requests import Answer, Event, Request
from jaxdecode.llm.scheduler import Scheduler
from jaxdecode.llm.tasks import Call, Task
from jaxdecode.loops.beams import BeamSearch
from jaxdecode.slots.versions import UNKNOWN, version_of

_FEWEST_TEXTS = 4  # The pool has room for so many, so that a lone chat keeps its earlier turns.


class Cache(NamedTuple):
    """The pool, saved states and taps, who holds what, and the version of the weights."""

    arrays: dict[str, Any]
    pages: Allocator
    version: int


@dataclasses.dataclass
class Kept:
    """What outlasts a job.

    Attributes:
      cache: a job takes it while it runs. So one that fails leaves none, and two never share one.
      sizes: those that each kind of batch was compiled for.
      evidence: how each kind's drafts have fared.
      pool_tokens: the most that the pool may hold. It is measured once, since it is compiled in.
    """

    cache: Cache | None = None
    sizes: dict[Any, Sizes] = dataclasses.field(default_factory=dict)
    evidence: dict[Any, Any] = dataclasses.field(default_factory=dict)
    pool_tokens: int | None = None


class Job:
    """Checks every request as it is made, and runs them as its events are read."""

    def __init__(self, call: Call, prompts: Sequence[Any], kept: Kept, streams: bool) -> None:
        self._call, self._limits, self._kept, self._streams = call, call.limits, kept, streams
        self._version = version_of(call.limits.method.runner).number
        self._own_options = [each.options if isinstance(each, Request) else {} for each in prompts]
        if not any("inputs" in options for options in self._own_options):
            call.check_model()
        self._tasks, self._refused = list[Task](), list[Event]()
        for index, prompt in enumerate(prompts):
            try:
                self._tasks.append(call.task(index, prompt))
            except (TypeError, ValueError) as error:
                self._refused += self._refusals(index, call.samples(prompt), error)

    def events(self) -> Iterator[Event]:
        """The refusals, and then each batch's events."""
        yield from self._refused
        for batch in batches(self._tasks, self._limits):
            method = self._limits.method
            method = BeamSearch(method.runner) if batch.tasks[0].shared.num_beams else method
            try:
                sizes = batch.sizes(method, self._limits, self._kept.sizes.get(batch.kind))
            except (TypeError, ValueError) as error:
                if not all(self._own_options[task.index] for task in batch.tasks):
                    raise  # It is the call's own options that cannot run.
                for task in batch.tasks:
                    yield from self._refusals(task.index, task.samples, error)
                continue
            is_first = sizes != self._kept.sizes.get(batch.kind)
            device = Device(method, is_first, is_tuned=not self._call.is_one_job)
            with contextlib.closing(device):
                if batch.tasks[0].is_paged:
                    yield from self._paged(device, batch, sizes)
                else:
                    yield from self._run(device, batch, sizes, pages=None)
            self._kept.sizes[batch.kind] = sizes

    def _run(
        self, device: Device, batch: Batch, sizes: Sizes, pages: Allocator | None
    ) -> Iterator[Event]:
        engine = Engine(device, batch, sizes, self._kept.evidence.get(batch.kind))
        yield from Scheduler(engine, pages, self._streams).run()
        self._kept.evidence[batch.kind] = engine.evidence()

    def _paged(self, device: Device, batch: Batch, sizes: Sizes) -> Iterator[Event]:
        pages = self._take_cache(device)
        tokens = max(sizes.slots, _FEWEST_TEXTS) * (sizes.length + sizes.room)
        self._kept.pool_tokens = self._limits.pool_tokens
        tokens = self._limits.cache_tokens or min(tokens, self._limits.pool_tokens)
        if (count := -(-tokens // pages.size)) > pages.count:
            states = min(count, self._limits.saved_states)
            device.call(programs.grow, {"pages": count, "page": pages.size, "states": states})
            pages.grow(count)
            pages.states.grow(states)
        try:
            yield from self._run(device, batch, sizes, pages)
        except GeneratorExit:  # At an event, every page that is known has been written.
            self._keep_cache(device, pages)
            raise
        self._keep_cache(device, pages)

    def _take_cache(self, device: Device) -> Allocator:
        cache, self._kept.cache = self._kept.cache, None
        if cache is None or cache.version != self._version or self._version == UNKNOWN:
            return Allocator(pace().page)
        device.arrays |= cache.arrays
        return cache.pages

    def _keep_cache(self, device: Device, pages: Allocator) -> None:
        device.wait()
        arrays = {name: device.arrays[name] for name in ("pool", "saved", "taps")}
        self._kept.cache = Cache(arrays, pages, self._version)

    def _refusals(self, index: int, samples: int | None, error: Exception) -> list[Event]:
        text = None if self._call.tokenizer is None else ""
        answer = Answer(text, [], [], FinishReason.INVALID, error=str(error))
        numbers = [None] if samples is None else range(samples)
        return [Event(index, sample, [], text, answer=answer) for sample in numbers]
