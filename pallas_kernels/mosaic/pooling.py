"""Filling the pool, in shared memory, with the tokens among which a row's threshold lies.

The summary gives a level that is surely low enough. If too many tokens reach it, only a window of
them goes in, estimated from a sample of the row. The sweep that collects the window also checks
that the threshold is in it.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.limits import SPARE_BLOCKS, SUMMARY_STEPS
from pallas_kernels.mosaic import warpgroups
from pallas_kernels.mosaic.bisection import Span, narrow, pick
from pallas_kernels.mosaic.counting import (
    Count,
    CountAndMass,
    Flag,
    Level,
    Pool,
    Weights,
    collect_window,
)
from pallas_kernels.mosaic.estimate import estimate_window
from pallas_kernels.mosaic.primitives import Layout
from pallas_kernels.mosaic.row import POOL, Row

# After this many windows from a sample, each one is half of the span.
_GUESSES = 3
# With no more blocks than this in play, their candidates nearly always fit the pool.
_FEW_BLOCKS, _FEW_BLOCKS_WITHOUT_TOP_P = 352, 768


def fill_pool(
    row: Row, weights: Weights | None, span: Span, goal: CountAndMass
) -> tuple[Span, Pool]:
    """Narrows the span until the pool holds it, or it is one level of many tied tokens.

    The span must end at the row's peak.
    """
    bound = _summary_bound(row, weights, span, goal)
    likely_fits = bound.reaching <= jnp.where(
        goal.mass == jnp.inf, _FEW_BLOCKS_WITHOUT_TOP_P, _FEW_BLOCKS
    )
    size = lax.cond(likely_fits, lambda: collect(row, bound.low), lambda: jnp.int32(row.vocab))
    span = span._replace(low=bound.low, reaching=size)

    # The state is the span, whether the last sweep was of just that span, and the turn.
    def unfinished(state: tuple[Span, Flag, Count]) -> Flag:
        span, was_swept, _ = state
        return ~(was_swept & _is_narrow(span))

    def try_a_window(state: tuple[Span, Flag, Count]) -> tuple[Span, Flag, Count]:
        span, was_swept, turn = state
        low, last = _window(row, weights, goal, span, was_swept, turn)
        reaching, above = collect_window(row, weights, low, last)
        is_higher = above.reaches(goal) & (last < span.last)
        is_lower = ~reaching.reaches(goal) & (low > span.low)
        higher = span._replace(low=last + 1, reaching=above.count)
        lower = span._replace(last=low - 1, above=reaching)
        window = Span(low, last, reaching.count, above)
        span = pick(is_higher, higher, pick(is_lower, lower, window))
        return span, ~is_higher & ~is_lower, turn + 1

    span = lax.while_loop(unfinished, try_a_window, (span, likely_fits, jnp.int32(0)))[0]
    return span, Pool(span.inside, span.above)


def collect(row: Row, low: Level) -> Count:
    """Fills the pool with the tokens from `low` up, and counts them."""

    def visit(size: Count, scores: Array, tokens: Array, layout: Layout) -> Count:
        return row.add_to_pool(size, row.order.reaches(scores, low), scores, tokens, layout)

    return row.sweep(row.list_blocks(low), visit, jnp.int32(0))


def filter_pool(row: Row, size: Count, low: Level) -> Count:
    """Drops the pool's tokens below `low`, and counts the rest. It takes one warpgroup."""

    def visit(kept: Count, scores: Array, tokens: Array, layout: Layout) -> Count:
        chosen = row.order.reaches(scores, low) & (tokens < row.vocab)
        return row.add_to_pool(kept, chosen, scores, tokens, layout)

    return row.scan_pool(size, visit, jnp.int32(0), run=2)


def _is_narrow(span: Span) -> Flag:
    return (span.inside <= POOL) | (span.low == span.last)


def _window(
    row: Row, weights: Weights | None, goal: CountAndMass, span: Span, was_swept: Flag, turn: Count
) -> tuple[Level, Level]:
    """The first and last level to try. They are the whole span only if that might fit."""
    low, last = span.low, span.last
    # A short row has nothing to sample. In the total order, its padding can still overflow.
    if row.vocab > POOL:
        low, last = lax.cond(
            ~_is_narrow(span) & (turn < _GUESSES),
            lambda: estimate_window(row, weights, span, goal, turn),
            lambda: (span.low, span.last),
        )
    is_too_wide = ~_is_narrow(span) & (was_swept | (turn >= _GUESSES))
    is_stuck = is_too_wide & (low == span.low) & (last == span.last)
    return jnp.where(is_stuck, row.order.pivot(low, last, turn), low), last


def _summary_bound(row: Row, weights: Weights | None, span: Span, goal: CountAndMass) -> Span:
    """From the summary alone, a `low` not above the threshold, and the blocks `reaching` it."""
    levels = row.order.level(row.top)
    if weights is not None and weights.blocks is None:
        return span._replace(reaching=warpgroups.reduce_sum((levels >= span.low).astype(jnp.int32)))

    def at_least(level: Level) -> CountAndMass:
        counts = (levels >= level).astype(jnp.int32)
        if weights is None:
            return CountAndMass(warpgroups.reduce_sum(counts), jnp.float32(0))

        def with_mass() -> CountAndMass:
            sure = weights.lower_bound(row.top, row.order.score(level))
            count, mass = warpgroups.reduce_sums(counts, jnp.where(levels >= level, sure, 0.0))
            return CountAndMass(count, mass * 0.9999)  # Keeps it a bound despite rounding.

        def without_mass() -> CountAndMass:
            return CountAndMass(warpgroups.reduce_sum(counts), jnp.float32(0))

        return lax.cond(goal.mass < jnp.inf, with_mass, without_mass)

    def is_close(span: Span, step: Count) -> Flag:
        few_blocks = (span.reaching - SPARE_BLOCKS <= goal.count) & (goal.mass == jnp.inf)
        is_tight = span.inside <= SPARE_BLOCKS * warpgroups.count()
        return few_blocks | is_tight | (step >= SUMMARY_STEPS)

    unknown = span._replace(reaching=jnp.int32(row.vocab + SPARE_BLOCKS))
    return narrow(row.order, unknown, at_least, goal, is_close)
