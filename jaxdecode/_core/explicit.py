"""Calling a user's function that shards explicitly, from a loop in which every axis is automatic.

Such a function uses `out_sharding=` or `jax.reshard`, and needs its arrays' types to say how they
are split. A loop takes that out of the types as it starts. So it is noted first, and put back just
around each call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdecode._core.pytrees import pytree, replace, static

Tree = TypeVar("Tree")
Specs = tuple[P, ...]


class Shardings(NamedTuple):
    """A caller's mesh, and how each array of a model was split over it.

    Attributes:
      data: the name of the axis that is meant for the batch.
    """

    mesh: AbstractMesh
    specs: Specs
    data: str

    @property
    def rows(self) -> int:
        """A number of rows that the function can split. An axis that no weight uses is for rows."""
        used = set(jax.tree.leaves([tuple(spec) for spec in self.specs])) - {self.data}
        return math.prod(size for name, size in self.mesh.shape.items() if name not in used)


class HoldsFunctions:
    """A pytree with a user's functions and weights, and a static field `shardings` for `noting`."""

    shardings: Shardings | None


@pytree
class Typed:
    """The cache of such a function, and the types that it must get it back in."""

    tree: Any
    specs: Specs = static()


def noting(tree: Tree, mesh: AbstractMesh, data: str) -> Tree:
    """Fills in the `shardings` of each model among a loop's arguments."""

    def noted(node: Any) -> Any:
        if not isinstance(node, HoldsFunctions):
            return node
        inner = jax.tree.map(noted, node, is_leaf=lambda x: x is not node and is_model(x))
        return replace(inner, shardings=Shardings(mesh, specs_of(node), data))

    def is_model(node: Any) -> bool:
        return isinstance(node, HoldsFunctions)

    return jax.tree.map(noted, tree, is_leaf=is_model)


def specs_of(tree: Any) -> Specs:
    """How the type of each leaf says that it is split."""
    leaves = jax.tree.leaves(tree)
    return tuple(jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else P() for x in leaves)


def automatic(mesh: AbstractMesh) -> AbstractMesh:
    """The same mesh, with no explicit axis."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def retyped(tree: Tree, mesh: AbstractMesh, specs: Specs | None = None) -> Tree:
    """Arrays for code under this mesh. By default no type says that its array is split."""
    leaves, structure = jax.tree.flatten(tree)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.unflatten(
            structure,
            [
                jax.reshard(leaf, NamedSharding(mesh, spec))
                if isinstance(leaf, jax.Array)
                else leaf
                for leaf, spec in zip(leaves, specs or [P()] * len(leaves), strict=True)
            ],
        )


def as_in_program(values: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    """Values with the types of these variables of a traced program, where those are explicit."""
    types = (variable.aval for variable in variables)
    return [
        retyped(value, each.sharding.mesh, (each.sharding.spec,)) if _is_foreign(each) else value
        for value, each in zip(values, types, strict=True)
    ]


def as_in_loop(values: Sequence[Any]) -> list[Any]:
    """The inverse of `as_in_program`."""
    mesh = jax.sharding.get_abstract_mesh()
    return [retyped(each, mesh) if _is_foreign(jax.typeof(each)) else each for each in values]


def start(function: Callable[..., Any], model: Any, *arguments: Any) -> tuple[Any, Any]:
    """`function(model, *arguments) -> (results, cache)`. The cache is for `advance`."""
    (results, cache), specs = _call(function, model, arguments)
    count = len(jax.tree.leaves(results))
    return results, cache if specs is None else Typed(cache, specs[count:])


def advance(function: Callable[..., Any], model: Any, cache: Any, *arguments: Any) -> Any:
    """`function(model, cache, *arguments) -> (results, cache)`."""
    (results, after), _ = _call(function, model, (cache, *arguments))
    return results, Typed(after, cache.specs) if _is_typed(cache) else after


def on_rows(function: Callable[..., Any], model: Any, *arguments: Any) -> Any:
    """`function(model, *arguments)`, where all arrays lead with the rows, however few they are."""
    return _call(function, model, arguments, rows=len(jax.tree.leaves(arguments)[0]))[0]


def with_rows(tree: Tree, rows: int) -> Tree:
    """Cuts each array to so many rows, or repeats its last."""

    def resized(array: Any) -> Any:
        more = [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)
        return array[:rows] if rows <= len(array) else jnp.pad(array, more, mode="edge")

    return jax.tree.map(resized, tree)


def _call(
    function: Callable[..., Any], model: Any, arguments: tuple[Any, ...], rows: int | None = None
) -> tuple[Any, Specs | None]:
    """The results, and their types if the function turns out to shard explicitly."""
    bare = [each.tree if _is_typed(each) else each for each in arguments]
    if model.shardings is None:
        return function(model, *bare), None
    mesh, specs, _ = model.shardings
    # A function with no annotations could fail in explicit mode, so that comes second. Under a
    # `jit` of its own, a failed trace leaves nothing in the caller's program.
    try:
        return retyped(
            jax.jit(lambda: function(model, *bare), inline=True)(), automatic(mesh)
        ), None
    except Exception as error:
        if "Auto" not in str(error):  # JAX names the types of the axes when it refuses them.
            raise
    bare = bare if rows is None else with_rows(bare, rows + -rows % model.shardings.rows)
    types = (each.specs if _is_typed(each) else None for each in arguments)
    given = [retyped(each, mesh, own) for each, own in zip(bare, types, strict=True)]
    with jax.sharding.use_abstract_mesh(mesh):
        results = function(retyped(model, mesh, specs), *given)
    untyped = retyped(results, automatic(mesh))
    return untyped if rows is None else with_rows(untyped, rows), specs_of(results)


def _is_foreign(array_type: Any) -> bool:
    """Whether it is explicit, in code that runs with every axis automatic."""
    is_explicit = hasattr(array_type, "sharding") and array_type.sharding.mesh.explicit_axes
    return bool(is_explicit) and jax.sharding.get_abstract_mesh().are_all_axes_auto


def _is_typed(node: Any) -> bool:
    return isinstance(node, Typed)
