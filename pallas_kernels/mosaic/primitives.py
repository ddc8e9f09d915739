"""The few operations that Pallas lacks, in `inline_mgpu`. Interpret mode uses plain JAX."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import config
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, math, memref, vector
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from pallas_kernels.mosaic import mlir
from pallas_kernels.mosaic.mlir import LOAD_BYTES

Ref: TypeAlias = Any
Layout: TypeAlias = Any
Carry = TypeVar("Carry")

THREADS = 128
_UNROLL = 8
SCALAR = plgpu.Layout.WG_SPLAT(())
_REF = plgpu.RefType()
# Newer JAX refuses a kernel that might write to an input, unless it is told otherwise.
INPUT = plgpu.RefType(**dict[str, Any](write=False)) if hasattr(_REF, "write") else _REF


def is_interpreted() -> bool:
    """Whether kernels are being traced under `plgpu.force_gpu_interpret_mode`."""
    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def strided(size: int, run: int = 1) -> Layout:
    """A 1-D layout that deals `run` neighbouring elements to each thread in turn."""
    return plgpu.Layout.WG_STRIDED((size,), vec_size=run)


def gather_runs(
    ref: Ref,
    row: Int32[Array, ""],
    columns: Int32[Array, "*shape"],
    layout: Layout,
    limit: int,
    fill: np.number,
) -> Shaped[Array, "*shape"]:
    """`ref[row, columns]` from global memory, with `fill` from column `limit` on.

    Each run of the layout names neighbouring columns that start at a multiple of its length. If it
    is one element or 16 bytes, rows need not be aligned. Offsets are 64-bit.
    """
    if is_interpreted():
        return jnp.where(columns < limit, ref[row][jnp.minimum(columns, limit - 1)], fill)

    size, width = fill.itemsize, ref.shape[1]
    bits = np.dtype(f"i{size}")

    @plgpu.inline_mgpu(
        arg_types=(INPUT, SCALAR, layout),
        return_type=plgpu.ShapeDtypeStruct(columns.shape, ref.dtype, layout),
    )
    def emit(_: Any, ref: ir.Value, row: Any, columns: Any) -> Any:
        address = functools.partial(mlir.address_of, ref, row.registers.item())

        def is_inside(column: ir.Value) -> ir.Value:
            return arith.cmpi(arith.CmpIPredicate.ult, column, mlir.constant_like(column, limit))

        def load_run(run: ir.Value) -> ir.Value:
            [length], first = run.type.shape, mlir.element(run, 0)
            kind = ir.VectorType.get((length,), mlir.integer(8 * size))
            filled = utils.c(int(fill.view(bits)), kind)
            is_aligned = length == 1 or width * size % LOAD_BYTES == 0
            if is_aligned:
                loaded = mlir.load_if(is_inside(first), address(first), filled)
            else:
                last = address(mlir.constant_like(first, limit - 1))
                loaded = mlir.load_unaligned(address(first), last, filled)
            if not is_aligned or limit % length:
                loaded = arith.select(is_inside(run), loaded, filled)
            return arith.bitcast(ir.VectorType.get((length,), ref.type.element_type), loaded)

        is_signed = isinstance(fill, np.integer) or None
        return mlir.from_runs(columns, [load_run(run) for run in columns.registers.flat], is_signed)

    return emit(ref, row, columns)


def gather(
    ref: Ref, row: Int32[Array, ""], columns: Int32[Array, " threads"], fill: int
) -> Shaped[Array, " threads"]:
    """`ref[row, columns]`, one element per thread, and `fill` for a column outside the row."""
    columns = jnp.where(columns < 0, ref.shape[1], columns)
    return gather_runs(ref, row, columns, strided(THREADS), ref.shape[1], ref.dtype.type(fill))


def power(base: Float32[Array, ""], exponent: Float32[Array, ""]) -> Float32[Array, ""]:
    """`base ** exponent`, as XLA computes it."""
    if is_interpreted():
        return base**exponent

    @plgpu.inline_mgpu(
        arg_types=(SCALAR, SCALAR), return_type=plgpu.ShapeDtypeStruct((), jnp.float32, SCALAR)
    )
    def emit(_: Any, base: Any, exponent: Any) -> Any:
        return mgpu.FragmentedArray.splat(
            math.powf(base.registers.item(), exponent.registers.item()), ()
        )

    return emit(base, exponent)


def gather_words(
    ref: Ref, row: Int32[Array, ""], index: Int32[Array, "*shape"], layout: Layout
) -> Int32[Array, "*shape"]:
    """`ref[row, index]` from global memory, and 0 past its end. No run's index may change."""
    limit = ref.shape[1]
    if is_interpreted():
        return jnp.where(index < limit, ref[row][jnp.minimum(index, limit - 1)], 0)

    @plgpu.inline_mgpu(
        arg_types=(INPUT, SCALAR, layout),
        return_type=plgpu.ShapeDtypeStruct(index.shape, ref.dtype, layout),
    )
    def emit(_: Any, ref: ir.Value, row: Any, index: Any) -> Any:
        def load(run: ir.Value) -> ir.Value:
            place = mlir.element(run, 0)
            zero = utils.c(0, ir.VectorType.get((1,), mlir.integer(32)))
            is_inside = arith.cmpi(arith.CmpIPredicate.ult, place, mlir.constant_like(place, limit))
            word = mlir.load_if(is_inside, mlir.address_of(ref, row.registers.item(), place), zero)
            return vector.broadcast(run.type, mlir.element(word, 0))

        return mlir.from_runs(index, [load(run) for run in index.registers.flat], True)

    return emit(ref, row, index)


def lookup_runs(
    ref: Ref, index: Int32[Array, " size"], length: Int32[Array, ""], layout: Layout
) -> Int32[Array, " size"]:
    """`ref[index]` from a list in shared memory, and `len(ref)` from place `length` on.

    The index must not change within a run of the layout.
    """
    [capacity] = ref.shape
    if is_interpreted():
        return jnp.where(index < length, ref[...][index], capacity)

    @plgpu.inline_mgpu(
        arg_types=(_REF, layout, SCALAR),
        return_type=plgpu.ShapeDtypeStruct(index.shape, ref.dtype, layout),
    )
    def emit(_: Any, ref: ir.Value, index: Any, length: Any) -> Any:
        def look_up(run: ir.Value) -> ir.Value:
            place = mlir.element(run, 0)
            used = arith.cmpi(arith.CmpIPredicate.ult, place, length.registers.item())
            safe = arith.select(used, place, mlir.constant_like(place, 0))
            entry = memref.load(ref, [mlir.as_index(safe)])
            found = arith.select(used, entry, mlir.constant_like(place, capacity))
            return vector.broadcast(run.type, found)

        return mlir.from_runs(index, [look_up(run) for run in index.registers.flat], True)

    return emit(ref, index, length)


def thread_sum(
    values: Shaped[Array, " size"], chosen: Bool[Array, " size"], layout: Layout
) -> Shaped[Array, " threads"]:
    """Partial sums of the chosen values, one per thread, that take no communication."""
    if is_interpreted():
        return jnp.where(chosen, values, 0).reshape(-1, THREADS).sum(0, dtype=values.dtype)

    operation = "add.f32" if values.dtype == jnp.float32 else "add.s32"

    @plgpu.inline_mgpu(
        arg_types=(layout, layout),
        return_type=plgpu.ShapeDtypeStruct((THREADS,), values.dtype, strided(THREADS)),
    )
    def emit(_: Any, values: Any, chosen: Any) -> Any:
        terms = mlir.elements(values)
        totals = [mlir.constant_like(term, 0) for term in terms[::_UNROLL]]
        for place, (flag, term) in enumerate(zip(mlir.elements(chosen), terms, strict=True)):
            turn = place % len(totals)  # So that an addition need not wait for the one before.
            totals[turn] = mlir.combine_if(flag, operation, totals[turn], term)
        total = mlir.add_all(totals)
        run = vector.broadcast(ir.VectorType.get((1,), total.type), total)
        return mgpu.FragmentedArray(
            _registers=mlir.objects([run]),
            _layout=strided(THREADS).to_mgpu(),
            _is_signed=values.is_signed,
        )

    return emit(values, chosen)


def append(
    lists: Ref,
    length: Int32[Array, ""],
    chosen: Bool[Array, " size"],
    values: Sequence[Int32[Array, " size"]],
    layout: Layout,
    warp_counts: Ref,
) -> Int32[Array, ""]:
    """Appends every warpgroup's chosen elements of each array to its list in shared memory.

    The lists are equal parts of one array. Returns the new length. Past the lists' size, what they
    hold is arbitrary. Places come from a prefix sum and not from atomics, so their order, and the
    rounding of later sums, never varies.
    """
    capacity = lists.shape[0] // len(values)
    if is_interpreted():
        places, words = length + chosen.cumsum(dtype=jnp.int32) - 1, lists[...]
        for i, new in enumerate(values):
            own = jnp.where(chosen & (places < capacity), i * capacity + places, len(words))
            words = words.at[own].set(new, mode="drop")
        lists[...] = words
        return length + chosen.sum(dtype=jnp.int32)

    @plgpu.inline_mgpu(
        arg_types=(_REF, SCALAR, layout, [layout] * len(values), _REF),
        return_type=plgpu.ShapeDtypeStruct((), jnp.int32, SCALAR),
    )
    def emit(_: Any, lists: Any, length: Any, chosen: Any, values: Any, warp_counts: Any) -> Any:
        flags, starts = mlir.elements(chosen), [mlir.shared_address(lists)]
        starts += [mlir.add(starts[0], 4 * capacity * i) for i in range(1, len(values))]

        def store(place: ir.Value) -> None:
            offset = mlir.mul(place, 4)
            for flag, *row in zip(flags, *map(mlir.elements, values), strict=True):
                offset = mlir.store_if(flag, offset, starts, row)

        count = mlir.add_all([arith.extui(mlir.integer(32), flag) for flag in flags])
        return _extend(length, count, capacity, warp_counts, store)

    return emit(lists, length, chosen, list(values), warp_counts)


def append_places(
    ref: Ref,
    length: Int32[Array, ""],
    chosen: Bool[Array, " size"],
    places: Int32[Array, " size"],
    layout: Layout,
    warp_counts: Ref,
) -> Int32[Array, ""]:
    """`append` for consecutive integers, 32 to a thread. Those that are not chosen cost little."""
    if is_interpreted():
        return append(ref, length, chosen, [places], layout, warp_counts)

    @plgpu.inline_mgpu(
        arg_types=(_REF, SCALAR, layout, layout, _REF),
        return_type=plgpu.ShapeDtypeStruct((), jnp.int32, SCALAR),
    )
    def emit(_: Any, ref: Any, length: Any, chosen: Any, places: Any, warp_counts: Any) -> Any:
        bits, run = mlir.pack_flags(mlir.elements(chosen)), places.layout.vec_size

        def store(place: ir.Value) -> None:
            address = mlir.add(mlir.shared_address(ref), mlir.mul(place, 4))
            mlir.store_places(bits, address, mlir.elements(places)[0], run, gap=run * THREADS)

        return _extend(length, llvm.intr_ctpop(bits), ref.type.shape[0], warp_counts, store)

    return emit(ref, length, chosen, places, warp_counts)


def _extend(
    length: Any, count: ir.Value, capacity: int, warp_counts: Any, store: Callable[..., None]
) -> Any:
    """Has each thread `store` its `count` entries from some place on, if all of them fit."""
    before, total = mlir.prefix_sum(count, warp_counts)
    start, end = (mlir.add(length.registers.item(), offset) for offset in (before, total))
    with utils.when(arith.cmpi(arith.CmpIPredicate.ule, end, mlir.constant_like(end, capacity))):
        store(start)
    gpu.barrier()
    return mgpu.FragmentedArray.splat(end, (), is_signed=True)


def running_sum(values: Int32[Array, " share"], warp_counts: Ref) -> Int32[Array, " share"]:
    """`cumsum` over the warpgroups' shares, end to end. Each thread holds one run of its share."""
    if is_interpreted():
        return values.cumsum(dtype=jnp.int32)

    layout = strided(len(values), len(values) // THREADS)

    @plgpu.inline_mgpu(
        arg_types=(layout, _REF),
        return_type=plgpu.ShapeDtypeStruct(values.shape, jnp.int32, layout),
    )
    def emit(_: Any, values: Any, warp_counts: Any) -> Any:
        own = list(itertools.accumulate(mlir.elements(values), mlir.add))
        before, _ = mlir.prefix_sum(own[-1], warp_counts)
        gpu.barrier()
        run = vector.from_elements(values.registers.item().type, [mlir.add(before, x) for x in own])
        return mlir.from_runs(values, [run], True)

    return emit(values, warp_counts)


def scatter_add(
    ref: Ref, index: Int32[Array, " size"], values: Int32[Array, " size"], layout: Layout
) -> None:
    """`ref[index] += values` in shared memory. Integers sum alike in any order."""
    if is_interpreted():
        ref[...] = ref[...].at[index].add(values)
        return

    @plgpu.inline_mgpu(arg_types=(_REF, layout, layout))
    def emit(_: Any, ref: ir.Value, index: Any, values: Any) -> None:
        for place, value in zip(mlir.elements(index), mlir.elements(values), strict=True):
            address = mlir.add(mlir.shared_address(ref), mlir.mul(place, 4))
            mlir.execute("red.shared.add.u32 [$0], $1;", [address, value])

    emit(ref, index, values)


def fold_lists(
    lists: Sequence[Ref], length: Int32[Array, ""], visit: Callable[..., Carry], carry: Carry
) -> Carry:
    """`carry = visit(carry, place, *entries)` for the places of lists in shared memory.

    Steps are unrolled so that they overlap, which takes them a little past `length`.
    """
    unroll = 1 if is_interpreted() else _UNROLL
    sources = [ref[...] for ref in lists] if is_interpreted() else lists

    def steps(turn: Int32[Array, ""], carry: Carry) -> Carry:
        for place in (turn * unroll + offset for offset in range(unroll)):
            carry = visit(carry, place, *(source[place] for source in sources))
        return carry

    turns = lax.div(length + (_UNROLL - 1), jnp.int32(_UNROLL)) * (_UNROLL // unroll)
    return lax.fori_loop(jnp.int32(0), turns, steps, carry)


def scatter(ref: Ref, index: Any, values: Shaped[Array, " size"], layout: Layout = None) -> None:
    """`ref[index] = values`, dropping those past the end. By default each thread has one."""
    indices = jax.tree.leaves(index)  # An array for each axis.
    if is_interpreted():
        ref[...] = ref[...].at[tuple(indices)].set(values, mode="drop")
        return
    layout = layout or strided(THREADS)

    @plgpu.inline_mgpu(arg_types=(_REF, layout, [layout] * len(indices)))
    def emit(_: Any, ref: ir.Value, values: Any, indices: Any) -> None:
        for value, *place in zip(*map(mlir.elements, [values, *indices]), strict=True):
            inside = (
                arith.cmpi(arith.CmpIPredicate.ult, at, mlir.constant_like(at, size))
                for at, size in zip(place, ref.type.shape, strict=True)
            )
            with utils.when(functools.reduce(arith.andi, inside)):
                memref.store(value, ref, [*map(mlir.as_index, place)])

    emit(ref, values, indices)
