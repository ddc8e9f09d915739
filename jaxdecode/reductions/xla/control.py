"""Loops that do costly work only for the rows that need it."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxdecode.reductions.sharding import vary_like

Tree = TypeVar("Tree")


def on_accelerator() -> bool:
    """Whether each `cond`, and each turn of a `while_loop`, is likely to be slow."""
    return jax.default_backend() != "cpu"


def group_size(elements_per_row: int) -> int:
    """How many rows to work on at once. An accelerator needs large groups to be kept busy."""
    elements = 2**22 if on_accelerator() else 2**17
    return max(elements // elements_per_row, 1)


def update_rows(
    wanted: Bool[Array, " rows"],
    compute: Callable[[Int32[Array, " group"]], Tree],
    results: Tree,
    size: int,
) -> Tree:
    """Replaces the wanted rows of `results` by what `compute` gives for them, `size` at a time.

    The time follows the number of wanted rows, and memory follows `size`. `compute` may also be
    handed rows that are not wanted, whose results are dropped.
    """
    count, results = len(wanted), vary_like(results, wanted)
    if count <= size:
        # With one group, a loop's body would not depend on its index. XLA would hoist it out of the
        # loop, and run it even when no row is wanted.
        def update_all() -> Tree:
            fresh = compute(jnp.arange(count, dtype=jnp.int32))
            return jax.tree.map(functools.partial(jax.vmap(jnp.where), wanted), fresh, results)

        return lax.cond(wanted.any(), update_all, lambda: results)

    queue = jnp.nonzero(wanted, size=count + -count % size, fill_value=count)[0].astype(jnp.int32)

    def update(group: Int32[Array, ""], results: Tree) -> Tree:
        rows = lax.dynamic_slice_in_dim(queue, group * size, size)
        fresh = compute(jnp.minimum(rows, count - 1))
        return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), results, fresh)

    groups = (wanted.sum(dtype=jnp.int32) + size - 1) // size
    return lax.fori_loop(jnp.int32(0), groups, update, results)
