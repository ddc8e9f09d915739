"""Whisper (Radford et al., 2023)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.marks import Attention
from jaxdecode.models.architectures import encoder_decoder
from jaxdecode.models.architectures.encoder_decoder import Block, Context, layer_norm
from jaxdecode.models.architectures.layers import Dense, Hidden, Norm, Vocabulary
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.layout import Weights


@pytree
class _Convolution:
    weight: Float[Array, "out in 3"]
    bias: Float[Array, " out"]
    stride: int = static()

    @classmethod
    def load(cls, weights: Weights, name: str, outputs: int, inputs: int, stride: int) -> Any:
        weight = weights(f"encoder.{name}.weight", outputs, inputs, 3)
        return cls(weight, weights(f"encoder.{name}.bias", outputs), stride)

    def __call__(self, x: Float[Array, "batch in frames"]) -> Float[Array, "batch out fewer"]:
        y = lax.conv_general_dilated(
            x, self.weight, [self.stride], padding=[(1, 1)], precision=lax.Precision.HIGHEST
        )
        return ACTIVATIONS["gelu"](y + self.bias[None, :, None])


@pytree
class _Stack:
    positions: Dense
    blocks: tuple[Block, ...]
    norm: Norm

    @classmethod
    def load(cls, config: Config, weights: Weights, side: str, length: int) -> "_Stack":
        return cls(
            Dense(weights(f"{side}.embed_positions.weight", length, config.size("d_model"))),
            Block.load_all(config, weights, side, norms_first=True, has_key_bias=False),
            layer_norm(config, weights, f"{side}.layer_norm"),
        )


@pytree
class Whisper:
    """A Transformer whose encoder reads a spectrogram. The prompts go to its decoder."""

    convolutions: tuple[_Convolution, _Convolution]
    encoder: _Stack
    decoder: _Stack
    embedding: Dense
    head: Dense | None
    max_length: int = static()

    @classmethod
    def load(cls, config: Config, weights: Weights) -> "Whisper":
        """From Transformers' config and tensors."""
        config.choice("scale_embedding", False)
        config.refuse_windows()
        vocab, width = config.size("vocab_size"), config.size("d_model")
        max_length = config.size("max_target_positions", 448)
        tied = config.get("tie_word_embeddings", True)
        vocabulary = Vocabulary((vocab, width), ["decoder.embed_tokens"], "proj_out", tied)
        return cls(
            convolutions=(
                _Convolution.load(
                    weights, "conv1", width, config.size("num_mel_bins", 80), stride=1
                ),
                _Convolution.load(weights, "conv2", width, width, stride=2),
            ),
            encoder=_Stack.load(
                config, weights, "encoder", config.size("max_source_positions", 1500)
            ),
            decoder=_Stack.load(config, weights, "decoder", max_length),
            embedding=vocabulary.load_embedding(weights),
            head=vocabulary.load_head(weights),
            max_length=max_length,
        )

    @property
    def feature_shape(self) -> tuple[int, int]:
        """The mel bins and the frames of a clip's spectrogram."""
        return self.convolutions[0].weight.shape[1], 2 * len(self.encoder.positions.weight)

    def encode(
        self, prompts: Int32[Array, "batch length"], features: Any
    ) -> tuple[Int32[Array, "batch length"], Context]:
        """The prompts as they are, and what the decoder attends to."""
        if getattr(features, "shape", ())[1:] != self.feature_shape:
            bins, frames = self.feature_shape
            raise ValueError(
                f"Whisper needs inputs= of shape [batch, {bins}, {frames}], from "
                f"jd.models.audio_features. Got {jax.tree.map(jnp.shape, features)}."
            )
        x = features.astype(self.embedding.weight.dtype)
        for convolution in self.convolutions:
            x = convolution(x)
        x = x.swapaxes(1, 2) + self.encoder.positions.weight[None]
        lengths = jnp.full_like(prompts[:, 0], x.shape[1])  # It was trained to hear the padding.
        for block in self.encoder.blocks:
            x = block.encode(x, lengths)
        x = self.encoder.norm(x)
        return prompts, encoder_decoder.context_for(self.decoder.blocks, x, lengths)

    def __call__(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Int32[Array, "batch new"],
        attention: Attention,
        context: Context,
    ) -> Hidden:
        x = self.embedding.embed(tokens) + self.decoder.positions.embed(positions)
        return self.decoder.norm(encoder_decoder.decode(self.decoder.blocks, x, attention, context))
