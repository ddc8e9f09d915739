"""T5 (Raffel et al., 2020), T5 v1.1 and Flan-T5."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxdecode._core.arguments import jitted
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.layer_caches import KeysAndValues
from jaxdecode.contract.marks import Attention
from jaxdecode.models.architectures.encoder_decoder import (
    EMBEDDINGS,
    Bias,
    Context,
    Projections,
    context_for,
)
from jaxdecode.models.architectures.layers import (
    Dense,
    Hidden,
    Norm,
    Vocabulary,
)
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.layout import Weights


def _projections(config: Config, weights: Weights, prefix: str, name: str) -> Projections:
    head_size, width = config.size("d_kv"), config.size("d_model")
    inner, norm = (
        head_size * config.size("num_heads"),
        _norm(config, weights, f"{prefix}.layer_norm"),
    )
    query, key, value = (
        Dense.load(weights, f"{prefix}.{name}.{part}", inner, width, split="outputs")
        for part in "qkv"
    )
    output = Dense.load(weights, f"{prefix}.{name}.o", width, inner, split="inputs")
    return Projections(norm, query, key, value, output, head_size, scale=1.0)


@pytree
class _FeedForward:
    norm: Norm
    up: Dense
    linear: Dense | None
    down: Dense
    activation: str = static()

    @classmethod
    def load(cls, config: Config, weights: Weights, prefix: str) -> "_FeedForward":
        def dense(name: str, outputs: int, inputs: int, split: Any = "outputs") -> Dense:
            return Dense.load(
                weights, f"{prefix}.DenseReluDense.{name}", outputs, inputs, split=split
            )

        kind = config.choice("feed_forward_proj", "relu", "gelu", "gated-gelu", "gated-silu")
        usual = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        is_gated = config.choice("is_gated_act", kind.startswith("gated"))
        width, inner = config.size("d_model"), config.size("d_ff")
        return cls(
            activation=config.choice("dense_act_fn", usual),
            norm=_norm(config, weights, f"{prefix}.layer_norm"),
            up=dense("wi_0" if is_gated else "wi", inner, width),
            linear=dense("wi_1", inner, width) if is_gated else None,
            down=dense("wo", width, inner, split="inputs"),
        )

    def __call__(self, x: Hidden) -> Hidden:
        x = self.norm(x)
        inner = ACTIVATIONS[self.activation](self.up(x))
        return self.down(inner * self.linear(x) if self.linear else inner)


@pytree
class _Block:
    own: Projections
    cross: Any  # `Projections` in the decoder.
    feed_forward: _FeedForward

    @classmethod
    def load(cls, config: Config, weights: Weights, prefix: str, is_decoder: bool) -> "_Block":
        own, cross = _projections(config, weights, f"{prefix}.0", "SelfAttention"), None
        if is_decoder:
            cross = _projections(config, weights, f"{prefix}.1", "EncDecAttention")
        return cls(own, cross, _FeedForward.load(config, weights, f"{prefix}.{1 + is_decoder}"))

    @jitted()  # So that it is traced once for all layers.
    def encode(self, x: Hidden, lengths: Array, bias: Bias) -> Hidden:
        normed = self.own.norm(x)
        x += self.own.over(self.own.keys_and_values(normed), normed, lengths, bias)
        return x + self.feed_forward(x)

    @jitted()
    def decode(
        self, x: Hidden, attention: Attention, bias: Bias, encoded: KeysAndValues, lengths: Array
    ) -> Hidden:
        x += self.own.causal(self.own.norm(x), attention, bias)
        x += self.cross.over(encoded, self.cross.norm(x), lengths)
        return x + self.feed_forward(x)


@pytree
class _Stack:
    blocks: tuple[_Block, ...]
    norm: Norm
    biases: Float[Array, "buckets heads"]
    reach: int = static()

    @classmethod
    def load(cls, config: Config, weights: Weights, name: str, depth: int) -> "_Stack":
        prefixes = (f"{name}.block.{i}.layer" for i in range(depth))
        table = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        buckets = config.size("relative_attention_num_buckets", 32)
        return cls(
            blocks=tuple(
                _Block.load(config, weights, each, name == "decoder") for each in prefixes
            ),
            norm=_norm(config, weights, f"{name}.final_layer_norm"),
            biases=weights(table, buckets, config.size("num_heads")),
            reach=config.size("relative_attention_max_distance", 128),
        )

    def bias(self, two_sided: bool) -> Bias:
        return jnp.take(self.biases, _buckets(len(self.biases), self.reach, two_sided), axis=0).T


@pytree
class T5:
    """Relative positions, RMSNorm, unscaled attention, and an encoder's output to attend to."""

    decoder: _Stack
    encoder: _Stack
    embedding: Dense
    head: Dense | None
    start: int = static()
    scale: float = static()
    max_length: ClassVar[int] = 8192  # Relative positions set no limit. It was trained on 512.

    @classmethod
    def load(cls, config: Config, weights: Weights) -> "T5":
        """From Transformers' config and tensors."""
        config.refuse_windows()
        vocab, width = config.size("vocab_size"), config.size("d_model")
        depth = config.size("num_decoder_layers", config.size("num_layers"))
        # Transformers 5 calls every T5 tied, and records in a setting of its own which ones are.
        tied = config.get("tie_word_embeddings", True) and config.get("scale_decoder_outputs", True)
        # Without a head in the file, even an unscaled model reads its logits off the embedding.
        reads_embedding = tied or "lm_head.weight" not in weights
        vocabulary = Vocabulary((vocab, width), EMBEDDINGS, "lm_head", reads_embedding)
        return cls(
            decoder=_Stack.load(config, weights, "decoder", depth),
            encoder=_Stack.load(config, weights, "encoder", config.size("num_layers")),
            embedding=vocabulary.load_embedding(weights),
            head=vocabulary.load_head(weights),
            start=config.get("decoder_start_token_id", config.get("pad_token_id", 0)),
            scale=width**-0.5 if tied else 1.0,
        )

    def encode(
        self, prompts: Int32[Array, "batch length"], inputs: Any
    ) -> tuple[Int32[Array, "batch 1"], Context]:
        """The decoder's first tokens, and what it attends to."""
        if inputs is not None:
            raise TypeError("T5 reads only tokens. Leave out inputs=.")
        x, bias = self.embedding.embed(jnp.maximum(prompts, 0)), self.encoder.bias(two_sided=True)
        lengths = (prompts >= 0).sum(1, dtype=jnp.int32)
        for block in self.encoder.blocks:
            x = block.encode(x, lengths, bias)
        context = context_for(self.decoder.blocks, self.encoder.norm(x), lengths)
        return jnp.full_like(prompts[:, :1], self.start), context

    def __call__(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Array,
        attention: Attention,
        context: Context,
    ) -> Hidden:
        x, bias = self.embedding.embed(tokens), self.decoder.bias(two_sided=False)
        for block, encoded in zip(self.decoder.blocks, context.layers, strict=True):
            x = block.decode(attention.tap(x), attention, bias, encoded, context.lengths)
        return self.decoder.norm(x) * self.scale


def _norm(config: Config, weights: Weights, name: str) -> Norm:
    gain = weights(f"{name}.weight", config.size("d_model"))
    return Norm(config.number("layer_norm_epsilon", 1e-6), gain)


def _buckets(count: int, reach: int, two_sided: bool) -> np.ndarray:
    """The bucket of each offset from `-reach` to `reach`: exact when near, logarithmic when far."""
    offsets = np.arange(-reach, reach + 1)
    each_side = count // 2 if two_sided else count
    exact, distance = each_side // 2, abs(offsets) if two_sided else np.maximum(-offsets, 0)
    # In float32, as in training, since some distances fall on the edge of a bucket.
    ratio = np.maximum(distance, exact).astype(np.float32) / np.float32(exact)
    share = np.log(ratio.astype(np.float64)).astype(np.float32) / np.float32(np.log(reach / exact))
    far = np.minimum(exact + (share * np.float32(each_side - exact)).astype(int), each_side - 1)
    buckets = np.where(distance < exact, distance, far) + each_side * (two_sided & (offsets > 0))
    return buckets.astype(np.int32)
