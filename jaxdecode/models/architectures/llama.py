"""The Llama family: Llama 1 to 3, SmolLM2, Qwen2, and Mistral without a sliding window."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from jaxdecode.models.architectures.layers import Dense, Norm, merge_heads, split_heads
from jaxdecode.models.attention import Heads, SelfAttention
from jaxdecode.models.io.checkpoint import Weights
from jaxdecode.models.io.config import ACTIVATIONS, Config


class Llama(nnx.Module):
    """Rotary positions, grouped queries, RMSNorm, and a gated feed-forward layer."""

    def __init__(self, config: Config, weights: Weights) -> None:
        _refuse_sliding_windows(config)
        vocab, width = config.size("vocab_size"), config.size("hidden_size")
        self.max_length = config.size("max_position_embeddings", 2048)
        self.frequencies = _rotary_frequencies(config)
        self.blocks = nnx.List(
            [
                _Block(config, weights, f"layers.{i}")
                for i in range(config.size("num_hidden_layers"))
            ]
        )
        self.embedding = Dense(weights("embed_tokens.weight", vocab, width))
        self.norm = _norm(config, weights, "norm")
        tied = config.get("tie_word_embeddings", False)
        self.head = None if tied else Dense(weights("lm_head.weight", vocab, width))

    def __call__(
        self, tokens: Int32[Array, "batch new"], attention: SelfAttention
    ) -> Float[Array, "batch new width"]:
        x = self.embedding.embed(tokens)
        frequencies = np.array(self.frequencies, np.float32).reshape(1, 1, 1, -1)
        angles = attention.positions[:, None, :, None].astype(jnp.float32) * frequencies
        turn = jnp.cos(angles), jnp.sin(angles)
        for block in self.blocks:
            x = block(x, turn, attention)
        return self.norm(x)


class _Block(nnx.Module):
    def __init__(self, config: Config, weights: Weights, prefix: str) -> None:
        def dense(inputs: int, has_bias: bool, outputs: dict[str, int]) -> Dense:
            """Maps of one input, side by side, since one large product beats several small."""

            def stack(part: str, *more: int) -> Array:
                parts = [
                    weights(f"{prefix}.{n}.{part}", size, *more) for n, size in outputs.items()
                ]
                return jnp.concatenate(parts)

            return Dense(stack("weight", inputs), stack("bias") if has_bias else None)

        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        self.head_size, self.heads = _head_size(config), config.size("num_attention_heads")
        self.groups = config.size("num_key_value_heads", self.heads)
        if self.heads % self.groups:
            raise ValueError(f"num_key_value_heads={self.groups} must divide {self.heads} heads.")
        self.activation = config.choice("hidden_act", "silu", *ACTIVATIONS)
        is_qwen = config.get("model_type") == "qwen2"
        attention_bias, mlp_bias = (
            config.get("attention_bias", False),
            config.get("mlp_bias", False),
        )
        counts = {"q": self.heads, "k": self.groups, "v": self.groups}
        sizes = {f"self_attn.{name}_proj": count * self.head_size for name, count in counts.items()}

        self.attention_norm = _norm(config, weights, f"{prefix}.input_layernorm")
        self.qkv = dense(width, attention_bias or is_qwen, sizes)
        self.output = dense(
            self.heads * self.head_size, attention_bias and not is_qwen, {"self_attn.o_proj": width}
        )
        self.mlp_norm = _norm(config, weights, f"{prefix}.post_attention_layernorm")
        self.gate_and_up = dense(width, mlp_bias, {"mlp.gate_proj": inner, "mlp.up_proj": inner})
        self.down = dense(inner, mlp_bias, {"mlp.down_proj": width})

    def __call__(
        self,
        x: Float[Array, "batch new width"],
        turn: tuple[Array, Array],
        attention: SelfAttention,
    ) -> Float[Array, "batch new width"]:
        heads = split_heads(self.qkv(self.attention_norm(x)), self.head_size)
        queries, keys, values = jnp.split(heads, [self.heads, self.heads + self.groups], axis=1)
        queries = _rotate(queries, *turn) * self.head_size**-0.5
        x += self.output(merge_heads(attention(queries, _rotate(keys, *turn), values)))
        gate, up = jnp.split(self.gate_and_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(ACTIVATIONS[self.activation](gate) * up)


def _rotate(
    x: Heads, cos: Float32[Array, "batch 1 new half"], sin: Float32[Array, "batch 1 new half"]
) -> Heads:
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _norm(config: Config, weights: Weights, name: str) -> Norm:
    gain = weights(f"{name}.weight", config.size("hidden_size"))
    return Norm(config.number("rms_norm_eps", 1e-6), gain)


def _head_size(config: Config) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def _refuse_sliding_windows(config: Config) -> None:
    config.choice("use_sliding_window", False)
    if config.get("model_type") == "mistral":  # Only an explicit null turns its window off.
        Config({"sliding_window": 4096, **config.values}).choice("sliding_window", None)
    for kind in config.get("layer_types", []):
        Config({"layer_types": kind}).choice("layer_types", "full_attention")


def _rotary_frequencies(config: Config) -> tuple[float, ...]:
    # Transformers 5 gathers under one name what earlier versions spread over three.
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    rope = Config({**config.values, "rope_type": given.get("type"), **given})
    rope.choice("partial_rotary_factor", 1.0)
    rope.choice("rope_interleaved", False)
    size = _head_size(config)
    frequencies = rope.number("rope_theta", 10000.0) ** (-np.arange(0, size, 2) / size)
    if rope.choice("rope_type", "default", "llama3") == "llama3":
        # Waves that turn often within the original context stay, and slow ones are stretched.
        turns = rope.number("original_max_position_embeddings") * frequencies / (2 * np.pi)
        bounds = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        frequencies *= np.interp(turns, bounds, (1 / rope.number("factor"), 1))
    return tuple(frequencies.tolist())
