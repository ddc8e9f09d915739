"""Picking the best of one request's candidates."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

Tree = TypeVar("Tree")
Keys: TypeAlias = Float32[Array, " candidates"]

# Up to here, a GPU compares all pairs faster than it sorts, because that fuses with its neighbours.
_FEW = 128


def keep_best(keys: Keys, count: int, tree: Tree) -> Tree:
    """The entries of each leaf that have the largest keys, in order. Ties go to the first."""
    by_top_k, by_pairs = (
        functools.partial(way, keys, count, tree) for way in (_by_top_k, _by_pairs)
    )
    is_flat = all(leaf.ndim == 1 for leaf in jax.tree.leaves(tree))
    return _fastest(keys, by_pairs=by_pairs, by_top_k=by_top_k) if is_flat else by_top_k()


def are_best(keys: Keys, count: int) -> Bool[Array, " candidates"]:
    """Which entries `keep_best` would keep."""

    def by_top_k() -> Bool[Array, " candidates"]:
        return jnp.zeros_like(keys, bool).at[_order(keys, count)].set(True)

    return _fastest(keys, by_pairs=lambda: _ranks(keys) < count, by_top_k=by_top_k)


def join(first: Tree, second: Tree) -> Tree:
    """Two lists of candidates as one."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), first, second)


def _fastest(keys: Keys, by_pairs: Callable[[], Any], by_top_k: Callable[[], Any]) -> Any:
    if len(keys) > _FEW:
        return by_top_k()
    # On a CPU, JAX 0.10 ignores the barrier that the pairs rely on.
    return lax.platform_dependent(cuda=by_pairs, default=by_top_k)


def _by_top_k(keys: Keys, count: int, tree: Tree) -> Tree:
    order = _order(keys, count)
    return jax.tree.map(lambda leaf: leaf.at[order].get(mode="promise_in_bounds"), tree)


def _by_pairs(keys: Keys, count: int, tree: Tree) -> Tree:
    # The sums of all the leaves fuse into one launch, where gathers would take several.
    is_wanted = _ranks(keys)[None] == jnp.arange(count, dtype=jnp.int32)[:, None]
    return jax.tree.map(
        lambda leaf: jnp.where(is_wanted, leaf[None], 0).sum(1, dtype=leaf.dtype), tree
    )


def _order(keys: Keys, count: int) -> Int32[Array, " count"]:
    return lax.top_k(jnp.where(keys == 0, 0.0, keys), count)[1]


def _ranks(keys: Keys) -> Int32[Array, " candidates"]:
    # Without the barrier, XLA could compute the keys twice, rounded differently, and compare those.
    keys = lax.optimization_barrier(keys)
    mine, other = jnp.indices((len(keys),) * 2, jnp.int32)
    ahead = (keys[None] > keys[:, None]) | ((keys[None] == keys[:, None]) & (other < mine))
    return ahead.sum(1, dtype=jnp.int32)
