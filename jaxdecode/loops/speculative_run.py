"""Many speculative steps in one program."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxdecode.contract.runner import Runner
from jaxdecode.drafters.interface import Drafter
from jaxdecode.drafters.lookup import PromptLookup
from jaxdecode.loops.repeat import until_done
from jaxdecode.loops.speculative_step import (
    SpeculativeState,
    advance,
    advance_plainly,
    next_drafts,
    next_size,
)
from jaxdecode.reductions import vary_like
from jaxdecode.reductions.xla import control
from jaxdecode.speculative.auto import AutoPolicy, Evidence

# Lookup, or EAGLE's reading of a token, is some 15 launches, or 5% of a small model's pass on a
# GPU. So there "auto" takes up to this many plain steps before it chooses again.
_MOST_PLAIN_STEPS = 16
# Lookup can find a match at any step, so it waits only one step for each so many with no drafts.
_PAUSE_PER_STEP = 4


class _Run(NamedTuple):
    state: SpeculativeState
    steps_left: Int32[Array, ""]

    @property
    def goes_on(self) -> Bool[Array, ""]:
        return (self.steps_left > 0) & ~self.state.done.all()


def run_steps(
    runner: Runner, drafter: Drafter, state: SpeculativeState, steps: Int32[Array, ""]
) -> SpeculativeState:
    """So many steps, or fewer if every row ends.

    A step of `"auto"` has a branch for each size of pass, and a GPU waits for the host at each. So
    plain steps that follow each other get a loop of their own, which is as tight as `generate`'s.
    """
    if not isinstance(state._options.policy, AutoPolicy):
        return until_done(
            lambda state: advance(runner, drafter, state, next_drafts(drafter, state), None),
            state,
            steps,
        )

    def wide_step_or_plain_steps(run: _Run) -> _Run:
        proposal = next_drafts(drafter, run.state)
        is_plain = proposal._size == 0
        state = advance(runner, drafter, run.state, proposal, None, skips_plain=True)
        # A step that was skipped is no evidence.
        rate = jax.tree.map(
            lambda old, new: jnp.where(is_plain, old, new), run.state._rate, state._rate
        )
        run = _Run(
            dataclasses.replace(state, _rate=rate), run.steps_left - (~is_plain).astype(jnp.int32)
        )

        def plain_steps(carry: tuple[_Run, Bool[Array, ""]]) -> tuple[_Run, Bool[Array, ""]]:
            (state, steps_left), _ = carry
            count = jnp.minimum(most, steps_left)
            if type(drafter) is PromptLookup:
                assert isinstance(state._rate, Evidence)
                pause = state._rate.pause.astype(jnp.int32)
                count = jnp.minimum(count, 1 + pause // _PAUSE_PER_STEP)
            run = _Run(
                advance_plainly(runner, drafter, state, proposal, count, most), steps_left - count
            )
            return run, run.goes_on & (next_size(drafter, run.state) == 0)

        start = vary_like((run, is_plain), run)
        return lax.while_loop(lambda carry: carry[1], plain_steps, start)[0]

    most = _MOST_PLAIN_STEPS if control.on_accelerator() else 1
    run = vary_like(_Run(state, steps), state)
    return lax.while_loop(lambda run: run.goes_on, wide_step_or_plain_steps, run).state
