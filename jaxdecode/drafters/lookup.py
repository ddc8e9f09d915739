"""Drafts from text that came up before."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxdecode._core.arguments import check_count, jitted
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.drafters.interface import Draft, DraftRequest


@pytree
class PromptLookup:
    """Drafts what followed the last tokens when they came up before, in the prompt or the output.

    The longest match wins, and then the latest (after Saxena, 2023).

    Attributes:
      min_ngram: the shortest match to draft from. Static.
      max_ngram: matches count up to this length. Static.
    """

    min_ngram: int = static(default=1)
    max_ngram: int = static(default=8)

    def __post_init__(self) -> None:
        check_count("min_ngram", self.min_ngram, 1, check_count("max_ngram", self.max_ngram, 1))

    @jitted("max_new_tokens")
    def init(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int
    ) -> Int32[Array, "batch length"]:
        """See `Drafter`."""
        # Padded on the left, so that the output can follow it.
        return jax.vmap(jnp.roll)(prompts, (prompts < 0).sum(1))

    def propose(
        self, state: Int32[Array, "batch length"], request: DraftRequest
    ) -> tuple[Draft, Int32[Array, "batch length"]]:
        """See `Drafter`."""

        def look_up(text: Int32[Array, " size"], end: Int32[Array, ""]) -> Array:
            places = jnp.arange(len(text), dtype=jnp.int32)
            matches, length = places < end - 1, jnp.zeros_like(places)
            for back in range(self.max_ngram):
                earlier = jnp.pad(text, (back, 0), constant_values=-1)[: len(text)]
                matches &= (earlier == text[end - 1 - back]) & (earlier >= 0)
                length += matches.astype(jnp.int32)
            start = jnp.where(length == length.max(), places, 0).max() + 1
            # Past the end of the text, a match goes on into its own continuation.
            offsets = jnp.arange(request.max_drafts, dtype=jnp.int32) % jnp.maximum(end - start, 1)
            return jnp.where(length.max() >= self.min_ngram, text[start + offsets], -1)

        texts = jnp.concatenate([state, request.tokens], axis=1)
        return Draft(jax.vmap(look_up)(texts, state.shape[1] + request.lengths)), state
