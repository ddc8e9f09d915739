"""Each row's exact threshold and the mass that it keeps."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels.contract import Cut, Rows
from pallas_kernels.triton.launch import describe, launch, scratch_type
from pallas_kernels.triton.order import score_at
from pallas_kernels.triton.row import best_token, open_row, warps_for
from pallas_kernels.triton.rule import lowest, nan
from pallas_kernels.triton.search import find_kept
from pallas_kernels.triton.summary import summarise


def cut(batch: Rows) -> Cut:
    """Each row's peak (NaN if it is invalid), floor, kept mass, and its token if it is greedy."""
    arrays, spec = describe(batch)
    dtypes = (jnp.float32, jnp.float32, jnp.float32, jnp.int32)
    outputs = (
        *(jax.ShapeDtypeStruct((batch.count,), t) for t in dtypes),
        scratch_type(batch.count, spec),
    )
    inputs = arrays, summarise(arrays, spec, batch.count)
    peak, floor, mass, greedy_token, _ = launch(
        jaxdecode_cut, batch.count, inputs, outputs, warps_for(spec), spec=spec
    )
    return batch.make_cut(peak=peak, floor=floor, mass=mass, greedy_token=greedy_token)


@triton.jit
def jaxdecode_cut(
    batch: tl.tuple,
    summary: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    scratch: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """One row."""
    row, index = open_row(batch, summary, scratch, spec), tl.program_id(0)
    rule, floor, mass, greedy_token = row.rule, lowest(spec), row.mass, index * 0 - 1
    if row.is_valid & rule.is_greedy:
        floor, mass, greedy_token = row.peak, tl.full((), 1, tl.float32), best_token(row, spec)
    if spec.has_filters:
        is_filtered = (rule.count_limit != spec.no_limit) | (rule.top_p < 1) | (rule.min_p > 0)
        if row.is_valid & ~rule.is_greedy & (is_filtered | (rule.floor > floor)):
            kept = find_kept(row, spec)
            floor, mass = score_at(kept.floor, spec), kept.mass
    tl.store(peaks + index, tl.where(row.is_valid, row.peak, nan()))
    tl.store(floors + index, floor)
    tl.store(masses + index, mass)
    tl.store(tokens + index, greedy_token)
