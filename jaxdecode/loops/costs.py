"""Timing speculative steps of each length, for a `ThroughputPolicy`."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from jaxdecode._core.arguments import to_device
from jaxdecode._core.mesh import agreed, program
from jaxdecode._core.pytrees import replace
from jaxdecode.loops.method import Method, Run, take_steps, unshared
from jaxdecode.reductions.xla import control
from jaxdecode.speculative.controller import cost_table

_SECONDS_PER_TIMING, _MOST_STEPS, _ROUNDS = 0.02, 8, 5
_LEAST_EXTRA = 0.02  # Whatever a noisy clock says, a wider step costs this much more at least.
_measured: dict[Any, Float32[np.ndarray, " sizes"]] = {}


def with_measured(method: Method, state: Any, run: Run, rows: int | None) -> Any:
    """The state with the costs of its sizes. Each set of shapes is measured once in a process."""
    leaves, structure = jax.tree.flatten((method, state))
    controller = state._controller
    lengths = [size.depth for size in controller.sizes_for(rows or state.done.size)]
    signature = structure, rows, *((x.shape, x.dtype) for x in map(jax.typeof, leaves))
    if signature not in _measured:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            # Under `jit` nothing runs. Another thread is not under it, and runs on stand-ins.
            with ThreadPoolExecutor(1) as worker:
                costs = worker.submit(_measure_on_stand_ins, method, state, lengths).result()
        else:
            costs = _measure(method, state, lengths, run)
        _measured[signature] = costs
    table = cost_table(dict(zip(lengths, _measured[signature], strict=True)), controller.max_drafts)
    return _with_table(state, to_device(table))


def time_steps(
    method: Method, state: Any, lengths: Sequence[int], run: Run = take_steps
) -> Float[np.ndarray, "rounds lengths"]:
    """The seconds of a step of each length, the first of which is 0, on copies of the state."""

    def timed(length: int, steps: int) -> tuple[float, int]:
        only = cost_table({length: 1}, state._controller.max_drafts)
        table, count = to_device((only, np.int32(steps)))
        copy = jax.block_until_ready(_endless_copy(state, table))
        started = time.perf_counter()
        taken = int(jax.device_get(run(method, copy, count)._output.target_calls).max())
        return time.perf_counter() - started, max(taken, 1)

    # On a GPU a call's first pass takes milliseconds longer than the rest, so it is left out.
    first = int(control.on_accelerator())
    timed(0, steps=0)  # Compiles.
    overhead = min(timed(0, steps=0)[0] for _ in range(_ROUNDS))
    fitting = (1 + first) * _SECONDS_PER_TIMING / timed(0, steps=1)[0]
    steps = int(agreed(state, np.clip(fitting, 1, _MOST_STEPS)))

    def per_step(length: int) -> float:
        before = timed(length, first)[0] if first else overhead
        seconds, taken = timed(length, first + steps)
        return max(seconds - before, 1e-7) / max(taken - first, 1)

    def one_round() -> list[float]:
        # A shared machine's speed drifts. So plain steps are timed on both sides of the narrowest
        # pass, whose cost decides whether to draft at all.
        wider, before = [per_step(length) for length in lengths[:1:-1]], per_step(0)
        narrowest = [per_step(length) for length in lengths[1:2]]
        return [(before + per_step(0)) / 2, *narrowest, *wider[::-1]]

    return np.array([one_round() for _ in range(_ROUNDS)])


def _measure(
    method: Method, state: Any, lengths: Sequence[int], run: Run
) -> Float32[np.ndarray, " sizes"]:
    """The time that a step of each size takes, over that of a plain step."""
    seconds = time_steps(method, state, lengths, run)
    costs = np.median(seconds / seconds[:, :1], axis=0)
    margins = _LEAST_EXTRA * np.arange(len(costs))
    return agreed(state, np.maximum.accumulate(costs - margins) + margins)


def _measure_on_stand_ins(
    method: Method, state: Any, lengths: Sequence[int]
) -> Float32[np.ndarray, " sizes"]:
    def filled(tree: Any, value: int) -> Any:
        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, jax.core.Tracer):
                return leaf
            is_one = value and jnp.issubdtype(leaf.dtype, jnp.floating)
            return (jnp.ones if is_one else jnp.zeros)(leaf.shape, leaf.dtype)

        return jax.tree.map(fill, tree)

    # Weights of 0 cannot overflow, and settings of 1 are valid.
    with jax.transfer_guard("allow"):
        return _measure(filled(method, 0), filled(state, 1), lengths, take_steps)


@program()
def _endless_copy(state: Any, table: Float32[Array, "1 lengths"]) -> Any:
    """A copy whose rows all run on, under these costs. What it writes past its room is dropped."""
    output, request, zeros = state._output, state._request, jnp.zeros_like(state._output.lengths)
    # Once its last draft is accepted, a draft model has two tokens to read before it can draft
    # again. In a batch that happens in nearly every step, so it is part of the cost.
    unread = min(1 + state._controller.catches_up, output.tokens.shape[1])
    output = replace(
        output,
        tokens=output.tokens.at[:, :unread].max(0),
        lengths=jnp.maximum(output.lengths, unread),
        finish_reason=zeros,
        target_calls=zeros,
    )
    request = replace(request, eos=jnp.full_like(request.eos, -1), budget=zeros + 2**30)
    return unshared(_with_table(replace(state, _output=output, _request=request), table))


def _with_table(state: Any, table: Float32[Array, "1 lengths"]) -> Any:
    policy = replace(state._controller.policy, costs=table)
    return replace(state, _controller=replace(state._controller, policy=policy))
