"""Running a loop on a mesh of devices.

Inside a loop every mesh axis is automatic, so that an architecture needs no annotations and the
compiler partitions its matrix products. What the compiler would partition badly runs under
`shard_map`: attention, by rows and heads, and the steps, by rows and vocabulary.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdecode._core import explicit
from jaxdecode._core.axes import Axes, map_with_axes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MeshAxes:
    """The names of the mesh axes that split the batch and the weights."""

    data: str = "data"
    model: str = "model"

    @classmethod
    def of(cls, names: Any) -> "MeshAxes":
        """Checks a caller's `mesh_axes`."""
        is_pair = isinstance(names, tuple | list) and len(names) == 2
        if not (is_pair and all(isinstance(name, str) for name in names) and names[0] != names[1]):
            raise ValueError(
                f"mesh_axes must be two different names, as in ('data', 'model'), got {names!r}."
            )
        return cls(*names)


class Placement(NamedTuple):
    """The mesh that a loop is being traced for."""

    mesh: AbstractMesh
    axes: MeshAxes

    def data(self, size: int) -> str | None:
        """The axis that splits a batch of this size, if it can."""
        return self._dividing(self.axes.data, size)

    def model(self, size: int) -> str | None:
        """The axis that splits so many heads or tokens of the vocabulary, if it can."""
        return self._dividing(self.axes.model, size)

    def _dividing(self, name: str, size: int) -> str | None:
        devices = self.mesh.shape.get(name, 1)
        return name if devices > 1 and size and not size % devices else None


# Unlike a plain context variable, this is part of the key of `jit`'s cache.
_axes = jax.make_user_context(None)


def placement() -> Placement | None:
    """`None` outside a loop, inside a `shard_map`, and on a mesh with neither of the two axes."""
    axes, mesh = _axes.value, jax.sharding.get_abstract_mesh()
    if axes is None or mesh.manual_axes or not {axes.data, axes.model} & set(mesh.axis_names):
        return None
    return Placement(mesh, axes)


def program(
    *static: str, donate: str | tuple[str, ...] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`jitted`, for a function that runs on whatever mesh its arguments are on."""

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            mesh = mesh_of((args, keywords))
            if mesh is None or _axes.value is not None:
                return function(*args, **keywords)
            return _run_on(mesh, function, args, keywords)

        return jax.jit(call, static_argnames=static, donate_argnames=donate)

    return cast(Any, decorate)


def by_rows(array: Result) -> Result:
    """Asks for an array to be split along its first axis, and along no other."""
    if (on := placement()) is None:
        return array
    return lax.with_sharding_constraint(array, P(on.data(jnp.shape(array)[0])))  # type: ignore[arg-type]


def by_rows_and_heads(
    function: Callable[..., Result], batch: int, heads: int, result_like: Any
) -> Callable[..., Result]:
    """Runs `function(operands, per_head)` on each device's own rows and heads.

    Each array of `operands` leads with rows, unless it is stated to be shared. One of four or more
    axes has heads as its third, as queries and the cache do. `per_head` leads with heads.
    """
    if (on := placement()) is None:
        return function
    data, model = on.data(batch), on.model(heads)

    def specs(tree: Any) -> Any:
        def spec(axes: Axes, leaf: Any) -> P:
            rank, rows = jnp.ndim(leaf), None if axes.rows is None else data
            return P(rows, None, model) if rank >= 4 else P(rows) if rank else P()

        return map_with_axes(spec, tree)

    def call(operands: Any, per_head: Any = None) -> Result:
        given = {"in_specs": (specs(operands), P(model)), "out_specs": specs(result_like)}
        return jax.shard_map(function, check_vma=False, **given)(operands, per_head)

    return call


def spans_processes(tree: Any) -> bool:
    """Whether other processes hold parts of these arrays, and so must make the very same calls."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return any(not isinstance(x, jax.core.Tracer) and not x.is_fully_addressable for x in arrays)


def agreed(tree: Any, value: Any) -> Any:
    """Processes that share these arrays must make the same calls, so one's measurement decides."""
    value = np.asarray(value, np.float32)
    return multihost_utils.broadcast_one_to_all(value) if spans_processes(tree) else value


def mesh_of(tree: Any) -> AbstractMesh | None:
    """`None` on one device, and under the caller's own `shard_map`."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((each for each in meshes if not each.empty), None)
    return None if mesh is None or mesh.manual_axes else mesh


def _run_on(mesh: AbstractMesh, function: Callable[..., Any], args: Any, keywords: Any) -> Any:
    automatic = explicit.automatic(mesh)
    nodes = jax.tree.leaves((args, keywords), is_leaf=lambda node: isinstance(node, MeshAxes))
    on = Placement(automatic, next((n for n in nodes if isinstance(n, MeshAxes)), MeshAxes()))

    def pin(axes: Axes, leaf: Any) -> Any:
        # A large array that states no model axis may still have heads, so the compiler decides.
        if axes.is_large and axes.model is None and jnp.ndim(leaf) > 1:
            return leaf
        return lax.with_sharding_constraint(leaf, P(*_splits(on, axes, jnp.shape(leaf))))

    def leave(axes: Axes, leaf: Any) -> Any:
        names = _splits(on, axes, jnp.shape(leaf))
        spec = P(*(name if name in mesh.explicit_axes else None for name in names))
        return jax.reshard(leaf, NamedSharding(mesh, spec))

    with jax.sharding.use_abstract_mesh(automatic), _axes(on.axes):
        if mesh.explicit_axes:
            args, keywords = explicit.retyped(
                explicit.noting((args, keywords), mesh, on.axes.data), on.mesh
            )
        result = map_with_axes(pin, function(*args, **keywords))
    if not mesh.explicit_axes:
        return result
    with jax.sharding.use_abstract_mesh(mesh):
        return map_with_axes(leave, result)


def _splits(on: Placement, axes: Axes, shape: tuple[int, ...]) -> list[str | None]:
    """The mesh axis that splits each axis of an array that a call returns."""
    if len(shape) < 2 or not axes.is_large:
        return []
    names = [on.data(size) if axis == axes.rows else None for axis, size in enumerate(shape)]
    if axes.model is not None:
        names[axes.model] = on.model(shape[axes.model])
    return names
