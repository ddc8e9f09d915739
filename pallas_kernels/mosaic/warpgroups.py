"""The warpgroups that work on one row in stage 2, and reductions over all of their threads.

They run the same steps in lockstep, each on its own share of an array. Pallas reduces only within
a lone warpgroup, so these are PTX. In interpret mode there is only one warpgroup.
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu
from jaxtyping import Array, Int32, Shaped

from pallas_kernels.mosaic.mlir import elements, evaluate, shared_address
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.primitives import SCALAR, THREADS, Layout, Ref, is_interpreted, strided

AXIS = "warpgroup"
MAX_PER_ROW = 4
_TOGETHER = 5  # The most arrays in one reduction.

_parts: contextvars.ContextVar[Ref] = contextvars.ContextVar("parts")


def scratch_type(warpgroups: int) -> Any:
    """Shared memory for each warp's part of a reduction.

    It must come from Pallas. Memory declared in PTX would overlap all that Pallas allocates.
    """
    return plgpu.SMEM((_TOGETHER * 4 * warpgroups,), jnp.int32)


@contextlib.contextmanager
def reduction_scratch(parts: Ref) -> Iterator[None]:
    """Makes the reductions of the kernel that is being traced use this shared memory."""
    token = _parts.set(parts)
    try:
        yield
    finally:
        _parts.reset(token)


def count() -> int:
    """How many warpgroups there are."""
    return 1 if is_interpreted() else lax.axis_size(AXIS)


def index() -> Int32[Array, ""]:
    """Which of them this is."""
    return jnp.int32(0) if count() == 1 else lax.axis_index(AXIS)


def share_layout(length: int) -> Layout:
    """The layout of every array that is reduced."""
    return strided(length, math.gcd(length // THREADS, 4))


def barrier() -> None:
    """Waits for all of them, and then sees what they wrote to shared memory."""
    if not is_interpreted():

        @plgpu.inline_mgpu()
        def emit(_: Any) -> None:
            gpu.barrier()

        emit()


def reduce_sum(values: Shaped[Array, " share"]) -> Shaped[Array, ""]:
    """The sum, always in the same order."""
    return reduce_sums(values)[0]


def reduce_sums(*arrays: Shaped[Array, " share"]) -> list[Shaped[Array, ""]]:
    """The sums of a few arrays, which wait for the other warps only once."""
    if is_interpreted():
        return [values.sum(dtype=values.dtype) for values in arrays]
    return _reduce("add", *arrays)


def reduce_min(values: Int32[Array, " share"]) -> Int32[Array, ""]:
    """The minimum."""
    return values.min() if is_interpreted() else _reduce("min", values)[0]


def reduce_max(values: Shaped[Array, " share"]) -> Shaped[Array, ""]:
    """The maximum. With a NaN among them it is arbitrary."""
    if is_interpreted():
        return values.max()
    if values.dtype == jnp.int32:
        return _reduce("max", values)[0]
    # A warp reduces integers in one instruction.
    order = Order(jnp.float32, total=True)
    return order.from_ordinal(_reduce("max", order.ordinal(values))[0])


def _reduce(operation: str, *arrays: Shaped[Array, " share"]) -> list[Shaped[Array, ""]]:
    layout, warps = share_layout(len(arrays[0])), 4 * count()
    are_floats = [values.dtype == jnp.float32 for values in arrays]

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), [layout] * len(arrays)),
        return_type=[plgpu.ShapeDtypeStruct((), values.dtype, SCALAR) for values in arrays],
    )
    def emit(_: Any, parts: ir.Value, arrays: list[Any]) -> list[Any]:
        own = [elements(values) for values in arrays]
        ptx = _reduction_ptx(operation, are_floats, len(own[0]), warps)
        operands = [shared_address(parts), *itertools.chain(*own)]
        totals = evaluate(ptx, operands, results=[values[0].type for values in own])
        return [
            mgpu.FragmentedArray.splat(total, (), is_signed=None if is_float else True)
            for total, is_float in zip(totals, are_floats, strict=True)
        ]

    return emit(_parts.get(), [plgpu.layout_cast(values, layout) for values in arrays])


def _reduction_ptx(operation: str, are_floats: list[bool], count: int, warps: int) -> str:
    """Reduces arrays within each thread, then each warp, then over all the warps.

    The operands are each array's result, the address of the warps' parts, and then each thread's
    `count` elements of each array.
    """
    arrays = len(are_floats)

    def phases(array: int, is_float: bool) -> tuple[list[str], list[str], list[str]]:
        """One array's instructions before, between and after the two barriers."""
        combine, offset = f"{operation}.{'f32' if is_float else 's32'}", 4 * warps * array
        v = [f"v{array}_{i}" for i in range(max(count, 4))]

        def tree(length: int) -> list[str]:
            steps = (1 << step for step in range((length - 1).bit_length()))
            return [
                f"{combine} {v[i]}, {v[i]}, {v[i + gap]};"
                for gap in steps
                for i in range(0, length - gap, 2 * gap)
            ]

        def across(lanes: int) -> list[str]:
            if not is_float:
                return [f"redux.sync.{combine} {v[0]}, {v[0]}, -1;"]
            gaps = (lanes >> step for step in range(1, lanes.bit_length()))
            shuffle = f"shfl.sync.bfly.b32 {v[1]}, {v[0]}"
            return [line for gap in gaps for line in (f"{shuffle}, {gap}, 31, -1;", *tree(2))]

        if warps == 4:
            gather = [f"ld.shared.v4.b32 {{{', '.join(v[:4])}}}, [base+{offset}];"]
            finish = tree(4)
        else:  # Warpgroups compete for instruction slots, so each lane takes only one warp's part.
            gather, finish = [f"ld.shared.b32 {v[0]}, [theirs+{offset}];"], across(warps)
            if operation == "add" and not is_float:
                gather.append(f"selp.b32 {v[0]}, {v[0]}, 0, has_part;")
        first = [
            f".reg .b32 {', '.join(v)};",
            *(f"mov.b32 {v[i]}, ${arrays + 1 + array * count + i};" for i in range(count)),
            *tree(count),
            *across(32),
            f"@leads st.shared.b32 [mine+{offset}], {v[0]};",
        ]
        return first, gather, [*finish, f"mov.b32 ${array}, {v[0]};"]

    # The arrays take turns, so that one's shuffle hides the wait for the other's.
    first, gather, finish = (
        " ".join(itertools.chain(*itertools.zip_longest(*lines, fillvalue="")))
        for lines in zip(*itertools.starmap(phases, enumerate(are_floats)), strict=True)
    )
    return f"""{{ .reg .b32 lane, base, mine, theirs; .reg .pred leads, has_part;
        mov.u32 base, ${arrays}; mov.u32 mine, %tid.x; and.b32 lane, mine, 31;
        shr.u32 mine, mine, 3; add.u32 mine, mine, base; setp.eq.u32 leads, lane, 0;
        and.b32 theirs, lane, {warps - 1}; mad.lo.u32 theirs, theirs, 4, base;
        setp.lt.u32 has_part, lane, {warps};
        {first} bar.sync 0; {gather} bar.sync 0; {finish} }}"""
