"""Weights of 8 or 4 bits."""

import math
from typing import Any, Literal, Self, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8, Shaped

from jaxdecode._core.arguments import jitted
from jaxdecode._core.pytrees import pytree

Scheme: TypeAlias = Literal["int8", "fp8", "int4"]
_GROUP, _SMALLEST_GROUP = 128, 16


@pytree
class Narrow:
    """A matrix, or a stack of them, whose weights are `(values - zeros) * scales`.

    Each row's inputs fall into groups of one size, which share a scale and a zero point.
    """

    values: Shaped[Array, "*out in"]
    scales: Float[Array, "*out groups"]
    zeros: Int8[Array, "*out groups"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights."""
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Self:
        return jax.tree.map(lambda part: part[rows], self)

    def astype(self, dtype: DTypeLike) -> Float[Array, "*out in"]:
        """The weights. NumPy's parts give NumPy's array."""
        by_group = self.values.reshape(*self.scales.shape, -1).astype(jnp.float32)
        if self.zeros is not None:
            by_group = by_group - self.zeros[..., None].astype(jnp.float32)
        wide = by_group * self.scales[..., None].astype(jnp.float32)
        return wide.reshape(self.shape).astype(dtype)


Matrix: TypeAlias = Float[Array, "*out in"] | Narrow


def is_narrow(node: Any) -> bool:
    """For `is_leaf`."""
    return isinstance(node, Narrow)


def widened(weight: Matrix, like: Array) -> Float[Array, "*out in"]:
    """The weights, for a product with `like`."""
    if not isinstance(weight, Narrow):
        return weight
    # Without the barrier XLA could widen every matrix before the loop, and keep them all.
    return lax.optimization_barrier((weight, like))[0].astype(like.dtype)


def check_scheme(scheme: Any) -> None:
    """For `quantize=`."""
    if scheme not in (None, *get_args(Scheme)):
        raise ValueError(f"quantize must be None, 'int8', 'fp8' or 'int4', got {scheme!r}.")


@jitted("scheme")
def quantized(weight: Float[Array, "*out in"], scheme: Scheme) -> Narrow:
    """Rounds each weight to the nearest value. 8 bits have a scale for each row."""
    inputs, weight = weight.shape[-1], weight.astype(jnp.float32)
    if scheme != "int4":
        largest = 127 if scheme == "int8" else 448
        scales = _not_zero(jnp.abs(weight).max(-1, keepdims=True) / largest)
        values = (weight / scales).clip(-largest, largest)
        is_float = scheme == "fp8"
        return Narrow(
            values.astype(jnp.float8_e4m3fn) if is_float else values.round().astype(jnp.int8),
            scales,
        )
    size = math.gcd(inputs, _GROUP)
    groups = weight.reshape(*weight.shape[:-1], -1, size if size >= _SMALLEST_GROUP else inputs)
    # The range includes 0, so that the zero point is one of the 16 values.
    low, high = groups.min(-1, initial=0), groups.max(-1, initial=0)
    stored = _not_zero((high - low) / 15).astype(jnp.bfloat16)
    scales = stored.astype(jnp.float32)
    zeros = (-8 - low / scales).round().clip(-8, 7)
    values = ((groups / scales[..., None]).round() + zeros[..., None]).clip(-8, 7)
    return Narrow(values.reshape(weight.shape).astype(jnp.int4), stored, zeros.astype(jnp.int8))


def _not_zero(scales: Float[Array, "*groups"]) -> Float[Array, "*groups"]:
    return jnp.where(scales == 0, 1, scales)
