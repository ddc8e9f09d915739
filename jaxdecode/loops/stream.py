"""Tokens as they come, at the speed of the compiled loop.

A call to the device costs the host about as much as a small model's pass. So each call takes as
many steps as fit in a moment, and a thread makes the next call while the caller reads.
"""

import dataclasses
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, Unpack

import jax
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_count, to_device
from jaxdecode._core.memory import compile_if_it_fits
from jaxdecode._core.mesh import program, spans_processes
from jaxdecode._core.prompts import Prompts
from jaxdecode._core.pytrees import replace
from jaxdecode.beam.params import BeamParams
from jaxdecode.contract.protocols import Model
from jaxdecode.contract.runner import Prefill
from jaxdecode.drafters.interface import Drafter
from jaxdecode.loops.generate import choose_method
from jaxdecode.loops.method import Method, unshared
from jaxdecode.loops.options import LoopRequest, Options
from jaxdecode.loops.output import PADDING
from jaxdecode.processors.pipeline import as_bitmask
from jaxdecode.sampling.params import SamplingParams

_SECONDS_PER_CALL = 0.03  # Two frames of a screen, so the text still seems to flow.
_MOST_STEPS, _STEPS_ACROSS_PROCESSES = 32, 4


@dataclasses.dataclass(frozen=True)
class StreamInfo:
    """What has been added since the last info, in NumPy arrays.

    With `num_samples`, or for a search's hypotheses, each array has a further axis after the batch.

    Attributes:
      tokens: each row's new tokens, padded with -1.
      logprobs: their log-probabilities, and 0 at padding.
      finish_reason: each row's `FinishReason`.
      target_calls: the model's passes so far, as in `Generation`.
      scores: in a search, each hypothesis's score once its request has ended, and until then -inf.
      top_tokens: for the new tokens, as in `Generation`, and so are the fields after it.
    """

    tokens: Int32[np.ndarray, "batch new"]
    logprobs: Float32[np.ndarray, "batch new"]
    finish_reason: Int32[np.ndarray, " batch"]
    target_calls: Int32[np.ndarray, " batch"]
    scores: Float32[np.ndarray, "batch beams"] | None = None
    top_tokens: Int32[np.ndarray, "batch new top_n"] | None = None
    top_values: Float32[np.ndarray, "batch new top_n"] | None = None
    kept: Int32[np.ndarray, "batch new max_kept"] | None = None
    overflow: Bool[np.ndarray, "batch new"] | None = None
    kept_bitmask: Int32[np.ndarray, "batch new words"] | None = None

    @property
    def done(self) -> Bool[np.ndarray, " batch"]:
        """Whether each row has stopped."""
        return self.finish_reason.astype(bool)  # `RUNNING` is 0.


class Matcher(Protocol):
    """What `jd.text.GrammarMatcher` does."""

    def bitmask(self, proposal: Any = None) -> Any: ...

    def advance(self, info: Any) -> None: ...


def stream(
    key: PRNGKeyArray | None,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | BeamParams | None = None,
    *,
    max_new_tokens: int,
    drafter: Drafter | None = None,
    num_beams: int | None = None,
    matcher: Matcher | None = None,
    steps: int | None = None,
    **options: Unpack[Options],
) -> Iterator[StreamInfo]:
    """Yields the tokens of `generate`, or with a drafter of `speculative_generate`, as they come.

    The device works on the next tokens while the caller reads. Leaving the loop stops it.

    Args:
      key: as in those loops, and so are all the arguments that are not listed here.
      num_beams: searches, with no key. A request's hypotheses all come when it ends.
      matcher: a `jd.text.GrammarMatcher` for these rows. The host then masks every step.
      steps: how many steps each info covers. By default it is as many as take about 30 ms.

    Raises:
      MemoryError: if the compiled programs would not fit on the device.

    Example:
      >>> model = jd.from_step(lambda _, token, place, cache: (100 * jnp.eye(9)[token + 1], cache))
      >>> for info in jd.stream(jax.random.key(0), model, [[0]], max_new_tokens=4, steps=2):
      ...     print(info.tokens, info.done)
      [[1]] [False]
      [[2 3]] [False]
      [[4]] [ True]
    """
    request = LoopRequest.of(key, model, params, max_new_tokens, options, drafter, num_beams)
    if steps is not None and check_count("steps", steps, 1) > 1 and matcher is not None:
        raise ValueError("A matcher masks one step at a time. Leave out steps=.")
    run = _Run(choose_method(model, drafter, has_beams=num_beams is not None), matcher, steps)
    return _one_ahead(run, run.start(request, request.prefill(prompts)))


def _one_ahead(run: "_Run", info: StreamInfo) -> Iterator[StreamInfo]:
    # On a GPU a call with a loop in it blocks its thread, so asynchronous dispatch is not enough.
    with ThreadPoolExecutor(1, thread_name_prefix="jaxdecode") as worker:
        while not info.done.all():
            following = worker.submit(run.advance)
            yield info
            info = following.result()
    yield info


class _Run:
    """A generation's state on the device, and the compiled programs that advance it."""

    def __init__(self, method: Method, matcher: Matcher | None, steps: int | None) -> None:
        self._method, self._matcher = method, matcher
        self._is_adaptive, self._steps = steps is None and matcher is None, steps or 1
        self._most_steps = _MOST_STEPS if self._is_adaptive else self._steps

    def start(self, request: LoopRequest, prefill: Prefill) -> StreamInfo:
        """Reads the prompts and compiles the rest, here, where the caller's JAX settings hold."""
        method, matcher = self._method, self._matcher
        first = method, request, prefill, as_bitmask(matcher and matcher.bitmask())
        self._state, *results = compile_if_it_fits(_start, *first)(*first)
        if self._is_adaptive and spans_processes(results):  # Their clocks would disagree.
            self._is_adaptive, self._steps = False, _STEPS_ACROSS_PROCESSES
        if matcher:
            self._state = method.with_costs(self._state)
            self._propose = compile_if_it_fits(_propose, method, self._state)
        info = self._received(*results)
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self._state)
        self._advance = compile_if_it_fits(
            _advance, method, self._state, **self._next, most_steps=self._most_steps
        )
        # The program that is timed is the one that will run.
        self._state = method.with_costs(self._state, lambda _, *given: self._call(*given)[0])
        return info

    def advance(self) -> StreamInfo:
        """Takes the next steps, and waits for them."""
        started = time.perf_counter()
        self._state, news, info = self._call(self._state, self._next["steps"])
        news["tokens"].block_until_ready()
        if self._is_adaptive:
            fitting = self._steps * _SECONDS_PER_CALL / (time.perf_counter() - started)
            self._steps = int(np.clip(fitting, 1, self._most_steps))
        return self._received(news, info)

    def _call(self, state: Any, steps: Int32[Array, ""]) -> tuple[Any, Any, Any]:
        if len(state._request.eos.devices()) > 1:
            # The compiler may hand a state back in another layout than the program takes it in.
            state = jax.device_put(state, self._shardings)
        return self._advance(self._method, state, **self._next | {"steps": steps})

    def _received(self, news: dict[str, Any], info: Any) -> StreamInfo:
        """Fetches a call's results, and prepares the arguments of the next call."""
        (news, info), proposal, bitmask = jax.device_get((news, info)), None, None
        if self._matcher:
            self._matcher.advance(info)
            proposal = self._propose(self._method, self._state)
            # The host has no use for the drafter's logits and state.
            drafts = proposal and replace(proposal, _logits=None, _drafter=None)
            bitmask = as_bitmask(self._matcher.bitmask(jax.device_get(drafts)))
        steps = to_device(np.int32(self._steps))
        self._next = {"steps": steps, "proposal": proposal, "bitmask": bitmask}
        new = (
            *[slice(None)] * news["finish_reason"].ndim,
            slice((news["tokens"] >= 0).sum(-1).max()),
        )
        return StreamInfo(**{name: x[new] if name in PADDING else x for name, x in news.items()})


@program()
def _start(method: Method, request: LoopRequest, prefill: Prefill, bitmask: Any) -> tuple[Any, ...]:
    state, info = method.init(request, prefill, bitmask)
    return unshared(state), state._news(None, steps=1), None if bitmask is None else unshared(info)


@program()
def _propose(method: Method, state: Any) -> Any:
    return unshared(method.propose(state))


@program("most_steps", donate="state")
def _advance(
    method: Method, state: Any, *, steps: Array, proposal: Any, bitmask: Any, most_steps: int
) -> tuple[Any, ...]:
    """The state, the fields of a `StreamInfo`, and for a matcher the info of the one step."""
    if bitmask is None:
        after, info = method.run(state, steps), None
    else:
        after, info = method.step(state, bitmask, proposal)
    return after, after._news(state, most_steps), info
