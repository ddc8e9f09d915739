"""Telling whether a slot's cache was written with the weights that a call now brings."""

import itertools
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int32

from jaxdecode._core.arguments import to_device

UNKNOWN = -1


class Version(NamedTuple):
    """A number for a model's present weights, on the host and on the device."""

    number: int
    on_device: Int32[Array, ""]


class _Seen(NamedTuple):
    structure: Any
    arrays: list[weakref.ref[Any]]
    version: Version


_numbers = itertools.count()
_recent: list[_Seen] = []
_MOST_RECENT = 8


def version_of(model: Any) -> Version:
    """The same for the same arrays. A JAX array never changes, so this need not read them.

    Under `jit`, and for weights that could change in place, it is `UNKNOWN`.
    """
    leaves, structure = jax.tree.flatten(model)
    for seen in _recent:
        pairs = zip(seen.arrays, leaves, strict=False)
        if all(old() is new for old, new in pairs) and seen.structure == structure:
            return seen.version
    if not all(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in leaves):
        return Version(UNKNOWN, to_device(np.int32(UNKNOWN)))
    with jax.ensure_compile_time_eval():  # A caller's `jit` may close over the model.
        version = Version(number := next(_numbers), to_device(np.int32(number)))
    _recent[:] = [_Seen(structure, list(map(weakref.ref, leaves)), version), *_recent][
        :_MOST_RECENT
    ]
    return version
