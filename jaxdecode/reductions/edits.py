"""Biases, penalties and masks, which a reduction can apply as it reads the logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from jaxdecode.reductions.columns import Columns

Floats = Float32[Array, "..."]


class Strengths(NamedTuple):
    """The repetition, presence and frequency penalties."""

    repetition: Floats
    presence: Floats
    frequency: Floats

    def apply(self, logits: Floats, counts: Shaped[Array, "..."]) -> Floats:
        """`counts` is 0 for a token that has not come up, else 1 plus its count in the output."""
        # Products in place of selects, which a GPU runs at half the rate.
        counts = counts.astype(jnp.float32)
        is_seen = jnp.minimum(counts, 1.0)
        times = counts - is_seen
        factor = is_seen * jnp.where(logits < 0, self.repetition, 1 / self.repetition) + (
            1 - is_seen
        )
        # A bad value makes the whole row NaN.
        is_valid = (self.repetition > 0) & (self.repetition + jnp.abs(self.presence) < np.inf)
        frequency = jnp.where(is_valid, self.frequency, np.float32(np.nan))
        return logits * factor - (times * frequency + jnp.minimum(times, 1.0) * self.presence)


class Biases(NamedTuple):
    """Values to add to a few tokens of each row.

    Attributes:
      tokens: the tokens, padded with -1.
      values: their biases.
      runs: for each run of 32 tokens, how far from the end of `table` its biases start. At 0 it has
        none. Kernels read these two in place of the list.
      table: the biases of the runs that have any.
    """

    tokens: Int32[Array, "*rows some"]
    values: Float32[Array, "*rows some"]
    runs: Int32[Array, "*rows runs"]
    table: Float32[Array, "*rows 32*some"]

    @classmethod
    def of(
        cls, tokens: Int32[Array, " some"], values: Float32[Array, " some"], vocab: int
    ) -> "Biases":
        """Those of one row. A token that is listed twice gets both values."""
        size, count = 32 * len(tokens), -(-vocab // 32)
        is_token = (tokens >= 0) & (tokens < vocab)
        run, starts = jnp.where(is_token, tokens >> 5, count), jnp.arange(size, 0, -32, jnp.int32)
        runs = jnp.zeros(count, jnp.int32).at[run].max(starts, mode="drop")
        places = size - runs.at[run].get(mode="fill", fill_value=0) + (tokens & 31)
        table = jnp.zeros(size, jnp.float32).at[places].add(values, mode="drop")
        return cls(tokens, values, runs, table)


class Band(NamedTuple):
    """The scores that reach `floor` and lie within `radius` of `center`."""

    floor: Floats
    center: Floats
    radius: Floats

    def apply(self, logits: Floats) -> Floats:
        """-inf for all others. A NaN stays."""
        is_outside = (logits < self.floor) | (jnp.abs(logits - self.center) > self.radius)
        return jnp.where(is_outside, -jnp.inf, logits)


class Edits(NamedTuple):
    """What to do to each stored row of a batch, in this order. A part that is `None` is left out.

    Attributes:
      biases: what to add.
      strengths: the penalties. Each entry is for the same number of consecutive rows.
      counts: what `Strengths.apply` takes.
      touched: for each run of 32 tokens, whether any count is not 0. Kernels skip the other runs.
      bitmask: bit `i % 32` of word `i // 32` allows token `i`.
      band: what typical sampling keeps of each row.
    """

    biases: Biases | None = None
    strengths: Strengths | None = None
    counts: Shaped[Array, "rows width"] | None = None
    touched: Int32[Array, "rows runs"] | None = None
    bitmask: Int32[Array, "rows words"] | None = None
    band: Band | None = None

    def apply(self, stored: Array, columns: Columns) -> Floats:
        """Whole rows, edited."""
        logits = stored.astype(jnp.float32)
        if self.biases is not None:
            rows = jnp.arange(len(logits), dtype=jnp.int32)[:, None]
            at = logits.at[rows, columns.local(self.biases.tokens)]
            logits = at.add(self.biases.values, mode="drop")
        if self.strengths is not None and self.counts is not None:
            per_row = jax.tree.map(
                lambda each: jnp.repeat(each, len(stored) // len(each))[:, None], self.strengths
            )
            logits = per_row.apply(logits, _own(self.counts, columns))
        if self.bitmask is not None:
            logits = mask(logits, self.bitmask, columns)
        if self.band is not None:
            logits = Band(*(each[:, None] for each in self.band)).apply(logits)
        return logits

    @staticmethod
    def allows(words: Int32[Array, "..."], tokens: Int32[Array, "..."]) -> Bool[Array, "..."]:
        """Whether each token's word allows it."""
        # `(words >> (tokens & 31)) & 1`, split so that 8 consecutive tokens share one shift and
        # each has a constant mask.
        return (words >> (tokens & 24)) & (1 << (tokens & 7)) != 0


def mask(
    logits: Float32[Array, "*batch width"], bitmask: Int32[Array, "*batch words"], columns: Columns
) -> Float32[Array, "*batch width"]:
    """-inf for the tokens that the bitmask forbids, which include those past its end."""
    words = _own(jnp.repeat(bitmask, 32, -1), columns)
    return jnp.where(Edits.allows(words, columns.tokens(words.shape)), logits, -jnp.inf)


def _own(values: Shaped[Array, "*batch tokens"], columns: Columns) -> Shaped[Array, "*batch width"]:
    """This device's columns of a value for each token, with 0 past the last."""
    missing = max(columns.width * columns.devices - values.shape[-1], 0)
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, missing)])
    return lax.dynamic_slice_in_dim(padded, columns.first, columns.width, -1)
