"""Reading rows as blocks of 128 scores."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, Shaped

BLOCK = 128


def as_blocks(
    values: Shaped[Array, "rows columns"], fill: Any
) -> Shaped[Array, "rows blocks size"]:
    """Splits rows into blocks, filling up the last one. A short row is one short block."""
    size = min(BLOCK, values.shape[1])
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % size)), constant_values=fill)
    return padded.reshape(len(values), -1, size)


def read_blocks(
    scores: Float[Array, "stored width"],
    source: Int32[Array, " rows"],
    blocks: Int32[Array, "rows chosen"],
    vocab: int,
) -> tuple[Float[Array, "rows pool"], Int32[Array, "rows pool"]]:
    """The chosen blocks of each row side by side: their scores, and their tokens or -1."""
    size = min(BLOCK, vocab)
    # A short last block is read as the last whole window, less what belongs to its neighbour.
    starts = jnp.minimum(blocks * BLOCK, vocab - size)

    def window(row: Int32[Array, ""], start: Int32[Array, ""]) -> Float[Array, " size"]:
        return lax.dynamic_slice(scores, (row, start), (1, size), allow_negative_indices=False)[0]

    values = jax.vmap(jax.vmap(window, (None, 0)))(source, starts)
    tokens = starts[..., None] + lax.broadcasted_iota(jnp.int32, values.shape, 2)
    tokens = jnp.where(tokens >= blocks[..., None] * BLOCK, tokens, -1)
    return values.reshape(len(source), -1), tokens.reshape(len(source), -1)


def take(
    values: Shaped[Array, "rows columns"], index: Int32[Array, "rows taken"]
) -> Shaped[Array, "rows taken"]:
    """`take_along_axis` for indices known to be in range."""
    return jnp.take_along_axis(values, index, axis=1, mode="promise_in_bounds")


def first_best(values: Float[Array, "rows columns"]) -> Int32[Array, "rows 1"]:
    """The lowest column among each row's maxima."""
    # On a CPU, `argmax` would compute its input one element at a time.
    columns = lax.broadcasted_iota(jnp.int32, values.shape, 1)
    is_best = values == values.max(1, keepdims=True)
    return jnp.where(is_best, columns, values.shape[1] - 1).min(1, keepdims=True)
