"""Qwen3.5's text model: Qwen3 with three layers of Gated DeltaNet to each of gated attention."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxdecode._core.pytrees import pytree
from jaxdecode.attention import Heads
from jaxdecode.contract.marks import Attention
from jaxdecode.models.architectures.layers import (
    Dense,
    Fused,
    Hidden,
    Norm,
    merge_heads,
    split_heads,
)
from jaxdecode.models.architectures.llama import Llama, SelfAttention, Variant
from jaxdecode.models.architectures.qwen import SparseMLP
from jaxdecode.models.architectures.rotary import Rotation
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.layout import Weights

_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}


@pytree
class GatedDeltaNet:
    """A short convolution and then the gated delta rule (Yang et al., 2024).

    Attributes:
      qkvz: gives the queries, the keys, the values, and the gate on the output.
      rates: gives each head's strength of update, and its step in time.
      log_decay_rate: with that step, it says how fast a head forgets.
    """

    qkvz: Fused
    rates: Fused
    convolution: Float[Array, "channels 1 taps"]
    log_decay_rate: Float[Array, " heads"]
    step_bias: Float[Array, " heads"]
    norm: Norm
    output: Dense

    @classmethod
    def load(cls, config: Config, weights: Weights, layer: int) -> "GatedDeltaNet":
        """From Transformers' config and tensors."""
        prefix, width = f"layers.{layer}.linear_attn", config.size("hidden_size")
        groups, heads = (config.size(f"linear_num_{x}_heads") for x in ("key", "value"))
        if heads % groups:
            raise ValueError(f"linear_num_key_heads={groups} must divide {heads} heads of values.")
        size, taps = config.size("linear_value_head_dim"), config.size("linear_conv_kernel_dim", 4)
        keys, values = groups * config.size("linear_key_head_dim"), heads * size
        stored = {"qkv": 2 * keys + values, "z": values}
        matrices = [weights(f"{prefix}.in_proj_{x}.weight", n, width) for x, n in stored.items()]
        rates = {f"{prefix}.in_proj_{name}": heads for name in "ba"}
        return cls(
            qkvz=Fused.of(weights, matrices, [], (keys, keys, values, values), groups),
            rates=Fused.load(weights, rates, width, has_bias=False),
            convolution=weights(f"{prefix}.conv1d.weight", stored["qkv"], 1, taps),
            log_decay_rate=weights(f"{prefix}.A_log", heads),
            step_bias=weights(f"{prefix}.dt_bias", heads),
            norm=Norm(config.number("rms_norm_eps", 1e-6), weights(f"{prefix}.norm.weight", size)),
            output=Dense.load(weights, f"{prefix}.out_proj", width, values, split="inputs"),
        )

    def __call__(self, x: Hidden, rotate: Rotation, attention: Attention) -> Hidden:
        (*qkv, gate), (keys, *_), size = self.qkvz(x), self.qkvz.sizes, len(self.norm.gain)
        mixed = self._convolved(jnp.concatenate(qkv, axis=2), attention)
        query, key, value = jnp.split(mixed, [keys, 2 * keys], axis=2)
        query, key = (_unit(split_heads(each, keys // self.qkvz.groups)) for each in (query, key))
        beta, step = (each.astype(jnp.float32) for each in self.rates(x))
        rate, bias = (
            p.astype(jnp.float32)[None, None] for p in (self.log_decay_rate, self.step_bias)
        )
        seen = attention.delta_rule(
            query * query.shape[3] ** -0.5,
            key,
            split_heads(value, size),
            log_decay=-jnp.exp(rate) * jax.nn.softplus(step + bias),
            beta=jax.nn.sigmoid(beta),
        )
        return self.output(merge_heads(self.norm(seen)) * jax.nn.silu(gate))

    def _convolved(self, x: Hidden, attention: Attention) -> Hidden:
        taps = self.convolution[:, 0].T.astype(jnp.float32)[:, None, None]
        recent = [*jnp.unstack(attention.previous(x, len(taps) - 1), axis=2), x]
        total = sum(tap * each.astype(jnp.float32) for tap, each in zip(taps, recent, strict=True))
        return jax.nn.silu(total).astype(x.dtype)


def load(config: Config, weights: Weights) -> Llama:
    """From Transformers' config and tensors, with experts or without."""
    config, variant = settings(config)
    return Llama.load(config, weights, variant)


def settings(config: Config) -> tuple[Config, Variant]:
    """The config with its defaults, and how the layers differ from Llama's."""
    config = config.with_defaults(**_DEFAULTS)
    config.choice("hidden_act", "silu")
    every = config.size("full_attention_interval", 4)
    kinds = config.layer_types("linear_attention", lambda layer: (layer + 1) % every > 0)

    def attention(config: Config, weights: Weights, variant: Variant, layer: int) -> object:
        if kinds[layer] == "linear_attention":
            return GatedDeltaNet.load(config, weights, layer)
        return SelfAttention.load(config, weights, variant, layer)

    def sparse(config: Config, weights: Weights, layer: int, activation: str) -> SparseMLP:
        return SparseMLP.load(config, weights, layer, activation, True, has_shared_expert=True)

    return config, Variant(
        windows=[None] * len(kinds),
        has_qk_norm=True,
        has_gain_offset=True,
        has_output_gate=True,
        has_partial_rope=True,
        load_attention=attention,
        load_mlp=sparse if config.get("model_type") == "qwen3_5_moe_text" else None,
    )


def _unit(x: Heads) -> Heads:
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.square(wide).sum(3, keepdims=True) + 1e-6)
