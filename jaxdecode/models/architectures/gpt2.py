"""GPT-2 (Radford et al., 2019)."""

from typing import Any

from jaxtyping import Array, Int32

from jaxdecode._core.arguments import jitted
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.marks import Attention
from jaxdecode.models.architectures.layers import (
    Dense,
    Fused,
    Hidden,
    Norm,
    Vocabulary,
    merge_heads,
    split_heads,
)
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.layout import Weights


@pytree
class _Block:
    attention_norm: Norm
    qkv: Fused
    output: Dense
    mlp_norm: Norm
    up: Dense
    down: Dense
    head_size: int = static()
    activation: str = static()

    @classmethod
    def load(cls, config: Config, weights: Weights, prefix: str) -> "_Block":
        def dense(name: str, outputs: int, inputs: int, split: Any) -> Dense:
            stored = {"has_bias": True, "is_transposed": True}
            return Dense.load(weights, f"{prefix}.{name}", outputs, inputs, split=split, **stored)

        def qkv() -> Fused:
            joined = dense("attn.c_attn", 3 * width, width, split="outputs")
            return Fused.of(weights, [joined.weight], [joined.bias], sizes=(width,) * 3)

        width = config.size("n_embd")
        inner = config.size("n_inner", 4 * width)
        return cls(
            head_size=width // config.size("n_head"),
            activation=config.choice("activation_function", "gelu_new", *ACTIVATIONS),
            attention_norm=_norm(config, weights, f"{prefix}.ln_1"),
            qkv=qkv(),
            output=dense("attn.c_proj", width, width, split="inputs"),
            mlp_norm=_norm(config, weights, f"{prefix}.ln_2"),
            up=dense("mlp.c_fc", inner, width, split="outputs"),
            down=dense("mlp.c_proj", width, inner, split="inputs"),
        )

    @jitted()  # So that it is traced once for all layers.
    def __call__(self, x: Hidden, attention: Attention) -> Hidden:
        parts = self.qkv(self.attention_norm(x))
        query, key, value = (split_heads(part, self.head_size) for part in parts)
        x += self.output(merge_heads(attention(query, key, value)))
        return x + self.down(ACTIVATIONS[self.activation](self.up(self.mlp_norm(x))))


@pytree
class GPT2:
    """Learned positions, LayerNorm, and a plain feed-forward layer."""

    blocks: tuple[_Block, ...]
    embedding: Dense
    positions: Dense
    norm: Norm
    head: Dense | None
    max_length: int = static()

    @classmethod
    def load(cls, config: Config, weights: Weights) -> "GPT2":
        """From Transformers' config and tensors."""
        config.refuse_windows()
        config.choice("scale_attn_weights", True)
        config.choice("scale_attn_by_inverse_layer_idx", False)
        config.choice("add_cross_attention", False)
        vocab, width = config.size("vocab_size"), config.size("n_embd")
        max_length, tied = config.size("n_positions", 1024), config.get("tie_word_embeddings", True)
        vocabulary = Vocabulary((vocab, width), ["wte"], "lm_head", tied)
        return cls(
            blocks=tuple(
                _Block.load(config, weights, f"h.{i}") for i in range(config.size("n_layer"))
            ),
            embedding=vocabulary.load_embedding(weights),
            positions=Dense(weights("wpe.weight", max_length, width)),
            norm=_norm(config, weights, "ln_f"),
            head=vocabulary.load_head(weights),
            max_length=max_length,
        )

    def __call__(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Int32[Array, "batch new"],
        attention: Attention,
    ) -> Hidden:
        x = self.embedding.embed(tokens) + self.positions.embed(positions)
        for block in self.blocks:
            x = block(attention.tap(x), attention)
        return self.norm(x)


def _norm(config: Config, weights: Weights, name: str) -> Norm:
    gain, bias = (weights(f"{name}.{part}", config.size("n_embd")) for part in ("weight", "bias"))
    return Norm(config.number("layer_norm_epsilon", 1e-5), gain, bias)
