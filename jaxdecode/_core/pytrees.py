"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

Class = TypeVar("Class", bound=type)
Tree = TypeVar("Tree")


def static(**options: Any) -> Any:
    """Declares a field that is part of the tree's structure: changing it recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: Class) -> Class:
    """Makes `cls` a frozen dataclass and a pytree."""
    jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))
    return cls


def checked_pytree(cls: Class) -> Class:
    """As `pytree`, for a class whose own `__init__` checks and casts what users pass in.

    JAX rebuilds trees around placeholders such as `in_axes`, so rebuilding skips `__init__`.
    """
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True, init=False)(cls))
    fixed = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in fixed]

    def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in traced]
        return children, tuple(getattr(self, name) for name in fixed)

    def unflatten(structure: tuple[Any, ...], children: Any) -> Any:
        self: Any = object.__new__(cls)
        vars(self).update(zip(fixed + traced, (*structure, *children), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def replace(tree: Tree, /, **fields: Any) -> Tree:
    """`dataclasses.replace` for a `checked_pytree`, with no checks."""
    changed = object.__new__(type(tree))
    vars(changed).update(vars(tree) | fields)
    return changed


@pytree
class _Hidden:
    arrays: list[Any]
    constants: tuple[Any, ...] = static()
    structure: Any = static()


def hide_constants(tree: Any) -> Any:
    """A flat list of the tree's arrays, with its other leaves and its structure as static data.

    `jit` then takes a tree that holds functions, and need not walk a Flax module at every call.
    """
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf if hasattr(leaf, "shape") else None for leaf in leaves]
    constants = tuple(None if hasattr(leaf, "shape") else leaf for leaf in leaves)
    return _Hidden(arrays, constants, structure)


def hide_functions(tree: Any) -> Any:
    """`hide_constants` if `jit` would refuse the tree. Otherwise Python's numbers stay traced."""
    leaves = jax.tree.leaves(tree)
    is_valid = all(hasattr(leaf, "shape") or isinstance(leaf, int | float) for leaf in leaves)
    return tree if is_valid else hide_constants(tree)


def reveal_constants(tree: Any) -> Any:
    """The inverse of `hide_constants` and of `hide_functions`."""
    if not isinstance(tree, _Hidden):
        return tree
    pairs = zip(tree.arrays, tree.constants, strict=True)
    leaves = [array if constant is None else constant for array, constant in pairs]
    return jax.tree.unflatten(tree.structure, leaves)
