"""The block drafters DFlash and DSpark, which guess a whole block of tokens in one pass."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.attention import Heads
from jaxdecode.models.architectures.layers import Dense, Hidden, Norm, merge_heads, split_heads
from jaxdecode.models.architectures.rotary import Rope, Rotation

# `(layer, query, key, value)`: attention over the target's text, and within a block.
Attend: TypeAlias = Callable[[int, Heads, Heads, Heads], Heads]


class Masking(NamedTuple):
    """What a layer's tokens see.

    Attributes:
      window: as in `from_decoder`.
      from_anchor: whether every token's window is that of the block's first.
      is_causal: whether a token sees only the part of its block up to itself.
    """

    window: int | None = None
    from_anchor: bool = False
    is_causal: bool = False


@pytree
class Layer:
    """A Qwen3 layer, whose keys and values are also made from the target's features."""

    attention_norm: Norm
    query: Dense
    key_and_value: Dense
    query_norm: Norm
    key_norm: Norm
    output: Dense
    mlp_norm: Norm
    gate_and_up: Dense
    down: Dense
    masking: Masking = static()

    def keys_and_values(self, x: Hidden, rotate: Rotation) -> tuple[Heads, Heads]:
        """Those of features, or of a block's normed states."""
        heads = split_heads(self.key_and_value(x), len(self.key_norm.gain))
        key, value = jnp.split(heads, 2, axis=2)
        return rotate(self.key_norm(key)), value


@pytree
class Markov:
    """DSpark's bias of low rank, by which a place's logits depend on the token before it.

    Attributes:
      gate: lets the place's output scale that token's embedding.
      recurrence: or else keeps a state over all of the block's tokens so far.
    """

    embedding: Dense
    head: Dense
    gate: Dense | None = None
    recurrence: Dense | None = None

    def __call__(
        self,
        state: Float[Array, "batch paths rank"],
        before: Int32[Array, "batch paths"],
        x: Hidden,
    ) -> tuple[Float[Array, "batch paths rank"], Float[Array, "batch paths draft_vocab"]]:
        """The next state, and the bias."""
        latent = self.embedding.embed(jnp.maximum(before, 0))
        if self.gate:
            latent *= jax.nn.sigmoid(self.gate(jnp.concatenate([x, latent], axis=2)))
        if self.recurrence:
            joint = self.recurrence(jnp.concatenate([state, latent, x], axis=2))
            kept, candidate, output = jnp.split(joint, 3, axis=2)
            kept = jax.nn.sigmoid(kept)
            state, latent = kept * state + (1 - kept) * jnp.tanh(candidate), jnp.tanh(output)
        return state, self.head(latent)


@pytree
class DFlash:
    """A few layers that read the newest token, which is the block's anchor, and then mask tokens.

    Attributes:
      fc: maps the target's joined hidden states to a feature.
      head: gives logits over the draft vocabulary.
      token_ids: the target's id for each token of that vocabulary, if it is a short one.
      taps: the target's layers whose inputs are joined. `None` is EAGLE-3's choice.
      guesses_next: whether a place guesses the token after it, as in DSpark, and not its own.
      shortcut: adds a map of the last feature to each place's embedding. Published drafters have
        none, and must learn to find that feature by attention, which takes far more text.
      embedding_scale: multiplies the embeddings, as Gemma does.
      logit_scale: multiplies the logits.
      logit_cap: then turns them into `logit_cap * tanh(logits / logit_cap)`.
    """

    embedding: Dense
    fc: Dense
    feature_norm: Norm
    layers: tuple[Layer, ...]
    norm: Norm
    head: Dense
    markov: Markov | None
    token_ids: Int32[Array, " draft_vocab"] | None
    rope: Rope = static()
    taps: tuple[int, ...] | None = static()
    block_size: int = static()
    mask_token: int = static()
    guesses_next: bool = static()
    shortcut: Dense | None = None
    activation: str = static(default="silu")
    embedding_scale: float = static(default=1.0)
    logit_scale: float = static(default=1.0)
    logit_cap: float | None = static(default=None)

    @property
    def depth(self) -> int:
        """How many tokens it guesses."""
        return self.block_size - (not self.guesses_next)

    def features(self, hidden: Float[Array, "batch new taps*width"]) -> Hidden:
        """Those of tokens that the target has read."""
        if hidden.shape[2] != (wanted := self.fc.weight.shape[1]):
            raise ValueError(
                f"The block drafter reads hidden states of width {wanted} in all, and the model's "
                f"have {hidden.shape[2]}. Use a drafter that was trained for this model, and with "
                "from_decoder call attention.tap on each layer's input."
            )
        return self.feature_norm(self.fc(hidden.astype(self.fc.weight.dtype)))

    def keys_and_values(
        self, features: Hidden, positions: Int32[Array, "batch new"]
    ) -> list[tuple[Heads, Heads]]:
        """Each layer's."""
        return [layer.keys_and_values(features, self.rope.at(positions)) for layer in self.layers]

    def outputs(
        self,
        anchors: Int32[Array, "batch blocks"],
        positions: Int32[Array, "batch blocks"],
        last_features: Float[Array, "batch blocks width"],
        attend: Attend,
    ) -> Float[Array, "batch blocks depth width"]:
        """What each guess is made from. `attend` gets a row's blocks side by side."""
        places = jnp.arange(self.block_size, dtype=jnp.int32)[None, None]
        tokens = jnp.where(places == 0, jnp.maximum(anchors, 0)[..., None], self.mask_token)
        rotate = self.rope.at((positions[..., None] + places).reshape(len(anchors), -1))
        x = self.embedding.embed(tokens.reshape(len(anchors), -1)).astype(self.fc.weight.dtype)
        x *= self.embedding_scale
        if self.shortcut:
            x += self.shortcut(last_features).reshape(x.shape)
        for number, layer in enumerate(self.layers):
            normed = layer.attention_norm(x)
            query = layer.query_norm(split_heads(layer.query(normed), len(layer.query_norm.gain)))
            seen = attend(number, rotate(query), *layer.keys_and_values(normed, rotate))
            x += layer.output(merge_heads(seen))
            x += layer.down(layer.gate_and_up.gated(layer.mlp_norm(x), self.activation))
        return self.norm(x).reshape(*tokens.shape, -1)[:, :, -self.depth :]

    def logits(self, outputs: Hidden) -> Float[Array, "batch new draft_vocab"]:
        """Before any bias from the token before."""
        logits, cap = self.head(outputs) * self.logit_scale, self.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)
