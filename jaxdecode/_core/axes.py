"""Which axis of each array in a state holds the rows, and which is split over a mesh.

A pytree says so with a method `_stated_axes`, which gives the `Axes` of some of its fields. They
hold for every array under that field. Slots, beams and sharding all read this one description.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxdecode._core.pytrees import pytree, static

Tree = TypeVar("Tree")

UNCLEAR = -1  # From `find_rows`.


class Axes(NamedTuple):
    """How an array is laid out. By default it is small, and leads with the rows.

    Attributes:
      rows: the axis that grows with the batch, or `None` if all rows share the array.
      is_large: whether it stays split by rows when a call on a mesh returns. Any other array is
        replicated, so that every process can read it.
      model: the axis of heads or of the vocabulary, which the mesh's model axis splits.
    """

    rows: int | None = 0
    is_large: bool = False
    model: int | None = None


SMALL, LARGE, SHARED = Axes(), Axes(is_large=True), Axes(rows=None)
LOGITS = Axes(is_large=True, model=-1)


class Shared:
    """A base for pytrees that are too large to copy for each request, as other settings are."""

    def _stated_axes(self) -> dict[str, Axes]:
        return dict.fromkeys(vars(self), SHARED)


def is_shared(node: Any) -> bool:
    """For `is_leaf`."""
    return isinstance(node, Shared)


def map_unshared(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """`jax.tree.map`, but for the parts that are `Shared`."""
    return jax.tree.map(lambda x: x if is_shared(x) else function(x), tree, is_leaf=is_shared)


@pytree
class WithRows:
    """A user's pytree, which states no axes, and the result of `find_rows` for it."""

    tree: Any
    rows: tuple[int | None, ...] = static()


def find_rows(make: Callable[[Any], Any], per_request: Any) -> dict[str, int | None]:
    """For each array of `make(per_request)`, by name: the axis that doubles with the requests."""

    def shapes(times: int) -> list[Any]:
        def resized(leaf: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((times * len(leaf), *leaf.shape[1:]), leaf.dtype)

        return jax.tree.leaves_with_path(jax.eval_shape(make, jax.tree.map(resized, per_request)))

    found, counts = dict[str, int | None](), set(map(len, jax.tree.leaves(per_request)))
    for (path, small), (_, large) in zip(shapes(1), shapes(2), strict=True):
        growing = [axis for axis, size in enumerate(small.shape) if size != large.shape[axis]]
        # An axis of rows times heads could have either one outermost.
        sizes = [(small.shape[axis], large.shape[axis]) for axis in growing]
        is_clear = not sizes or any(sizes == [(count, 2 * count)] for count in counts)
        name = f"{jax.tree_util.keystr(path)} of shape {small.shape}"
        found[name] = next(iter(growing), None) if is_clear else UNCLEAR
    return found


def axes_of(tree: Any, default: Axes = SMALL) -> list[Axes]:
    """Those of each leaf, in order."""
    if isinstance(tree, WithRows):
        pairs = zip(axes_of(tree.tree, default), tree.rows, strict=True)
        return [axes._replace(rows=rows) for axes, rows in pairs]
    if jax.tree_util.all_leaves([tree]):
        return [default if jnp.ndim(tree) else SHARED]
    stated = tree._stated_axes() if hasattr(tree, "_stated_axes") else {}
    return [
        axes
        for (key,), child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
        for axes in axes_of(child, stated.get(getattr(key, "name", None), default))
    ]


def map_with_axes(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`jax.tree.map`, with each leaf's `Axes` as a first argument."""
    axes = iter(axes_of(tree))
    return jax.tree.map(lambda *leaves: function(next(axes), *leaves), tree, *others)


def take_rows(tree: Tree, chosen: Int32[Array, " some"], count: int) -> Tree:
    """The part of a state for some of its `count` requests. -1 gives a copy of any request."""

    def take(axes: Axes, leaf: Array) -> Array:
        return leaf if axes.rows is None else _at(leaf, axes.rows, chosen, count).get(mode="clip")

    return map_with_axes(take, tree)


def put_rows(
    tree: Tree, chosen: Int32[Array, " some"], count: int, part: Tree, with_shared: bool
) -> Tree:
    """The inverse of `take_rows`. It skips -1, and takes the part's shared arrays only if asked."""

    def put(axes: Axes, old: Array, new: Array) -> Array:
        if axes.rows is None:
            return new if with_shared else old
        return _at(old, axes.rows, chosen, count).set(new, mode="drop", wrap_negative_indices=False)

    return map_with_axes(put, tree, part)


def _at(leaf: Array, axis: int, chosen: Int32[Array, " some"], count: int) -> Any:
    """A request with beams or samples owns several rows, side by side."""
    each = leaf.shape[axis] // count
    rows = chosen[:, None] * each + jnp.arange(each, dtype=jnp.int32)[None]
    return leaf.at[*[slice(None)] * axis, rows.ravel()]
