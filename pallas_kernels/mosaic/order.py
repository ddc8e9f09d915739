"""Scores as integers in the same order, called levels, so that bisection is exact and ends."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.limits import STEPS_BY_VALUE
from pallas_kernels.mosaic.primitives import is_interpreted

_INT32 = np.iinfo(np.int32)
_NATS_PER_LEVEL = math.log(2) / 2**23  # A float32 doubles every 2**23 levels.


@dataclasses.dataclass(frozen=True)
class Order:
    """Numbers the values of a dtype. Neighbouring values have neighbouring levels.

    Attributes:
      dtype: the dtype in which scores are stored.
      total: whether this is the order of `lax.top_k`, where -0 < +0 and NaNs lie at the ends.
      linear: whether scores spread evenly by value, as logits do and probabilities do not.
    """

    dtype: Any
    total: bool = False
    linear: bool = True

    @property
    def _unused_bits(self) -> int:
        return 23 - int(jnp.finfo(self.dtype).nmant)

    @property
    def _compares_floats(self) -> bool:
        # A CPU takes subnormal numbers for 0, so the interpreter must compare their bits.
        return not self.total and not is_interpreted()

    @property
    def bottom(self) -> int:
        """A level that every score reaches."""
        return _INT32.min >> self._unused_bits

    def level(self, scores: Float32[Array, "*shape"]) -> Int32[Array, "*shape"]:
        """The level of each stored score."""
        return self.ordinal(scores) >> self._unused_bits

    def reaches(
        self, scores: Float32[Array, "*shape"], level: Int32[Array, ""]
    ) -> Bool[Array, "*shape"]:
        """`self.level(scores) >= level`, in one or two instructions."""
        if self._compares_floats:
            return scores >= self.score(level)
        edge = lax.bitcast_convert_type(self.score(level), jnp.int32)
        # As unsigned integers, positive floats come first and rise. Negative ones follow and fall.
        has_negatives = level <= (-1 if self.total else 0)
        first = jnp.where(has_negatives, 0, edge)
        last = jnp.where(has_negatives, edge | _INT32.min, _INT32.max)
        offset = lax.bitcast_convert_type(scores, jnp.int32) - first
        return offset.astype(jnp.uint32) <= (last - first).astype(jnp.uint32)

    def exceeds(
        self, scores: Float32[Array, "*shape"], level: Int32[Array, ""]
    ) -> Bool[Array, "*shape"]:
        """`self.level(scores) > level`."""
        if self._compares_floats:
            return scores > self.score(level)
        return (level < _INT32.max >> self._unused_bits) & self.reaches(scores, level + 1)

    def ceiling(self, value: Float32[Array, ""]) -> Int32[Array, ""]:
        """The lowest level whose score is at least `value`."""
        return (self.ordinal(value) + (2**self._unused_bits - 1)) >> self._unused_bits

    def score(self, level: Int32[Array, ""]) -> Float32[Array, ""]:
        """The score at a level. In the total order, it is the lowest float32 there."""
        return self.from_ordinal(level << self._unused_bits)

    def ordinal(self, scores: Float32[Array, "*shape"]) -> Int32[Array, "*shape"]:
        """The level of a float32."""
        return self._mirror_negatives(lax.bitcast_convert_type(scores, jnp.int32))

    def from_ordinal(self, ordinals: Int32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """The inverse of `ordinal`."""
        return lax.bitcast_convert_type(self._mirror_negatives(ordinals), jnp.float32)

    def _mirror_negatives(self, bits: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
        if self.total:
            return bits ^ ((bits >> 31) & _INT32.max)
        return jnp.where(bits >= 0, bits, _INT32.min - bits)

    def to_logit(self, scores: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """Roughly the logits, on which scale scores spread evenly."""
        return scores if self.linear else self.ordinal(scores).astype(jnp.float32) * _NATS_PER_LEVEL

    def from_logit(self, logits: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """Roughly the inverse of `to_logit`."""
        if self.linear:
            return logits
        return self.from_ordinal((logits * (1 / _NATS_PER_LEVEL)).astype(jnp.int32))

    def pivot(
        self, low: Int32[Array, ""], last: Int32[Array, ""], step: Int32[Array, ""]
    ) -> Int32[Array, ""]:
        """A level in `(low, last]` to try at this step of a search."""
        middle = (low | last) - ((low ^ last) >> 1)
        if not self.linear:
            # Most levels are far too small a probability, so step down by growing powers of two.
            stride = (12 << (23 - self._unused_bits)) << jnp.minimum(step, 3)
            return jnp.maximum(middle, last - stride)
        # Half of all levels lie between -1 and 1, so first bisect by score, not by level.
        # While `low` is far away, step down from the top by doubling strides.
        top = self.score(last)
        stride = (8 << jnp.minimum(step, STEPS_BY_VALUE)).astype(jnp.float32)
        half = (top - self.score(low)) * 0.5
        guess = self.level(top - jnp.where(half < stride, half, stride))
        usable = (step < STEPS_BY_VALUE) & (guess > low) & (guess <= last)
        return jnp.where(usable, guess, middle)
