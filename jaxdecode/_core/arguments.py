"""Checks on what callers pass in, with errors that name the argument and the fix."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, Shaped

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_INT32 = np.iinfo(np.int32)


def jitted(
    *static: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`jax.jit` with the named static arguments, keeping the signature for type checkers."""
    return cast(Any, functools.partial(jax.jit, static_argnames=static))


def is_on_host(value: Any) -> bool:
    """Whether `value` is made of Python or NumPy values, which are free to read."""
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def to_device(tree: Any) -> Any:
    """Moves the leaves that are on the host. It is explicit, so a transfer guard allows it."""
    leaves, structure = jax.tree.flatten(tree)
    on_host = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)}
    moved = jax.device_put(on_host) if on_host else {}  # One call for all takes half the time.
    return jax.tree.unflatten(structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])


def _as_numbers(name: str, value: Any, kinds: tuple[type, ...], wanted: str) -> Any:
    try:
        array = np.asarray(value) if is_on_host(value) else jnp.asarray(to_device(value))
    except ValueError as error:
        raise ValueError(f"{name} must be {wanted} or a rectangular array of them.") from error
    if array.size and not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        raise TypeError(f"{name} must be {wanted} or an array of them, got dtype {array.dtype}.")
    return array


def as_float32(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf
) -> Float32[Array, "..."]:
    """Casts a setting. A host value must be finite and within the bounds."""
    array = _as_numbers(name, value, (jnp.floating, jnp.integer), "a number")
    if isinstance(array, np.ndarray):
        wide = array.astype(np.float64)
        good = (wide >= low) & (wide <= high) & (abs(wide) <= np.finfo(np.float32).max)
        if not good.all():
            raise ValueError(f"{name} must be {_range(low, high)}, got {wide[~good][0]}.")
        return to_device(array.astype(np.float32))
    return jnp.asarray(array, jnp.float32)


def as_int32(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf
) -> Int32[Array, "..."]:
    """Casts integers, saturating. A host value must be within the bounds."""
    array = _as_numbers(name, value, (jnp.integer,), "an integer")
    if isinstance(array, np.ndarray):
        if not (good := (array >= low) & (array <= high)).all():
            raise ValueError(f"{name} must be {_range(low, high)}, got {array[~good][0]}.")
        return to_device(np.clip(array.astype(np.float64), _INT32.min, _INT32.max).astype("i4"))
    if (limits := jnp.iinfo(array.dtype)).max > _INT32.max:
        bounds = np.array([max(limits.min, _INT32.min), _INT32.max], array.dtype)
        array = jnp.clip(array, *to_device(tuple(bounds)))
    return jnp.asarray(array, jnp.int32)


def _range(low: float, high: float) -> str:
    if high < math.inf:
        return f"between {low} and {high}"
    return "finite" if low == -math.inf else f"finite and at least {low}"


def check_count(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """A static size, which must be a plain integer within the bounds."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} sets a shape, so it must be a Python int, got {value!r}.")
    if not low <= value <= high:
        wanted = f"at least {low}" if high == math.inf else _range(low, high)
        raise ValueError(f"{name} must be {wanted}, got {value}.")
    return int(value)


def round_up(size: int, least: int = 1) -> int:
    """A power of two, so that calls of like sizes share compiled programs."""
    return max(least, 1 << (size - 1).bit_length())


def check_fixed_shape(name: str, array: Shaped[Array | np.ndarray, "..."]) -> None:
    """Refuses the symbolic sizes of `jax.export`: the work is divided up by the actual sizes."""
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise ValueError(
            f"{name} has the symbolic shape {array.shape}. Pass jax.export a fixed shape, and "
            "export once for each size that you need."
        )


def check_scores(name: str, scores: Float[Array, "*batch width"], vocab_size: int | None) -> int:
    """Checks logits or probabilities, and returns how many columns are not padding."""
    if not isinstance(scores, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be an array, got {type(scores).__name__}. Use jnp.asarray.")
    if scores.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise TypeError(
            f"{name} must be float32, bfloat16 or float16, got {scores.dtype}. "
            "Cast with .astype(jnp.float32)."
        )
    check_fixed_shape(name, scores)
    if scores.ndim == 0 or scores.shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape [..., vocab] with vocab >= 1, got {scores.shape}."
        )
    width = scores.shape[-1]
    return width if vocab_size is None else check_count("vocab_size", vocab_size, 1, width)


def check_leading(name: str, shape: tuple[int, ...], batch: tuple[int, ...]) -> None:
    """Requires `shape` to be the leading axes of `batch`."""
    if shape != batch[: len(shape)]:
        choices = " or ".join(str(batch[:rank]) for rank in range(len(batch) + 1))
        raise ValueError(
            f"{name} has shape {shape}, but it must match the leading axes of the batch: {choices}."
        )


def spread(name: str, value: Shaped[Array, "..."], batch: tuple[int, ...]) -> Shaped[Array, "..."]:
    """Broadcasts a value that is aligned with the leading axes to the whole batch."""
    check_leading(name, value.shape, batch)
    return jax.lax.broadcast_in_dim(value, batch, tuple(range(value.ndim)))


@jitted("shape")
def pad_to(array: Shaped[Array, "..."], shape: tuple[int, ...]) -> Shaped[Array, "..."]:
    """Pads the end of each axis: with -1, or with 0 if the dtype is not a signed integer."""
    fill = -1 if jnp.issubdtype(array.dtype, jnp.signedinteger) else 0
    padding = [(0, more - less) for less, more in zip(array.shape, shape, strict=True)]
    return jnp.pad(array, padding, constant_values=array.dtype.type(fill))
