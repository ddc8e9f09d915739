"""The largest of a row's finite scores and their variance, for top-n-sigma."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from jaxdecode.reductions import Columns, row_sum, vary_like

Floats = Float32[Array, "..."]


class Moments(NamedTuple):
    """Of some scores: how many they are, the largest, the mean, and the squared gaps from that."""

    size: Floats
    peak: Floats
    mean: Floats
    squares: Floats

    @classmethod
    def of(cls, scores: Float32[Array, "rows width"], columns: Columns) -> "Moments":
        """Those of each row's finite scores, as `[rows, 1]` arrays."""
        used = jnp.isfinite(scores) & (columns.tokens(scores.shape) < columns.vocab)
        each = cls(
            size=used.astype(jnp.float32),
            peak=jnp.where(used, scores, -jnp.inf),
            mean=jnp.where(used, scores, 0.0),
            squares=jnp.zeros_like(scores),
        )
        # A CPU merges one element at a time, which is slower than three reads.
        own = lax.platform_dependent(each, cpu=_in_three_passes, default=_in_one_pass)
        if not columns.is_split:
            return own
        size = columns.add(own.size)
        mean = columns.add(own.size * own.mean) / jnp.maximum(size, 1)
        squares = own.squares + own.size * jnp.square(jnp.where(own.size > 0, own.mean - mean, 0))
        return cls(size, columns.largest(own.peak), mean, columns.add(squares))

    def merge(self, other: "Moments") -> "Moments":
        """Those of both together (Chan et al., 1979)."""
        size, gap = self.size + other.size, other.mean - self.mean
        shift = gap * (other.size / jnp.maximum(size, 1))
        squares = self.squares + other.squares + gap * (shift * self.size)
        return Moments(size, jnp.maximum(self.peak, other.peak), self.mean + shift, squares)


def _in_one_pass(each: Moments) -> Moments:
    nothing = Moments(*map(jnp.float32, (0, -jnp.inf, 0, 0)))
    merged = lax.reduce(each, vary_like(nothing, each), Moments.merge, dimensions=(1,))
    return Moments(*(part[:, None] for part in merged))


def _in_three_passes(each: Moments) -> Moments:
    used, size, peak = each.size > 0, row_sum(each.size), each.peak.max(1, keepdims=True)
    gaps = jnp.where(used, each.mean - peak, 0.0)
    mean = row_sum(gaps) / jnp.maximum(size, 1)
    squares = row_sum(jnp.where(used, jnp.square(gaps - mean), 0.0))
    return Moments(size, peak, jnp.where(size > 0, peak + mean, 0.0), squares)
