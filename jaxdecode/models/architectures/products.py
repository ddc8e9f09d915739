"""The product of activations and a matrix, in the form that suits each device."""

import importlib
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxdecode._core.mesh import placement
from jaxdecode.models.narrow import Matrix, Narrow, widened
from jaxdecode.reductions import platforms


def linear(x: Float[Array, "*batch in"], weight: Matrix) -> Float[Array, "*batch_and_out"]:
    """`x @ weight.T`, in full precision unless `jax.default_matmul_precision` says otherwise."""
    if not isinstance(weight, Narrow):
        return _wide(x, weight)
    if x.dtype != jnp.bfloat16 or not platforms.is_on_one_device(x):
        return _in_xla(x, weight)
    if not platforms.has_tensor_core_kernels():
        return _in_xla(x, weight)
    kernel = importlib.import_module("pallas_kernels.mosaic.matmul")
    rows = jax.tree.map(lambda part: lax.collapse(part, 0, -1), weight)
    bits = jax.dtypes.itemsize_bits(rows.values.dtype)
    if not kernel.fits(math.prod(x.shape[:-1]), x.shape[-1], rows.scales.shape[1], bits):
        return _in_xla(x, weight)

    def on_gpu(x: Array, weight: Narrow) -> Array:
        return kernel.multiply(x, weight.values, weight.scales, weight.zeros).astype(x.dtype)

    def fastest(operands: tuple[Array, Narrow]) -> Array:
        like = jnp.zeros_like(operands[0], shape=(len(operands[0]), len(rows)))
        return platforms.by_platform(on_gpu, _in_xla, like, x=operands[0], weight=operands[1])

    product = platforms.differentiated_as(fastest, lambda operands: _in_xla(*operands))
    return product((x.reshape(-1, x.shape[-1]), rows)).reshape(*x.shape[:-1], *weight.shape[:-1])


def _in_xla(x: Array, weight: Narrow) -> Array:
    has_row_scales = weight.scales.shape[-1] == 1 and weight.zeros is None
    if not has_row_scales or x.dtype != jnp.bfloat16 or x.size == x.shape[-1]:
        return _wide(x, widened(weight, like=x))
    # A row's one scale can wait until after the sum. A GPU then widens the values inside its
    # product of several tokens. Otherwise it writes them out first, which takes four times as long.
    values = lax.optimization_barrier((weight.values, x))[0].astype(x.dtype)
    scales = jnp.broadcast_to(weight.scales[..., 0], (*x.shape[:-1], *weight.shape[:-1]))
    return (_wide(x, values).astype(jnp.float32) * scales.astype(jnp.float32)).astype(x.dtype)


def _wide(
    x: Float[Array, "*batch in"], weight: Float[Array, "*out in"]
) -> Float[Array, "*batch_and_out"]:
    # Left alone, a GPU rounds float32 to 10-bit mantissas.
    precision = jax.config.jax_default_matmul_precision or "highest"

    def plain(x: Array, weight: Array) -> Array:
        return jnp.tensordot(x, weight, (-1, -1), precision=precision)

    def weight_first(x: Array, weight: Array) -> Array:
        # On a CPU, `weight @ x.T` is twice as fast for a few rows, and best at 2, 4 or 8 of them.
        # The barriers keep XLA from undoing the transposes.
        padding = (1 << (rows - 1).bit_length()) - rows if rows < 8 else 0
        columns = lax.optimization_barrier(jnp.pad(x.reshape(rows, -1), ((0, padding), (0, 0))).T)
        product = lax.optimization_barrier(weight @ columns)
        return product.T[:rows].reshape(*x.shape[:-1], -1)

    def half_precision(x: Array, weight: Array) -> Array:
        # A CPU's fast product of bfloat16 needs a float32 result, and at least two rows. For any
        # other, XLA first writes out the weights in float32. The barriers keep XLA to this form.
        both = lax.optimization_barrier(jnp.pad(x.reshape(rows, -1), ((0, int(rows == 1)), (0, 0))))
        product = jnp.inner(both, weight, preferred_element_type=jnp.float32)
        return lax.optimization_barrier(product)[:rows].astype(x.dtype).reshape(*x.shape[:-1], -1)

    if placement():  # Flattening the outputs would cut across their split among devices.
        return plain(x, weight)
    matrix, shape = weight.reshape(-1, x.shape[-1]), (*x.shape[:-1], *weight.shape[:-1])
    rows = math.prod(x.shape[:-1])
    on_cpu = half_precision if x.dtype == jnp.bfloat16 else weight_first if rows > 1 else plain
    return lax.platform_dependent(x, matrix, cpu=on_cpu, default=plain).reshape(shape)
