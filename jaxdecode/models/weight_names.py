"""An architecture's arrays under short names, such as `blocks[0].mlp.down`."""

import collections
import copyreg
import functools
from typing import Any

import jax

from jaxdecode.models.architectures.layers import Dense, Fused, Norm
from jaxdecode.models.narrow import is_narrow


def by_name(part: Any) -> Any:
    """The same leaves in the same order, in named tuples.

    A linear map or a norm called `x` becomes the arrays `x` and perhaps `x_bias`. That leaves three
    nodes for each layer in place of twenty, and `jit` walks every node at each call.
    """
    if jax.tree_util.all_leaves([part]):
        return part
    if type(part) is tuple:
        return tuple(map(by_name, part))
    fields: dict[str, Any] = {}
    for (key,), child in jax.tree.leaves_with_path(part, is_leaf=lambda node: node is not part):
        if isinstance(child, Dense | Fused | Norm):
            arrays = map(by_name, jax.tree.leaves(child, is_leaf=is_narrow))
            fields |= zip([key.name, f"{key.name}_bias"], arrays, strict=False)
        elif child is not None:
            fields[key.name] = by_name(child)
    return _tuple_type(tuple(fields))(*fields.values())


class _ByFields(type):
    """pickle cannot import a type that is made on demand, so it stores the fields' names."""


@functools.cache
def _tuple_type(names: tuple[str, ...]) -> Any:
    fields = collections.namedtuple("Weights", names)  # type: ignore[misc]
    return _ByFields("Weights", (fields,), {"__slots__": ()})


copyreg.pickle(_ByFields, lambda kind: (_tuple_type, (kind._fields,)))  # type: ignore[attr-defined]
