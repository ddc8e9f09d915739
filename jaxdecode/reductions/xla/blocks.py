"""Reading rows as blocks of 128 scores."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, Shaped

from jaxdecode.reductions.columns import Columns
from jaxdecode.reductions.constants import BLOCK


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
    # Without the barrier, a CPU would compute the input of `argmax` one element at a time.
    return lax.argmax(lax.optimization_barrier(values), 1, jnp.int32)[:, None]


class LocalBlocks(NamedTuple):
    """The blocks of the whole row that one device's columns fall in.

    Blocks are counted over the whole vocabulary, so that sharding does not change the noise. Two
    devices can each hold a part of one.
    """

    columns: Columns

    def blocks(
        self, values: Shaped[Array, "rows width"], fill: Any
    ) -> Shaped[Array, "rows blocks size"]:
        """This device's columns as blocks, with `fill` for padding and other devices' columns."""
        columns = self.columns
        if not columns.is_split:
            return as_blocks(values[:, : columns.vocab], fill)
        values = jnp.where(columns.tokens(values.shape) < columns.vocab, values, fill)
        padded = jnp.pad(
            values, ((0, 0), (BLOCK, self._count * BLOCK - columns.width)), constant_values=fill
        )
        aligned = lax.dynamic_slice_in_dim(
            padded, BLOCK - columns.first % BLOCK, self._count * BLOCK, 1
        )
        return aligned.reshape(len(values), -1, BLOCK)

    def spread(self, values: Shaped[Array, "rows blocks"], fill: Any) -> Shaped[Array, "rows all"]:
        """A value for each of these blocks, in its place among all the row's blocks."""
        if not self.columns.is_split:
            return values
        places = jnp.arange(-(-self.columns.vocab // BLOCK), dtype=jnp.int32)
        places -= self.columns.first // BLOCK
        return values.at[:, places].get(mode="fill", fill_value=fill, wrap_negative_indices=False)

    @property
    def _count(self) -> int:
        return -(-self.columns.width // BLOCK) + 1


def read_split_blocks(
    scores: Float[Array, "stored width"],
    source: Int32[Array, " rows"],
    blocks: Int32[Array, "rows chosen"],
    columns: Columns,
) -> tuple[Float32[Array, "rows pool"], Int32[Array, "rows pool"]]:
    """`read_blocks`, for blocks that may lie on other devices."""
    lanes = lax.broadcasted_iota(jnp.int32, (*blocks.shape, BLOCK), 2)
    tokens = lax.collapse(blocks[..., None] * BLOCK + lanes, 1)
    mine = scores.at[source[:, None], columns.local(tokens)].get(mode="fill", fill_value=0)
    return columns.add(mine.astype(jnp.float32)), jnp.where(tokens < columns.vocab, tokens, -1)
