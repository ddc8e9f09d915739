"""Running any model on beams."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdecode.loops.model import Cache, Model, decode

Beamwise: TypeAlias = Int32[Array, "batch beams"]
# (tokens, parents, cache) -> (logits, cache)
Advance: TypeAlias = Callable[
    [Beamwise, Beamwise, Cache], tuple[Float[Array, "batch beams vocab"], Cache]
]


def branch(
    model: Model,
    prompts: Int32[Array, "batch length"],
    cache: Cache,
    beams: int,
    max_new_tokens: int,
) -> tuple[Advance, Cache]:
    """A way to advance each request's beams, and their cache, from the cache of its prompt."""
    # jaxdecode's own models can attend through ancestry. Where that would be slower, they say None.
    own = getattr(model, "_branch", None)
    if own and (branched := own(cache, beams, max_new_tokens)) is not None:
        return functools.partial(_advance_natively, model), branched

    axes, tree = _batch_axes(model, prompts, max_new_tokens), jax.tree.structure(cache)
    requests = jnp.arange(len(prompts), dtype=jnp.int32)[:, None]

    def take(cache: Cache, rows: Beamwise) -> Cache:
        taken = [
            leaf if axis is None else jnp.take(leaf, rows.ravel(), axis, mode="clip")
            for leaf, axis in zip(jax.tree.leaves(cache), axes, strict=True)
        ]
        return jax.tree.unflatten(tree, taken)

    def advance(tokens: Beamwise, parents: Beamwise, cache: Cache) -> tuple[Array, Cache]:
        logits, cache = decode(model, tokens.ravel(), take(cache, requests * beams + parents))
        return logits.reshape(*tokens.shape, -1), cache

    return advance, take(cache, jnp.repeat(requests, beams, axis=1))


def _advance_natively(model: Any, tokens: Beamwise, parents: Beamwise, cache: Cache) -> Any:
    return model._decode_beams(jnp.maximum(tokens, 0), parents, cache)


def _batch_axes(
    model: Model, prompts: Int32[Array, "batch length"], max_new_tokens: int
) -> list[int | None]:
    """Each cache leaf's batch axis, found as the one that grows with the number of prompts."""

    def leaves(batch: int) -> list[Any]:
        some = jax.ShapeDtypeStruct((batch, prompts.shape[1]), prompts.dtype)
        cache = jax.eval_shape(lambda some: model.prefill(some, max_new_tokens)[1], some)
        return jax.tree.leaves_with_path(cache)

    axes, batch = [], len(prompts)
    for (path, small), (_, large) in zip(leaves(batch), leaves(batch + 1), strict=True):
        sizes = list(zip(small.shape, large.shape, strict=True))
        growing = [axis for axis, (before, after) in enumerate(sizes) if before != after]
        if [sizes[axis] for axis in growing] not in ([], [(batch, batch + 1)]):
            raise ValueError(
                f"Beam search cannot reorder cache{jax.tree_util.keystr(path)} of shape "
                f"{small.shape}. Give it one axis of the batch's size, or none."
            )
        axes.append(growing[0] if growing else None)
    return axes
