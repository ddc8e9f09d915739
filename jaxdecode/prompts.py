"""Prompts of different lengths, as one array."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int32

from jaxdecode.arguments import as_int32, is_on_host, pad_to

Prompts: TypeAlias = ArrayLike | Sequence[Any]


def as_prompts(prompts: Prompts) -> Int32[Array, "batch length"]:
    """An array padded with -1, from one, or from a list of token lists."""
    if isinstance(prompts, list | tuple) and prompts and all(np.ndim(row) == 1 for row in prompts):
        width = max(map(len, prompts))
        if is_on_host(prompts):
            prompts = [[*row, *[-1] * (width - len(row))] for row in prompts]
        else:
            prompts = [pad_to(as_int32("prompts", row, -1), (width,)) for row in prompts]
    array = as_int32("prompts", prompts, -1)
    if array.ndim != 2 or 0 in array.shape:
        raise ValueError(
            "prompts must be a list of token lists, or an array [batch, length] padded with -1, "
            f"with at least one token. Got shape {array.shape}."
        )
    if is_on_host(prompts) and (empty := (np.asarray(prompts) < 0).all(1)).any():
        raise ValueError(f"prompts[{empty.argmax()}] is empty. Give it a token, such as BOS.")
    return array


def pad_on_the_right(prompts: Int32[Array, "batch length"]) -> Int32[Array, "batch length"]:
    """Moves each row's padding behind its tokens."""
    order = jnp.argsort(prompts < 0, axis=1, stable=True)
    return jnp.maximum(jnp.take_along_axis(prompts, order, axis=1), -1)
