"""GPT-2 (Radford et al., 2019)."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxdecode.models.architectures.layers import Dense, Norm, merge_heads, split_heads
from jaxdecode.models.attention import SelfAttention
from jaxdecode.models.io.checkpoint import Weights
from jaxdecode.models.io.config import ACTIVATIONS, Config


class GPT2(nnx.Module):
    """Learned positions, LayerNorm, and a plain feed-forward layer."""

    def __init__(self, config: Config, weights: Weights) -> None:
        config.choice("scale_attn_weights", True)
        config.choice("scale_attn_by_inverse_layer_idx", False)
        config.choice("add_cross_attention", False)
        vocab, width = config.size("vocab_size"), config.size("n_embd")
        self.max_length = config.size("n_positions", 1024)
        self.blocks = nnx.List(
            [_Block(config, weights, f"h.{i}") for i in range(config.size("n_layer"))]
        )
        self.embedding = Dense(weights("wte.weight", vocab, width))
        self.positions = Dense(weights("wpe.weight", self.max_length, width))
        self.norm = _norm(config, weights, "ln_f")
        tied = config.get("tie_word_embeddings", True)
        self.head = None if tied else Dense(weights("lm_head.weight", vocab, width))

    def __call__(
        self, tokens: Int32[Array, "batch new"], attention: SelfAttention
    ) -> Float[Array, "batch new width"]:
        x = self.embedding.embed(tokens) + self.positions.embed(attention.positions)
        for block in self.blocks:
            x = block(x, attention)
        return self.norm(x)


class _Block(nnx.Module):
    def __init__(self, config: Config, weights: Weights, prefix: str) -> None:
        def dense(name: str, inputs: int, outputs: int) -> Dense:
            weight = weights(f"{prefix}.{name}.weight", inputs, outputs)
            return Dense(weight.T, weights(f"{prefix}.{name}.bias", outputs))

        width = config.size("n_embd")
        inner = config.size("n_inner", 4 * width)
        self.head_size = width // config.size("n_head")
        self.activation = config.choice("activation_function", "gelu_new", *ACTIVATIONS)
        self.attention_norm = _norm(config, weights, f"{prefix}.ln_1")
        self.qkv = dense("attn.c_attn", width, 3 * width)
        self.output = dense("attn.c_proj", width, width)
        self.mlp_norm = _norm(config, weights, f"{prefix}.ln_2")
        self.up = dense("mlp.c_fc", width, inner)
        self.down = dense("mlp.c_proj", inner, width)

    def __call__(
        self, x: Float[Array, "batch new width"], attention: SelfAttention
    ) -> Float[Array, "batch new width"]:
        heads = split_heads(self.qkv(self.attention_norm(x)), self.head_size)
        queries, keys, values = jnp.split(heads, 3, axis=1)
        x += self.output(merge_heads(attention(queries * self.head_size**-0.5, keys, values)))
        return x + self.down(ACTIVATIONS[self.activation](self.up(self.mlp_norm(x))))


def _norm(config: Config, weights: Weights, name: str) -> Norm:
    gain, bias = (weights(f"{name}.{part}", config.size("n_embd")) for part in ("weight", "bias"))
    return Norm(config.number("layer_norm_epsilon", 1e-5), gain, bias)
