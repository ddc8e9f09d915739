"""Measuring what a speculative step costs."""

import dataclasses
import timeit
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxdecode._core.arguments import check_count, to_device
from jaxdecode._core.keys import any_key
from jaxdecode._core.mesh import program
from jaxdecode._core.prompts import Prompts
from jaxdecode.contract.runner import Runner
from jaxdecode.drafters.interface import Drafter
from jaxdecode.loops.speculative_generate import Target, as_models, speculative_init
from jaxdecode.loops.speculative_step import SpeculativeState, advance, propose
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.speculative.policies import ThroughputPolicy

_STEPS, _RUNS = 4, 3


def measure_step_costs(
    model: Target,
    drafter: Drafter,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_drafts: int = 4,
    inputs: Any = None,
) -> Float[np.ndarray, " max_drafts+1"]:
    """The seconds that a step takes with 0, 1, ... drafts, for a `ThroughputPolicy`.

    It compiles and times real steps, so it cannot run under `jit`. Give it prompts of the number
    and length that you will run.
    """
    room = 1 + _STEPS * (check_count("max_drafts", max_drafts, 1) + 1)
    state, _ = speculative_init(
        any_key(),
        model,
        drafter,
        prompts,
        params,
        max_new_tokens=room,
        drafts=max_drafts,
        eos=[],
        inputs=inputs,
    )
    # A policy's step can be plain or wide, and here a wide one is wide even if it has no drafts.
    options = dataclasses.replace(
        state._options, policy=ThroughputPolicy(np.ones(max_drafts + 1)), always_verify=True
    )
    state = dataclasses.replace(state, _options=options)
    runner, drafter = as_models(model, drafter)
    _take_steps(runner, drafter, state, to_device(np.int32(0)))  # Compiles.

    def seconds(length: int) -> float:
        count = to_device(np.int32(length))

        def run() -> Any:
            return jax.block_until_ready(_take_steps(runner, drafter, state, count))

        return min(timeit.repeat(run, number=1, repeat=_RUNS)) / _STEPS

    return np.array([seconds(length) for length in range(max_drafts + 1)])


@program()
def _take_steps(
    runner: Runner, drafter: Drafter, state: SpeculativeState, length: Int32[Array, ""]
) -> SpeculativeState:
    def step(_: int, state: SpeculativeState) -> SpeculativeState:
        return advance(runner, drafter, state, propose(drafter, state, length), None)

    return lax.fori_loop(0, _STEPS, step, state)
