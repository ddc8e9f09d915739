"""The layers that the architectures share. Each is a pytree of its tensors."""

import math
from typing import TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxdecode._core.pytrees import pytree, static

Hidden: TypeAlias = Float[Array, "batch new width"]


def linear(
    x: Float[Array, "*batch in"], weight: Float[Array, "out in"]
) -> Float[Array, "*batch out"]:
    """`x @ weight.T` in full precision. Left alone, a GPU rounds float32 to 10-bit mantissas."""

    def plain(x: Array, weight: Array) -> Array:
        return jnp.einsum("...i,oi->...o", x, weight, precision=lax.Precision.HIGHEST)

    def weight_first(x: Array, weight: Array) -> Array:
        # On a CPU, `weight @ x.T` is twice as fast for a few rows, and best at 2, 4 or 8 of them.
        # The barriers keep XLA from undoing the transposes.
        padding = (1 << (rows - 1).bit_length()) - rows if rows < 8 else 0
        columns = lax.optimization_barrier(jnp.pad(x.reshape(rows, -1), ((0, padding), (0, 0))).T)
        product = lax.optimization_barrier(weight @ columns)
        return product.T[:rows].reshape(*x.shape[:-1], -1)

    if (rows := math.prod(x.shape[:-1])) == 1:
        return plain(x, weight)
    return lax.platform_dependent(x, weight, cpu=weight_first, default=plain)


@pytree
class Dense:
    """A linear map."""

    weight: Float[Array, "out in"]
    bias: Float[Array, " out"] | None = None

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        y = linear(x, self.weight)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias, y.shape)

    def embed(self, ids: Int32[Array, "*batch"]) -> Float[Array, "*batch in"]:
        """Rows of the matrix. An id past its end gives NaN, and so an invalid row."""
        return jnp.take(self.weight, ids, axis=0, mode="fill")


@pytree
class Norm:
    """LayerNorm if it has a bias, and RMSNorm if not, rounded where Transformers rounds."""

    epsilon: float = static()
    gain: Float[Array, " width"]
    bias: Float[Array, " width"] | None = None

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        wide = x.astype(jnp.float32)
        if self.bias is not None:
            wide -= wide.mean(-1, keepdims=True)
        wide *= lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        y = wide.astype(x.dtype) * jnp.broadcast_to(self.gain, x.shape)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias, y.shape)


def split_heads(x: Hidden, size: int) -> Float[Array, "batch new heads size"]:
    """Cuts the last axis into heads of this size."""
    return x.reshape(*x.shape[:2], -1, size)


def merge_heads(x: Float[Array, "batch new heads size"]) -> Hidden:
    """The inverse of `split_heads`."""
    return x.reshape(*x.shape[:2], -1)
