"""Setting up `drafts="auto"`: which sizes of pass to compile, and what each costs here."""

import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Float32, Int32

from jaxdecode._core.arguments import to_device
from jaxdecode._core.mesh import program, spans_processes
from jaxdecode._core.pytrees import replace
from jaxdecode.contract.runner import Runner
from jaxdecode.drafters.draft_model import ModelDrafter
from jaxdecode.drafters.interface import AnyTree, Drafter
from jaxdecode.drafters.lookup import PromptLookup
from jaxdecode.loops.speculative_run import run_steps
from jaxdecode.loops.speculative_step import SpeculativeState
from jaxdecode.speculative.auto import AutoPolicy, Size
from jaxdecode.trees.dynamic import DynamicTree

Run: TypeAlias = Callable[[Runner, Drafter, SpeculativeState, Int32[Array, ""]], SpeculativeState]

_SECONDS_PER_TIMING, _MOST_STEPS, _ROUNDS = 0.02, 8, 5
_LEAST_EXTRA = 0.02  # Whatever a noisy clock says, a wider step costs this much more at least.
_measured: dict[Any, Float32[np.ndarray, " sizes"]] = {}


def policy_for(drafter: Drafter, tree: AnyTree | None, spare: int, rows_leave: bool) -> AutoPolicy:
    """A policy with no costs yet, whose passes fit in the model's `spare` places."""
    if tree is None:
        # Only lookup is so often right for so long that 16 tokens pay.
        widths = (2, 4, 8, 16) if isinstance(drafter, PromptLookup) else (2, 4, 8)
        sizes = [Size(nodes, nodes - 1) for nodes in widths]
    elif isinstance(tree, DynamicTree):
        sizes = [Size(2**depth, depth) for depth in range(1, tree.depth)]
        sizes = [size for size in sizes if size.nodes < tree.num_nodes]
        sizes.append(Size(tree.num_nodes, tree.depth))
    else:
        sizes = [Size(nodes, depth) for depth, nodes in enumerate(tree._sizes)][1:]
    sizes = [Size(1, 0), *(size for size in sizes if size.nodes <= spare)]
    return AutoPolicy(
        costs=jnp.ones(len(sizes), jnp.float32),
        forced=jnp.int32(-1),
        sizes=tuple(sizes),
        catches_up=isinstance(drafter, ModelDrafter),
        rows_leave=rows_leave,
    )


take_steps = program(donate="state")(run_steps)


def with_costs(
    runner: Runner, drafter: Drafter, state: SpeculativeState, run: Run = take_steps
) -> SpeculativeState:
    """The state with measured costs, if its policy is `"auto"`. `run` is the loop's program.

    Each set of shapes is measured once in a process, on a copy of the state.
    """
    policy = state._options.policy
    if not isinstance(policy, AutoPolicy):
        return state
    leaves, structure = jax.tree.flatten((runner, drafter, state))
    signature = structure, tuple((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
    if signature not in _measured:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            # Under `jit` nothing runs. Another thread is not under it, and runs on stand-ins.
            with ThreadPoolExecutor(1) as worker:
                costs = worker.submit(_measure_on_stand_ins, runner, drafter, state).result()
        else:
            costs = _measure(runner, drafter, state, run)
        _measured[signature] = costs
    return _with_policy(state, costs=to_device(_measured[signature]))


def _measure_on_stand_ins(
    runner: Runner, drafter: Drafter, state: SpeculativeState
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
        return _measure(filled(runner, 0), filled(drafter, 0), filled(state, 1), take_steps)


def _measure(
    runner: Runner, drafter: Drafter, state: SpeculativeState, run: Run
) -> Float32[np.ndarray, " sizes"]:
    """The time that a step of each size takes, over that of a plain step."""
    assert isinstance(state._options.policy, AutoPolicy)
    count = len(state._options.policy.sizes)

    def timed(size: int, steps: int) -> tuple[float, int]:
        size_on_device, steps_on_device = to_device((np.int32(size), np.int32(steps)))
        copy = jax.block_until_ready(_endless_copy(state, size_on_device))
        started = time.perf_counter()
        calls = run(runner, drafter, copy, steps_on_device)._target.output.target_calls
        taken = int(jax.device_get(calls).max())
        return time.perf_counter() - started, max(taken, 1)

    def agreed(value: Any) -> Any:
        """Processes that share a model must take the same steps, so one clock decides."""
        value = np.asarray(value, np.float32)
        return multihost_utils.broadcast_one_to_all(value) if spans_processes(state) else value

    timed(0, steps=0)  # Compiles.
    overhead = min(timed(0, steps=0)[0] for _ in range(_ROUNDS))
    steps = int(agreed(np.clip(_SECONDS_PER_TIMING / timed(0, steps=1)[0], 1, _MOST_STEPS)))

    def per_step(size: int) -> float:
        seconds, taken = timed(size, steps)
        return max(seconds - overhead, 1e-7) / taken

    def ratios() -> Float32[np.ndarray, " sizes"]:
        # A shared machine's speed drifts, so each round has plain steps of its own. They are next
        # to the narrowest pass, whose cost decides whether to draft at all.
        *wider, before = (per_step(size) for size in [*range(count - 1, 1, -1), 0])
        narrowest, after = per_step(min(1, count - 1)), per_step(0)
        return np.array([narrowest, *wider[::-1]])[: count - 1] / ((before + after) / 2)

    costs = np.r_[1, np.median([ratios() for _ in range(_ROUNDS)], axis=0)]
    margins = _LEAST_EXTRA * np.arange(count)
    return agreed(np.maximum.accumulate(costs - margins) + margins)


@program()
def _endless_copy(state: SpeculativeState, size: Int32[Array, ""]) -> SpeculativeState:
    """A copy whose rows all run on, at one size. What it writes past its room is dropped."""
    target = state._target
    output, request, zeros = target.output, target._request, jnp.zeros_like(target.output.lengths)
    # Once its last draft is accepted, a draft model has two tokens to read before it can draft
    # again. In a batch that happens in nearly every step, so it is part of the cost.
    assert isinstance(state._options.policy, AutoPolicy)
    unread = min(1 + state._options.policy.catches_up, output.tokens.shape[1])
    output = dataclasses.replace(
        output,
        tokens=output.tokens.at[:, :unread].max(0),
        lengths=jnp.maximum(output.lengths, unread),
        finish_reason=zeros,
        target_calls=zeros,
    )
    request = dataclasses.replace(request, eos=jnp.full_like(request.eos, -1), budget=zeros + 2**30)
    target = dataclasses.replace(target, output=output, _request=request)
    return jax.tree.map(jnp.copy, _with_policy(replace(state, _target=target), forced=size))


def _with_policy(state: SpeculativeState, **fields: Any) -> SpeculativeState:
    options = replace(state._options, policy=replace(state._options.policy, **fields))
    return replace(state, _options=options)
