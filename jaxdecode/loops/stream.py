"""Tokens as they come, at the speed of the compiled loop.

A call to the device costs the host about as much as a small model's pass. So each call takes as
many steps as fit in a moment, and a thread makes the next call while the caller reads.
"""

import dataclasses
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_count, to_device
from jaxdecode._core.memory import compile_if_it_fits
from jaxdecode._core.mesh import program, spans_processes
from jaxdecode._core.prompts import Prompts
from jaxdecode.contract.door import as_runner, own_eos
from jaxdecode.contract.protocols import Model
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.drafters.interface import Drafter, tree_of
from jaxdecode.loops import auto_drafts, generate, speculative_generate
from jaxdecode.loops import output as outputs
from jaxdecode.loops.output import Generation
from jaxdecode.loops.repeat import until_done
from jaxdecode.loops.request import Request
from jaxdecode.loops.speculative_run import run_steps
from jaxdecode.loops.target_pass import Options
from jaxdecode.processors.pipeline import as_bitmask
from jaxdecode.processors.processor import Processors
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.speculative.chain import Method

_SECONDS_PER_CALL = 0.03  # Two frames of a screen, so the text still seems to flow.
_MOST_STEPS, _STEPS_ACROSS_PROCESSES = 32, 4


@dataclasses.dataclass(frozen=True)
class StreamInfo:
    """What has been added since the last info, in NumPy arrays.

    Attributes:
      tokens: each row's new tokens, padded with -1.
      logprobs: their log-probabilities, and 0 at padding.
      finish_reason: each row's `FinishReason`.
      target_calls: the model's passes so far, as in `Generation`.
    """

    tokens: Int32[np.ndarray, "batch new"]
    logprobs: Float32[np.ndarray, "batch new"]
    finish_reason: Int32[np.ndarray, " batch"]
    target_calls: Int32[np.ndarray, " batch"]

    @property
    def done(self) -> Bool[np.ndarray, " batch"]:
        """Whether each row has stopped."""
        return self.finish_reason.astype(bool)  # `RUNNING` is 0.


class Matcher(Protocol):
    """What `jd.text.GrammarMatcher` does."""

    def bitmask(self, proposal: Any = None) -> Any: ...

    def advance(self, info: Any) -> None: ...


def stream(
    key: PRNGKeyArray,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    eos: Any = None,
    budget: Any = None,
    processors: Processors = (),
    filtered_logprobs: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    inputs: Any = None,
    drafter: Drafter | None = None,
    drafts: speculative_generate.Drafts = None,
    method: Method = "block",
    threshold: Any = None,
    matcher: Matcher | None = None,
    steps: int | None = None,
) -> Iterator[StreamInfo]:
    """Yields the tokens of `generate`, or with a drafter of `speculative_generate`, as they come.

    The device works on the next tokens while the caller reads. Leaving the loop stops it.

    Args:
      key: as in those loops, and so are all the arguments that are not listed here.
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
    request = Request.of(
        key,
        params,
        eos=own_eos(model, eos),
        budget=budget,
        processors=processors,
        max_new_tokens=max_new_tokens,
        filtered_logprobs=filtered_logprobs,
        vocab_size=vocab_size,
        implementation=implementation,
    )
    if steps is not None and check_count("steps", steps, 1) > 1 and matcher is not None:
        raise ValueError("A matcher masks one step at a time. Leave out steps=.")
    if drafter is not None:
        runner, drafter = speculative_generate.as_models(model, drafter)
        options = speculative_generate.as_options(drafter, drafts, method, threshold)
    elif drafts is None and threshold is None and method == "block":
        runner, options = as_runner(model), None
    else:
        raise ValueError("drafts, method and threshold are for speculation. Pass drafter= too.")
    run = _Run(runner, drafter, matcher, steps)
    return _one_ahead(run, run.start(request.prefill(prompts, inputs), request, options))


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

    def __init__(
        self, runner: Runner, drafter: Drafter | None, matcher: Matcher | None, steps: int | None
    ) -> None:
        self._runner, self._drafter, self._matcher = runner, drafter, matcher
        self._is_adaptive, self._steps = steps is None and matcher is None, steps or 1
        self._most_steps = max(self._steps, _MOST_STEPS)

    def start(self, prefill: Prefill, request: Request, options: Options | None) -> StreamInfo:
        """Reads the prompts and compiles the rest, here, where the caller's JAX settings hold."""
        first = {"prefill": prefill, "request": request, "options": options}
        first["bitmask"] = as_bitmask(self._matcher and self._matcher.bitmask())  # type: ignore[assignment]
        start = compile_if_it_fits(_start, self._runner, self._drafter, **first)
        self._state, packed = start(self._runner, self._drafter, **first)
        if self._is_adaptive and spans_processes(packed):  # Their clocks would disagree.
            self._is_adaptive, self._steps = False, _STEPS_ACROSS_PROCESSES
        if self._matcher and self._drafter:
            self._state = auto_drafts.with_costs(self._runner, self._drafter, self._state)
            self._propose = compile_if_it_fits(_propose, self._drafter, self._state)
        info = self._received(packed)
        self._state_shardings = jax.tree.map(lambda leaf: leaf.sharding, self._state)
        self._advance = compile_if_it_fits(
            _advance,
            self._runner,
            self._drafter,
            self._state,
            **self._next,
            most_steps=self._most_steps,
        )
        if self._drafter and not self._matcher:
            self._state = auto_drafts.with_costs(
                self._runner, self._drafter, self._state, run=self._take_steps
            )
        return info

    def _take_steps(self, runner: Runner, drafter: Drafter, state: Any, steps: Array) -> Any:
        return self._call(state, steps=steps)[0]

    def _call(self, state: Any, **changes: Any) -> tuple[Any, Int32[Array, "batch columns"]]:
        if len(state.done.devices()) > 1:
            # The compiler may hand a state back in another layout than the program takes it in.
            state = jax.device_put(state, self._state_shardings)
        return self._advance(self._runner, self._drafter, state, **self._next | changes)

    def advance(self) -> StreamInfo:
        """Takes the next steps, and waits for them."""
        started = time.perf_counter()
        self._state, packed = self._call(self._state)
        packed.block_until_ready()
        if self._is_adaptive:
            fitting = self._steps * _SECONDS_PER_CALL / (time.perf_counter() - started)
            self._steps = int(np.clip(fitting, 1, self._most_steps))
        return self._received(packed)

    def _received(self, packed: Int32[Array, "batch columns"]) -> StreamInfo:
        """Unpacks a call's result, and prepares the arguments of the next call."""
        table = jax.device_get(packed)
        tokens, bits = np.split(table[:, 2:], 2, axis=1)
        new = (tokens >= 0).sum(1).max()
        info = StreamInfo(
            tokens=tokens[:, :new],
            logprobs=bits.view(np.float32)[:, :new],
            finish_reason=table[:, 0],
            target_calls=table[:, 1],
        )
        proposal, bitmask = None, None
        if self._matcher:
            self._matcher.advance(dataclasses.replace(info, tokens=tokens))
            proposal = self._propose(self._drafter, self._state) if self._drafter else None
            bitmask = as_bitmask(self._matcher.bitmask(jax.device_get(_drafts_of(proposal))))
        steps = to_device(np.int32(self._steps))
        self._next = {"steps": steps, "proposal": proposal, "bitmask": bitmask}
        return info


def _drafts_of(proposal: Any) -> Any:
    """A proposal without the drafter's logits and state, which the host has no use for."""
    return proposal and dataclasses.replace(proposal, _logits=None, _drafter=None)


@program()
def _start(
    runner: Runner,
    drafter: Drafter | None,
    prefill: Prefill,
    request: Request,
    options: Options | None,
    bitmask: Any,
) -> tuple[Any, Int32[Array, "batch columns"]]:
    state: Any
    if drafter is None or options is None:
        state, _ = generate.start(runner, prefill, request, bitmask)
    else:
        tree = tree_of(drafter)
        state, _ = speculative_generate.start(
            runner, drafter, prefill, request, options, tree, bitmask
        )
    # Copies, since the state is donated, and `jit` can hand back the caller's own arrays.
    state = jax.tree.map(jnp.copy, state)
    return state, _pack(state.output, jnp.zeros_like(state.output.lengths), width=1)


@program()
def _propose(drafter: Drafter, state: Any) -> Any:
    return jax.tree.map(jnp.copy, speculative_generate.next_drafts(drafter, state))


@program("most_steps", donate="state")
def _advance(
    runner: Runner,
    drafter: Drafter | None,
    state: Any,
    *,
    steps: Int32[Array, ""],
    proposal: Any,
    bitmask: Any,
    most_steps: int,
) -> tuple[Any, Int32[Array, "batch columns"]]:
    def step(state: Any) -> Any:
        if drafter is None:
            return generate.step(runner, state, bitmask)[0]
        return speculative_generate.step(runner, drafter, state, proposal, bitmask)[0]

    if bitmask is not None:
        after = step(state)
    elif drafter is None:
        after = until_done(step, state, steps)
    else:
        after = run_steps(runner, drafter, state, steps)
    per_step = 1 if drafter is None else state.output.drafted.shape[1] + 1
    return after, _pack(after.output, state.output.lengths, width=most_steps * per_step)


def _pack(
    output: Generation, old_lengths: Int32[Array, " batch"], width: int
) -> Int32[Array, "batch columns"]:
    """All that the host needs as one array, since each transfer has a cost of its own."""
    tokens, logprobs = outputs.since(output, old_lengths, width)
    counters = jnp.stack([output.finish_reason, output.target_calls], axis=1)
    return jnp.concatenate([counters, tokens, logprobs.view(jnp.int32)], axis=1)
