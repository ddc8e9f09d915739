"""Indexing each row of a batch with its own indices.

`array[rows, places]` would do on one device. On a mesh, the compiler cannot tell that each row
stays where it is, and so moves the whole array. Under `vmap` it can.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32


def get_in_rows(array: Array, places: Int32[Array, "batch *more"], fill: Any = -1) -> Array:
    """Each row's `array[places]`, and `fill` for a place that is negative or past the end."""

    def get(row: Array, at: Int32[Array, "*more"]) -> Array:
        return row.at[at].get(mode="fill", fill_value=fill, wrap_negative_indices=False)

    return jax.vmap(get)(array, places)


def set_in_rows(array: Array, places: Int32[Array, "batch *more"], new: Array) -> Array:
    """Sets each row's `array[places]`. A place past the end is dropped."""
    return jax.vmap(lambda row, at, value: row.at[at].set(value, mode="drop"))(array, places, new)


def rows_of_parents(parents: Int32[Array, "batch beams"]) -> Int32[Array, " batch*beams"]:
    """The row of each beam's parent, where a prompt's beams are rows side by side."""
    return (jnp.indices(parents.shape, jnp.int32)[0] * parents.shape[1] + parents).ravel()
