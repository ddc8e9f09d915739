"""What is left of a target distribution once a draft's is taken from it."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from jaxdecode._core.pytrees import pytree
from jaxdecode.reductions.constants import RESIDUAL_FLOOR
from jaxdecode.reductions.rows import Cut
from jaxdecode.reductions.rule import Rule


@pytree
class Residuals:
    """`max(scale * p - q, 0)` at each position of each request, and when a position is chosen.

    The chosen position is the last one whose residual sums to more than its `min_mass`.

    Attributes:
      min_mass: +inf rules a position out, so that its rows are not read. Each request has a
        position where it is negative, which always passes.
      scale: the target's factor.
      target: the target's cuts.
      draft: the draft's cuts. With no draft scores, `q` is 1 at `greedy_token`. A position with no
        draft has a NaN peak and a `greedy_token` of -1.
    """

    min_mass: Float32[Array, "requests positions"]
    scale: Float32[Array, "requests positions"]
    target: Cut
    draft: Cut

    def weights(
        self,
        target: tuple[Rule, Float[Array, "..."]],
        draft: tuple[Rule, Float[Array, "..."]] | None,
        tokens: Int32[Array, "..."],
    ) -> Float32[Array, "..."]:
        """The residual of some tokens, from rules and stored scores. `self` is of one position."""
        rule, stored = target
        p = self.target.probabilities(rule, stored, tokens)
        if draft is None:
            q = (tokens == self.draft.greedy_token).astype(jnp.float32)
        else:
            rule, stored = draft
            q = self.draft.probabilities(rule, stored, tokens)
        return jnp.maximum(self.scale * p - q, RESIDUAL_FLOOR * p)
