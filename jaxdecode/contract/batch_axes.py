"""Finding where the batch lies in a model's cache."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from jaxdecode._core.pytrees import pytree
from jaxdecode.contract.protocols import Cache


def batch_axes(make_cache: Callable[[Any], Cache], per_request: Any) -> dict[str, int | None]:
    """Each cache leaf's batch axis: the one that grows with the requests, or -1 if unclear."""
    batch = len(jax.tree.leaves(per_request)[0])

    def leaves(rows: int) -> list[Any]:
        def resized(leaf: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype)

        cache = jax.eval_shape(make_cache, jax.tree.map(resized, per_request))
        return jax.tree.leaves_with_path(cache)

    given = leaves(batch)
    try:
        larger = leaves(batch + 1)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"model.prefill reads {batch} prompts but fails on {batch + 1}, so the batch axis of "
            "its cache cannot be found. If the model carries features for each prompt, pass "
            "them to the loop as inputs= instead."
        ) from error
    axes = dict[str, int | None]()
    for (path, small), (_, large) in zip(given, larger, strict=True):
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

    def prefill(self, prompts: Array, max_new_tokens: int, **inputs: Any) -> tuple[Array, Cache]:
        """See `Model`."""

        def read(prompt: Array, inputs: dict[str, Any]) -> tuple[Array, Cache]:
            return self.model.prefill(prompt, max_new_tokens, **inputs)

        rows = jax.tree.map(lambda leaf: leaf[:, None], (prompts, inputs))
        logits, cache = jax.vmap(read)(*rows)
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
        read = jax.vmap(self.model.extend_tree)
        logits, hidden, cache = read(tokens[:, None], depths[:, None], mask[:, None], cache)
        return logits[:, 0], None if hidden is None else hidden[:, 0], cache

    def keep_path(self, cache: Cache, path: Array) -> Cache:
        """See `TreeModel`."""
        return jax.vmap(self.model.keep_path)(cache, path[:, None])
