"""The multiprocessors that work on one row in stage 2, while a small batch leaves some idle.

All members of a cluster take the same steps on the same data, except that each sweeps only its own
share of the row. Then they read each other's findings from shared memory. In interpret mode a
cluster has one member.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector
from jaxtyping import Array, Int32

from pallas_kernels.mosaic import mlir, warpgroups
from pallas_kernels.mosaic.primitives import SCALAR, Layout, Ref, is_interpreted, strided

AXIS = "member"
# Each size, and the most rows whose clusters all run at once on an H100. With more members, reading
# each other's memory costs more than it saves.

_SIZES = ((4, 24), (2, 64))
_SHARE = 16384  # The scores that four warpgroups sweep at once.

_size = contextvars.ContextVar("size", default=1)


def size_for(rows: int, vocab: int) -> int:
    """How many members each row of a batch can keep busy."""
    fitting = (size for size, most in _SIZES if rows <= most and vocab > size * _SHARE // 2)
    return 1 if is_interpreted() else next(fitting, 1)


@contextlib.contextmanager
def of_size(size: int) -> Iterator[None]:
    """Gives the kernel that is being traced so many members."""
    token = _size.set(size)
    try:
        yield
    finally:
        _size.reset(token)


def size() -> int:
    """How many members there are."""
    return _size.get()


def index() -> Int32[Array, ""]:
    """Which of them this is."""
    return jnp.int32(0) if size() == 1 else lax.axis_index(AXIS)


def barrier() -> None:
    """Waits for all their threads, and then sees what they wrote to shared memory.

    One must follow every read of another member's memory, which may otherwise change or be gone.
    """
    if size() == 1:
        warpgroups.barrier()
    else:
        plgpu.inline_mgpu()(lambda _: _synchronise())()


def exchange(mailbox: Ref, values: list[Int32[Array, ""]]) -> list[list[Int32[Array, ""]]]:
    """Each value as every member has it."""
    if (members := size()) == 1:
        return [[value] for value in values]

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), [SCALAR] * len(values)),
        return_type=[[plgpu.ShapeDtypeStruct((), jnp.int32, SCALAR)] * members] * len(values),
    )
    def emit(_: Any, mailbox: ir.Value, values: list[Any]) -> list[list[Any]]:
        thread = utils.thread_idx()
        numbers = [mlir.constant_like(thread, i) for i in range(max(members, len(values)))]
        with utils.when(arith.cmpi(arith.CmpIPredicate.eq, thread, numbers[0])):
            for place, value in zip(numbers, values, strict=False):
                memref.store(value.registers.item(), mailbox, [mlir.as_index(place)])
        _synchronise()
        found = [
            [_load(mailbox, member, place)[0] for member in numbers[:members]]
            for place in numbers[: len(values)]
        ]
        _synchronise()
        return [[mgpu.FragmentedArray.splat(x, (), is_signed=True) for x in row] for row in found]

    return emit(mailbox, values)


def gather(
    ref: Ref, members: Int32[Array, " size"], places: Int32[Array, " size"], layout: Layout
) -> Int32[Array, " size"]:
    """`ref[places]`, each from the shared memory of some member."""
    if is_interpreted():
        return ref[...][places]

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), layout, layout),
        return_type=plgpu.ShapeDtypeStruct(places.shape, jnp.int32, layout),
    )
    def emit(_: Any, ref: ir.Value, members: Any, places: Any) -> Any:
        def load_run(owners: ir.Value, run: ir.Value) -> ir.Value:
            pairs = (
                (mlir.element(owners, i), mlir.element(run, i)) for i in range(*run.type.shape)
            )
            return vector.from_elements(run.type, [_load(ref, *pair)[0] for pair in pairs])

        runs = map(load_run, members.registers.flat, places.registers.flat)
        return mlir.from_runs(places, list(runs), True)

    return emit(ref, members, places)


def load(ref: Ref, start: Int32[Array, ""], size: int) -> list[Int32[Array, " size"]]:
    """Every member's `ref[start : start + size]`, which is four words for each thread."""
    layout = strided(size, 4)
    if (members := _size.get()) == 1:
        return [plgpu.load(ref.at[pl.ds(start, size)], layout=layout, optimized=False)]

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), layout),
        return_type=[plgpu.ShapeDtypeStruct((size,), jnp.int32, layout)] * members,
    )
    def emit(_: Any, ref: ir.Value, places: Any) -> list[Any]:
        first, kind = mlir.elements(places)[0], places.registers.item().type
        runs = (_load(ref, mlir.constant_like(first, i), first, words=4) for i in range(members))
        return [mlir.from_runs(places, [vector.from_elements(kind, run)], True) for run in runs]

    return emit(ref, start + plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout))


def _load(ref: ir.Value, member: ir.Value, place: ir.Value, words: int = 1) -> list[ir.Value]:
    word, results = mlir.integer(32), ", ".join(f"${i}" for i in range(words))
    ptx = f"""{{ .reg .b32 at; mapa.shared::cluster.u32 at, ${words}, ${words + 1};
        ld.shared::cluster{".v4" if words == 4 else ""}.b32 {{{results}}}, [at]; }}"""
    address = mlir.add(mlir.shared_address(ref), mlir.mul(place, 4))
    return mlir.evaluate(ptx, [address, member], [word] * words)


def _synchronise() -> None:
    # The barrier's own fence would wait for global memory too, which takes about a microsecond.
    # Members share only shared memory, which has no cache, so it is enough that accesses are done.
    fence = "fence.acq_rel.cta;"
    mlir.execute(
        f"{fence} barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;", []
    )
