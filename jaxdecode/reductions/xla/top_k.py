"""Exact top-k without a sort of the row: the k best scores lie in the k best blocks."""

import inspect
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from jaxdecode.reductions.columns import Columns
from jaxdecode.reductions.constants import BLOCK
from jaxdecode.reductions.rows import Rows
from jaxdecode.reductions.xla import control
from jaxdecode.reductions.xla.blocks import as_blocks, read_blocks, take

ReadBlocks: TypeAlias = Callable[
    [Int32[Array, "rows chosen"]], tuple[Float32[Array, "rows pool"], Int32[Array, "rows pool"]]
]

_INT32 = np.iinfo(np.int32)
# With fewer rows than this, a GPU loses more to the launches of a third ranking than it saves.
_MANY_ROWS, _RUN = 32, 8
# What tells `lax.top_k` that the order of ties is of no concern. JAX 0.10 has no such option.
UNSTABLE = {"is_stable": False} if "is_stable" in inspect.signature(lax.top_k).parameters else {}


def to_ordinal(values: Float[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """Integers in the order of `lax.top_k`: -NaN, -inf, ..., -0, +0, ..., +inf, +NaN."""
    return _mirror_negatives(lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32))


def from_ordinal(ordinals: Int32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """The inverse of `to_ordinal`."""
    return lax.bitcast_convert_type(_mirror_negatives(ordinals), jnp.float32)


def _mirror_negatives(bits: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    return bits ^ ((bits >> 31) & _INT32.max)


def _ordered_top_k(
    values: Float32[Array, "rows columns"], k: int
) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
    """`lax.top_k` in the order of `to_ordinal`. Given floats, a GPU may tie -0 with +0."""

    def by_value() -> tuple[Array, Array]:  # Many times faster on a CPU.
        best, places = lax.top_k(values, k)
        return best, places

    def by_ordinal() -> tuple[Array, Array]:
        best, places = lax.top_k(to_ordinal(values), k)
        return from_ordinal(best), places

    return lax.platform_dependent(cpu=by_value, default=by_ordinal)


def best_of_blocks(
    tops: Float32[Array, "rows blocks"],
    read: ReadBlocks,
    k: int,
) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
    """The k best scores and their tokens, from the blocks' maxima and a way to read blocks."""
    _, blocks = _ordered_top_k(tops, min(k, tops.shape[1]))
    # In the order of the vocabulary, so that a tie goes to the lowest token.
    pool, tokens = read(jnp.sort(blocks))
    values, places = _ordered_top_k(pool, k)
    # Without the barrier, a later slice of the values makes XLA sort the whole pool.
    return lax.optimization_barrier(values), take(tokens, places)


def any_best_of_blocks(
    tops: Float32[Array, "rows blocks"], read: ReadBlocks, k: int
) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
    """`best_of_blocks` with ties in any order, for which a GPU need not sort."""
    pool, tokens = read(lax.top_k(tops, min(k, tops.shape[1]), **UNSTABLE)[1])
    if control.on_accelerator() and len(pool) >= _MANY_ROWS and pool.shape[1] == k * BLOCK:
        # The same holds for short runs of the pool, and ranking those first leaves less to rank.
        runs = lax.top_k(pool.reshape(len(pool), -1, _RUN).max(2), k, **UNSTABLE)[1]
        lanes = lax.broadcasted_iota(jnp.int32, (*runs.shape, _RUN), 2)
        inside = lax.collapse(runs[..., None] * _RUN + lanes, 1)
        pool, tokens = take(pool, inside), take(tokens, inside)
    values, places = lax.top_k(pool, k, **UNSTABLE)
    return lax.optimization_barrier(values), take(tokens, places)


def best_of_devices(
    scores: Float32[Array, "rows width"], k: int, columns: Columns
) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
    """The k best scores of a split row and their tokens, from each device's own k best."""
    is_token = columns.tokens(scores.shape) < columns.vocab
    scores = from_ordinal(jnp.where(is_token, to_ordinal(scores), _INT32.min))
    values, places = _top_k(scores, min(k, columns.width), columns.width)
    ordinals, tokens = (columns.join(part) for part in (to_ordinal(values), places + columns.first))
    values, places = _ordered_top_k(from_ordinal(ordinals), k)
    return lax.optimization_barrier(values), take(tokens, places)


def top_k(batch: Rows, *, k: int) -> tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]:
    """What `lax.top_k` gives for each row."""
    if batch.columns.is_split:
        values, tokens = best_of_devices(batch.scores.astype(jnp.float32), k, batch.columns)
    else:
        values, tokens = _top_k(batch.scores, k, batch.vocab)
    return values.astype(batch.scores.dtype), tokens


def _top_k(
    scores: Float[Array, "rows width"], k: int, vocab: int
) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
    if 2 * k * BLOCK > vocab:  # The best blocks would be most of the row.
        # In float32, because XLA's CPU top-k is 40 times slower on 16-bit floats.
        return _ordered_top_k(scores[:, :vocab].astype(jnp.float32), k)

    def read(
        blocks: Int32[Array, "rows chosen"],
    ) -> tuple[Float32[Array, "rows pool"], Int32[Array, "rows pool"]]:
        pool, tokens = read_blocks(scores, jnp.arange(len(scores), dtype=jnp.int32), blocks, vocab)
        return from_ordinal(jnp.where(tokens >= 0, to_ordinal(pool), _INT32.min)), tokens

    tops = from_ordinal(as_blocks(to_ordinal(scores[:, :vocab]), _INT32.min).max(-1))
    return best_of_blocks(tops, read, k)
