"""Running any model on beams."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.loops.batch_axes import batch_axes
from jaxdecode.loops.model import Cache, Model, decode

Beamwise: TypeAlias = Int32[Array, "batch beams"]


@pytree
class BeamCache:
    """The cache of each request's beams.

    Attributes:
      cache: the model's.
      axes: each leaf's batch axis, to reorder it along. `None` if the model keeps track of beams.
    """

    cache: Cache
    axes: tuple[int | None, ...] | None = static()

    @classmethod
    def of(
        cls,
        model: Model,
        prompts: Int32[Array, "batch length"],
        cache: Cache,
        beams: int,
        max_new_tokens: int,
    ) -> "BeamCache":
        """From the cache of the prompts."""
        # jaxdecode's own models can attend through ancestry. Where that is slower, they say None.
        own = getattr(model, "_branch", None)
        if own and (branched := own(cache, beams, max_new_tokens)) is not None:
            return cls(branched, None)
        axes = batch_axes(model, prompts, max_new_tokens)
        for name in (name for name, axis in axes.items() if axis == -1):
            raise ValueError(
                f"Beam search cannot reorder {name}. Give it one axis of the batch's size, or none."
            )
        whole = cls(cache, tuple(axes.values()))
        return cls(whole._take(jnp.indices((len(prompts), beams), jnp.int32)[0]), whole.axes)

    def advance(
        self, model: Any, tokens: Beamwise, parents: Beamwise
    ) -> tuple[Float[Array, "batch beams vocab"], "BeamCache"]:
        """Reads a token for each beam, after what its parent has read."""
        if self.axes is None:
            logits, cache = model._decode_beams(jnp.maximum(tokens, 0), parents, self.cache)
        else:
            rows = jnp.indices(tokens.shape, jnp.int32)[0] * tokens.shape[1] + parents
            logits, cache = decode(model, tokens.ravel(), self._take(rows))
        return logits.reshape(*tokens.shape, -1), BeamCache(cache, self.axes)

    def _take(self, rows: Beamwise) -> Cache:
        leaves, tree = jax.tree.flatten(self.cache)
        return jax.tree.unflatten(
            tree,
            [
                leaf if axis is None else jnp.take(leaf, rows.ravel(), axis, mode="clip")
                for leaf, axis in zip(leaves, self.axes or (), strict=True)
            ],
        )
