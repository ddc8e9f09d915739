"""The model contract, for any Transformer."""

import dataclasses
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode.models.architectures.layers import Dense
from jaxdecode.models.attention import KVCache, SelfAttention

# Through ancestry, each beam scores the slots of all the others too. Past this width that costs
# more than copying the cache does.
_MAX_ANCESTRY_BEAMS = 32


class Decoder(Protocol):
    """An architecture, with its cache left to the caller.

    One with an encoder also has `encode(prompts) -> (the decoder's first tokens, context)`.
    """

    max_length: int
    embedding: Dense
    head: Dense | None

    def __call__(
        self, tokens: Int32[Array, "batch new"], attention: SelfAttention
    ) -> Float[Array, "batch new width"]: ...


class _BeamCache(NamedTuple):
    """One cache for all of a request's beams, which is appended to and never reordered.

    Attributes:
      shared: the prompt, and then every token that any beam has had.
      visible: which slots hold each beam's ancestors.
      position: the position of the beams' next tokens.
    """

    shared: KVCache
    visible: Bool[Array, "batch beams slots"]
    position: Int32[Array, "batch 1"]


class LanguageModel(nnx.Module):
    """A decoder with a KV cache, and perhaps an encoder for its prompts. It is a `jd.Model`."""

    def __init__(self, decoder: Decoder, vocabulary: str | None = None) -> None:
        self._decoder = decoder
        self._vocabulary = vocabulary  # A digest of the tokenizer, to check a drafter against.

    @property
    def max_length(self) -> int:
        """The most tokens that the model can read, prompt and output together."""
        return self._decoder.max_length

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""
        return self._decoder.embedding.weight.shape[0]

    @property
    def has_encoder(self) -> bool:
        """Whether an encoder reads the prompts, so that the output does not go on from them."""
        return hasattr(self._decoder, "encode")

    def prefill(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int
    ) -> tuple[Float[Array, "batch vocab"], KVCache]:
        """See `jd.Model`."""
        # The last new token is never read.
        if prompts.shape[1] + max_new_tokens - 1 > self.max_length:
            raise ValueError(
                f"prompts of {prompts.shape[1]} tokens, counting padding, and max_new_tokens="
                f"{max_new_tokens} are too long for this model, which reads at most "
                f"{self.max_length} tokens. Shorten one."
            )
        hidden, cache = self._read(prompts)
        last = hidden[jnp.arange(len(prompts), dtype=jnp.int32), cache.lengths - 1]
        return self._output(last), cache.with_room(max_new_tokens - 1)

    def decode(
        self, tokens: Int32[Array, " batch"], cache: KVCache
    ) -> tuple[Float[Array, "batch vocab"], KVCache]:
        """See `jd.Model`."""
        logits, cache = self.extend(tokens[:, None], cache)
        return logits[:, 0], cache

    def extend(
        self, tokens: Int32[Array, "batch new"], cache: KVCache
    ) -> tuple[Float[Array, "batch new vocab"], KVCache]:
        """See `jd.SpeculativeModel`."""
        slots = cache.next_slots(tokens.shape[1])
        hidden, cache = self._extend(tokens, slots, cache.slots() <= slots[..., None], cache)
        return self._output(hidden), cache

    def drop(self, cache: KVCache, counts: Int32[Array, " batch"]) -> KVCache:
        """See `jd.SpeculativeModel`."""
        return dataclasses.replace(cache, lengths=cache.lengths - counts)

    def extend_tree(
        self,
        tokens: Int32[Array, "batch nodes"],
        depths: Int32[Array, "batch nodes"],
        mask: Bool[Array, "batch nodes nodes"],
        cache: KVCache,
    ) -> tuple[Float[Array, "batch nodes vocab"], Float[Array, "batch nodes width"], KVCache]:
        """See `jd.TreeModel`."""
        node = cache.slots() - cache.lengths[:, None, None]
        is_ancestor = jnp.take_along_axis(mask, jnp.maximum(node, 0), axis=2, fill_value=False)
        positions = cache.lengths[:, None] + depths
        hidden, after = self._extend(tokens, positions, (node < 0) | is_ancestor, cache)
        return self._output(hidden), hidden, dataclasses.replace(after, lengths=cache.lengths)

    def keep_path(self, cache: KVCache, path: Int32[Array, "batch length"]) -> KVCache:
        """See `jd.TreeModel`."""
        return cache.compact(path)

    @property
    def _output(self) -> Dense:
        """The map from the last hidden state to the logits."""
        return self._decoder.head or self._decoder.embedding

    def _decoder_prompts(self, prompts: Int32[Array, "batch length"]) -> Int32[Array, "batch read"]:
        """The tokens that the decoder starts from."""
        encode = getattr(self._decoder, "encode", None)
        return encode(prompts)[0] if encode else prompts

    def _read(
        self, prompts: Int32[Array, "batch length"]
    ) -> tuple[Float[Array, "batch read width"], KVCache]:
        """The last hidden state at each token that the decoder starts from, and a full cache."""
        encode = getattr(self._decoder, "encode", None)
        tokens, context = encode(prompts) if encode else (prompts, None)
        positions = jnp.indices(tokens.shape, jnp.int32)[1]
        causal = jnp.tri(tokens.shape[1], dtype=bool)[None]
        attention = SelfAttention(positions, causal, context=context)
        hidden = self._decoder(jnp.maximum(tokens, 0), attention)
        return hidden, attention.cache((tokens >= 0).sum(1, dtype=jnp.int32))

    def _branch(self, cache: KVCache, beams: int, max_new_tokens: int) -> _BeamCache | None:
        """The cache of each request's beams, or `None` where it is faster to reorder copies."""
        if beams > _MAX_ANCESTRY_BEAMS:
            return None
        shared = cache.with_room((beams - 1) * (max_new_tokens - 1))
        is_prompt = shared.slots() < cache.lengths[:, None, None]
        return _BeamCache(shared, jnp.repeat(is_prompt, beams, axis=1), cache.lengths[:, None])

    def _decode_beams(
        self,
        tokens: Int32[Array, "batch beams"],
        parents: Int32[Array, "batch beams"],
        cache: _BeamCache,
    ) -> tuple[Float[Array, "batch beams vocab"], _BeamCache]:
        """Reads a token for each beam, which sees what its parent saw, and itself."""
        own = cache.shared.slots() == cache.shared.next_slots(tokens.shape[1])[..., None]
        visible = jnp.take_along_axis(cache.visible, parents[..., None], axis=1, mode="clip") | own
        positions = jnp.broadcast_to(cache.position, tokens.shape)
        hidden, shared = self._extend(tokens, positions, visible, cache.shared)
        return self._output(hidden), _BeamCache(shared, visible, cache.position + 1)

    def _extend(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Int32[Array, "batch new"],
        visible: Bool[Array, "batch new slots"],
        cache: KVCache,
    ) -> tuple[Float[Array, "batch new width"], KVCache]:
        attention = SelfAttention(positions, visible, cache)
        hidden = self._decoder(tokens, attention)
        return hidden, attention.cache(cache.lengths + tokens.shape[1])
