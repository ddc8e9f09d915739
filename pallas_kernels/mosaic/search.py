"""The exact threshold of a row: the highest level at or above which lies enough.

The summary gives a level that is surely low enough. The tokens that reach it go into a pool in
shared memory, where bisection is cheap. If they are too many, bisection first sweeps their blocks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.mosaic import primitives, team
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.primitives import Layout
from pallas_kernels.mosaic.row import POOL, SWEEP_BLOCKS, Row, per_thread
from pallas_kernels.mosaic.summary import BLOCK

Count: TypeAlias = Int32[Array, ""]
Level: TypeAlias = Int32[Array, ""]
Flag: TypeAlias = Bool[Array, ""]
Mass: TypeAlias = Float32[Array, ""]

_SUMMARY_STEPS = 12
_SPARE_BLOCKS = 12
# The usual k of 50 and its ties, in one turn.
_COLLECT_BLOCKS = 64
# With no more blocks than this in play, their candidates nearly always fit the pool.
_HOPEFUL_BLOCKS, _HOPEFUL_FOR_COUNTS = 128, 768


class Weights(NamedTuple):
    """What a search needs to measure mass.

    Attributes:
      of: the weights of some scores.
      blocks: each block's mass.
    """

    of: Callable[[Float32[Array, "..."]], Float32[Array, "..."]]
    blocks: Float32[Array, " blocks"]

    def sure(self, top: Float32[Array, " blocks"], score: Mass) -> Float32[Array, " blocks"]:
        """The least mass that a block with a higher top holds above `score`.

        That is its best token, and all that the other tokens could not hold below `score`.
        """
        return jnp.maximum(self.of(top), self.blocks - (BLOCK - 1) * self.of(score))


class Tally(NamedTuple):
    """How many tokens, and of what mass."""

    count: Count  # type: ignore[assignment]
    mass: Mass

    def reaches(self, goal: "Tally") -> Flag:
        """Whether either measure is enough."""
        return (self.count >= goal.count) | (self.mass >= goal.mass)

    def plus(self, other: "Tally") -> "Tally":
        """The tally of both."""
        return Tally(self.count + other.count, self.mass + other.mass)


class Span(NamedTuple):
    """The levels from `low` to `last`, among which is the threshold.

    Attributes:
      reaching: at least the number of tokens at `low` or above.
      above: the tokens above `last`.
    """

    low: Level
    last: Level
    reaching: Count
    above: Tally

    @property
    def inside(self) -> Count:
        """At least the number of tokens in the span."""
        return self.reaching - self.above.count


class Pool(NamedTuple):
    """The pool holds the tokens of an earlier, wider span, if `size` did not overflow it."""

    size: Count
    above: Tally

    @classmethod
    def unfilled(cls) -> "Pool":
        """A pool that holds nothing of use."""
        return cls(jnp.int32(POOL + 1), _nothing())

    @property
    def is_complete(self) -> Flag:
        """Whether it holds every token from that span's low level up."""
        return (self.size <= POOL) & (self.above.count == 0)


def search(
    row: Row, weights: Weights | None, low: Level, peak: Level, goal: Tally, pool: Pool
) -> tuple[Span, Pool]:
    """The highest level from `low` up whose tokens and those above reach `goal`, or else `low`.

    That level is the returned span's `low`. A complete pool from an earlier search is reused.
    """
    span = Span(low, peak, pool.size, _nothing())
    # Pallas lowers the false branch of a `cond` twice, so kernels keep that one small.
    span, pool = lax.cond(
        ~pool.is_complete, lambda: _fill_pool(row, weights, span, goal), lambda: (span, pool)
    )

    def is_settled(span: Span, _: Count) -> Flag:
        return (span.inside <= 1) | ((span.reaching == goal.count) & (goal.mass == jnp.inf))

    def tally(level: Level) -> Tally:
        return tally_pool(row, weights, pool, level)

    return _narrow(row.order, span, tally, goal, is_settled), pool


def tally_blocks(row: Row, weights: Weights | None, level: Level) -> Tally:
    """The tokens at `level` or above, from the blocks that hold any."""
    listed = row.list_blocks(level)
    return _total(row.sweep(listed, _counter(row.order, weights, level), _no_partials()), weights)


def tally_pool(row: Row, weights: Weights | None, pool: Pool, level: Level) -> Tally:
    """The tokens at `level` or above, for a level within the pool's span."""
    partials = row.scan_pool(pool.size, _counter(row.order, weights, level), _no_partials(), run=2)
    return _total(partials, weights).plus(pool.above)


def collect(row: Row, low: Level, last: Level) -> Count:
    """Fills the pool with the tokens from `low` to `last`, and counts them."""

    def visit(size: Count, scores: Array, tokens: Array, layout: Layout) -> Count:
        levels = row.order.level(scores)
        return row.add_to_pool(size, (levels >= low) & (levels <= last), scores, tokens, layout)

    return row.sweep(
        row.list_blocks(low), visit, jnp.int32(0), min(SWEEP_BLOCKS, _COLLECT_BLOCKS // team.size())
    )


def _fill_pool(row: Row, weights: Weights | None, span: Span, goal: Tally) -> tuple[Span, Pool]:
    """Narrows the span until the pool holds it, or it is one level of many tied tokens."""
    bound = _summary_bound(row, weights, span, goal)

    def overflowed(state: tuple[Span, Count, Count]) -> Flag:
        span, size, turns = state
        return (turns == 0) | ((size > POOL) & (span.low < span.last))

    def narrow_and_collect(state: tuple[Span, Count, Count]) -> tuple[Span, Count, Count]:
        span = _narrow(
            row.order,
            state[0],
            lambda level: tally_blocks(row, weights, level),
            goal,
            lambda span, _: span.inside <= POOL,
        )
        size = collect(row, span.low, span.last)
        return span._replace(reaching=span.above.count + size), size, state[2] + 1

    # A hopeful first turn narrows nothing. If it overflows, the second turn knows the true count.
    hopeful = bound.reaching <= jnp.where(
        goal.mass == jnp.inf, _HOPEFUL_FOR_COUNTS, _HOPEFUL_BLOCKS
    )
    span = span._replace(low=bound.low, reaching=jnp.where(hopeful, 0, row.vocab))
    zero = jnp.int32(0)
    span, size, _ = lax.while_loop(overflowed, narrow_and_collect, (span, zero, zero))
    return span, Pool(size, span.above)


def _summary_bound(row: Row, weights: Weights | None, span: Span, goal: Tally) -> Span:
    """From the summary alone, a `low` not above the threshold, and the blocks `reaching` it."""
    levels = row.order.level(row.top)

    def at_least(level: Level) -> Tally:
        count = team.total((levels >= level).astype(jnp.int32))
        if weights is None:
            return Tally(count, jnp.float32(0))
        sure = jnp.where(levels >= level, weights.sure(row.top, row.order.score(level)), 0.0)
        return Tally(count, team.total(sure) * 0.9999)  # Stay a bound, in spite of rounding.

    def is_close(span: Span, step: Count) -> Flag:
        few_blocks = (span.reaching - _SPARE_BLOCKS <= goal.count) & (goal.mass == jnp.inf)
        return few_blocks | (span.reaching <= _SPARE_BLOCKS) | (step >= _SUMMARY_STEPS)

    unknown = span._replace(reaching=jnp.int32(row.vocab + _SPARE_BLOCKS))
    return _narrow(row.order, unknown, at_least, goal, is_close)


def _narrow(
    order: Order,
    span: Span,
    tally: Callable[[Level], Tally],
    goal: Tally,
    is_settled: Callable[[Span, Count], Flag],
) -> Span:
    """Bisects. Each step shrinks the span, and one level is left after at most 44."""

    def unfinished(state: tuple[Span, Count]) -> Flag:
        return (state[0].low < state[0].last) & ~is_settled(*state)

    def bisect(state: tuple[Span, Count]) -> tuple[Span, Count]:
        span, step = state
        pivot = order.pivot(span.low, span.last, step)
        found = tally(pivot)
        raised = span._replace(low=pivot, reaching=found.count)
        lowered = span._replace(last=pivot - 1, above=found)
        enough = found.reaches(goal)
        return jax.tree.map(lambda a, b: jnp.where(enough, a, b), raised, lowered), step + 1

    return lax.while_loop(unfinished, bisect, (span, jnp.int32(0)))[0]


def _counter(order: Order, weights: Weights | None, level: Level) -> Callable[..., Any]:
    def visit(partials: Tally, scores: Array, _: Array, layout: Layout) -> Tally:
        chosen = order.reaches(scores, level)
        count = partials.count + primitives.thread_sum(chosen.astype(jnp.int32), layout)
        if weights is None:
            return partials._replace(count=count)
        mass = primitives.thread_sum(jnp.where(chosen, weights.of(scores), 0.0), layout)
        return Tally(count, partials.mass + mass)

    return visit


def _nothing() -> Tally:
    return Tally(jnp.int32(0), jnp.float32(0))


def _no_partials() -> Tally:
    return Tally(per_thread(0, jnp.int32), per_thread(0, jnp.float32))


def _total(partials: Tally, weights: Weights | None) -> Tally:
    mass = jnp.float32(0) if weights is None else team.total(partials.mass)
    return Tally(team.total(partials.count), mass)
