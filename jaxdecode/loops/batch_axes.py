"""Finding where the batch lies in a model's cache."""

from typing import Any

import jax
from jaxtyping import Array, Int32

from jaxdecode._core.pytrees import pytree
from jaxdecode.loops.model import Cache, Model


def batch_axes(
    model: Model, prompts: Int32[Array, "batch length"], max_new_tokens: int
) -> dict[str, int | None]:
    """Each cache leaf's batch axis: the one that grows with the prompts, or -1 if unclear."""

    def leaves(batch: int) -> list[Any]:
        some = jax.ShapeDtypeStruct((batch, prompts.shape[1]), prompts.dtype)
        cache = jax.eval_shape(lambda some: model.prefill(some, max_new_tokens)[1], some)
        return jax.tree.leaves_with_path(cache)

    axes, batch = dict[str, int | None](), len(prompts)
    for (path, small), (_, large) in zip(leaves(batch), leaves(batch + 1), strict=True):
        sizes = list(zip(small.shape, large.shape, strict=True))
        growing = [axis for axis, (before, after) in enumerate(sizes) if before != after]
        is_plain = [sizes[axis] for axis in growing] in ([], [(batch, batch + 1)])
        name = f"cache{jax.tree_util.keystr(path)} of shape {small.shape}"
        axes[name] = next(iter(growing), None) if is_plain else -1
    return axes


@pytree
class Separately:
    """A model that runs each row as a batch of one, so that rows share nothing of their cache."""

    model: Any

    def prefill(self, prompts: Array, max_new_tokens: int) -> tuple[Array, Cache]:
        """See `Model`."""
        logits, cache = jax.vmap(lambda row: self.model.prefill(row[None], max_new_tokens))(prompts)
        return logits[:, 0], cache

    def decode(self, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        """See `Model`."""
        logits, cache = jax.vmap(self.model.decode)(tokens[:, None], cache)
        return logits[:, 0], cache

    def extend(self, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        """See `SpeculativeModel`."""
        logits, cache = jax.vmap(self.model.extend)(tokens[:, None], cache)
        return logits[:, 0], cache

    def drop(self, cache: Cache, counts: Array) -> Cache:
        """See `SpeculativeModel`."""
        return jax.vmap(self.model.drop)(cache, counts[:, None])

    def extend_tree(
        self, tokens: Array, depths: Array, mask: Array, cache: Cache
    ) -> tuple[Array, Any, Cache]:
        """See `TreeModel`."""
        rows = tokens[:, None], depths[:, None], mask[:, None]
        logits, hidden, cache = jax.vmap(self.model.extend_tree)(*rows, cache)
        return logits[:, 0], None if hidden is None else hidden[:, 0], cache

    def keep_path(self, cache: Cache, path: Array) -> Cache:
        """See `TreeModel`."""
        return jax.vmap(self.model.keep_path)(cache, path[:, None])
