"""Running a step where its logits lie.

A step is written for one device's share of the batch and of the vocabulary. Given sharded logits,
it is wrapped in a `shard_map` here. Left to itself, the compiler would gather them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdecode._core.keys import as_keys, check_keys_differ, fold_places, places_under
from jaxdecode._core.mesh import Placement, placement

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Layout(NamedTuple):
    """The mesh axes that split each leading axis of the batch, and the vocabulary."""

    mesh: Any
    shape: tuple[int, ...]
    batch: tuple[Any, ...]
    vocab: Any

    def spec(self, leaf: Any, is_wide: bool) -> P:
        """An array is split along the leading axes that it shares with the batch."""
        shape, axes = jnp.shape(leaf), []
        for size, whole, axis in zip(
            shape[: -1 if is_wide else None], self.shape, self.batch, strict=False
        ):
            axes.append(axis if size == whole else None)
        if is_wide:
            axes += [*[None] * (len(shape) - len(axes) - 1), self.vocab]
        return P(*axes)


def over_devices(
    lead: str,
    *static: str,
    wide: tuple[str, ...] | None = None,
    batch_rank: int | None = None,
    wide_result: bool = False,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`jitted`, for a step whose arguments and results all lead with the axes of the batch.

    Args:
      lead: the argument whose first array says how the batch and the vocabulary are sharded.
      *static: the static arguments, besides `axis_name`.
      wide: the arguments that end in the vocabulary, or whose first field does. By default it is
        `lead` alone.
      batch_rank: how many axes the batch has, if not all but the vocabulary.
      wide_result: whether the result ends in the vocabulary.
    """
    wide = (lead,) if wide is None else wide

    def decorate(step: Callable[..., Any]) -> Any:
        signature = inspect.signature(step)
        fixed = (*static, "axis_name") if "axis_name" in signature.parameters else static
        on_one = jax.jit(step, static_argnames=fixed)

        @functools.partial(jax.jit, static_argnums=(0, 1))
        def on_many(layout: _Layout, options: Any, arrays: dict[str, Any]) -> Any:
            return _map(on_one, layout, dict(options), arrays, wide, wide_result)

        @functools.wraps(step)
        def call(*args: Any, **keywords: Any) -> Any:
            given = signature.bind(*args, **keywords).arguments
            check_keys_differ(given.get("key"), given[lead], given.get("axis_name"))
            if (on := placement()) and given.get("axis_name") is None:
                layout = _layout_in_a_loop(on, given, lead, wide, batch_rank)
            else:
                layout = _layout_of(given[lead], given.get("axis_name"), lead in wide, batch_rank)
            if layout is None:
                return on_one(*args, **keywords)
            options = {name: given.pop(name) for name in fixed if name in given}
            if "axis_name" in fixed:
                options["axis_name"] = layout.vocab
            return on_many(layout, tuple(options.items()), given)

        return call

    return decorate


def _layout_in_a_loop(
    on: Placement, given: dict[str, Any], lead: str, wide: tuple[str, ...], batch_rank: int | None
) -> _Layout | None:
    """There the axes are automatic, so types say nothing, and the loop's names decide."""

    def first(name: str) -> Any:
        return next(iter(jax.tree.leaves(given.get(name), is_leaf=lambda x: x is None)), None)

    shape = jnp.shape(first(lead))
    batch = shape[: len(shape) - (lead in wide) if batch_rank is None else batch_rank]
    # Devices can share a vocabulary only if every array that ends in it is cut at the same places.
    widths = {jnp.shape(first(name))[-1] for name in wide if first(name) is not None}
    vocab = on.model(*widths) if len(widths) == 1 else None
    rows = on.data(batch[0]) if batch and given.get("rows") is None else None
    return _Layout(on.mesh, batch, (rows, *[None] * len(batch))[: len(batch)], vocab)


def _layout_of(lead: Any, axis_name: Any, is_wide: bool, batch_rank: int | None) -> _Layout | None:
    """`None` if the array is whole, or is a share inside the caller's own `shard_map`."""
    array = next(iter(jax.tree.leaves(lead)), None)
    names = jax.tree.leaves(axis_name)
    if not isinstance(axis_name, str | tuple | None):
        raise TypeError(f"axis_name must be a mesh axis's name or a tuple, got {axis_name!r}.")
    if not isinstance(array, jax.Array) or not array.ndim:
        return None
    # Under `jit`, only explicit axes show in an array's type.
    sharding: Any = (
        jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding
    )
    is_named = isinstance(sharding, NamedSharding)
    if names and set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        return None
    if names and not (is_named and set(names) <= set(sharding.mesh.axis_names)):
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing shard_map, nor of a mesh that "
            "the logits are on."
        )
    if not is_named:
        return None
    spec = (*sharding.spec, *[None] * (array.ndim - len(sharding.spec)))
    rank = array.ndim - is_wide if batch_rank is None else batch_rank
    vocab = (spec[-1] or axis_name) if is_wide else None
    if not (any(spec) or vocab):
        return None
    return _Layout(sharding.mesh, array.shape[:rank], spec[:rank], vocab)


def _map(
    step: Callable[..., Any],
    layout: _Layout,
    options: dict[str, Any],
    arrays: dict[str, Any],
    wide: tuple[str, ...],
    wide_result: bool,
) -> Any:
    places = None
    if any(layout.batch) and arrays.get("rows") is not None:
        raise ValueError("rows cannot name rows of logits whose batch is sharded. Leave it out.")
    if jnp.issubdtype(getattr(arrays.get("key"), "dtype", int), jax.dtypes.prng_key):
        arrays["key"] = jax.random.clone(arrays["key"])  # A `shard_map` counts as using it up.
    if any(layout.batch) and "key" in arrays:
        arrays["key"] = keys = as_keys(arrays["key"], layout.shape)
        places = places_under(keys, layout.shape)  # In the whole batch, not in a share of it.

    def specs(name: str, value: Any) -> Any:
        leaves, tree = jax.tree.flatten(value, is_leaf=lambda leaf: leaf is None)
        return jax.tree.unflatten(
            tree,
            [
                None if leaf is None else layout.spec(leaf, name in wide and i == 0)
                for i, leaf in enumerate(leaves)
            ],
        )

    def local(shares: dict[str, Any], places: Any) -> Any:
        shares = jax.tree.map(_empty_again, shares, arrays)
        if places is not None:
            shares = shares | {"key": fold_places(shares["key"], places)}
        return step(**shares, **options)

    mesh, given = layout.mesh, (jax.tree.map(_never_empty, arrays), places)
    in_specs = {name: specs(name, value) for name, value in arrays.items()}, specs("", places)
    out_specs = jax.tree.leaves(in_specs[0][wide[0]])[0] if wide_result else P(*layout.batch)
    kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    if set(kinds.values()) == {AxisType.Explicit}:
        given = jax.tree.map(
            lambda x, spec: jax.reshard(x, NamedSharding(mesh, spec)), given, in_specs
        )
    # Under `jit`, an automatic axis that was not named may split the batch. The compiler keeps it.
    manual = {name for name, kind in kinds.items() if kind == AxisType.Explicit}
    manual |= set(kinds) if placement() else set(jax.tree.leaves((layout.batch, layout.vocab)))
    return jax.shard_map(
        local, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=manual
    )(*given)


def _never_empty(leaf: Any) -> Any:
    """XLA crashes on a `shard_map` that is given an empty array, such as a chain of no drafts."""
    shape = jnp.shape(leaf)
    return jnp.zeros([size or 1 for size in shape], leaf.dtype) if 0 in shape else leaf


def _empty_again(share: Any, whole: Any) -> Any:
    if 0 not in jnp.shape(whole):
        return share
    return share[tuple(slice(None if size else 0) for size in whole.shape)]
