"""Gemma 4's text model: Gemma 3 with shared caches, embeddings for each layer, and experts."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdecode._core.arguments import jitted
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.marks import Attention, SharedCache
from jaxdecode.models.architectures.experts import Experts, chosen_count, route
from jaxdecode.models.architectures.gemma3 import NORMS
from jaxdecode.models.architectures.layers import (
    Dense,
    Fused,
    Hidden,
    Norm,
    Vocabulary,
    merge_heads,
    split_heads,
)
from jaxdecode.models.architectures.llama import GatedMLP, Variant
from jaxdecode.models.architectures.rotary import Rope, Rotation
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.layout import Weights

_DEFAULTS = {
    "head_dim": 256,
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
    "sliding_window": 512,
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
}
_norm = Variant().norm


@pytree
class _Attention:
    """`qkv` has only queries if the layer reads another's cache. Its keys may double as values."""

    qkv: Fused
    output: Dense
    query_norm: Norm
    key_norm: Norm | None
    window: int | None = static()
    rope: Rope = static()

    @classmethod
    def load(
        cls, config: Config, weights: Weights, layer: int, window: int | None, is_reader: bool
    ) -> "_Attention":
        prefix, width = f"layers.{layer}.self_attn", config.size("hidden_size")
        size, (heads, groups) = config.size("head_dim"), config.heads()
        keys_are_values = config.get("attention_k_eq_v") and not window
        names = "q" if is_reader else "qk" if keys_are_values else "qkv"
        outputs = {f"{prefix}.{x}_proj": size * (heads if x == "q" else groups) for x in names}
        if is_reader:  # Published files hold these all the same.
            weights.unused += [f"{prefix}.{x}.weight" for x in ("k_proj", "v_proj", "k_norm")]
        rope = config.get("rope_parameters").get(
            "sliding_attention" if window else "full_attention"
        )
        config.choice("attention_bias", False)
        return cls(
            qkv=Fused.load(weights, outputs, width, has_bias=False, groups=groups),
            output=Dense.load(weights, f"{prefix}.o_proj", width, heads * size, split="inputs"),
            query_norm=_norm(config, weights, f"{prefix}.q_norm", size),
            key_norm=None if is_reader else _norm(config, weights, f"{prefix}.k_norm", size),
            window=window,
            rope=Rope.of(Config({**config.values, "rope_parameters": rope})),
        )

    def __call__(
        self, x: Hidden, rotate: Rotation, attention: Attention, cache: Any
    ) -> tuple[Hidden, SharedCache]:
        query, *others = (split_heads(part, len(self.query_norm.gain)) for part in self.qkv(x))
        if self.key_norm:
            key, value = rotate(self.key_norm(others[0])), self.key_norm.without_gain(others[-1])
            cache = attention.share(key, value, window=self.window)
        return self.output(merge_heads(cache(rotate(self.query_norm(query)), scale=1.0))), cache


@pytree
class _Sparse:
    """Experts beside the dense feed-forward layer."""

    router: Dense
    router_gain: Float[Array, " width"]
    expert_gains: Float[Array, " experts"]
    experts: Experts
    norms: tuple[Norm, ...]
    count: int = static()

    @classmethod
    def load(cls, config: Config, weights: Weights, layer: int, activation: str) -> "_Sparse":
        prefix, shape = f"layers.{layer}", (config.size("num_experts"), config.size("hidden_size"))
        names = (
            "post_feedforward_layernorm_1",
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_2",
        )
        return cls(
            router=Dense(weights(f"{prefix}.router.proj.weight", *shape)),
            router_gain=weights(f"{prefix}.router.scale", shape[1]),
            expert_gains=weights(f"{prefix}.router.per_expert_scale", shape[0]),
            experts=Experts.load(config, weights, f"{prefix}.experts", activation),
            norms=tuple(_norm(config, weights, f"{prefix}.{name}") for name in names),
            count=chosen_count(config, "top_k_experts"),
        )

    def __call__(self, x: Hidden, dense: Hidden) -> Hidden:
        after_dense, before, after = self.norms
        scaled = Norm(before.epsilon, self.router_gain)(x) * x.shape[2] ** -0.5
        shares, chosen = route(self.router(scaled), self.count)
        shares *= self.expert_gains[chosen].astype(jnp.float32)
        return after_dense(dense) + after(self.experts(before(x), shares, chosen))


@pytree
class _OwnInput:
    """Adds in the embedding that a token has for this layer."""

    gate: Dense
    output: Dense
    norm: Norm

    @classmethod
    def load(cls, config: Config, weights: Weights, layer: int) -> "_OwnInput":
        prefix, shape = (
            f"layers.{layer}",
            (config.size("hidden_size_per_layer_input"), config.size("hidden_size")),
        )
        return cls(
            Dense(weights(f"{prefix}.per_layer_input_gate.weight", *shape)),
            Dense(weights(f"{prefix}.per_layer_projection.weight", *shape[::-1])),
            _norm(config, weights, f"{prefix}.post_per_layer_input_norm"),
        )


@pytree
class _Block:
    attention: _Attention
    mlp: GatedMLP
    sparse: _Sparse | None
    own_input: _OwnInput | None
    norms: tuple[Norm, ...]
    gain: Float[Array, "1"]

    @classmethod
    def load(cls, config: Config, weights: Weights, layer: int, window: int | None) -> "_Block":
        activation = config.choice("hidden_activation", "gelu_pytorch_tanh", *ACTIVATIONS)
        first_reader = config.size("num_hidden_layers") - config.get("num_kv_shared_layers", 0)
        is_reader, inner = layer >= first_reader, config.size("intermediate_size")
        if is_reader and config.get("use_double_wide_mlp"):
            inner *= 2
        has_experts = config.get("enable_moe_block")
        has_input = config.get("hidden_size_per_layer_input")
        return cls(
            attention=_Attention.load(config, weights, layer, window, is_reader),
            mlp=GatedMLP.named(config, weights, f"layers.{layer}.mlp", inner, activation),
            sparse=_Sparse.load(config, weights, layer, activation) if has_experts else None,
            own_input=_OwnInput.load(config, weights, layer) if has_input else None,
            norms=tuple(_norm(config, weights, f"layers.{layer}.{x}_layernorm") for x in NORMS),
            gain=weights(f"layers.{layer}.layer_scalar", 1),
        )

    @jitted()  # So that it is traced once for each kind of layer.
    def __call__(
        self, x: Hidden, embedded: Any, rotate: Rotation, attention: Attention, cache: Any
    ) -> tuple[Hidden, SharedCache]:
        before_attention, after_attention, before_mlp, after_mlp = self.norms
        seen, cache = self.attention(before_attention(x), rotate, attention, cache)
        x += after_attention(seen)
        dense = self.mlp(before_mlp(x))
        x += after_mlp(self.sparse(x, dense) if self.sparse else dense)
        if own := self.own_input:
            x += own.norm(own.output(ACTIVATIONS[self.mlp.activation](own.gate(x)) * embedded))
        return x * self.gain[0], cache


@pytree
class _LayerEmbeddings:
    """A token's input to each layer: a row of a table, and a projection of its usual embedding."""

    table: Dense
    projection: Dense
    norm: Norm

    @classmethod
    def load(cls, config: Config, weights: Weights) -> "_LayerEmbeddings":
        size, tokens = (
            config.size("hidden_size_per_layer_input"),
            config.size("vocab_size_per_layer_input"),
        )
        total, width = size * config.size("num_hidden_layers"), config.size("hidden_size")
        return cls(
            Dense.table(weights, "embed_tokens_per_layer", tokens, total),
            Dense(weights("per_layer_model_projection.weight", total, width)),
            _norm(config, weights, "per_layer_projection_norm", size),
        )

    def __call__(self, tokens: Int32[Array, "batch new"], x: Hidden) -> tuple[Hidden, ...]:
        size = len(self.norm.gain)
        projected = self.norm(split_heads(self.projection(x) * x.shape[2] ** -0.5, size))
        looked_up = split_heads(self.table.embed(tokens), size) * size**0.5
        return jnp.unstack((projected + looked_up) * 2**-0.5, axis=2)


@pytree
class Gemma4:
    """Each of its last layers may read the cache of the latest earlier one with the same window."""

    blocks: tuple[_Block, ...]
    embedding: Dense
    layer_embeddings: _LayerEmbeddings | None
    norm: Norm
    head: Dense | None
    logit_cap: float | None = static()
    max_length: int = static()

    @classmethod
    def load(cls, config: Config, weights: Weights) -> "Gemma4":
        """From Transformers' config and tensors."""
        config = config.with_defaults(**_DEFAULTS)
        config.choice("use_bidirectional_attention", None, "vision")
        # Transformers gives the last layer no window, whatever the config says.
        windows = [*config.windows(lambda layer: (layer + 1) % 6 > 0)[:-1], None]
        writers = windows[: max(len(windows) - config.get("num_kv_shared_layers", 0), 0)]
        if set(windows) - set(writers):
            raise ValueError("num_kv_shared_layers leaves some layers with no cache to read.")
        shape = config.size("vocab_size"), config.size("hidden_size")
        vocabulary = Vocabulary(
            shape, ["embed_tokens"], "lm_head", config.get("tie_word_embeddings", True)
        )
        has_inputs, cap = (
            config.get("hidden_size_per_layer_input"),
            config.get("final_logit_softcapping"),
        )
        return cls(
            blocks=tuple(
                _Block.load(_of_layer(config, layer, window), weights, layer, window)
                for layer, window in enumerate(windows)
            ),
            embedding=vocabulary.load_embedding(weights),
            layer_embeddings=_LayerEmbeddings.load(config, weights) if has_inputs else None,
            norm=_norm(config, weights, "norm"),
            head=vocabulary.load_head(weights),
            logit_cap=None if cap is None else config.number("final_logit_softcapping"),
            max_length=config.size("max_position_embeddings"),
        )

    @property
    def embedding_scale(self) -> float:
        """See `Architecture`."""
        return self.embedding.weight.shape[1] ** 0.5

    def __call__(
        self,
        tokens: Int32[Array, "batch new"],
        positions: Int32[Array, "batch new"],
        attention: Attention,
    ) -> Hidden:
        x = self.embedding.embed(tokens) * self.embedding_scale
        inputs = (
            self.layer_embeddings(tokens, x) if self.layer_embeddings else [None] * len(self.blocks)
        )
        ropes = dict.fromkeys(block.attention.rope for block in self.blocks)
        rotations, caches = {rope: rope.at(positions) for rope in ropes}, dict[Any, SharedCache]()
        for block, embedded in zip(self.blocks, inputs, strict=True):
            window, rotate = block.attention.window, rotations[block.attention.rope]
            cache = None if block.attention.key_norm else caches[window]
            x, caches[window] = block(attention.tap(x), embedded, rotate, attention, cache)
        return self.norm(x)


def _of_layer(config: Config, layer: int, window: int | None) -> Config:
    """Layers with no window have heads of their own size. Published configs say so in two keys."""
    own = {}
    if "per_layer_config" in config.values:
        own = {int(key): each for key, each in config.get("per_layer_config", {}).items()}.get(
            layer, {}
        )
    elif window is None:
        own = {"head_dim": config.size("global_head_dim", 512)}
        if config.get("attention_k_eq_v") and (groups := config.get("num_global_key_value_heads")):
            own["num_key_value_heads"] = groups
    for name in own.keys() - {"head_dim", "num_key_value_heads"}:
        raise ValueError(f"{name} in per_layer_config is not supported.")
    return Config({**config.values, **own})
