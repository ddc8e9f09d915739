"""A batch's filtered distribution, as differentiable expressions over its cut."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxdecode import reductions
from jaxdecode.reductions import Cut, Implementation, Rows, Rule


@dataclasses.dataclass(frozen=True)
class Filtered:
    """Scores, with each row's threshold and kept mass as `[rows, 1]` arrays.

    The methods are elementwise, so XLA reads the whole rows only for results that span them.
    """

    batch: Rows
    rule: Rule
    cut: Cut

    @classmethod
    def of(cls, batch: Rows, implementation: Implementation | None) -> "Filtered":
        """Finds the cut of each row."""
        return cls.at(batch, reductions.cut(batch, implementation))

    @classmethod
    def at(cls, batch: Rows, cut: Cut) -> "Filtered":
        """From the cut of each row."""
        index = jnp.arange(batch.count, dtype=jnp.int32)[:, None]
        settings = {
            name: values.reshape(1, 1) if len(values) == 1 else batch.entry(values, index)
            for name, values in batch.settings.items()
        }
        return cls(batch, batch.rule(settings), jax.tree.map(lambda field: field[:, None], cut))

    @property
    def is_valid(self) -> Bool[Array, "rows 1"]:
        """Whether each row has a distribution."""
        return ~jnp.isnan(self.cut.peak)

    @property
    def tokens(self) -> Int32[Array, "rows width"]:
        """The token of each score."""
        return self.batch.columns.tokens(self.batch.scores.shape)

    def keeps(
        self, stored: Float[Array, "rows some"], tokens: Int32[Array, "rows some"]
    ) -> Bool[Array, "rows some"]:
        """Whether the filters keep these tokens, which have these scores."""
        is_token = (tokens >= 0) & (tokens < self.batch.vocab)
        return is_token & self.cut.keeps(self.rule.read(stored), tokens)

    def log_weights(
        self, stored: Float[Array, "rows some"], kept: Bool[Array, "rows some"]
    ) -> Float32[Array, "rows some"]:
        """Log-probabilities plus `log(mass)`, and -inf where not kept."""
        scores, peak, possible = self._gradient_safe(stored, kept)
        gap = jnp.log(scores / peak) if self.rule.from_probs else scores - peak
        return jnp.where(possible, self.rule.apply_temperature(gap), -jnp.inf)

    def weights(self) -> Float32[Array, "rows width"]:
        """Probabilities times `mass`."""
        kept = self.keeps(self.batch.scores, self.tokens)
        if self.rule.from_probs and self.rule.temperature is None:
            scores, peak, possible = self._gradient_safe(self.batch.scores, kept)
            return jnp.where(possible, scores / peak, 0.0)
        return jnp.exp(self.log_weights(self.batch.scores, kept))

    def mass(self) -> Float32[Array, "rows 1"]:
        """The sum of `weights`, with its gradient. An invalid row has 1."""
        mass = jnp.where(self.is_valid, self.cut.mass, 1.0)
        return with_gradient_of(mass, self.batch.columns.sum(self.weights()))

    def logprobs(
        self, stored: Float[Array, "rows some"], kept: Bool[Array, "rows some"]
    ) -> Float32[Array, "rows some"]:
        """Log-probabilities of tokens with these scores, and -inf where not kept."""
        return jnp.where(kept, self.log_weights(stored, kept) - jnp.log(self.mass()), -jnp.inf)

    def score(self, tokens: Int32[Array, "rows some"]) -> Float32[Array, "rows some"]:
        """Log-probabilities of any ids, and -inf for those that are not kept tokens."""
        stored = self.batch.columns.take(self.batch.scores, tokens)
        return self.logprobs(stored, self.keeps(stored, tokens))

    def entropy(self) -> Float32[Array, "rows 1"]:
        """In nats, and NaN on an invalid row."""
        log_weights = self.log_weights(
            self.batch.scores, self.keeps(self.batch.scores, self.tokens)
        )
        # Below the clip a weight is 0 anyway, and 0 * -inf is NaN.
        terms, mass = jnp.exp(log_weights) * jnp.maximum(log_weights, -200.0), self.mass()
        return self.or_nan(jnp.log(mass) - self.batch.columns.sum(terms) / mass)

    def or_nan(self, values: Float32[Array, "rows some"]) -> Float32[Array, "rows some"]:
        """`values`, with NaN on invalid rows."""
        return jnp.where(self.is_valid, values, jnp.nan)

    def _gradient_safe(
        self, stored: Float[Array, "rows some"], kept: Bool[Array, "rows some"]
    ) -> tuple[Float32[Array, "rows some"], Float32[Array, "rows 1"], Bool[Array, "rows some"]]:
        """Scores and peaks made finite, to keep NaN out of gradients, and which have mass."""
        scores, finite = stored.astype(jnp.float32), jnp.isfinite(self.cut.peak)
        peak = jnp.where(finite, self.cut.peak, 1.0)
        possible = kept & (finite | (scores == jnp.inf))
        return jnp.where(kept & finite, scores, peak), peak, possible


@jax.custom_jvp
def with_gradient_of(
    value: Float[Array, "*shape"], formula: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """`value`, with the gradient of `formula`, which equals it and is otherwise not computed."""
    del formula
    return value


@with_gradient_of.defjvp
def _with_gradient_of_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    (value, formula), (_, formula_tangent) = primals, tangents
    return with_gradient_of(value, formula), formula_tangent
