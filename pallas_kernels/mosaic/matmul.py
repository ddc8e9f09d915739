"""A few tokens times a matrix of 8 or 4 bits, which is read once and widened in registers.

The tensor cores multiply 64 rows at a time, so the weights take the rows and the tokens the
columns. A group's product is scaled in float32 after it is summed, which costs far less than
scaling each weight. To fill the GPU, a row's inputs are split among several programs.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float, Float32, Int8, Shaped

from pallas_kernels.mosaic.primitives import Ref, is_interpreted
from pallas_kernels.mosaic.tensor_cores import COLUMN, MATRIX, across, add_product, matrix_buffer

__all__ = ["fits", "multiply"]

_MOST_TOKENS = 64
_TILE, _STEP, _SMALLEST_GROUP = 64, 256, 64  # Rows of a product, and inputs in a stage.


class _Plan(NamedTuple):
    """The stages in flight, and the number of programs to aim for."""

    stages: int
    programs: int


def _plan(tokens: int, bits: int) -> _Plan:
    """The quickest of a few that were timed on an H200, with the matrices of Llama 3 8B."""
    return _Plan(2, 200) if tokens > 16 else _Plan(3, 396) if bits == 8 else _Plan(2, 800)


class _Refs(NamedTuple):
    x: Any
    values: Any
    scales: Any
    zeros: Any


def fits(tokens: int, outputs: int, inputs: int, groups: int) -> bool:
    """Whether `multiply` takes these sizes."""
    size = inputs // groups
    has_groups = groups == 1 or (size >= _SMALLEST_GROUP and not _STEP % size)
    return 0 < tokens <= _MOST_TOKENS and not (outputs % _TILE or inputs % _STEP) and has_groups


def multiply(
    x: BFloat16[Array, "tokens in"],
    values: Shaped[Array, "out in"],
    scales: Float[Array, "out groups"],
    zeros: Int8[Array, "out groups"] | None,
) -> Float32[Array, "tokens out"]:
    """`x @ ((values - zeros) * scales).T`."""
    (outputs, inputs), bits = values.shape, jax.dtypes.itemsize_bits(values.dtype)
    tokens = -(-len(x) // 8) * 8
    plan, steps = _plan(tokens, bits), inputs // _STEP
    blocks = outputs // _TILE
    choices = [count for count in (1, 2, 4, 8) if not steps % count]
    splits = next((count for count in choices if blocks * count >= plan.programs), choices[-1])
    stages = min(plan.stages, steps // splits)
    padded = jnp.pad(x, ((0, tokens - len(x)), (0, 0)))
    leaves, tree = jax.tree.flatten(_Refs(padded, values, scales, zeros))

    def body(*refs: Ref) -> None:
        _program(jax.tree.unflatten(tree, refs[: len(leaves)]), *refs[len(leaves) :])

    kernel = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((splits, outputs, tokens), jnp.float32),
        scratch_types=(
            matrix_buffer((stages, _TILE, _STEP), values.dtype),
            matrix_buffer((stages, tokens, _STEP), x.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        ),
        grid=(blocks, splits),
        grid_names=("block", "split"),
        kernel_name="jaxdecode_narrow_product",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    with jax.enable_x64(False):  # Python's numbers stay 32 bits wide, whatever the caller has set.
        parts = kernel(*leaves)
    # Unlike a reduction, a few additions fuse into whatever reads the result.
    return functools.reduce(jnp.add, list(parts)).T[: len(x)]


def _program(given: _Refs, out: Ref, weights: Ref, xs: Ref, arrived: Ref) -> None:
    block, split = lax.axis_index("block"), lax.axis_index("split")
    (stages, tokens, _), inputs = xs.shape, given.x.shape[1]
    steps, groups = inputs // _STEP // out.shape[0], given.scales.shape[1]
    size, rows = min(inputs // groups, _STEP), pl.ds(block * _TILE, _TILE)

    def fetch(step: Any, stage: Any) -> None:
        columns = pl.ds((split * steps + step) * _STEP, _STEP)
        plgpu.copy_gmem_to_smem(
            given.values.at[rows, columns], weights.at[stage], arrived.at[stage]
        )
        plgpu.copy_gmem_to_smem(given.x.at[:, columns], xs.at[stage], arrived.at[stage])

    def of_group(each: Ref | None, group: Any) -> Any:
        if each is None:
            return None
        return plgpu.load(each.at[rows, group if groups > 1 else 0], layout=COLUMN, optimized=False)

    def nothing() -> Float32[Array, "tile tokens"]:
        return plgpu.layout_cast(jnp.zeros((_TILE, tokens), jnp.float32), MATRIX)

    def read(step: Any, sums: Float32[Array, "tile tokens"]) -> Float32[Array, "tile tokens"]:
        stage, first = lax.rem(step, jnp.int32(stages)), (split * steps + step) * (_STEP // size)
        # These loads are under way while the program waits for its weights.
        factors = [
            [of_group(each, first + group) for each in (given.scales, given.zeros)]
            for group in range(_STEP // size)
        ]
        plgpu.barrier_wait(arrived.at[stage])
        wide = _widened(weights.at[stage], xs.dtype)
        for group, (scale, zero) in enumerate(factors):
            values = wide if size == _STEP else wide[:, group * size : (group + 1) * size]
            if zero is not None:
                values -= across(zero.astype(jnp.float32).astype(values.dtype), size)
            x = xs.at[stage, :, pl.ds(group * size, size)]
            product = add_product(nothing(), values, x, transpose=True)
            sums += product * across(scale.astype(jnp.float32), tokens)
        # Every warp must be done with this stage before the next copy overwrites it.
        plgpu.commit_smem()
        pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))
        return sums

    for stage in range(stages):
        fetch(stage, stage)
    out[split, rows] = lax.fori_loop(0, steps, read, nothing())


def _widened(tile: Ref, dtype: Any) -> BFloat16[Array, "tile step"]:
    if is_interpreted():
        return tile[...].astype(jnp.float32).astype(dtype)
    is_int4 = tile.dtype == jnp.int4
    layout = plgpu.Layout.WGMMA_UPCAST_4X if is_int4 else plgpu.Layout.WGMMA_UPCAST_2X
    values = plgpu.layout_cast(plgpu.load(tile, layout=layout), MATRIX)
    # Hopper has no conversion from float8 to bfloat16.
    is_float = jnp.issubdtype(tile.dtype, jnp.floating)
    return (values.astype(jnp.float32) if is_float else values).astype(dtype)
