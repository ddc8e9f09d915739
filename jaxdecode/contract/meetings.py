"""Finding where a traced program lets tokens meet, or tells them apart by their place.

A cache is exact only if nothing but attention does either. This reads the program and runs nothing,
so its answer holds for any weights. The program is traced with a prime number of rows and another
of tokens, which divide none of its other sizes. An axis then runs over tokens exactly if one of
them divides its size, however it has been reshaped.
"""

import enum
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters import partial_eval

from jaxdecode.contract.marks import STAND_INS, scan_p
from jaxdecode.contract.tracing import Jaxpr, equations

_PRIMES = [n for n in range(7, 200) if all(n % factor for factor in range(2, n))]
_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "shard_map"}
_CALLS |= {"cond", "while", "scan"}
_HARMLESS = {"broadcast_in_dim", "transpose", "stack", "tile", "sharding_constraint", "reshard"}
_HARMLESS |= {"name", "pvary", "optimization_barrier", *(mark.name for mark in STAND_INS)}
_CUTS = {"slice", "dynamic_slice", "dynamic_update_slice", "pad"}
_LIBRARIES = ("jax", "flax", "equinox", "jaxdecode")


class Kind(enum.Enum):
    """What an operation does to tokens."""

    MIXES = "tokens meet in"
    COUNTS = "it counts positions for itself, with"
    # As when tokens are sorted by expert and then put back. Only running it can tell.
    UNCLEAR = "tokens are moved about by"


class Meeting(NamedTuple):
    """An operation that does not treat each token alone. A text of `reach` tokens would show it."""

    kind: Kind
    operation: str
    line: str
    reach: int

    def __str__(self) -> str:
        return f"{self.kind.value} `{self.operation}` at {self.line}"


class Primes(NamedTuple):
    """The number of tokens in a row, and a factor of the number of rows."""

    length: int
    rows: int

    @classmethod
    def unused_by(cls, jaxpr: Jaxpr) -> "Primes":
        """The smallest that divide no size in a program that was traced for one token."""
        atoms = (atom for eqn in equations(jaxpr) for atom in (*eqn.invars, *eqn.outvars))
        sizes = {size for atom in atoms for size in _shape(atom)}
        sizes = (sizes | {eqn.params.get("length") for eqn in equations(jaxpr)}) - {0, None}
        return cls(*[n for n in _PRIMES if all(size % n for size in sizes)][:2])

    def divide(self, size: int) -> bool:
        """Whether an axis of this size runs over tokens or rows."""
        return size > 0 and any(size % prime == 0 for prime in self)

    def axes(self, atom: Any) -> set[int]:
        """Those of a traced value that do."""
        return {axis for axis, size in enumerate(_shape(atom)) if self.divide(size)}


def find_meetings(closed: Any, primes: Primes) -> list[Meeting]:
    """All those that the program's results depend on, in order."""
    # A module may compute a loss that it only records, or a mask that our attention replaces.
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    return list(_meetings(jaxpr, primes, constants, caller="an unknown line"))


def _meetings(
    jaxpr: Jaxpr, primes: Primes, constants: dict[Any, Any], caller: str
) -> Iterator[Meeting]:
    constants = constants | dict(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False))
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if not eqn.outvars or not any(map(primes.axes, (*eqn.invars, *eqn.outvars))):
            continue
        values = [x.val if isinstance(x, Literal) else constants.get(x) for x in eqn.invars]
        if any(_varies_by_token(value, primes) for value in values):
            yield Meeting(Kind.COUNTS, "a NumPy array", _line(eqn) or caller, primes.length)
        if kind := _kind(eqn, primes):
            operation = "arange" if name == "iota" else name
            yield Meeting(kind, operation, _line(eqn) or caller, _reach(eqn, primes))
        for body in jaxprs_in_params(eqn.params) if name in _CALLS else ():
            yield from _meetings(body, primes, constants, _line(eqn) or caller)


def _kind(eqn: Any, primes: Primes) -> Kind | None:
    """What one operation does, given that some of its values have an axis of tokens."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":  # With no carry it is a map.
        carries = any(
            len(_shape(a)) == len(_shape(b))
            for a, b in zip(eqn.outvars, params["jaxpr"].jaxpr.outvars, strict=True)
        )
        return Kind.MIXES if carries and primes.divide(params["length"]) else None
    if eqn.primitive is scan_p:  # Its step may close over weights, but not over the tokens.
        constants, initial, _ = jax.tree.unflatten(params["tree"], eqn.invars)
        return Kind.MIXES if any(map(primes.axes, (*constants, *initial))) else None
    if name in _HARMLESS | _CALLS:
        return None
    if name == "iota":
        return Kind.COUNTS if params["dimension"] in primes.axes(eqn.outvars[0]) else None
    if not any(map(primes.axes, eqn.invars)):  # As in `table[:length]`.
        return Kind.COUNTS
    if name == "gather" or name.startswith("scatter"):
        return Kind.UNCLEAR if _indexes_tokens(eqn, primes) else None
    if (along := _acts_along(eqn, primes)) is None:
        is_elementwise = hasattr(lax, f"{name}_p") and all(
            _shape(result) == np.broadcast_shapes(*map(_shape, eqn.invars))
            for result in eqn.outvars
        )
        return None if is_elementwise else Kind.UNCLEAR
    if not along & primes.axes(eqn.invars[0]):
        return None
    return Kind.UNCLEAR if name in ("sort", "reduce_or", "reduce_and") else Kind.MIXES


def _acts_along(eqn: Any, primes: Primes) -> set[int] | None:
    """The axes of its first operand along which an operation moves or combines values, if known."""
    name, params, shape = eqn.primitive.name, eqn.params, _shape(eqn.invars[0])

    def where(condition: Callable[[int], Any]) -> set[int]:
        return set(filter(condition, range(len(shape))))

    match name:
        case "dot_general":
            return set(params["dimension_numbers"][0][0])
        case "pad":
            return where(lambda axis: any(params["padding_config"][axis]))
        case "slice" | "dynamic_slice":
            return where(lambda axis: shape[axis] != _shape(eqn.outvars[0])[axis])
        case "dynamic_update_slice":
            return where(lambda axis: shape[axis] != _shape(eqn.invars[1])[axis])
        case "conv_general_dilated":
            (_, features, *spatial), kernel = params["dimension_numbers"][:2]
            sizes = [_shape(eqn.invars[1])[axis] for axis in kernel[2:]]
            windows = zip(spatial, sizes, params["padding"], strict=True)
            return {features} | {axis for axis, size, pads in windows if size > 1 or any(pads)}
        case "reshape":  # It must leave each token's values with that token.
            after = _shape(eqn.outvars[0])
            return where(
                lambda axis: (
                    shape[axis] in after
                    and math.prod(shape[axis:]) != math.prod(after[after.index(shape[axis]) :])
                )
            )
        case "fft":
            return where(lambda axis: axis >= len(shape) - len(params["fft_lengths"]))
        case "top_k":
            return {params.get("axis", len(shape) - 1)}
    if "window_dimensions" in params:
        return where(lambda axis: params["window_dimensions"][axis] > 1)
    for key in params.keys() & {"axis", "axes", "dimension", "dimensions"}:
        return set(np.ravel(params[key]).tolist())
    return None


def _indexes_tokens(eqn: Any, primes: Primes) -> bool:
    """Whether a gather or a scatter picks among tokens, and not only within each."""
    numbers, (operand, indices) = eqn.params["dimension_numbers"], eqn.invars[:2]
    if eqn.primitive is lax.gather_p:
        sizes = enumerate(zip(_shape(operand), eqn.params["slice_sizes"], strict=True))
        cut = {axis for axis, (whole, part) in sizes if whole != part}
        return bool(primes.axes(operand) & cut - set(numbers.operand_batching_dims))
    return bool(
        primes.axes(operand) & set(numbers.scatter_dims_to_operand_dims)
        or primes.axes(indices) - set(numbers.scatter_indices_batching_dims)
    )


def _reach(eqn: Any, primes: Primes) -> int:
    """The length that an operation pads a row to or cuts it from, which bounds a shift."""
    if eqn.primitive.name not in _CUTS | {"concatenate"}:
        return primes.length
    shapes = [shape for shape in map(_shape, (*eqn.invars, *eqn.outvars)) if shape]
    axes = {shape.index(primes.length) for shape in shapes if primes.length in shape}
    return max([primes.length, *(shape[axis] for shape in shapes for axis in axes)])


def _varies_by_token(value: Any, primes: Primes) -> bool:
    if value is None or not (
        axes := [i for i, n in enumerate(np.shape(value)) if primes.divide(n)]
    ):
        return False
    if isinstance(value, jax.Array):
        return True
    return any((np.asarray(value) != np.take(np.asarray(value), [0], axis)).any() for axis in axes)


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _line(eqn: Any) -> str | None:
    """The innermost line of the user's own code that led to an operation, within its `jit`."""
    libraries = tuple(sys.modules[x].__path__[0] + os.sep for x in _LIBRARIES if x in sys.modules)
    frames = getattr(eqn.source_info.traceback, "frames", ())
    own = (each for each in frames if not each.file_name.startswith((*libraries, "<frozen")))
    return next((f"{frame.file_name}:{frame.line_num}" for frame in own), None)
