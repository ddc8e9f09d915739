"""The layer for multi-token prediction that a Qwen3.5 checkpoint holds."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.attention import Heads
from jaxdecode.models.architectures import qwen3_5
from jaxdecode.models.architectures.layers import Dense, Hidden, Norm
from jaxdecode.models.architectures.llama import Block
from jaxdecode.models.architectures.rotary import Rope
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.layout import Weights


@pytree
class Mtp:
    """One of the model's layers of attention, with the methods of `Eagle`, for `EagleDrafter`.

    A feature is the target's last hidden state, and deeper in a draft this layer's own output.
    """

    embedding_norm: Norm
    feature_norm: Norm
    fc: Dense
    block: Block
    norm: Norm
    rope: Rope = static()
    embedding: Dense = None  # type: ignore[assignment]
    head: Dense = None  # type: ignore[assignment]
    taps: ClassVar[tuple[int, ...]] = (-1,)
    window: ClassVar[None] = None
    token_ids: ClassVar[None] = None

    @classmethod
    def load(cls, config: Config, weights: Weights) -> "Mtp":
        """From the tensors under `mtp.`. The embedding and the head are left to be the target's."""
        config.choice("mtp_num_hidden_layers", 1)
        config.choice("mtp_use_dedicated_embeddings", False)
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        config, variant = qwen3_5.settings(Config({**config.values, **one_layer}))
        width = config.size("hidden_size")
        return cls(
            embedding_norm=variant.norm(config, weights, "pre_fc_norm_embedding"),
            feature_norm=variant.norm(config, weights, "pre_fc_norm_hidden"),
            fc=Dense(weights("fc.weight", width, 2 * width)),
            block=Block.load(config, weights, variant, layer=0),
            norm=variant.norm(config, weights, "norm"),
            rope=Rope.of(config, may_be_partial=True),
        )

    @property
    def scale(self) -> float:
        """See `Eagle`."""
        return self.block.attention.head_size**-0.5

    def features(self, hidden: Hidden) -> Hidden:
        """See `Eagle`."""
        return hidden

    def inputs(self, tokens: Int32[Array, "batch new"], features: Hidden) -> Hidden:
        """See `Eagle`."""
        embedded = self.embedding_norm(self.embedding.embed(jnp.maximum(tokens, 0)))
        return self.fc(jnp.concatenate([embedded, self.feature_norm(features)], axis=2))

    def queries(self, inputs: Hidden, positions: Int32[Array, "batch new"]) -> Heads:
        """See `Eagle`."""
        return self.rope.at(positions)(self._heads(inputs)[0])

    def keys_and_values(
        self, inputs: Hidden, positions: Int32[Array, "batch new"]
    ) -> tuple[Heads, Heads]:
        """See `Eagle`."""
        _, key, value, _ = self._heads(inputs)
        return self.rope.at(positions)(key), value

    def outputs(self, inputs: Hidden, features: Hidden, attended: Heads) -> Hidden:
        """See `Eagle`."""
        x = inputs + self.block.attention.joined(attended, gate=self._heads(inputs)[3])
        return self.norm(x + self.block.mlp(self.block.mlp_norm(x)))

    def logits(self, outputs: Hidden) -> Float[Array, "batch new vocab"]:
        """See `Eagle`."""
        return self.head(outputs)

    def _heads(self, inputs: Hidden) -> tuple[Heads, Heads, Heads, Heads | None]:
        return self.block.attention.heads(self.block.attention_norm(inputs))  # XLA runs it once.
