"""The Llama family: Llama 1 to 3, SmolLM2, Qwen2, and Mistral without a sliding window."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from jaxdecode._core.arguments import jitted
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.attention import Heads
from jaxdecode.contract.tracing import Attention
from jaxdecode.models.architectures.layers import Dense, Hidden, Norm, merge_heads, split_heads
from jaxdecode.models.io.checkpoint import Weights
from jaxdecode.models.io.config import ACTIVATIONS, Config


class Rotation(NamedTuple):
    """Rotary position embedding (Su et al., 2021), at the new tokens' positions."""

    cos: Float32[Array, "batch new 1 half"]
    sin: Float32[Array, "batch new 1 half"]

    @classmethod
    def at(cls, positions: Int32[Array, "batch new"], frequencies: tuple[float, ...]) -> "Rotation":
        """Each pair of a head's numbers turns at its own frequency."""
        per_position = np.array(frequencies, np.float32).reshape(1, 1, 1, -1)
        angles = positions[:, :, None, None].astype(jnp.float32) * per_position
        return cls(jnp.cos(angles), jnp.sin(angles))

    def __call__(self, x: Heads) -> Heads:
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        turned = [a * self.cos - b * self.sin, b * self.cos + a * self.sin]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)


@pytree
class _Block:
    attention_norm: Norm
    qkv: Dense
    output: Dense
    mlp_norm: Norm
    gate_and_up: Dense
    down: Dense
    heads: int = static()
    head_size: int = static()
    activation: str = static()

    @classmethod
    def load(cls, config: Config, weights: Weights, prefix: str) -> "_Block":
        def dense(inputs: int, has_bias: bool, outputs: dict[str, int]) -> Dense:
            """Maps of one input, side by side, since one large product beats several small."""

            def stack(part: str, *more: int) -> Array:
                parts = [
                    weights(f"{prefix}.{n}.{part}", size, *more) for n, size in outputs.items()
                ]
                return jnp.concatenate(parts)

            return Dense(stack("weight", inputs), stack("bias") if has_bias else None)

        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        head_size, heads = _head_size(config), config.size("num_attention_heads")
        groups = config.size("num_key_value_heads", heads)
        if heads % groups:
            raise ValueError(f"num_key_value_heads={groups} must divide {heads} heads.")
        is_qwen, mlp_bias = config.get("model_type") == "qwen2", config.get("mlp_bias", False)
        attention_bias = config.get("attention_bias", False)
        counts = {"q": heads, "k": groups, "v": groups}
        sizes = {f"self_attn.{name}_proj": count * head_size for name, count in counts.items()}
        return cls(
            heads=heads,
            head_size=head_size,
            activation=config.choice("hidden_act", "silu", *ACTIVATIONS),
            attention_norm=_norm(config, weights, f"{prefix}.input_layernorm"),
            qkv=dense(width, attention_bias or is_qwen, sizes),
            output=dense(
                heads * head_size, attention_bias and not is_qwen, {"self_attn.o_proj": width}
            ),
            mlp_norm=_norm(config, weights, f"{prefix}.post_attention_layernorm"),
            gate_and_up=dense(width, mlp_bias, {"mlp.gate_proj": inner, "mlp.up_proj": inner}),
            down=dense(inner, mlp_bias, {"mlp.down_proj": width}),
        )

    @jitted()  # So that it is traced once for all layers.
    def __call__(self, x: Hidden, rotate: Rotation, attention: Attention) -> Hidden:
        heads = split_heads(self.qkv(self.attention_norm(x)), self.head_size)
        groups = (heads.shape[2] - self.heads) // 2
        query, key, value = jnp.split(heads, [self.heads, self.heads + groups], axis=2)
        x += self.output(merge_heads(attention(rotate(query), rotate(key), value)))
        gate, up = jnp.split(self.gate_and_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(ACTIVATIONS[self.activation](gate) * up)


@pytree
class Llama:
    """Rotary positions, grouped queries, RMSNorm, and a gated feed-forward layer."""

    blocks: tuple[_Block, ...]
    embedding: Dense
    norm: Norm
    head: Dense | None
    frequencies: tuple[float, ...] = static()
    max_length: int = static()

    @classmethod
    def load(cls, config: Config, weights: Weights) -> "Llama":
        """From Transformers' config and tensors."""
        _refuse_sliding_windows(config)
        vocab, width = config.size("vocab_size"), config.size("hidden_size")
        depth, tied = config.size("num_hidden_layers"), config.get("tie_word_embeddings", False)
        return cls(
            max_length=config.size("max_position_embeddings", 2048),
            frequencies=rotary_frequencies(config),
            blocks=tuple(_Block.load(config, weights, f"layers.{i}") for i in range(depth)),
            embedding=Dense(weights("embed_tokens.weight", vocab, width)),
            norm=_norm(config, weights, "norm"),
            head=None if tied else Dense(weights("lm_head.weight", vocab, width)),
        )

    def __call__(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Int32[Array, "batch new"],
        attention: Attention,
    ) -> Hidden:
        x, rotate = self.embedding.embed(tokens), Rotation.at(positions, self.frequencies)
        for block in self.blocks:
            x = block(attention.tap(x), rotate, attention)
        return self.norm(x)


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


def rotary_frequencies(config: Config) -> tuple[float, ...]:
    """One for each pair of a head's numbers."""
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
