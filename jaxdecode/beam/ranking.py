"""Picking the best of one request's candidates."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

Tree = TypeVar("Tree")

# Up to here, a GPU compares all pairs faster than it sorts, because that fuses with its neighbours.
_FEW = 128


def order_of_best(keys: Float32[Array, " candidates"], count: int) -> Int32[Array, " count"]:
    """The places of the largest keys, in order. Ties go to the first."""
    by_top_k, by_pairs = (functools.partial(way, count=count) for way in (_by_top_k, _by_pairs))
    if len(keys) > _FEW:
        return by_top_k(keys)
    # On a CPU, JAX 0.10 ignores the barrier that the pairs rely on.
    return lax.platform_dependent(keys, cuda=by_pairs, default=by_top_k)


def _by_top_k(keys: Float32[Array, " candidates"], count: int) -> Int32[Array, " count"]:
    return lax.top_k(jnp.where(keys == 0, 0.0, keys), count)[1]


def _by_pairs(keys: Float32[Array, " candidates"], count: int) -> Int32[Array, " count"]:
    # Without the barrier, XLA could compute the keys twice, rounded differently, and compare those.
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
