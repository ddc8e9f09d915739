"""Prompts of different lengths, as one array."""

from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int32

from jaxdecode._core.arguments import (
    as_int32,
    check_fixed_shape,
    is_on_host,
    jitted,
    pad_to,
    to_device,
)

Prompts: TypeAlias = ArrayLike | Sequence[Any]


def as_padded(name: str, rows: Prompts) -> Int32[Array, "..."]:
    """An array padded with -1, from one, or from nested lists of any lengths."""
    is_list = isinstance(rows, list | tuple) and len(rows) > 0
    if is_list and any(map(_holds_rows, cast(Any, rows))):
        parts = [as_padded(name, each if len(each) else [[]]) for each in cast(Any, rows)]
        if len({part.ndim for part in parts}) > 1:
            raise ValueError(f"{name} must nest its lists equally deep for every prompt.")
        shape = tuple(map(max, *(part.shape for part in parts), parts[0].shape))
        rows = [pad_to(part, shape) for part in parts]
    elif isinstance(rows, list | tuple) and rows and all(np.ndim(row) == 1 for row in rows):
        width = max(map(len, rows))
        if is_on_host(rows):
            rows = [[*row, *[-1] * (width - len(row))] for row in rows]
        else:
            rows = [pad_to(as_int32(name, row, -1), (width,)) for row in rows]
    array = as_int32(name, rows, -1)
    check_fixed_shape(name, array)
    return array


def pad_lists(lists: Sequence[Any], count: int, width: int) -> Int32[np.ndarray, "count width"]:
    """Lists that need no checking, as an array on the host that is padded with -1 both ways."""
    array = np.full((count, width), -1, np.int32)
    for row, values in zip(array, lists, strict=False):
        row[: len(values)] = values
    return array


def _holds_rows(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and (isinstance(value[0], list | tuple) or np.ndim(value[0]) > 0)
    return np.ndim(value) > 1


def as_prompts(prompts: Prompts) -> Int32[Array, "batch length"]:
    """`as_padded`, for rows that each need a token."""
    array = as_padded("prompts", prompts)
    if array.ndim != 2 or 0 in array.shape:
        raise ValueError(
            "prompts must be a list of token lists, or an array [batch, length] padded with -1, "
            f"with at least one token. Got shape {array.shape}."
        )
    if not is_on_host(prompts):
        return _without_bad_rows(array)
    for number, row in enumerate(cast(Any, prompts)):
        if (np.asarray(row) < 0).all():
            raise ValueError(f"prompts[{number}] is empty. Give it a token, such as BOS.")
    return array


@jitted()
def _without_bad_rows(prompts: Int32[Array, "batch length"]) -> Int32[Array, "batch length"]:
    """Empties each row that has an id below -1. The loops end an empty row as invalid."""
    return jnp.where((prompts < -1).any(1, keepdims=True), -1, prompts)


def pad_on_the_right(prompts: Int32[Array, "batch length"]) -> Int32[Array, "batch length"]:
    """Moves each row's padding behind its tokens."""
    order = jnp.argsort(prompts < 0, axis=1, stable=True)
    return jnp.maximum(jnp.take_along_axis(prompts, order, axis=1), -1)


def as_inputs(inputs: Any, batch: int) -> Any:
    """Checks a request's inputs that are not tokens: arrays with a row for each prompt."""
    for path, leaf in jax.tree.leaves_with_path(inputs):
        if getattr(leaf, "shape", ())[:1] != (batch,):
            found = f"shape {leaf.shape}" if hasattr(leaf, "shape") else type(leaf).__name__
            raise ValueError(
                f"inputs{jax.tree_util.keystr(path)} must be an array whose first axis has a row "
                f"for each of the {batch} prompts, got {found}."
            )
    return to_device(inputs)
