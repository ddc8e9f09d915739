"""A row's k best tokens, in order. It takes one warpgroup."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int32

from pallas_kernels.limits import NO_TOKEN
from pallas_kernels.mosaic import warpgroups
from pallas_kernels.mosaic.counting import Count, CountAndMass, Flag, Level, Pool
from pallas_kernels.mosaic.pooling import collect, filter_pool
from pallas_kernels.mosaic.primitives import THREADS, Layout, fold_lists, strided
from pallas_kernels.mosaic.row import POOL, Row, from_bits, per_thread
from pallas_kernels.mosaic.search import search

# Takes (ranks, scores, tokens). A rank of k or more is to be dropped.
Write = Callable[
    [Int32[Array, " threads"], Float32[Array, " threads"], Int32[Array, " threads"]], None
]


def rank_best(row: Row, low: Level, k: int, write: Write) -> Count:
    """Writes the k best tokens from level `low` up, and returns a count below k if they are fewer.

    Ties go to the lowest token.
    """
    goal = CountAndMass(jnp.int32(k), jnp.float32(jnp.inf))
    peak = warpgroups.reduce_max(row.order.level(row.top))
    span, pool = search(row, None, low, peak, goal, Pool.unfilled(), jnp.int32(THREADS))

    # Ranking is quadratic, so of many tied tokens take only enough to reach k.
    crowded = span.reaching > k + THREADS

    def refill() -> Count:
        size = lax.cond(
            ~crowded | (span.low < peak),
            lambda: collect(row, span.low + crowded.astype(jnp.int32)),
            lambda: jnp.int32(0),
        )
        return lax.cond(crowded, lambda: _add_ties(row, size, span.low, k), lambda: size)

    size = lax.cond(~pool.is_complete | crowded, refill, lambda: pool.size)
    size = lax.cond(
        ~crowded & (size > span.reaching), lambda: filter_pool(row, size, span.low), lambda: size
    )

    def place(_: None, scores: Array, tokens: Array, layout: Layout) -> None:
        mine = row.order.ordinal(scores)

        def count_ahead(rank: Array, other: Count, bits: Array, token: Array) -> Array:
            theirs = row.order.ordinal(from_bits(bits))
            is_ahead = (mine < theirs) | ((mine == theirs) & (tokens > token))
            return rank + jnp.where(is_ahead, (other < size).astype(jnp.int32), 0)

        lists = [row.scratch.pool.at[pl.ds(start, POOL)] for start in (0, POOL)]
        rank = fold_lists(lists, size, count_ahead, per_thread(0, jnp.int32))
        write(jnp.where(tokens < row.vocab, rank, k), scores, tokens)

    row.scan_pool(size, place, None)
    return size


def _add_ties(row: Row, size: Count, level: Level, k: int) -> Count:
    """Adds the tokens at `level` to the pool, a block at a time from the first, until it has k."""
    holds_level = row.order.level(row.top) >= level

    def too_few(state: tuple[Count, Count]) -> Flag:
        return (state[0] < k) & (state[1] < len(row.top))

    def add_next(state: tuple[Count, Count]) -> tuple[Count, Count]:
        size, start = state
        block = warpgroups.reduce_min(
            jnp.where(holds_level & (row.blocks >= start), row.blocks, NO_TOKEN)
        )
        block = jnp.minimum(block, len(row.top))
        scores, tokens = row.read_block(block)
        tied = row.order.level(scores) == level
        return row.add_to_pool(size, tied, scores, tokens, strided(THREADS)), block + 1

    return lax.while_loop(too_few, add_next, (size, jnp.int32(0)))[0]
