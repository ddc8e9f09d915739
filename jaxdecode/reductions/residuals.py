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

    The chosen position is the last one whose residual sums to more than its `need`.

    Attributes:
      need: +inf rules a position out, unread. Each request has a position with a negative need.
      scale: the target's factor.
      target: the target's cuts.
      draft: the draft's cuts. With no draft scores, `q` is 1 at `only`. A position with no draft
        has a NaN peak and an `only` of -1.
    """

    need: Float32[Array, "requests positions"]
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
        p = self.target.probabilities(*target, tokens)
        if draft is None:
            q = (tokens == self.draft.only).astype(jnp.float32)
        else:
            q = self.draft.probabilities(*draft, tokens)
        return jnp.maximum(self.scale * p - q, RESIDUAL_FLOOR * p)
