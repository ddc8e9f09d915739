"""The model contract, for any decoder-only Transformer."""

from typing import Protocol

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxdecode.models.attention import Attend, Extender, Filler, KVCache
from jaxdecode.models.layers import Dense


class Transformer(Protocol):
    """An architecture, with attention left to its caller."""

    max_length: int
    embedding: Dense
    head: Dense | None

    def __call__(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Int32[Array, "batch new"],
        attend: Attend,
    ) -> Float[Array, "batch new width"]: ...


class CausalLM(nnx.Module):
    """A decoder-only language model with a KV cache. It is a `jd.Model`."""

    def __init__(self, transformer: Transformer) -> None:
        self.transformer = transformer

    @property
    def max_length(self) -> int:
        """The most tokens that the model can read."""
        return self.transformer.max_length

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""
        return self.transformer.embedding.weight.shape[0]

    def prefill(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int
    ) -> tuple[Float[Array, "batch vocab"], KVCache]:
        """See `jd.Model`."""
        batch, length = prompts.shape
        # The last new token is never read.
        if length + max_new_tokens - 1 > self.max_length:
            raise ValueError(
                f"prompts of {length} tokens and max_new_tokens={max_new_tokens} are too long for "
                f"this model, which reads at most {self.max_length} tokens. Shorten one of them."
            )
        lengths = (prompts >= 0).sum(1, dtype=jnp.int32)
        positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), prompts.shape)
        filler = Filler(room=max_new_tokens - 1)
        hidden = self.transformer(jnp.maximum(prompts, 0), positions, filler)
        last = hidden[jnp.arange(batch, dtype=jnp.int32), lengths - 1]
        return self._logits(last), KVCache(tuple(filler.layers), lengths)

    def decode(
        self, tokens: Int32[Array, " batch"], cache: KVCache
    ) -> tuple[Float[Array, "batch vocab"], KVCache]:
        """See `jd.Model`."""
        extender = Extender(cache, 1)
        hidden = self.transformer(tokens[:, None], extender.slots, extender)
        return self._logits(hidden[:, 0]), KVCache(tuple(extender.layers), cache.lengths + 1)

    def _logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch vocab"]:
        return (self.transformer.head or self.transformer.embedding)(hidden)
