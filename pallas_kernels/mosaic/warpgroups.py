"""The warpgroups that work on one row in stage 2, and reductions over all of their threads.

They run the same steps in lockstep, each on its own share of an array. Pallas reduces only within
a lone warpgroup, so these are PTX. In interpret mode there is only one warpgroup.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu, llvm
from jaxtyping import Array, Int32, Shaped

from pallas_kernels.mosaic.mlir import elements
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.primitives import SCALAR, THREADS, Layout, Ref, is_interpreted, strided

AXIS = "warpgroup"
MAX_PER_ROW = 4

_parts: contextvars.ContextVar[Ref] = contextvars.ContextVar("parts")


def scratch_type(warpgroups: int) -> Any:
    """Shared memory for each warp's part of a reduction.

    It must come from Pallas. Memory declared in PTX would overlap all that Pallas allocates.
    """
    return plgpu.SMEM((4 * warpgroups,), jnp.int32)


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
    if count() > 1:

        @plgpu.inline_mgpu()
        def emit(_: Any) -> None:
            gpu.barrier()

        emit()


def reduce_sum(values: Shaped[Array, " share"]) -> Shaped[Array, ""]:
    """The sum, always in the same order."""
    return values.sum(dtype=values.dtype) if is_interpreted() else _reduce(values, "add")


def reduce_min(values: Int32[Array, " share"]) -> Int32[Array, ""]:
    """The minimum."""
    return values.min() if is_interpreted() else _reduce(values, "min")


def reduce_max(values: Shaped[Array, " share"]) -> Shaped[Array, ""]:
    """The maximum. With a NaN among them it is arbitrary."""
    if is_interpreted():
        return values.max()
    if values.dtype == jnp.int32:
        return _reduce(values, "max")
    # A warp reduces integers in one instruction.
    order = Order(jnp.float32, total=True)
    return order.from_ordinal(_reduce(order.ordinal(values), "max"))


def _reduce(values: Shaped[Array, " share"], operation: str) -> Shaped[Array, ""]:
    is_float, layout, warps = values.dtype == jnp.float32, share_layout(len(values)), 4 * count()

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), layout),
        return_type=plgpu.ShapeDtypeStruct((), values.dtype, SCALAR),
    )
    def emit(_: Any, parts: ir.Value, values: Any) -> Any:
        address = llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(parts))
        own, register = elements(values), "f" if is_float else "r"
        result = llvm.inline_asm(
            own[0].type,
            [*own, address],
            reduction_ptx(operation, is_float, len(own), warps),
            ",".join([f"={register}", *[register] * len(own), "r", "~{memory}"]),
            has_side_effects=True,
        )
        return mgpu.FragmentedArray.splat(result, (), is_signed=None if is_float else True)

    return emit(_parts.get(), plgpu.layout_cast(values, layout))


def reduction_ptx(operation: str, is_float: bool, count: int, warps: int) -> str:
    """Reduces each thread's operands 1 to `count`, then each warp, then all, into operand 0.

    The last operand is the address of the warps' parts.
    """
    combine = f"{operation}.{'f32' if is_float else 's32'}"

    def tree(length: int) -> list[str]:
        steps = (1 << step for step in range((length - 1).bit_length()))
        return [
            f"{combine} v{i}, v{i}, v{i + gap};"
            for gap in steps
            for i in range(0, length - gap, 2 * gap)
        ]

    def across(lanes: int) -> list[str]:
        if not is_float:
            return [f"redux.sync.{combine} v0, v0, -1;"]
        gaps = (lanes >> step for step in range(1, lanes.bit_length()))
        return [f"shfl.sync.bfly.b32 v1, v0, {gap}, 31, -1; {combine} v0, v0, v1;" for gap in gaps]

    if warps == 4:
        gather, finish = ["ld.shared.v4.b32 {v0, v1, v2, v3}, [base];"], tree(4)
    else:  # Warpgroups compete for instruction slots, so each lane takes only one warp's part.
        gather = [
            f"and.b32 place, lane, {warps - 1}; mad.lo.u32 place, place, 4, base;",
            "ld.shared.b32 v0, [place];",
        ]
        if operation == "add" and not is_float:
            gather.append(f"setp.lt.u32 leads, lane, {warps}; selp.b32 v0, v0, 0, leads;")
        finish = across(warps)
    lines = [
        f"{{ .reg .b32 v<{max(count, 4)}>, lane, place, base; .reg .pred leads;",
        *(f"mov.b32 v{i}, ${i + 1};" for i in range(count)),
        *tree(count),
        *across(32),
        "mov.u32 place, %tid.x; and.b32 lane, place, 31; setp.eq.u32 leads, lane, 0;",
        f"shr.u32 place, place, 3; mov.u32 base, ${count + 1}; add.u32 place, place, base;",
        "@leads st.shared.b32 [place], v0; bar.sync 0;",
        *gather,
        "bar.sync 0;",
        *finish,
        "mov.b32 $0, v0; }",
    ]
    return "\n".join(lines)
