"""The few operations that Pallas lacks, in `inline_mgpu`. Each has a plain twin to interpret."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import config
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref, nvvm, vector
from jaxtyping import Array, Bool, Int32, Shaped

Ref: TypeAlias = Any
Layout: TypeAlias = Any
Carry = TypeVar("Carry")

THREADS = 128
LOAD_BYTES = 16
_WARP = 32
_UNROLL = 8
SCALAR = plgpu.Layout.WG_SPLAT(())
_REF = plgpu.RefType()
# Newer JAX refuses a kernel that might write to an input, unless it is told otherwise.
_INPUT = plgpu.RefType(**dict[str, Any](write=False)) if hasattr(_REF, "write") else _REF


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
        arg_types=(_INPUT, SCALAR, layout),
        return_type=plgpu.ShapeDtypeStruct(columns.shape, ref.dtype, layout),
    )
    def emit(_: Any, ref: ir.Value, row: Any, columns: Any) -> Any:
        address = functools.partial(_address, ref, row.registers.item())

        def is_inside(column: ir.Value) -> ir.Value:
            return arith.cmpi(arith.CmpIPredicate.ult, column, _like(column, limit))

        def load_run(run: ir.Value) -> ir.Value:
            [length], first = run.type.shape, _element(run, 0)
            filled = utils.c(int(fill.view(bits)), ir.VectorType.get((length,), _int(8 * size)))
            is_aligned = length == 1 or width * size % LOAD_BYTES == 0
            if is_aligned:
                loaded = _load_if(is_inside(first), address(first), filled)
            else:
                last = address(_like(first, limit - 1))
                loaded = _load_unaligned(address(first), last, filled)
            if not is_aligned or limit % length:
                loaded = arith.select(is_inside(run), loaded, filled)
            return arith.bitcast(ir.VectorType.get((length,), ref.type.element_type), loaded)

        is_signed = isinstance(fill, np.integer) or None
        return _from_runs(columns, [load_run(run) for run in columns.registers.flat], is_signed)

    return emit(ref, row, columns)


def gather_words(
    ref: Ref, row: Int32[Array, ""], index: Int32[Array, "*shape"], layout: Layout
) -> Int32[Array, "*shape"]:
    """`ref[row, index]` from global memory, and 0 past its end. No run's index may change."""
    limit = ref.shape[1]
    if is_interpreted():
        return jnp.where(index < limit, ref[row][jnp.minimum(index, limit - 1)], 0)

    @plgpu.inline_mgpu(
        arg_types=(_INPUT, SCALAR, layout),
        return_type=plgpu.ShapeDtypeStruct(index.shape, ref.dtype, layout),
    )
    def emit(_: Any, ref: ir.Value, row: Any, index: Any) -> Any:
        def load(run: ir.Value) -> ir.Value:
            place, zero = _element(run, 0), utils.c(0, ir.VectorType.get((1,), _int(32)))
            is_inside = arith.cmpi(arith.CmpIPredicate.ult, place, _like(place, limit))
            word = _load_if(is_inside, _address(ref, row.registers.item(), place), zero)
            return vector.broadcast(run.type, _element(word, 0))

        return _from_runs(index, [load(run) for run in index.registers.flat], True)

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
            place = _element(run, 0)
            used = arith.cmpi(arith.CmpIPredicate.ult, place, length.registers.item())
            entry = memref.load(ref, [_as_index(arith.select(used, place, _like(place, 0)))])
            found = arith.select(used, entry, _like(place, capacity))
            return vector.broadcast(run.type, found)

        return _from_runs(index, [look_up(run) for run in index.registers.flat], True)

    return emit(ref, index, length)


def thread_sum(values: Shaped[Array, " size"], layout: Layout) -> Shaped[Array, " threads"]:
    """Partial sums, one per thread, that take no communication."""
    if is_interpreted():
        return values.reshape(-1, THREADS).sum(0, dtype=values.dtype)

    @plgpu.inline_mgpu(
        arg_types=(layout,),
        return_type=plgpu.ShapeDtypeStruct((THREADS,), values.dtype, strided(THREADS)),
    )
    def emit(_: Any, values: Any) -> Any:
        total = _sum(elements(values))
        run = vector.broadcast(ir.VectorType.get((1,), total.type), total)
        return mgpu.FragmentedArray(
            _registers=_objects([run]),
            _layout=strided(THREADS).to_mgpu(),
            _is_signed=values.is_signed,
        )

    return emit(values)


def append(
    lists: Sequence[Ref],
    length: Int32[Array, ""],
    chosen: Bool[Array, " size"],
    values: Sequence[Shaped[Array, " size"]],
    layout: Layout,
    warp_counts: Ref,
) -> Int32[Array, ""]:
    """Appends every warpgroup's chosen elements of each array to its list in shared memory.

    Returns the new length. Past the lists' size, what they hold is arbitrary. Places come from a
    prefix sum and not from atomics, so their order, and the rounding of later sums, never varies.
    """
    capacity = lists[0].shape[0]
    if is_interpreted():
        places = jnp.where(chosen, length + chosen.cumsum(dtype=jnp.int32) - 1, capacity)
        for ref, new in zip(lists, values, strict=True):
            ref[...] = ref[...].at[places].set(new, mode="drop")
        return length + chosen.sum(dtype=jnp.int32)

    @plgpu.inline_mgpu(
        arg_types=([_REF] * len(lists), SCALAR, layout, [layout] * len(lists), _REF),
        return_type=plgpu.ShapeDtypeStruct((), jnp.int32, SCALAR),
    )
    def emit(_: Any, lists: Any, length: Any, chosen: Any, values: Any, warp_counts: Any) -> Any:
        flags, length = elements(chosen), length.registers.item()
        count = _sum([arith.extui(_int(32), flag) for flag in flags])
        before, total = _prefix_sum(count, warp_counts)
        offset = _mul(_add(length, before), 4)
        starts = [llvm.ptrtoint(_int(32), utils.memref_ptr(ref)) for ref in lists]
        fits = arith.cmpi(arith.CmpIPredicate.ule, _add(length, total), _like(total, capacity))
        with utils.when(fits):
            for flag, *row in zip(flags, *map(elements, values), strict=True):
                offset = _store_if(flag, offset, starts, row)
        gpu.barrier()
        return mgpu.FragmentedArray.splat(_add(length, total), (), is_signed=True)

    return emit(list(lists), length, chosen, list(values), warp_counts)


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


def scatter(ref: Ref, index: Int32[Array, " threads"], values: Shaped[Array, " threads"]) -> None:
    """`ref[index] = values`, one element per thread, dropping those past the end."""
    if is_interpreted():
        ref[...] = ref[...].at[index].set(values, mode="drop")
        return

    @plgpu.inline_mgpu(arg_types=(_REF, strided(THREADS), strided(THREADS)))
    def emit(_: Any, ref: ir.Value, index: Any, values: Any) -> None:
        [place], [value] = elements(index), elements(values)
        with utils.when(arith.cmpi(arith.CmpIPredicate.ult, place, _like(place, *ref.type.shape))):
            memref.store(value, ref, [_as_index(place)])

    emit(ref, index, values)


def _address(ref: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
    row, column = (arith.extui(_int(64), index) for index in (row, column))
    offset = _mul(
        _add(_mul(row, ref.type.shape[1]), column), utils.bytewidth(ref.type.element_type)
    )
    return _add(llvm.ptrtoint(_int(64), utils.memref_ptr(ref)), offset)


def _load_if(condition: ir.Value, address: ir.Value, otherwise: ir.Value) -> ir.Value:
    """An aligned vector from global memory.

    The load itself is predicated. Given a select after each load, ptxas waits for each in turn.
    """
    bits = utils.bitwidth(otherwise.type)
    word, count = min(bits, 32), max(bits // 32, 1)
    old = vector.bitcast(ir.VectorType.get((count,), _int(word)), otherwise)
    registers = ", ".join(f"${i}" for i in range(count))
    instruction = (
        f"ld.global{f'.v{count}' if count > 1 else ''}.b{word} {{{registers}}}, [${count}];"
    )
    outputs = ["=h" if word == 16 else "=r"] * count
    result = llvm.inline_asm(
        llvm.StructType.get_literal([_int(word)] * count) if count > 1 else _int(word),
        [address, condition, *(_element(old, i) for i in range(count))],
        f"@${count + 1} {instruction}",
        ",".join([*outputs, "l", "b", *map(str, range(count))]),
    )
    new = (
        [llvm.extractvalue(_int(word), result, [i]) for i in range(count)]
        if count > 1
        else [result]
    )
    return vector.bitcast(otherwise.type, vector.from_elements(old.type, new))


def _store_if(
    condition: ir.Value, offset: ir.Value, starts: list[ir.Value], words: list[ir.Value]
) -> ir.Value:
    """Stores a word in each list in shared memory and moves `offset` on, all without a branch."""
    stores = "".join(
        f"@$1 st.shared.b32 [${3 + i}], ${3 + len(words) + i}; " for i in range(len(words))
    )
    addresses = [_add(start, offset) for start in starts]
    return llvm.inline_asm(
        _int(32),
        [condition, offset, *addresses, *(arith.bitcast(_int(32), word) for word in words)],
        f"{stores}@$1 add.s32 $0, $0, 4;",
        ",".join(["=r", "b", "0", *["r"] * (2 * len(words)), "~{memory}"]),
        has_side_effects=True,
    )


def _load_unaligned(address: ir.Value, last: ir.Value, like: ir.Value) -> ir.Value:
    """16 bytes, cut out of the two aligned runs that hold them. No run past `last`'s is touched."""
    kind, first = (
        ir.VectorType.get((4,), _int(32)),
        arith.andi(address, _like(address, -LOAD_BYTES)),
    )
    runs = [
        _load_if(arith.cmpi(arith.CmpIPredicate.ule, at, last), at, utils.c(0, kind))
        for at in (first, _add(first, LOAD_BYTES))
    ]
    words = [_element(run, i) for run in runs for i in range(4)]
    offset = arith.trunci(_int(32), address)
    for skip in (2, 1):
        bit = arith.andi(offset, _like(offset, 4 * skip))
        is_set = arith.cmpi(arith.CmpIPredicate.ne, bit, _like(bit, 0))
        words = [arith.select(is_set, b, a) for a, b in zip(words, words[skip:], strict=False)]
    shift = _mul(arith.andi(offset, _like(offset, 2)), 8)
    words = [llvm.intr_fshr(words[i + 1], words[i], shift) for i in range(4)]
    return vector.bitcast(like.type, vector.from_elements(kind, words))


def _prefix_sum(count: ir.Value, warp_counts: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The sum of `count` over earlier threads, and over all of them."""
    thread = utils.thread_idx()
    lane, warp = (
        arith.remui(thread, _like(thread, _WARP)),
        arith.divui(thread, _like(thread, _WARP)),
    )
    zero, running = _like(count, 0), count
    for distance in (_like(count, 1 << step) for step in range(5)):
        other = nvvm.shfl_sync(_like(count, -1), running, distance, zero, nvvm.ShflKind.up)
        exists = arith.cmpi(arith.CmpIPredicate.uge, lane, distance)
        running = _add(running, arith.select(exists, other, zero))
    with utils.when(arith.cmpi(arith.CmpIPredicate.eq, lane, _like(lane, _WARP - 1))):
        memref.store(running, warp_counts, [_as_index(warp)])
    gpu.barrier()
    before, total = arith.subi(running, count), zero
    for other_warp in (_like(warp, i) for i in range(*warp_counts.type.shape)):
        theirs = memref.load(warp_counts, [_as_index(other_warp)])
        is_earlier = arith.cmpi(arith.CmpIPredicate.ult, other_warp, warp)
        before, total = _add(before, arith.select(is_earlier, theirs, zero)), _add(total, theirs)
    return before, total


def _int(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _like(value: ir.Value, constant: int) -> ir.Value:
    return utils.c(constant, value.type)


def _add(left: ir.Value, right: ir.Value | int) -> ir.Value:
    right = _like(left, right) if isinstance(right, int) else right
    return (arith.addi if isinstance(left.type, ir.IntegerType) else arith.addf)(left, right)


def _mul(left: ir.Value, right: int) -> ir.Value:
    return arith.muli(left, _like(left, right))


def _sum(terms: list[ir.Value]) -> ir.Value:
    half = len(terms) // 2
    return _add(_sum(terms[:half]), _sum(terms[half:])) if half else terms[0]


def _as_index(value: ir.Value) -> ir.Value:
    return arith.index_cast(ir.IndexType.get(), value)


def _element(run: ir.Value, position: int) -> ir.Value:
    return vector.extract(run, [], ir.DenseI64ArrayAttr.get([position]))


def elements(array: Any) -> list[ir.Value]:
    """What this thread holds of an array inside `inline_mgpu`."""
    return [_element(run, i) for run in array.registers.flat for i in range(run.type.shape[0])]


def _objects(values: list[ir.Value]) -> np.ndarray:
    return np.fromiter(values, dtype=object, count=len(values))


def _from_runs(like: Any, runs: list[ir.Value], is_signed: bool | None) -> Any:
    registers = _objects(runs).reshape(like.registers.shape)
    return mgpu.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=is_signed)
