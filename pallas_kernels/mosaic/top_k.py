"""The k best scores of each row, in order."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.mosaic import primitives
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.primitives import THREADS, Layout, Ref, strided
from pallas_kernels.mosaic.row import NO_TOKEN, Row, Scratch, load_summary, per_thread
from pallas_kernels.mosaic.search import Count, Flag, Level, Pool, Tally, collect, search
from pallas_kernels.mosaic.summary import block_maxima, padding, widen


def top_k(
    scores: Float[Array, "rows width"], *, k: int, vocab: int
) -> tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]:
    """What `lax.top_k` gives for the first `vocab` columns."""

    def top_k(index: Count, stored: Ref, top: Ref, values: Ref, tokens: Ref, *scratch: Ref) -> None:
        row = Row(
            stored=stored,
            source=index,
            vocab=vocab,
            fill=padding(stored.dtype, None),
            convert=widen,
            order=Order(stored.dtype, total=True),
            top=load_summary(top, index),
            scratch=Scratch(*scratch),
        )
        write_best(row, jnp.int32(row.order.bottom), values.at[index], tokens.at[index])

    shape = (len(scores), k)
    outputs = (jax.ShapeDtypeStruct(shape, scores.dtype), jax.ShapeDtypeStruct(shape, jnp.int32))
    inputs = (scores, block_maxima(scores, vocab))
    values, tokens = launch(top_k, len(scores), inputs, outputs, Scratch.types(vocab))
    return values, tokens


def write_best(row: Row, low: Level, values: Ref, tokens: Ref) -> None:
    """Fills `values` and `tokens` with the row's best, in order. Ties go to the lowest token."""
    [k] = values.shape
    goal = Tally(jnp.int32(k), jnp.float32(jnp.inf))
    peak = row.order.level(row.top).max()
    span, pool = search(row, None, low, peak, goal, Pool.unfilled())

    def refill() -> Count:
        # Ranking is quadratic, so take just enough of a large tie.
        crowded = span.reaching > k + THREADS
        size = lax.cond(
            ~crowded | (span.low < peak),
            lambda: collect(row, span.low + crowded.astype(jnp.int32), peak),
            lambda: jnp.int32(0),
        )
        return _add_ties(row, size, span.low, k)

    size = lax.cond(~pool.is_complete | (pool.size > THREADS), refill, lambda: pool.size)

    def place(_: None, scores: Array, ids: Array, layout: Layout) -> None:
        levels = row.order.level(scores)

        def count_ahead(other: Count, rank: Array) -> Array:
            level, token = row.order.level(row.scratch.scores[other]), row.scratch.tokens[other]
            return rank + ((levels < level) | ((levels == level) & (ids > token))).astype(jnp.int32)

        rank = lax.fori_loop(jnp.int32(0), size, count_ahead, per_thread(0, jnp.int32))
        primitives.scatter(values, rank, scores.astype(values.dtype))
        primitives.scatter(tokens, rank, ids)

    row.scan_pool(size, place, None)


def _add_ties(row: Row, size: Count, level: Level, k: int) -> Count:
    """Adds the tokens at `level` to the pool, a block at a time from the first, until it has k."""
    holds_level = row.order.level(row.top) >= level

    def too_few(state: tuple[Count, Count]) -> Flag:
        return (state[0] < k) & (state[1] < len(row.top))

    def add_next(state: tuple[Count, Count]) -> tuple[Count, Count]:
        size, start = state
        block = jnp.where(holds_level & (row.blocks >= start), row.blocks, NO_TOKEN).min()
        block = jnp.minimum(block, len(row.top))
        scores, tokens = row.read_block(block)
        tied = row.order.level(scores) == level
        return row.add_to_pool(size, tied, scores, tokens, strided(THREADS)), block + 1

    return lax.while_loop(too_few, add_next, (size, jnp.int32(0)))[0]
