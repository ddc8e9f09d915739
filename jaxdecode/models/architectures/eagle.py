"""The EAGLE-3 drafter's one layer (Li et al., 2025)."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.attention import Heads
from jaxdecode.models.architectures.layers import Dense, Hidden, Norm, merge_heads, split_heads
from jaxdecode.models.architectures.rotary import Rope


@pytree
class Eagle:
    """A Llama layer whose attention reads a token's feature joined to the next token's embedding.

    It is in parts, since drafting, filling the cache and training each attend in their own way.

    Attributes:
      fc: maps the target's joined hidden states to a feature.
      head: gives logits over the draft vocabulary.
      token_ids: the target's id for each token of that vocabulary.
      taps: the target's layers whose inputs are joined. `None` is the paper's choice.
      norm_before_residual: whether the residual stream starts from the normed feature.
      tap_norms: each norms an equal share of the joined hidden states, before `fc`.
      norm_output: whether the next level of a draft reads the normed output.
      window: its attention's sliding window.
      attention_factor: see `Rope`.
      logit_scale: multiplies the logits.
    """

    embedding: Dense
    fc: Dense
    embedding_norm: Norm
    feature_norm: Norm
    query: Dense
    key_and_value: Dense
    output: Dense
    mlp_norm: Norm
    gate_and_up: Dense
    down: Dense
    norm: Norm
    head: Dense
    token_ids: Int32[Array, " draft_vocab"]
    frequencies: tuple[float, ...] = static()
    taps: tuple[int, ...] | None = static(default=None)
    activation: str = static(default="silu")
    norm_before_residual: bool = static(default=False)
    tap_norms: tuple[Norm, ...] = ()
    norm_output: bool = static(default=False)
    window: int | None = static(default=None)
    attention_factor: float = static(default=1.0)
    logit_scale: float = static(default=1.0)

    @property
    def head_size(self) -> int:
        """The size of each head of attention."""
        return 2 * len(self.frequencies)

    @property
    def scale(self) -> float:
        """What multiplies the product of a query and a key."""
        return self.head_size**-0.5

    def features(self, hidden: Float[Array, "batch new taps*width"]) -> Hidden:
        """The features of tokens that the target has read."""
        if hidden.shape[2] != (wanted := self.fc.weight.shape[1]):
            raise ValueError(
                f"The EAGLE drafter reads hidden states of width {wanted} in all, and the model's "
                f"have {hidden.shape[2]}. Use a drafter that was trained for this model, and with "
                "from_decoder call attention.tap on each layer's input."
            )
        hidden = hidden.astype(self.fc.weight.dtype)
        if self.tap_norms:
            shares = zip(self.tap_norms, jnp.split(hidden, len(self.tap_norms), 2), strict=True)
            hidden = jnp.concatenate([norm(share) for norm, share in shares], axis=2)
        return self.fc(hidden)

    def inputs(
        self, tokens: Int32[Array, "batch new"], features: Hidden
    ) -> Float[Array, "batch new 2*width"]:
        """What attention reads, given each feature and the token after it. -1 is read as 0."""
        embedded = self.embedding.embed(jnp.maximum(tokens, 0)).astype(features.dtype)
        return jnp.concatenate([self.embedding_norm(embedded), self.feature_norm(features)], axis=2)

    def queries(self, inputs: Hidden, positions: Int32[Array, "batch new"]) -> Heads:
        """Those of some inputs."""
        heads = split_heads(self.query(inputs), self.head_size)
        return Rope(self.frequencies, self.attention_factor).at(positions)(heads)

    def keys_and_values(
        self, inputs: Hidden, positions: Int32[Array, "batch new"]
    ) -> tuple[Heads, Heads]:
        """Those of some inputs."""
        key, value = jnp.split(split_heads(self.key_and_value(inputs), self.head_size), 2, axis=2)
        return Rope(self.frequencies, self.attention_factor).at(positions)(key), value

    def outputs(self, inputs: Hidden, features: Hidden, attended: Heads) -> Hidden:
        """The rest of the layer. Its output stands in for the next token's feature."""
        x = self.feature_norm(features) if self.norm_before_residual else features
        x += self.output(merge_heads(attended))
        x += self.down(self.gate_and_up.gated(self.mlp_norm(x), self.activation))
        return self.norm(x) if self.norm_output else x

    def logits(self, outputs: Hidden) -> Float[Array, "batch new draft_vocab"]:
        """Over the draft vocabulary."""
        return self.head(outputs if self.norm_output else self.norm(outputs)) * self.logit_scale
