"""Keeping the reductions valid under `shard_map`."""

from typing import Any, TypeVar

import jax
from jax import lax
from jaxtyping import Array

from jaxdecode.reductions.columns import AxisName

Tree = TypeVar("Tree")


def vary_like(tree: Tree, reference: Any, ignoring: AxisName = None) -> Tree:
    """Marks `tree` as varying over each `shard_map` axis that a leaf of `reference` varies over."""
    axes = frozenset().union(*(_varying(leaf) for leaf in jax.tree.leaves(reference)))
    axes -= set(jax.tree.leaves(ignoring))

    def widen(leaf: Array) -> Array:
        missing = tuple(sorted(axes - _varying(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(widen, tree)


def _varying(leaf: Array) -> frozenset[str]:
    return jax.typeof(leaf).manual_axis_type.varying
