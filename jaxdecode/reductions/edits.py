"""Penalties and a grammar's bitmask, which a pass can apply as it reads the logits."""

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


class Edits(NamedTuple):
    """What to do to each stored row of a batch. A part that is `None` is left out.

    Attributes:
      strengths: the penalties. Each entry is for the same number of consecutive rows.
      counts: what `Strengths.apply` takes.
      touched: for each run of 32 tokens, whether any count is not 0. Kernels skip the other runs.
      bitmask: bit `i % 32` of word `i // 32` allows token `i`.
    """

    strengths: Strengths | None
    counts: Shaped[Array, "rows width"] | None
    touched: Int32[Array, "rows runs"] | None
    bitmask: Int32[Array, "rows words"] | None

    def apply(self, stored: Array, columns: Columns) -> Floats:
        """Whole rows, edited."""
        logits = stored.astype(jnp.float32)
        if self.strengths is not None and self.counts is not None:
            per_row = jax.tree.map(
                lambda each: jnp.repeat(each, len(stored) // len(each))[:, None], self.strengths
            )
            logits = per_row.apply(logits, _own(self.counts, columns))
        return logits if self.bitmask is None else mask(logits, self.bitmask, columns)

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
