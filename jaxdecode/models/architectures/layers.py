"""The layers that the architectures share. Each is built from its tensors."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int32


def contract(formula: str, *operands: Float[Array, "..."]) -> Float[Array, "..."]:
    """`einsum` in full precision: left alone, a GPU multiplies float32 with 10-bit mantissas."""
    return jnp.einsum(formula, *operands, precision=lax.Precision.HIGHEST)


class Dense(nnx.Module):
    """A linear map."""

    def __init__(
        self, weight: Float[Array, "out in"], bias: Float[Array, " out"] | None = None
    ) -> None:
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        y = contract("...i,oi->...o", x, self.weight[...])
        return y if self.bias is None else y + jnp.broadcast_to(self.bias[...], y.shape)

    def embed(self, ids: Int32[Array, "*batch"]) -> Float[Array, "*batch in"]:
        """Rows of the matrix. An id past its end gives NaN, and so an invalid row."""
        return jnp.take(self.weight[...], ids, axis=0, mode="fill")


class Norm(nnx.Module):
    """LayerNorm if it has a bias, and RMSNorm if not. Statistics are float32."""

    def __init__(
        self,
        epsilon: float,
        gain: Float[Array, " width"],
        bias: Float[Array, " width"] | None = None,
    ) -> None:
        self.epsilon = epsilon
        self.gain = nnx.Param(gain)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        wide = x.astype(jnp.float32)
        if self.bias is not None:
            wide -= wide.mean(-1, keepdims=True)
        y = (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)).astype(
            x.dtype
        )
        y *= jnp.broadcast_to(self.gain[...], y.shape)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias[...], y.shape)


def split_heads(
    x: Float[Array, "batch new width"], size: int
) -> Float[Array, "batch heads new size"]:
    """Cuts the last axis into heads of this size."""
    return x.reshape(*x.shape[:2], -1, size).swapaxes(1, 2)


def merge_heads(x: Float[Array, "batch heads new size"]) -> Float[Array, "batch new width"]:
    """The inverse of `split_heads`."""
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)
