"""Ending a model's reasoning once it has spent its budget."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.pytrees import pytree, replace
from jaxdecode.processors.bans import ForcedTokens
from jaxdecode.processors.history import History
from jaxdecode.processors.settings import Logits


@pytree
class ThinkingBudget:
    """Forces the token that ends reasoning, if the model has not written it in time.

    Attributes:
      end: that token, at the place where the budget is spent.
      start: the token that an answer starts with if it reasons.
      is_open: whether the prompt has started the reasoning already.
    """

    end: ForcedTokens
    start: Int32[Array, " #batch"]
    is_open: Bool[Array, " #batch"]

    def __call__(self, logits: Logits, history: History) -> Logits:
        """See `Processor`."""
        places = jnp.indices(history.tokens.shape, jnp.int32)[1] - history.prompt_lengths[:, None]
        has_started = ((places == 0) & (history.tokens == self.start[:, None])).any(1)
        has_ended = ((places >= 0) & (history.tokens == self.end.tokens)).any(1)
        is_thinking = (self.is_open | has_started) & ~has_ended
        end = replace(self.end, position=jnp.where(is_thinking, self.end.position, -1))
        return end(logits, history)
