"""Guessing where a row's threshold lies, from an even sample of its scores.

A wrong guess costs a sweep of the whole row, and nothing else.
"""

import jax.numpy as jnp
from jax.experimental import pallas as pl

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
from pallas_kernels.mosaic.mlir import LOAD_BYTES
from pallas_kernels.mosaic.primitives import strided
from pallas_kernels.mosaic.row import POOL, Row, iota

# A window of this many tokens should have the threshold in it, and fit the pool.
_WINDOW = 13 * POOL // 16
_STEPS = 16


def estimate_window(
    row: Row, weights: Weights | None, span: Span, goal: CountAndMass
) -> tuple[Level, Level]:
    """The first and last level of a window within the span. The sample takes over the pool."""
    _take_sample(row)
    scale = row.vocab / POOL
    window = int(_WINDOW / scale)

    def measure(weights: Weights | None, level: Level) -> CountAndMass:
        return measure_pool(row, weights, Pool(jnp.int32(POOL), CountAndMass.zero()), level)

    def locate(weights: Weights | None, start: Span, goal: CountAndMass) -> Span:
        def is_close(span: Span, step: Count) -> Flag:
            is_out_of_reach = (span.reaching < goal.count) & (goal.mass == jnp.inf)
            return (span.inside <= window // 6) | is_out_of_reach | (step >= _STEPS)

        return narrow(row.order, start, lambda level: measure(weights, level), goal, is_close)

    count, mass = (goal.count.astype(jnp.float32) * (1 / scale)).astype(jnp.int32), goal.mass
    if weights is not None:
        # A sample misses the few tokens that hold most of the mass, so estimate the dropped mass.
        dropped = (warpgroups.reduce_sum(weights.blocks) - goal.mass) * (1 / scale)
        mass = measure(weights, row.order.level(jnp.float32(row.fill))).mass - dropped
    whole = Span(span.low, span.last, measure(None, span.low).count, CountAndMass.zero())
    middle = locate(weights, whole, CountAndMass(count, mass))

    # The window's edges, as ranks in the sample. One that holds the best tokens can be reused.
    margin, never = (window - middle.inside) >> 1, jnp.float32(jnp.inf)
    start = middle.above.count - margin
    start = jnp.where(start < window // 4, 0, start)
    end = jnp.minimum(middle.reaching + margin, start + window)
    below = whole._replace(last=middle.low - 1, above=CountAndMass(middle.reaching, jnp.float32(0)))
    above = whole._replace(low=middle.last + 1, reaching=middle.above.count)
    # They are rounded inwards, so that a large tie beside the window stays out of it.
    low = locate(None, below, CountAndMass(end, never)).last + 1
    last = locate(None, above, CountAndMass(start, never)).low - 1
    return (
        jnp.where(whole.reaching < end, span.low, _clip(low, span.low, middle.low)),
        jnp.where(start == 0, span.last, _clip(last, middle.last, span.last)),
    )


def _clip(level: Level, low: Level, last: Level) -> Level:
    return jnp.minimum(jnp.maximum(level, low), last)


def _take_sample(row: Row) -> None:
    share = POOL // warpgroups.count()
    run = LOAD_BYTES // row.fill.itemsize
    layout, first = strided(share, run), warpgroups.index() * share
    place = first + iota(share, layout)
    tokens = (place & -run) * max(row.vocab // POOL, 1) + (place & (run - 1))
    row.scratch.scores[pl.ds(first, share)] = row.read(tokens, layout)
    warpgroups.barrier()
