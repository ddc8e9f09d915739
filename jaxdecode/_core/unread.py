"""Weights that are still on the disk, so that programs can compile while they load."""

from collections.abc import Callable
from typing import Any

import jax


class Unread(jax.ShapeDtypeStruct):
    """An array's shape and dtype, which is all that tracing needs, and what gives the array."""

    read: Callable[[], jax.Array]

    def __init__(self, like: Any, parts: Callable[[], list[jax.Array]], index: int) -> None:
        """A quantised matrix is several `parts`, which are read together."""
        super().__init__(like.shape, like.dtype)
        vars(self)["read"] = lambda: parts()[index]

    def __len__(self) -> int:
        return self.shape[0]


def unread(tree: Any) -> list[Unread]:
    """Those among its leaves."""
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Unread)]


def read_all(tree: Any) -> Any:
    """The tree with arrays in their places."""
    return jax.tree.map(lambda leaf: leaf.read() if isinstance(leaf, Unread) else leaf, tree)
