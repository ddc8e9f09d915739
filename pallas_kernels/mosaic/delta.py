"""The part of the gated delta rule that must go from one chunk of tokens to the next.

A program keeps 64 columns of one head's state in registers, and streams the chunks through shared
memory. It holds the state transposed, since only a product's left side can be in registers.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.mosaic.primitives import Ref
from pallas_kernels.mosaic.tensor_cores import MATRIX, add_product, matrix_buffer, store

__all__ = ["KEY_SIZES", "TILE", "Chunks", "advance"]

KEY_SIZES = (64, 128)
TILE = 64  # Tokens in a chunk, and columns of a state in a program.
_STAGES = 2  # Chunks in flight.


class Chunks(NamedTuple):
    """With `S` the transposed state before a chunk, and `decay` how much of it lasts the chunk:

    updates = values + S @ corrections.T
    outputs = S @ queries.T + updates @ scores.T
    S = decay * S + updates @ keys
    """

    values: Float[Array, "heads chunks value tile"]
    corrections: Float[Array, "heads chunks tile key"]
    queries: Float[Array, "heads chunks tile key"]
    scores: Float[Array, "heads chunks tile tile"]
    keys: Float[Array, "heads chunks tile key"]


def advance(
    states: Float32[Array, "heads value key"],
    chunks: Chunks,
    decays: Float32[Array, "heads chunks"],
) -> tuple[Float32[Array, "heads value key"], Float[Array, "heads chunks value tile"]]:
    """The states after all the chunks, and the outputs."""
    (heads, values, size), dtype = states.shape, chunks.keys.dtype
    kernel = plgpu.kernel(
        _program,
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (states, chunks.values)),
        scratch_types=(
            *(matrix_buffer((_STAGES, TILE, each.shape[3]), dtype) for each in chunks),
            matrix_buffer((TILE, TILE), dtype),
            plgpu.SMEM((TILE, size), jnp.float32),
            plgpu.Barrier(num_arrivals=len(chunks), num_barriers=_STAGES),
        ),
        grid=(heads, values // TILE),
        grid_names=("head", "part"),
        kernel_name="jaxdecode_delta_rule",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    with jax.enable_x64(False):  # Python's numbers stay 32 bits wide, whatever the caller has set.
        return kernel(states, decays, *chunks)


def _program(before: Ref, decays: Ref, *refs: Any) -> None:
    stored, (after, outputs), buffers = refs[:5], refs[5:7], refs[7:12]
    output_buffer, state_buffer, arrived = refs[12:]
    head, own, count = (
        lax.axis_index("head"),
        pl.ds(lax.axis_index("part") * TILE, TILE),
        decays.shape[1],
    )

    def fetch(chunk: Any, stage: Any) -> None:
        @pl.when(chunk < count)
        def _() -> None:
            sources: Any = Chunks(*(each.at[head, chunk] for each in stored))
            for source, buffer in zip(
                sources._replace(values=sources.values.at[own]), buffers, strict=True
            ):
                plgpu.copy_gmem_to_smem(source, buffer.at[stage], arrived.at[stage])

    def step(chunk: Int32[Array, ""], state: Float32[Array, "tile key"]) -> Array:
        stage, decay = lax.rem(chunk, jnp.int32(_STAGES)), decays[head, chunk]
        plgpu.barrier_wait(arrived.at[stage])
        now: Any = Chunks(*(each.at[stage] for each in buffers))
        rounded = state.astype(outputs.dtype)
        updates = plgpu.load(now.values, layout=MATRIX).astype(jnp.float32)
        updates = add_product(updates, rounded, now.corrections, transpose=True).astype(
            outputs.dtype
        )
        read = plgpu.layout_cast(jnp.zeros((TILE, TILE), jnp.float32), MATRIX)
        read = add_product(read, rounded, now.queries, transpose=True)
        read = add_product(read, updates, now.scores, transpose=True)
        state = add_product(state * decay, updates, now.keys)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        output_buffer[...] = read.astype(outputs.dtype)
        # Every warp must also be done with this stage before the next chunk overwrites it.
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(output_buffer, outputs.at[head, chunk, own])
        fetch(chunk + _STAGES, stage)
        return state

    for stage in range(_STAGES):
        fetch(jnp.int32(stage), stage)
    start = plgpu.load(before.at[head, own], layout=MATRIX, optimized=False)
    store(state_buffer, lax.fori_loop(0, count, step, start))
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(state_buffer, after.at[head, own])
    plgpu.wait_smem_to_gmem(0)
