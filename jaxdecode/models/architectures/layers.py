"""The layers that the architectures share. Each is a pytree of its tensors."""

from typing import TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxdecode._core.pytrees import pytree, static

Hidden: TypeAlias = Float[Array, "batch new width"]


@pytree
class Dense:
    """A linear map."""

    weight: Float[Array, "out in"]
    bias: Float[Array, " out"] | None = None

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        # Left alone, a GPU multiplies float32 with 10-bit mantissas.
        y = jnp.einsum("...i,oi->...o", x, self.weight, precision=lax.Precision.HIGHEST)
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
