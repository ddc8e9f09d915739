"""Running a module a token at a time on Flax's own cache, and checking that this is right."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxdecode._core.pytrees import hide_constants, reveal_constants
from jaxdecode.contract.flax.lengths import FIRST_LENGTH, find_windows
from jaxdecode.contract.flax.module import Bound
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.stepwise import CannotDrop, Stepwise
from jaxdecode.contract.token_check import with_rows
from jaxdecode.contract.trials import agree_in_trial, random_tokens

_ATTENTION_STATE = ("cached_key", "cached_value", "cache_index")


def stepwise(bound: Bound, reason: str = "", max_length: int | None = None) -> Stepwise:
    """A model whose cache is Flax's own, beside which a row keeps its inputs."""
    return Stepwise(bound, _step, _init_cache, _rewind, reason, max_length)


def own_state(bound: Bound) -> int | None:
    """How many arrays it caches besides attention's. `None` if it cannot read a token at a time."""
    try:
        state = cache_shapes(bound)
    except Exception:  # A module that is written for whole texts can fail in any way.
        return None
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
    return len(names) - len(_ATTENTION_STATE) * sum("cached_key" in name for name in names)


def cache_shapes(bound: Bound) -> Cache:
    """Traces a short prompt. It raises whatever the module does."""
    prompts, inputs = jax.ShapeDtypeStruct((1, 2), jnp.int32), with_rows(bound.example_inputs, 1)
    read = jax.eval_shape(
        lambda model, *given: model.prefill(given[0], 2, given[1]), stepwise(bound), prompts, inputs
    )
    _, (_, (state, _)) = read
    return state


def steps_agree(bound: Bound, length: int, vocab: int) -> bool:
    """Whether a trial of so many steps gives the logits of the whole text."""

    def trial(arrays: Any) -> tuple[Array, Array]:
        (parameters, state), inputs = reveal_constants(arrays[0].weights), arrays[1]
        weights = hide_constants((parameters, jax.tree.map(jnp.zeros_like, state)))
        model = stepwise(fresh := dataclasses.replace(bound, weights=weights))
        tokens = random_tokens(vocab, 1, length)
        first, cache = model.prefill(tokens[:, :1], length, inputs)
        later, _ = model.extend(tokens[:, 1:], cache)
        return jnp.concatenate([first[:, None], later], 1), fresh.forward(tokens, inputs)

    return agree_in_trial(trial, (bound, with_rows(bound.example_inputs, 1)))


def _init_cache(bound: Bound, max_length: int, inputs: Any = None) -> Cache:
    if bound.layers and max_length > FIRST_LENGTH:
        windows = find_windows(bound, 1 << (max_length - 1).bit_length())
        if windows.by_layer or windows.obstacle:
            raise ValueError(
                f"In a text of {max_length} tokens this module masks earlier ones, which Flax's "
                "cache does not. Use jd.from_forward."
            )
    inputs = jax.tree.map(lambda leaf: leaf[None], inputs)
    return bound.module.init_cache(reveal_constants(bound.weights), max_length, inputs), inputs


def _step(bound: Bound, token: Array, position: Array, cache: Cache) -> tuple[Array, Cache]:
    (state, inputs), weights = cache, reveal_constants(bound.weights)
    keywords = bound.module.keywords(position[None, None], inputs)
    logits, state = bound.module.step(weights, token[None, None], keywords, state)
    return logits[0, 0], (state, inputs)


def _rewind(cache: Cache, count: Int32[Array, ""]) -> Cache:
    """Flax's attention masks its keys and values by an index, so moving that back is enough."""

    def rewind(path: Any, leaf: Array) -> Array:
        name = jax.tree_util.keystr(path)
        if "cache_index" in name:
            return leaf - count.astype(leaf.dtype)
        if "cached_key" in name or "cached_value" in name:
            return leaf
        raise CannotDrop(
            f"Speculation cannot drop tokens from cache{name}. Use jd.from_step or jd.from_forward."
        )

    state, inputs = cache
    return jax.tree.map_with_path(rewind, state), inputs
