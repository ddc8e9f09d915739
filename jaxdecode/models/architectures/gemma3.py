"""Gemma 3's text model (Gemma Team, 2025)."""

from jaxtyping import Array, Int32

from jaxdecode._core.arguments import jitted
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.marks import Attention
from jaxdecode.models.architectures.layers import Dense, Hidden, Norm, Vocabulary
from jaxdecode.models.architectures.llama import GatedMLP, SelfAttention, Variant
from jaxdecode.models.architectures.rotary import Rope, Rotation
from jaxdecode.models.io.config import ACTIVATIONS, Config
from jaxdecode.models.io.layout import Weights

# Published configs leave out whatever equals these.
_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


@pytree
class _Block:
    attention: SelfAttention
    mlp: GatedMLP
    norms: tuple[Norm, ...]

    @classmethod
    def load(cls, config: Config, weights: Weights, variant: Variant, layer: int) -> "_Block":
        activation = config.choice("hidden_activation", "gelu_pytorch_tanh", *ACTIVATIONS)
        return cls(
            SelfAttention.load(config, weights, variant, layer),
            GatedMLP.load(config, weights, layer, activation),
            tuple(variant.norm(config, weights, f"layers.{layer}.{n}_layernorm") for n in NORMS),
        )

    @jitted()  # So that it is traced once for each kind of layer.
    def __call__(self, x: Hidden, rotate: Rotation, attention: Attention) -> Hidden:
        before_attention, after_attention, before_mlp, after_mlp = self.norms
        x += after_attention(self.attention(before_attention(x), rotate, attention))
        return x + after_mlp(self.mlp(before_mlp(x)))


@pytree
class Gemma3:
    """Llama's parts, with a norm after each too. Most layers have a window and their own RoPE."""

    blocks: tuple[_Block, ...]
    embedding: Dense
    norm: Norm
    head: Dense | None
    global_rope: Rope = static()
    local_rope: Rope = static()
    max_length: int = static()

    @classmethod
    def load(cls, config: Config, weights: Weights) -> "Gemma3":
        """From Transformers' config and tensors."""
        config = config.with_defaults(**_DEFAULTS)
        config.choice("use_bidirectional_attention", False)
        config.choice("attn_logit_softcapping", None)
        config.choice("final_logit_softcapping", None)
        windows = config.windows(lambda i: (i + 1) % config.size("sliding_window_pattern") > 0)
        scale = config.number("query_pre_attn_scalar") ** -0.5
        variant = Variant(windows, has_qk_norm=True, has_gain_offset=True, scale=scale)
        shape = config.size("vocab_size"), config.size("hidden_size")
        tied = config.get("tie_word_embeddings", True)

        def rope(kind: str, **older: object) -> Rope:
            """Transformers 5 has settings for each kind of layer, in place of the `older` ones."""
            given = config.get("rope_parameters", {}).get(kind)
            return Rope.of(Config({**config.values, "rope_parameters": given, **older}))

        local_theta = config.number("rope_local_base_freq")
        vocabulary = Vocabulary(shape, ["embed_tokens"], "lm_head", tied)
        return cls(
            blocks=tuple(_Block.load(config, weights, variant, i) for i in range(len(windows))),
            embedding=vocabulary.load_embedding(weights),
            norm=variant.norm(config, weights, "norm"),
            head=vocabulary.load_head(weights),
            global_rope=rope("full_attention"),
            local_rope=rope("sliding_attention", rope_scaling=None, rope_theta=local_theta),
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
        near, far = self.local_rope.at(positions), self.global_rope.at(positions)
        for block in self.blocks:
            x = block(attention.tap(x), near if block.attention.window else far, attention)
        return self.norm(x)
