"""The first half of a gated feed-forward layer for a few tokens: two products and their gating.

The tensor cores take the tokens as their rows, and a few outputs of the gate and of the other
product as their columns. So one thread ends up with both factors of an output, and even a small
matrix is spread over the whole GPU.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Int32

from pallas_kernels.mosaic.launch import launch, split_index
from pallas_kernels.mosaic.primitives import Ref, scatter
from pallas_kernels.mosaic.tensor_cores import MATRIX, add_product, matrix_buffer

__all__ = ["fits", "multiply"]

_ROWS, _OUTPUTS = 64, 16  # A program's tokens, and its outputs for each.
_CHUNKS = (256, 192, 128, 64)  # The inputs of one step are the first of these that divides them.
# Two programs fit on each of an H100's 132 multiprocessors. Any more would wait for their turn,
# and the kernel would then be no quicker than XLA.
_SHARED_BYTES, _MOST_PROGRAMS = 112 * 1024, 264


def fits(tokens: int, inputs: int, outputs: int) -> bool:
    """Whether `multiply` takes these sizes, and is quicker than XLA at them."""
    programs = pl.cdiv(tokens, _ROWS) * outputs // _OUTPUTS
    is_small = 1 < tokens <= 2 * _ROWS and programs <= _MOST_PROGRAMS
    return is_small and not (inputs % _CHUNKS[-1] or outputs % _OUTPUTS)


def multiply(
    x: BFloat16[Array, "tokens in"], weight: BFloat16[Array, "2 out in"]
) -> BFloat16[Array, "tokens out"]:
    """`silu(x @ weight[0].T) * (x @ weight[1].T)`."""
    (tokens, inputs), outputs = x.shape, weight.shape[1]
    rows = min(tokens + -tokens % 8, _ROWS)  # Copies move 8 rows at a time.
    x, blocks = jnp.pad(x, ((0, -tokens % rows), (0, 0))), pl.cdiv(tokens, rows)
    chunk = next(each for each in _CHUNKS if not inputs % each)
    steps = inputs // chunk
    stages = min(steps, _SHARED_BYTES // ((_ROWS + 2 * _OUTPUTS) * chunk * x.itemsize))

    def swiglu(program: Array, x: Ref, weight: Ref, out: Ref, *scratch: Ref) -> None:
        own_x, own_weight, arrived = scratch
        tile, block = split_index(program, blocks)

        def copy(step: Int32[Array, ""] | int, stage: Int32[Array, ""] | int) -> None:
            part, barrier = pl.ds(step * chunk, chunk), arrived.at[stage]
            for half in range(2):
                source = weight.at[half, pl.ds(tile * _OUTPUTS, _OUTPUTS), part]
                place = own_weight.at[stage, pl.ds(half * _OUTPUTS, _OUTPUTS)]
                plgpu.copy_gmem_to_smem(source, place, barrier)
            # Rows past the tokens hold garbage, which stays in those rows and is never stored.
            source = x.at[pl.ds(block * rows, rows), part]
            plgpu.copy_gmem_to_smem(source, own_x.at[stage, pl.ds(0, rows)], barrier)

        def add(step: Int32[Array, ""], sums: Array) -> Array:
            stage = lax.rem(step, jnp.int32(stages))
            plgpu.barrier_wait(arrived.at[stage])
            sums = add_product(sums, own_x.at[stage], own_weight.at[stage], transpose=True)
            if stages < steps:
                # Every warp must be done with this stage before the next copy overwrites it.
                plgpu.commit_smem()
                pl.when(step + stages < steps)(lambda: copy(step + stages, stage))
            return sums

        for stage in range(stages):
            copy(stage, stage)
        nothing = plgpu.layout_cast(jnp.zeros((_ROWS, 2 * _OUTPUTS), jnp.float32), MATRIX)
        sums = lax.fori_loop(0, steps, add, nothing)
        gate, up = sums[:, :_OUTPUTS], sums[:, _OUTPUTS:]
        places = [plgpu.broadcasted_iota(jnp.int32, gate.shape, i, layout=MATRIX) for i in (0, 1)]
        own_out = out.at[pl.ds(block * rows, rows), pl.ds(tile * _OUTPUTS, _OUTPUTS)]
        scatter(own_out, places, (gate / (1 + jnp.exp(-gate)) * up).astype(out.dtype), MATRIX)

    scratch = (
        matrix_buffer((stages, _ROWS, chunk), x.dtype),
        matrix_buffer((stages, 2 * _OUTPUTS, chunk), x.dtype),
        plgpu.Barrier(num_arrivals=3, num_barriers=stages),
    )
    output = jax.ShapeDtypeStruct((len(x), outputs), x.dtype)
    [gated] = launch(swiglu, outputs // _OUTPUTS * blocks, (x, weight), (output,), scratch)
    return gated[:tokens]
