"""The loop of a speculation whose controller weighs costs, and so may pause its drafter.

A GPU waits for the host at each branch, which can take as long as a small model's pass. So steps of
one size share a loop with no branch inside it, for as long as the controller keeps to that size.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.pytrees import replace
from jaxdecode.drafters.interface import spec_of
from jaxdecode.loops.method import until_done
from jaxdecode.reductions import vary_like
from jaxdecode.reductions.xla import control
from jaxdecode.speculative.controller import FEW_ROWS, Size

# Lookup, or EAGLE's reading of a token, is some 15 launches, or 5% of a small model's pass on a
# GPU. So there a pause lasts this many plain steps before the controller chooses again, and as
# many more for each failed try in a row after the second.
_PLAIN_STEPS = 16
# Or it lasts one step for each so many that had no drafts, which is all that a drafter with chances
# waits, since it can find a match at any step.
_PAUSE_PER_STEP = 4
# A pause keeps the hidden states of all its steps, so only a few rows get one this long.
_MOST_PLAIN_STEPS = 64


class _Loop(NamedTuple):
    """A state, a count of steps, and what else a loop over it carries."""

    state: Any
    steps: Int32[Array, ""]
    more: Any = None

    @property
    def done(self) -> Bool[Array, "..."]:
        return self.state.done

    @property
    def goes_on(self) -> Bool[Array, ""]:
        """For a loop that counts its steps down."""
        return (self.steps > 0) & ~self.done.all()


def run(method: Any, state: Any, steps: Int32[Array, ""]) -> Any:
    """`Method.run`, for a `Speculative`."""
    least, most = (_PLAIN_STEPS, _MOST_PLAIN_STEPS) if control.on_accelerator() else (1, 1)
    most = most if state.done.size <= FEW_ROWS else least
    gives_chances = spec_of(method.drafter).gives_chances
    # A tree's pass is run whatever the drafts are, so its size is known before they are made.
    is_foreseen = state._request.tree is not None and state._controller.is_timed
    is_foreseen &= control.on_accelerator() and not gives_chances

    def plain_steps(loop: _Loop) -> _Loop:
        evidence = loop.state._controller.evidence
        shortest = 1 if gives_chances else least * jnp.maximum(evidence.misses - 1, 1)
        count = jnp.maximum(1 + evidence.pause / _PAUSE_PER_STEP, shortest).astype(jnp.int32)
        count = jnp.minimum(count, jnp.minimum(loop.more, loop.steps))
        after = _Loop(_pause(method, loop.state, count, most), loop.steps - count)
        is_paused = after.goes_on & (method.propose(after.state)._length == 0)
        return after._replace(more=jnp.where(is_paused, jnp.int32(most), 0))

    def wide_steps_or_pause(loop: _Loop) -> _Loop:
        loop = (_runs_of_each_size if is_foreseen else _wide_step)(method, loop, most)
        loop = lax.while_loop(lambda loop: loop.more > 0, plain_steps, vary_like(loop, loop.state))
        return loop._replace(more=None)

    start = vary_like(_Loop(state, steps), state)
    return lax.while_loop(lambda loop: loop.goes_on, wide_steps_or_pause, start).state


def _wide_step(method: Any, loop: _Loop, most: int) -> _Loop:
    """A step if it has drafts. `more` is then the most plain steps that should follow."""
    proposal = method.propose(loop.state)
    is_wide = proposal._size > 0
    # The plain step is left to the pause, so that it is compiled only once.
    state = method._verify(loop.state, proposal, bitmask=None, first_size=1)
    # A drafter that was asked and found nothing is asked again after one step.
    more = jnp.where(is_wide, 0, jnp.where(proposal._length > 0, 1, jnp.int32(most)))
    return _Loop(state, loop.steps - is_wide.astype(jnp.int32), more)


def _runs_of_each_size(method: Any, loop: _Loop, most: int) -> _Loop:
    """As `_wide_step`, but it stays with each size while the controller does."""
    before = loop.steps

    def wants(size: Size, loop: _Loop) -> Bool[Array, ""]:
        output = loop.state._output
        length = loop.state._controller.length(output.lengths, ~output.done)
        return loop.goes_on & (length == size.depth)

    def step(size: Size, loop: _Loop) -> _Loop:
        return _Loop(method._step_of_size(size, loop.state), loop.steps - 1)

    for size in loop.state._controller.sizes_for(loop.done.size)[1:]:
        loop = lax.while_loop(functools.partial(wants, size), functools.partial(step, size), loop)
    more = jnp.where(loop.steps < before, 0, jnp.int32(most))
    return loop._replace(more=more)


def _pause(method: Any, state: Any, steps: Int32[Array, ""], most_steps: int) -> Any:
    """Plain steps, of which the drafter hears all at once."""
    plain_pass = jax.jit(lambda state: method._plain_pass(state))  # So that it is traced only once.

    def step(loop: _Loop) -> _Loop:
        after, _, new = plain_pass(loop.state)
        hidden = jax.tree.map(lambda old, new: old.at[:, loop.steps].set(new[:, 0]), loop.more, new)
        return _Loop(after, loop.steps + 1, hidden)

    one = jax.eval_shape(plain_pass, state).hidden
    blank = jax.tree.map(lambda one: jnp.zeros_like(one).repeat(most_steps, axis=1), one)
    after, taken, hidden = until_done(step, _Loop(state, jnp.int32(0), blank), steps)
    evidence = state._controller.evidence.after_plain_steps(taken)
    after = replace(after, _controller=replace(state._controller, evidence=evidence))
    return method._inform(state, after, hidden, width=most_steps)
