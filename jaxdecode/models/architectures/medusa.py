"""Medusa heads (Cai et al., 2024)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxdecode.models.architectures.products import linear


class MedusaHeads(nnx.Module):
    """Each head is residual blocks `x + SiLU(Wx + b)`, and then a projection to the vocabulary.

    Args:
      weights: each block's `W`.
      biases: each block's `b`.
      projection: a matrix for each head, or one for all, such as the model's own.
      mixes: a square matrix that each head applies before the projection. With it, heads can
        share a projection and still each have their own, at a fraction of the size.

    Example:
      >>> blocks = jnp.zeros((4, 1, 8, 8)), jnp.zeros((4, 1, 8))
      >>> jd.models.MedusaHeads(*blocks, jnp.ones((100, 8)))(jnp.ones((2, 8))).shape
      (2, 4, 100)
    """

    def __init__(
        self,
        weights: Float[Array, "heads layers width width"],
        biases: Float[Array, "heads layers width"],
        projection: Float[Array, "*heads vocab width"],
        mixes: Float[Array, "heads width width"] | None = None,
    ) -> None:
        if biases.ndim != 3 or weights.shape != (*biases.shape, biases.shape[2]):
            raise ValueError(
                "weights and biases must have shapes [heads, layers, width, width] and "
                f"[heads, layers, width], got {weights.shape} and {biases.shape}."
            )
        heads, _, width = biases.shape
        if projection.ndim < 2 or (*projection.shape[:-2], projection.shape[-1]) not in (
            (width,),
            (heads, width),
        ):
            raise ValueError(
                f"projection must have shape [vocab, {width}] or [{heads}, vocab, {width}], "
                f"got {projection.shape}."
            )
        if mixes is not None and mixes.shape != (heads, width, width):
            raise ValueError(f"mixes must have shape {(heads, width, width)}, got {mixes.shape}.")
        self.weights, self.biases = nnx.Param(weights), nnx.Param(biases)
        self.projection = nnx.Param(projection)
        self.mixes = None if mixes is None else nnx.Param(mixes)

    def __call__(self, hidden: Float[Array, "batch width"]) -> Float[Array, "batch heads vocab"]:
        """Each head's logits."""
        if self.projection.ndim == 2:
            return linear(self._features(hidden), self.projection[...])
        return jnp.einsum("bhi,hvi->bhv", self._features(hidden), self.projection[...])

    def _features(self, hidden: Float[Array, "batch width"]) -> Float[Array, "batch heads width"]:
        heads, layers, width = self.biases.shape
        if hidden.shape[1:] != (width,):
            raise ValueError(
                f"The Medusa heads take hidden states of width {width}, and the model's have shape "
                f"{hidden.shape}. Use heads that were trained for this model."
            )
        x = jnp.repeat(hidden[:, None].astype(self.weights.dtype), heads, axis=1)
        for layer in range(layers):
            inner = jnp.einsum("bhi,hoi->bho", x, self.weights[:, layer])
            x += jax.nn.silu(inner + self.biases[None, :, layer])
        return x if self.mixes is None else jnp.einsum("bhi,hoi->bho", x, self.mixes[...])
