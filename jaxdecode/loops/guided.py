"""Running a model on a prompt and on its negative prompt, for `Guidance`."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdecode._core.prompts import pad_on_the_right
from jaxdecode._core.pytrees import pytree, replace, static
from jaxdecode.loops.model import Cache
from jaxdecode.processors.guidance import Guidance


@pytree
class _Guided:
    """A model with two caches. Its prompts and its logits are two halves, side by side."""

    model: Any
    negative_width: int = static()

    def prefill(
        self, prompts: Int32[Array, "batch both"], max_new_tokens: int
    ) -> tuple[Array, Cache]:
        halves = jnp.split(prompts, [prompts.shape[1] - self.negative_width], axis=1)
        return _join(self.model.prefill(half, max_new_tokens) for half in halves)

    def decode(self, tokens: Array, caches: Cache) -> tuple[Array, Cache]:
        return _join(self.model.decode(tokens, cache) for cache in caches)

    def extend(self, tokens: Array, caches: Cache) -> tuple[Array, Cache]:
        return _join(self.model.extend(tokens, cache) for cache in caches)

    def drop(self, caches: Cache, counts: Array) -> Cache:
        return tuple(self.model.drop(cache, counts) for cache in caches)

    def extend_tree(
        self, tokens: Array, depths: Array, mask: Array, caches: Cache
    ) -> tuple[Array, Any, Cache]:
        results = [self.model.extend_tree(tokens, depths, mask, cache) for cache in caches]
        logits, caches = _join(result[::2] for result in results)
        return logits, results[0][1], caches

    def keep_path(self, caches: Cache, path: Array) -> Cache:
        return tuple(self.model.keep_path(cache, path) for cache in caches)


def guided(model: Any, processors: tuple[Any, ...]) -> Any:
    """The model to run under these processors."""
    guidance = _guidance(processors)
    return model if guidance is None else _Guided(model, guidance.negative_prompts.shape[1])


def guided_prompts(
    prompts: Int32[Array, "batch length"], processors: tuple[Any, ...]
) -> Int32[Array, "batch both"]:
    """What that model reads first, padded on the right."""
    prompts, guidance = pad_on_the_right(prompts), _guidance(processors)
    if guidance is None:
        return prompts
    if len(negative := guidance.negative_prompts) not in (1, len(prompts)):
        raise ValueError(f"There are {len(negative)} negative_prompts for {len(prompts)} prompts.")
    negative = pad_on_the_right(jnp.broadcast_to(negative, (len(prompts), negative.shape[1])))
    last = jnp.take_along_axis(prompts, (prompts >= 0).sum(1, keepdims=True) - 1, axis=1)
    first = jnp.where(negative[:, :1] < 0, last, negative[:, :1])
    return jnp.concatenate([prompts, first, negative[:, 1:]], axis=1)


def separate(
    logits: Float[Array, "*batch both"], processors: tuple[Any, ...]
) -> tuple[Float[Array, "*batch vocab"], tuple[Any, ...]]:
    """The logits after the prompt, and processors whose guidance holds the other half."""
    if (guidance := _guidance(processors)) is None:
        return logits, processors
    logits, negative = jnp.split(logits, 2, axis=-1)
    # An id below -1 in a negative prompt on the device makes its row invalid.
    scale = jnp.where((guidance.negative_prompts < -1).any(1), jnp.nan, guidance.scale)
    return logits, (replace(guidance, scale=scale, negative_logits=negative), *processors[1:])


def _guidance(processors: tuple[Any, ...]) -> Guidance | None:
    return processors[0] if processors and isinstance(processors[0], Guidance) else None


def _join(results: Any) -> tuple[Array, Cache]:
    logits, caches = zip(*results, strict=True)
    return jnp.concatenate(logits, axis=-1), caches
