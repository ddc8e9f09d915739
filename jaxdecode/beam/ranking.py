"""Picking the best of one request's candidates."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

Tree = TypeVar("Tree")

# Up to here, comparing all pairs is faster than a sort, because it fuses with its neighbours.
_FEW = 128


def order_of_best(keys: Float32[Array, " candidates"], count: int) -> Int32[Array, " count"]:
    """The places of the largest keys, in order. Ties go to the first."""
    if len(keys) > _FEW:
        return lax.top_k(jnp.where(keys == 0, 0.0, keys), count)[1]
    # XLA could otherwise compute the keys once for each side of a comparison, and round them apart.
    keys = lax.optimization_barrier(keys)
    mine, other = jnp.indices((len(keys),) * 2, jnp.int32)
    ahead = (keys[None] > keys[:, None]) | ((keys[None] == keys[:, None]) & (other < mine))
    ranks = ahead.sum(1, dtype=jnp.int32)
    wanted, places = jnp.indices((count, len(keys)), jnp.int32)
    return jnp.where(ranks[None] == wanted, places, 0).max(1)


def keep_best(keys: Float32[Array, " candidates"], count: int, tree: Tree) -> Tree:
    """The entries of each leaf that have the largest keys, in order."""
    order = order_of_best(keys, count)
    return jax.tree.map(lambda leaf: leaf.at[order].get(mode="promise_in_bounds"), tree)


def join(first: Tree, second: Tree) -> Tree:
    """Two lists of candidates as one."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), first, second)
