"""T5 (Raffel et al., 2020), T5 v1.1 and Flan-T5."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxdecode.models.architectures.layers import Dense, Norm, merge_heads, split_heads
from jaxdecode.models.attention import Context, Memory, SelfAttention, attend
from jaxdecode.models.io.checkpoint import Weights
from jaxdecode.models.io.config import ACTIVATIONS, Config

Hidden = Float[Array, "batch new width"]


class T5(nnx.Module):
    """Relative positions, RMSNorm, unscaled attention, and an encoder's output to attend to."""

    # Relative positions set no limit. This one keeps the encoder's attention within memory.
    max_length = 8192

    def __init__(self, config: Config, weights: Weights) -> None:
        vocab, width = config.size("vocab_size"), config.size("d_model")
        depth = config.size("num_decoder_layers", config.size("num_layers"))
        self.stack = _Stack(config, weights, "decoder", depth)
        self.encoder = _Stack(config, weights, "encoder", config.size("num_layers"))
        self.embedding = Dense(weights("shared.weight", vocab, width))
        self.start = config.get("decoder_start_token_id", config.get("pad_token_id", 0))
        # Transformers 5 calls every T5 tied, and records in a setting of its own which ones are.
        tied = config.get("tie_word_embeddings", True) and config.get("scale_decoder_outputs", True)
        self.scale = width**-0.5 if tied else 1.0
        # Without a head in the file, even an unscaled model reads its logits off the embedding.
        has_head = not tied and "lm_head.weight" in weights
        self.head = Dense(weights("lm_head.weight", vocab, width)) if has_head else None

    def __call__(self, tokens: Int32[Array, "batch new"], attention: SelfAttention) -> Hidden:
        return self.stack(self.embedding.embed(tokens), attention) * self.scale

    def encode(
        self, prompts: Int32[Array, "batch length"]
    ) -> tuple[Int32[Array, "batch 1"], Context]:
        """The decoder's first tokens, and what it attends to."""
        visible = (prompts >= 0)[:, None]
        attention = SelfAttention(jnp.indices(prompts.shape, jnp.int32)[1], visible)
        hidden = self.encoder(self.embedding.embed(jnp.maximum(prompts, 0)), attention)
        layers = tuple(block.cross_attention.remember(hidden) for block in self.stack.blocks)
        return jnp.full_like(prompts[:, :1], self.start), Context(layers, visible)


class _Stack(nnx.Module):
    def __init__(self, config: Config, weights: Weights, name: str, depth: int) -> None:
        self.is_decoder = name == "decoder"
        self.blocks = nnx.List(
            [
                _Block(config, weights, f"{name}.block.{i}.layer", self.is_decoder)
                for i in range(depth)
            ]
        )
        self.norm = _norm(config, weights, f"{name}.final_layer_norm")
        self.reach = config.size("relative_attention_max_distance", 128)
        table = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        buckets = config.size("relative_attention_num_buckets", 32)
        self.biases = Dense(weights(table, buckets, config.size("num_heads")))

    def __call__(self, x: Hidden, attention: SelfAttention) -> Hidden:
        buckets = _buckets(self.biases.weight.shape[0], self.reach, two_sided=not self.is_decoder)
        offsets = jnp.clip(attention.offsets(), -self.reach, self.reach) + self.reach
        bias = jnp.moveaxis(self.biases.embed(jnp.asarray(buckets)[offsets]), -1, 1)
        for i, block in enumerate(self.blocks):
            own = block.self_attention
            normed = own.norm(x)
            x += own.output(merge_heads(attention(own.ask(normed), *own.remember(normed), bias)))
            if attention.context:
                cross, (layers, visible) = block.cross_attention, attention.context
                x += cross.output(merge_heads(attend(cross.ask(cross.norm(x)), layers[i], visible)))
            x += block.feed_forward(x)
        return self.norm(x)


class _Block(nnx.Module):
    def __init__(self, config: Config, weights: Weights, prefix: str, is_decoder: bool) -> None:
        self.self_attention = _Projections(config, weights, f"{prefix}.0", "SelfAttention")
        if is_decoder:
            self.cross_attention = _Projections(config, weights, f"{prefix}.1", "EncDecAttention")
        self.feed_forward = _FeedForward(config, weights, f"{prefix}.{1 + is_decoder}")


class _Projections(nnx.Module):
    def __init__(self, config: Config, weights: Weights, prefix: str, name: str) -> None:
        self.head_size, width = config.size("d_kv"), config.size("d_model")
        inner = self.head_size * config.size("num_heads")
        self.norm = _norm(config, weights, f"{prefix}.layer_norm")
        self.queries, self.keys, self.values = (
            Dense(weights(f"{prefix}.{name}.{part}.weight", inner, width)) for part in "qkv"
        )
        self.output = Dense(weights(f"{prefix}.{name}.o.weight", width, inner))

    def ask(self, x: Hidden) -> Float[Array, "batch heads new size"]:
        return split_heads(self.queries(x), self.head_size)

    def remember(self, x: Hidden) -> Memory:
        return Memory(
            *(split_heads(dense(x), self.head_size) for dense in (self.keys, self.values))
        )


class _FeedForward(nnx.Module):
    def __init__(self, config: Config, weights: Weights, prefix: str) -> None:
        def dense(name: str, *shape: int) -> Dense:
            return Dense(weights(f"{prefix}.DenseReluDense.{name}.weight", *shape))

        kind = config.choice("feed_forward_proj", "relu", "gelu", "gated-gelu", "gated-silu")
        usual = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        self.activation = config.choice("dense_act_fn", usual)
        is_gated = config.choice("is_gated_act", kind.startswith("gated"))
        width, inner = config.size("d_model"), config.size("d_ff")
        self.norm = _norm(config, weights, f"{prefix}.layer_norm")
        self.up = dense("wi_0" if is_gated else "wi", inner, width)
        self.linear = dense("wi_1", inner, width) if is_gated else None
        self.down = dense("wo", width, inner)

    def __call__(self, x: Hidden) -> Hidden:
        x = self.norm(x)
        inner = ACTIVATIONS[self.activation](self.up(x))
        return self.down(inner * self.linear(x) if self.linear else inner)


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
