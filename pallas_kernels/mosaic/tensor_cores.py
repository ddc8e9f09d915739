"""Matrix products on Hopper's tensor cores, and the buffers and layouts that they need."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.mosaic.primitives import Ref, is_interpreted

MATRIX = plgpu.Layout.WGMMA
COLUMN = MATRIX.reduce(1)


def matrix_buffer(shape: tuple[int, ...], dtype: Any, swizzle: int = 128) -> Any:
    """Shared memory for matrices that a product will read."""
    columns = 8 * swizzle // jax.dtypes.itemsize_bits(dtype)
    transforms = plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def times_transpose(a: Ref, b: Ref) -> Float32[Array, "rows columns"]:
    """`a @ b.T`."""
    if is_interpreted():  # The interpreter has no tensor cores.
        return jnp.dot(a[...], b[...].T, preferred_element_type=jnp.float32)

    def multiply(products: Ref) -> Array:
        plgpu.wgmma(products, a, b.transpose((1, 0)))
        return products[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32))


def add_product(
    sums: Float32[Array, "rows columns"], a: Array | Ref, b: Ref, transpose: bool = False
) -> Float32[Array, "rows columns"]:
    """`sums + a @ b`, or `sums + a @ b.T`."""
    if is_interpreted():
        return sums + jnp.dot(
            a[...], b[...].T if transpose else b[...], preferred_element_type=jnp.float32
        )
    other = b.transpose((1, 0)) if transpose else b
    return pl.run_state(lambda sums: plgpu.wgmma(sums, a, other))(plgpu.ACC.init(sums))


def across(column: Array, width: int) -> Array:
    """A matrix that has this column so many times."""
    return lax.broadcast_in_dim(column, (len(column), width), [0])


def store(buffer: Ref, value: Array) -> None:
    """Allows bank conflicts, which an assignment does in JAX 0.11 and refuses in later ones."""
    if is_interpreted() or (unoptimized := getattr(plgpu, "store", None)) is None:
        buffer[...] = value
    else:
        unoptimized(buffer, value, optimized=False)
