"""The exact threshold of a row: the highest level at or above which lies enough.

Its candidates go into the pool, where bisection is cheap.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.mosaic import warpgroups
from pallas_kernels.mosaic.bisection import Span, narrow
from pallas_kernels.mosaic.counting import (
    Count,
    CountAndMass,
    Flag,
    Level,
    Pool,
    Weights,
    measure_pool,
)
from pallas_kernels.mosaic.pooling import fill_pool
from pallas_kernels.mosaic.row import Row, per_thread


def search(
    row: Row,
    weights: Weights | None,
    low: Level,
    peak: Level,
    goal: CountAndMass,
    pool: Pool,
    few: Count,
) -> tuple[Span, Pool]:
    """The highest level from `low` up whose tokens and those above reach `goal`, or else `low`.

    That level is the returned span's `low`, unless the search stops short of it because at most
    `few` tokens are left, all in the pool. A complete pool from an earlier search is reused.
    """
    span = Span(low, peak, pool.size, CountAndMass.zero())
    # Pallas lowers the false branch of a `cond` twice, so kernels keep that one small.
    span, pool = lax.cond(
        ~pool.is_complete, lambda: fill_pool(row, weights, span, goal), lambda: (span, pool)
    )

    def is_settled(span: Span, _: Count) -> Flag:
        is_exact = (span.inside <= 1) | ((span.reaching == goal.count) & (goal.mass == jnp.inf))
        return is_exact | (pool.is_complete & (span.reaching <= few))

    def measure(level: Level) -> CountAndMass:
        return measure_pool(row, weights, pool, level)

    # Float32 scores that came from 16-bit logits tie, with thousands of empty levels between.
    trim = functools.partial(_trim, row, pool) if row.order.dtype == jnp.float32 else None
    return narrow(row.order, span, measure, goal, is_settled, trim), pool


def _trim(row: Row, pool: Pool, span: Span) -> Span:
    """Shrinks a span to the levels of its lowest and highest token.

    One with no token comes back reversed, which ends the search with the same tokens kept.
    """

    def visit(ends: tuple[Array, Array], scores: Array, *_: Array) -> tuple[Array, Array]:
        levels = row.order.level(scores)
        return (
            jnp.minimum(ends[0], jnp.where(levels >= span.low, levels, span.last)),
            jnp.maximum(ends[1], jnp.where(levels <= span.last, levels, span.low)),
        )

    ends = per_thread(span.last, jnp.int32), per_thread(span.low, jnp.int32)
    lows, lasts = row.scan_pool(pool.size, visit, ends)
    return span._replace(low=warpgroups.reduce_min(lows), last=warpgroups.reduce_max(lasts))
