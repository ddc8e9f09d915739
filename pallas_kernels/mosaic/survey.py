"""Guessing where a row's threshold lies, from an even sample of its scores.

A pivot costs a sweep of the whole row, and a wrong guess costs only that.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import team
from pallas_kernels.mosaic.bisection import Guess, Span, narrow
from pallas_kernels.mosaic.mlir import LOAD_BYTES
from pallas_kernels.mosaic.primitives import strided
from pallas_kernels.mosaic.row import POOL, Row, iota
from pallas_kernels.mosaic.tally import Count, Level, Pool, Tally, Weights, tally_pool

_GUESSES = 3
# Two pivots this many tokens apart should have the threshold between them, and fit the pool.
_WINDOW = 3 * POOL // 4


def survey(row: Row, weights: Weights | None, span: Span, goal: Tally) -> Guess:
    """Puts the sample in the pool. The first guess is below the estimate, and the next above it."""
    _take_sample(row)
    scale, sample = row.vocab / POOL, Pool(jnp.int32(POOL), Tally.nothing())

    def locate(weights: Weights | None, span: Span, goal: Tally) -> Span:
        start = Span(span.low, span.last, sample.size, Tally.nothing())
        return narrow(
            row.order,
            start,
            lambda level: tally_pool(row, weights, sample, level),
            goal,
            lambda span, step: (span.inside <= int(_WINDOW / scale) // 8) | (step >= 16),
        )

    def in_sample(count: Count) -> Count:
        return (count.astype(jnp.float32) * (1 / scale)).astype(jnp.int32)

    mass = goal.mass
    if weights is not None:
        # A sample misses the few tokens that hold most of the mass, so go by what is dropped.
        dropped = (team.total(weights.blocks) - goal.mass) * (1 / scale)
        mass = (
            tally_pool(row, weights, sample, row.order.level(jnp.float32(row.fill))).mass - dropped
        )
    estimate = locate(weights, span, Tally(in_sample(goal.count), mass)).above.count

    def guess(span: Span, step: Count) -> Level:
        went_low_enough = span.reaching < row.vocab
        count = jnp.where(went_low_enough, span.reaching - _WINDOW, span.above.count + _WINDOW)
        wanted = jnp.where(step == 0, estimate + int(_WINDOW / scale) // 2, in_sample(count))
        return lax.cond(
            step < _GUESSES,
            lambda: locate(None, span, Tally(wanted, jnp.float32(jnp.inf))).low,
            lambda: span.low,
        )

    return guess


def _take_sample(row: Row) -> None:
    share = POOL // team.size()
    run = LOAD_BYTES // row.fill.itemsize
    layout, first = strided(share, run), team.member() * share
    place = first + iota(share, layout)
    tokens = (place & -run) * max(row.vocab // POOL, 1) + (place & (run - 1))
    row.scratch.scores[pl.ds(first, share)] = row.read(tokens, layout)
    team.wait()
