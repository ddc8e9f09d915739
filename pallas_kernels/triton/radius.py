"""How far from a central score a row's tokens reach a given mass: typical sampling's threshold."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float32

from pallas_kernels import limits
from pallas_kernels.contract import Rows
from pallas_kernels.triton.launch import describe, launch, scratch_type
from pallas_kernels.triton.order import ceiling
from pallas_kernels.triton.row import (
    SWEEP_BLOCKS,
    WARPS,
    Row,
    list_blocks,
    open_row,
    read_listed,
    zeros,
)
from pallas_kernels.triton.rule import INF, least, weight
from pallas_kernels.triton.summary import summarise

_STEPS_BY_VALUE = tl.constexpr(2 * limits.STEPS_BY_VALUE)


def radius(
    batch: Rows, center: Float32[Array, " rows"], mass: Float32[Array, " rows"]
) -> Float32[Array, " rows"]:
    """The least distance from `center` within which the kept tokens have `mass`."""
    arrays, spec = describe(batch)
    inputs = arrays, summarise(arrays, spec, batch.count), center, mass
    outputs = jax.ShapeDtypeStruct((batch.count,), jnp.float32), scratch_type(batch.count, spec)
    return launch(jaxdecode_radius, batch.count, inputs, outputs, 2 * WARPS, spec=spec)[0]


@triton.jit
def jaxdecode_radius(
    batch: tl.tuple,
    summary: tl.tensor,
    centers: tl.tensor,
    masses: tl.tensor,
    radii: tl.tensor,
    scratch: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Bisects one row. Each step moves an end of the range on to the distance of some token."""
    row, index = open_row(batch, summary, scratch, spec), tl.program_id(0)
    center, goal = tl.load(centers + index), tl.load(masses + index)
    low, high, step = tl.zeros((), tl.float32), tl.full((), INF, tl.float32), index * 0
    if row.is_valid & (goal < INF):
        floor = least(row.rule, row.peak, spec)
        listed = list_blocks(row, ceiling(floor, spec), spec)
        while low < high:
            # Floats that are not negative have the order of their bits, which bounds the steps.
            first, last = low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True)
            trial = (first + ((last - first) >> 1)).to(tl.float32, bitcast=True)
            guess = low + tl.minimum((high - low) * 0.5, low + 4)
            trial = tl.where((step < _STEPS_BY_VALUE) & (guess < high), guess, trial)
            mass, within, beyond = _measure(row, listed, floor, center, trial, spec)
            high, low = tl.where(mass >= goal, within, high), tl.where(mass >= goal, low, beyond)
            step += 1
    tl.store(radii + index, high)


@triton.jit
def _measure(
    row: Row,
    count: tl.tensor,
    floor: tl.tensor,
    center: tl.tensor,
    trial: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """The mass within `trial`, the farthest token's distance there, and the nearest's past it."""
    start, masses = count * 0, zeros(tl.float32, spec)
    within, beyond = masses, masses + INF
    while start < count:
        scores, _ = read_listed(row, start, count, SWEEP_BLOCKS, spec)
        distances = tl.where(scores >= floor, tl.abs(scores - center), INF)
        is_near = distances <= trial
        masses += tl.where(is_near, weight(row.rule, scores, row.peak, spec), 0.0)
        within = tl.where(is_near, tl.maximum(within, distances), within)
        beyond = tl.where(is_near, beyond, tl.minimum(beyond, distances))
        start += SWEEP_BLOCKS
    return tl.sum(masses), tl.max(within), tl.min(beyond)
