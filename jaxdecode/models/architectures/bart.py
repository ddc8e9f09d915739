"""BART (Lewis et al., 2020)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.marks import Attention
from jaxdecode.models.architectures import encoder_decoder
from jaxdecode.models.architectures.encoder_decoder import EMBEDDINGS, Block, Context, layer_norm
from jaxdecode.models.architectures.layers import Dense, Hidden, Norm, Vocabulary
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.layout import Weights

_FIRST_POSITION = 2  # The tables of positions start with two rows that are never read.


@pytree
class _Stack:
    positions: Dense
    norm: Norm
    blocks: tuple[Block, ...]

    @classmethod
    def load(cls, config: Config, weights: Weights, side: str, max_length: int) -> "_Stack":
        shape = _FIRST_POSITION + max_length, config.size("d_model")
        return cls(
            Dense(weights(f"{side}.embed_positions.weight", *shape)),
            layer_norm(config, weights, f"{side}.layernorm_embedding"),
            Block.load_all(config, weights, side, norms_first=False, has_key_bias=True),
        )

    def inputs(self, embedded: Hidden, positions: Int32[Array, "batch new"]) -> Hidden:
        return self.norm(embedded + self.positions.embed(_FIRST_POSITION + positions))


@pytree
class Bart:
    """The original Transformer, with learned positions and one embedding for all its uses."""

    encoder: _Stack
    decoder: _Stack
    embedding: Dense
    own_head: Dense | None
    logit_bias: Float[Array, "1 vocab"] | None
    start: int = static()
    scale: float = static()
    max_length: int = static()

    @classmethod
    def load(cls, config: Config, weights: Weights) -> "Bart":
        """From Transformers' config and tensors."""
        config.choice("tie_word_embeddings", True)
        config.refuse_windows()
        vocab, width = config.size("vocab_size"), config.size("d_model")
        max_length = config.size("max_position_embeddings", 1024)
        has_bias = "final_logits_bias" in weights
        vocabulary = Vocabulary((vocab, width), EMBEDDINGS, "lm_head", is_tied=True)
        return cls(
            encoder=_Stack.load(config, weights, "encoder", max_length),
            decoder=_Stack.load(config, weights, "decoder", max_length),
            embedding=vocabulary.load_embedding(weights),
            own_head=vocabulary.load_head(weights),
            logit_bias=weights("final_logits_bias", 1, vocab, split=1) if has_bias else None,
            start=config.get("decoder_start_token_id", 2),
            scale=width**0.5 if config.get("scale_embedding", False) else 1.0,
            max_length=max_length,
        )

    @property
    def head(self) -> Dense:
        """The embedding or the checkpoint's own head, with a bias if it has one."""
        matrix = (self.own_head or self.embedding).weight
        return Dense(matrix, None if self.logit_bias is None else self.logit_bias[0])

    def encode(
        self, prompts: Int32[Array, "batch length"], inputs: Any
    ) -> tuple[Int32[Array, "batch 1"], Context]:
        """The decoder's first tokens, and what it attends to."""
        if inputs is not None:
            raise TypeError("BART reads only tokens. Leave out inputs=.")
        embedded = self.embedding.embed(jnp.maximum(prompts, 0)) * self.scale
        x = self.encoder.inputs(embedded, jnp.indices(prompts.shape, jnp.int32)[1])
        lengths = (prompts >= 0).sum(1, dtype=jnp.int32)
        for block in self.encoder.blocks:
            x = block.encode(x, lengths)
        context = encoder_decoder.context_for(self.decoder.blocks, x, lengths)
        return jnp.full_like(prompts[:, :1], self.start), context

    def __call__(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Int32[Array, "batch new"],
        attention: Attention,
        context: Context,
    ) -> Hidden:
        x = self.decoder.inputs(self.embedding.embed(tokens) * self.scale, positions)
        return encoder_decoder.decode(self.decoder.blocks, x, attention, context)
