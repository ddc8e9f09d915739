"""The exact threshold of a row, by bisection: over its blocks until the candidates fit a pool."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pallas_kernels import limits
from pallas_kernels.triton.order import ceiling, level_of, pivot, score_at
from pallas_kernels.triton.row import POOL, Row, collect, count_and_mass, list_blocks, read_pool
from pallas_kernels.triton.rule import INF, least, lowest, mass_limit, weight

_SUMMARY_STEPS, _SPARE_BLOCKS = (
    tl.constexpr(limits.SUMMARY_STEPS),
    tl.constexpr(limits.SPARE_BLOCKS),
)
# With no more blocks than this in play, their candidates nearly always fit the pool.
_FEW_BLOCKS = tl.constexpr(128)


class Kept(NamedTuple):
    """The tokens at level `floor` or above and their mass.

    `size` is that of the pool if it holds them all, and otherwise above `POOL`.
    """

    floor: Any
    mass: Any
    size: Any


@triton.jit
def find_kept(row: Row, spec: tl.constexpr) -> Kept:
    """Applies the filters. Top-p within top-k takes a second search, on the same pool."""
    rule, stage = row.rule, tl.zeros((), tl.int32)
    nested = (rule.count_limit != spec.no_limit) & (rule.top_p < 1) & (not spec.joint)
    floor, mass, size = ceiling(lowest(spec), spec), row.mass, stage + POOL + 1
    while stage <= nested.to(tl.int32):
        count_only = nested & (stage == 0)
        low = tl.where(
            count_only, floor, tl.maximum(floor, ceiling(least(rule, row.peak, spec), spec))
        )
        count = tl.where(stage == 0, rule.count_limit, spec.no_limit)
        goal = tl.where(count_only, INF, mass_limit(rule, mass))
        floor, mass, size = search(row, low, level_of(row.peak, spec), count, goal, size, spec)
        stage += 1
    return Kept(floor, mass, size)


@triton.jit
def search(
    row: Row,
    low: tl.tensor,
    last: tl.tensor,
    count_goal: tl.tensor,
    mass_goal: tl.tensor,
    size: tl.tensor,
    spec: tl.constexpr,
) -> Kept:
    """The highest level from `low` up at which either goal is reached, or else `low`.

    A pool from an earlier search is reused, if `size` says that it is complete.
    """
    count_above, mass_above, step = size * 0, tl.zeros((), tl.float32), size * 0
    if size > POOL:
        low = _summary_bound(row, low, last, count_goal, mass_goal, spec)
        listed = list_blocks(row, low, spec)
        # First try to collect every candidate. If they overflow the pool, that has counted them.
        reaching = tl.where((listed <= _FEW_BLOCKS) | (mass_goal == INF), 0, spec.vocab)
        unfilled = size > POOL
        while unfilled:
            while (reaching - count_above > POOL) & (low < last):
                level = pivot(low, last, step, spec)
                count, mass = count_and_mass(row, listed, level, spec)
                if (count >= count_goal) | (mass >= mass_goal):
                    low, reaching = level, count
                else:
                    last, count_above, mass_above = level - 1, count, mass
                step += 1
            size = collect(row, listed, low, last, step * 0, spec)
            reaching, unfilled = count_above + size, (size > POOL) & (low < last)

    scores, _ = read_pool(row, tl.arange(0, POOL), size, spec)
    levels, weights = level_of(scores, spec), weight(row.rule, scores, row.peak, spec)
    inside, beyond = size, size * 0  # How many of the pool reach `low`, and are above `last`.
    while (
        (low < last)
        & (inside - beyond > 1)
        & ((count_above + inside != count_goal) | (mass_goal < INF))
    ):
        level = pivot(low, last, step, spec)
        count = tl.sum((levels >= level).to(tl.int32))
        enough = count_above + count >= count_goal
        if mass_goal < INF:
            enough |= mass_above + tl.sum(tl.where(levels >= level, weights, 0.0)) >= mass_goal
        if enough:
            low, inside = level, count
        else:
            last, beyond = level - 1, count
        step += 1
    # A span that never fitted the pool is one level, so its tokens all weigh the same.
    tied = size.to(tl.float32) * weight(row.rule, score_at(low, spec), row.peak, spec)
    mass = mass_above + tl.where(size > POOL, tied, tl.sum(tl.where(levels >= low, weights, 0.0)))
    return Kept(low, mass, tl.where(count_above == 0, size, POOL + 1))


@triton.jit
def mass_lower_bounds(row: Row, score: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A lower bound on the mass above `score` in each block whose maximum is above it."""
    rest = (spec.block_size - 1) * weight(row.rule, score, row.peak, spec)
    return tl.maximum(weight(row.rule, row.top, row.peak, spec), row.masses - rest)


@triton.jit
def _summary_bound(
    row: Row,
    low: tl.tensor,
    last: tl.tensor,
    count_goal: tl.tensor,
    mass_goal: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """From the summary alone, a level that is not above the threshold."""
    levels, step = level_of(row.top, spec), low * 0
    enough_blocks, reaching = (
        tl.where(mass_goal == INF, tl.minimum(count_goal, spec.blocks), 0),
        step + spec.no_limit,
    )
    while (low < last) & (reaching > enough_blocks + _SPARE_BLOCKS) & (step < _SUMMARY_STEPS):
        level = pivot(low, last, step, spec)
        count = tl.sum((levels >= level).to(tl.int32))
        enough = count >= count_goal
        if mass_goal < INF:
            sure = tl.where(
                levels >= level, mass_lower_bounds(row, score_at(level, spec), spec), 0.0
            )
            enough |= tl.sum(sure) * 0.9999 >= mass_goal  # Keeps it a bound despite rounding.
        if enough:
            low, reaching = level, count
        else:
            last = level - 1
        step += 1
    return low
