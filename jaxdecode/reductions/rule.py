"""The arithmetic that defines the filters, shared by every back end.

Each filter is a threshold on the scores as they were given, so dividing by a temperature never
rounds two tokens into a tie. All of it is elementwise: it runs on columns of rows in XLA and on
one row's scalars inside a kernel.
"""

import dataclasses
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxdecode.reductions.constants import INDEPENDENT_TOP_P, NO_LIMIT, ROUNDING

Floats: TypeAlias = Float32[Array, "..."]
Flags: TypeAlias = Bool[Array, "..."]

_FLOAT32 = np.finfo(np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    """How a row's scores become weights, and where its filters cut. `None` is a filter left out."""

    vocab: int
    joint: bool
    from_probs: bool
    temperature: Floats | None = None
    top_k: Int32[Array, "..."] | None = None
    top_p: Floats | None = None
    min_p: Floats | None = None
    floor: Floats | None = None  # The lowest score that the extra filters keep, or NaN if invalid.

    @property
    def masked(self) -> float:
        """The score of a token that can never be drawn."""
        return 0.0 if self.from_probs else -np.inf

    @property
    def lowest(self) -> float:
        """The lowest score of a token that can be drawn."""
        return float(_FLOAT32.tiny if self.from_probs else _FLOAT32.min)

    def read(self, stored: Float[Array, "..."]) -> Floats:
        """Scores in float32. A negative probability makes its row invalid, as a NaN does."""
        scores = stored.astype(jnp.float32)
        if not self.from_probs:
            return scores
        return jnp.where(scores >= self.lowest, scores, _pick(scores >= 0, 0.0, np.nan))

    def is_valid(self, peak: Floats) -> Flags:
        """Whether the row has a token to draw and settings that make sense. NaN fails each test."""
        valid = peak >= self.lowest
        if self.temperature is not None:
            valid &= (self.temperature >= 0) & (self.temperature < np.inf)
        for share in (self.top_p, self.min_p):
            if share is not None:
                valid &= (share >= 0) & (share <= 1)
        return valid if self.floor is None else valid & (self.floor <= np.inf)

    @property
    def is_greedy(self) -> Flags:
        """Whether only the first of the best tokens is kept."""
        greedy = _never()
        if self.temperature is not None:
            greedy |= self.temperature == 0
        if self.top_k is not None:
            greedy |= self.top_k == 1
        return greedy

    @property
    def has_top_k(self) -> Flags:
        """Whether top-k can drop a token."""
        if self.top_k is None:
            return _never()
        return (self.top_k > 0) & (self.top_k < self.vocab)

    @property
    def has_top_p(self) -> Flags:
        """Whether top-p can drop a token."""
        return _never() if self.top_p is None else self.top_p < 1

    @property
    def is_filtered(self) -> Flags:
        """Whether any filter can drop a token."""
        filtered = self.has_top_k | self.has_top_p
        if self.floor is not None:
            filtered |= self.floor > self.lowest
        return filtered if self.min_p is None else filtered | (self.min_p > 0)

    @property
    def is_nested(self) -> Flags:
        """Whether top-p measures mass within what top-k kept."""
        return _never() if self.joint else self.has_top_k & self.has_top_p

    @property
    def count_limit(self) -> Int32[Array, "..."]:
        """Top-k drops a token once this many lie above it."""
        if self.top_k is None:
            return jnp.int32(NO_LIMIT)
        return jnp.where(self.has_top_k, self.top_k, NO_LIMIT)

    def mass_limit(self, mass: Floats) -> Floats:
        """Top-p drops a token once this much of `mass` lies above it."""
        if self.top_p is None:
            return jnp.full_like(mass, np.inf)
        return jnp.where(self.has_top_p, self.top_p * mass, np.inf)

    def ruled_out(self, rejected: Floats) -> Floats:
        """The score that a block must beat to be offered again, once `rejected` was rejected.

        All kept tokens score above a rejected one, so a small top-p takes few attempts.
        """
        if self.top_p is None:
            return rejected
        return jnp.where(self.top_p < INDEPENDENT_TOP_P, rejected, -np.inf)

    @staticmethod
    def surely_under(mass: Floats, limit: Floats) -> Flags:
        """Whether `mass < limit`, whatever the order in which the mass was summed."""
        return mass < limit * (1 - ROUNDING)

    @staticmethod
    def surely_over(mass: Floats, limit: Floats) -> Flags:
        """Whether `mass > limit`, whatever the order in which the mass was summed."""
        return mass > limit * (1 + ROUNDING)

    def least(self, peak: Floats) -> Floats:
        """The lowest score that min-p and `floor` keep, and never below `lowest`."""
        least = self._min_p_floor(peak)
        return least if self.floor is None else jnp.maximum(least, jnp.minimum(self.floor, peak))

    def _min_p_floor(self, peak: Floats) -> Floats:
        if self.min_p is None:
            return jnp.full_like(peak, self.lowest)
        log_share = jnp.log(self.min_p)
        drop = log_share if self.temperature is None else log_share * self._divisor
        if not self.from_probs:
            floor = peak + drop
        elif self.temperature is None:
            floor = peak * self.min_p
        else:
            floor = peak * jnp.where(self.temperature == 1, self.min_p, jnp.exp(drop))
        # At a tiny temperature, one float of rounding is a large factor of probability.
        rounded_down = self.log_weight(floor, peak) < log_share - 1e-3
        floor = jnp.where(rounded_down, floor + jnp.abs(floor) * (0.6 * _FLOAT32.eps), floor)
        usable = (self.min_p > 0) & (floor >= self.lowest)
        return jnp.where(usable, jnp.minimum(floor, peak), self.lowest)

    def log_weight(self, scores: Floats, peak: Floats) -> Floats:
        """The log of a token's probability over that of a token at `peak`."""
        gap = jnp.log(scores * (1 / peak)) if self.from_probs else scores - peak
        # The comparison lets +inf logits share the mass, where the subtraction gives NaN.
        return jnp.where(scores == peak, 0.0, self.apply_temperature(gap))

    def weight(self, scores: Floats, peak: Floats) -> Floats:
        """A token's probability over that of a token at `peak`."""
        if self.from_probs and self.temperature is None:
            return jnp.where(scores == peak, 1.0, scores * (1 / peak))
        return jnp.exp(self.log_weight(scores, peak))

    def finite_weight(self, scores: Floats, peak: Floats) -> Floats:
        """`weight` in fewer instructions. It may give NaN for a score of +inf."""
        if not self.from_probs:
            return jnp.exp(self.apply_temperature(scores - peak))
        return scores * (1 / peak) if self.temperature is None else self.weight(scores, peak)

    def apply_temperature(self, gap: Floats) -> Floats:
        """A difference of logits, divided by the temperature."""
        return gap if self.temperature is None else gap * (1 / self._divisor)

    @property
    def _divisor(self) -> Floats:
        """The temperature, clipped to have a normal reciprocal, or 1 if it is not positive."""
        assert self.temperature is not None
        positive = jnp.where(self.temperature > 0, self.temperature, 1.0)
        return jnp.minimum(jnp.maximum(positive, 1e-37), 1e37)


def _never() -> Flags:
    return jnp.int32(0) > 0  # Mosaic GPU has no boolean constants.


def _pick(condition: Flags, if_true: float, if_false: float) -> Floats:
    return jnp.where(condition, np.float32(if_true), np.float32(if_false))
