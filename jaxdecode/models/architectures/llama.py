"""Llama 1 to 3 and SmolLM2, and the parts that Mistral, Qwen and Gemma share with them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Int32

from jaxdecode._core.arguments import jitted
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.attention import Heads
from jaxdecode.contract.marks import Attention
from jaxdecode.models.architectures.layers import (
    Dense,
    Fused,
    Hidden,
    Norm,
    Vocabulary,
    merge_heads,
    norm_heads,
    split_heads,
)
from jaxdecode.models.architectures.rotary import Rope, Rotation, head_size
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.layout import Weights


class Variant(NamedTuple):
    """How a relative of Llama differs from it.

    Attributes:
      windows: each layer's sliding window, or `None`. By default no layer has one.
      has_qkv_bias: whether queries, keys and values have a bias, and the output has none.
      has_qk_norm: whether each head of the queries and keys is normed.
      has_gain_offset: see `Norm`.
      scale: of the attention scores, if not the usual one.
      has_output_gate: whether each head's query comes with a gate for that head's output.
      has_partial_rope: whether the config may rotate just a part of each head.
      load_attention: takes the place of `SelfAttention.load`.
      load_mlp: takes the place of `GatedMLP.load`.
    """

    windows: Sequence[int | None] | None = None
    has_qkv_bias: bool = False
    has_qk_norm: bool = False
    has_gain_offset: bool = False
    scale: float | None = None
    has_output_gate: bool = False
    has_partial_rope: bool = False
    load_attention: Callable[..., Any] | None = None
    load_mlp: Callable[..., Any] | None = None

    def norm(self, config: Config, weights: Weights, name: str, size: int | None = None) -> Norm:
        """An RMSNorm, by default of the model's width."""
        gain = weights(f"{name}.weight", size or config.size("hidden_size"))
        return Norm(config.number("rms_norm_eps", 1e-6), gain, has_offset=self.has_gain_offset)


@pytree
class SelfAttention:
    """Grouped-query attention with rotary positions."""

    qkv: Fused
    output: Dense
    query_norm: Norm | None
    key_norm: Norm | None
    head_size: int = static()
    window: int | None = static()
    scale: float | None = static()
    has_gate: bool = static()

    @classmethod
    def load(
        cls, config: Config, weights: Weights, variant: Variant, layer: int
    ) -> "SelfAttention":
        """From Transformers' config and tensors."""
        prefix, width, size = (
            f"layers.{layer}.self_attn",
            config.size("hidden_size"),
            head_size(config),
        )
        heads, groups = config.heads()
        has_bias = config.get("attention_bias", False) and not variant.has_qkv_bias
        counts = {"q": heads * (1 + variant.has_output_gate), "k": groups, "v": groups}
        outputs = {f"{prefix}.{name}_proj": count * size for name, count in counts.items()}
        query_norm, key_norm = (
            variant.norm(config, weights, f"{prefix}.{name}", size) if variant.has_qk_norm else None
            for name in ("q_norm", "k_norm")
        )
        return cls(
            qkv=Fused.load(weights, outputs, width, has_bias or variant.has_qkv_bias, groups),
            output=Dense.load(
                weights, f"{prefix}.o_proj", width, heads * size, has_bias=has_bias, split="inputs"
            ),
            query_norm=query_norm,
            key_norm=key_norm,
            head_size=size,
            window=variant.windows[layer] if variant.windows else None,
            scale=variant.scale,
            has_gate=variant.has_output_gate,
        )

    def __call__(self, x: Hidden, rotate: Rotation, attention: Attention) -> Hidden:
        query, key, value, gate = self.heads(x)
        seen = attention(rotate(query), rotate(key), value, scale=self.scale, window=self.window)
        return self.joined(seen, gate)

    def heads(self, x: Hidden) -> tuple[Heads, Heads, Heads, Heads | None]:
        """The queries and keys before they are rotated, the values, and any gates."""
        (query, key, value), gate = (split_heads(x, self.head_size) for x in self.qkv(x)), None
        if self.has_gate:
            query, gate = query[:, :, ::2], query[:, :, 1::2]
        if self.query_norm and self.key_norm:
            query, key = norm_heads(self.query_norm, self.key_norm, query, key, value)
        return query, key, value, gate

    def joined(self, seen: Heads, gate: Heads | None) -> Hidden:
        """The output, from what each head saw."""
        return self.output(merge_heads(seen if gate is None else seen * jax.nn.sigmoid(gate)))


@pytree
class GatedMLP:
    """A feed-forward layer in which one projection gates another (Shazeer, 2020)."""

    gate_and_up: Fused
    down: Dense
    activation: str = static()

    @classmethod
    def load(cls, config: Config, weights: Weights, layer: int, activation: str) -> "GatedMLP":
        """From Transformers' config and tensors."""
        inner = config.size("intermediate_size")
        return cls.named(config, weights, f"layers.{layer}.mlp", inner, activation)

    @classmethod
    def named(
        cls, config: Config, weights: Weights, prefix: str, inner: int, activation: str
    ) -> "GatedMLP":
        """From the tensors under any name, of any inner size."""
        width, has_bias = config.size("hidden_size"), config.get("mlp_bias", False)
        outputs = {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}
        return cls(
            Fused.load(weights, outputs, width, has_bias=has_bias),
            Dense.load(
                weights, f"{prefix}.down_proj", width, inner, has_bias=has_bias, split="inputs"
            ),
            activation,
        )

    def __call__(self, x: Hidden) -> Hidden:
        return self.down(self.gate_and_up.dense.gated(x, self.activation))


@pytree
class Block:
    """A layer: attention and then a feed-forward layer, each after a norm."""

    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: GatedMLP

    @classmethod
    def load(cls, config: Config, weights: Weights, variant: Variant, layer: int) -> "Block":
        """From Transformers' config and tensors."""
        activation = config.choice("hidden_act", "silu", *ACTIVATIONS)
        return cls(
            attention_norm=variant.norm(config, weights, f"layers.{layer}.input_layernorm"),
            attention=(variant.load_attention or SelfAttention.load)(
                config, weights, variant, layer
            ),
            mlp_norm=variant.norm(config, weights, f"layers.{layer}.post_attention_layernorm"),
            mlp=(variant.load_mlp or GatedMLP.load)(config, weights, layer, activation),
        )

    @jitted()  # So that it is traced once for all layers.
    def __call__(self, x: Hidden, rotate: Rotation, attention: Attention) -> Hidden:
        x += self.attention(self.attention_norm(x), rotate, attention)
        return x + self.mlp(self.mlp_norm(x))


@pytree
class Llama:
    """Rotary positions, grouped queries, RMSNorm, and a gated feed-forward layer."""

    blocks: tuple[Block, ...]
    embedding: Dense
    norm: Norm
    head: Dense | None
    rope: Rope = static()
    max_length: int = static()

    @classmethod
    def load(cls, config: Config, weights: Weights, variant: Variant | None = None) -> "Llama":
        """From Transformers' config and tensors."""
        variant = variant or Variant()
        rope = Rope.of(config, may_be_partial=variant.has_partial_rope)
        if variant.windows is None:
            config.refuse_windows()
        depth, tied = config.size("num_hidden_layers"), config.get("tie_word_embeddings", False)
        shape = config.size("vocab_size"), config.size("hidden_size")
        vocabulary = Vocabulary(shape, ["embed_tokens"], "lm_head", tied)
        return cls(
            max_length=max(config.size("max_position_embeddings", 2048), rope.length),
            rope=rope,
            blocks=tuple(Block.load(config, weights, variant, i) for i in range(depth)),
            embedding=vocabulary.load_embedding(weights),
            norm=variant.norm(config, weights, "norm"),
            head=vocabulary.load_head(weights),
        )

    def __call__(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Int32[Array, "batch new"],
        attention: Attention,
    ) -> Hidden:
        x, rotate = self.embedding.embed(tokens), self.rope.at(positions)
        for block in self.blocks:
            x = block(attention.tap(x), rotate, attention)
        return self.norm(x)
