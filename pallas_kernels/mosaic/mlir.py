"""One thread's instructions, in MLIR and PTX, which the primitives are made of."""

from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref, nvvm, vector

LOAD_BYTES = 16
_WARP = 32


def address_of(ref: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
    row, column = (arith.extui(integer(64), index) for index in (row, column))
    offset = mul(add(mul(row, ref.type.shape[1]), column), utils.bytewidth(ref.type.element_type))
    return add(llvm.ptrtoint(integer(64), utils.memref_ptr(ref)), offset)


def load_if(condition: ir.Value, address: ir.Value, otherwise: ir.Value) -> ir.Value:
    """An aligned vector from global memory.

    The load itself is predicated. Given a select after each load, ptxas waits for each in turn.
    """
    bits = utils.bitwidth(otherwise.type)
    word, count = min(bits, 32), max(bits // 32, 1)
    old = vector.bitcast(ir.VectorType.get((count,), integer(word)), otherwise)
    registers = ", ".join(f"${i}" for i in range(count))
    instruction = (
        f"ld.global{f'.v{count}' if count > 1 else ''}.b{word} {{{registers}}}, [${count}];"
    )
    outputs = ["=h" if word == 16 else "=r"] * count
    result = llvm.inline_asm(
        llvm.StructType.get_literal([integer(word)] * count) if count > 1 else integer(word),
        [address, condition, *(element(old, i) for i in range(count))],
        f"@${count + 1} {instruction}",
        ",".join([*outputs, "l", "b", *map(str, range(count))]),
    )
    new = (
        [llvm.extractvalue(integer(word), result, [i]) for i in range(count)]
        if count > 1
        else [result]
    )
    return vector.bitcast(otherwise.type, vector.from_elements(old.type, new))


def store_if(
    condition: ir.Value, offset: ir.Value, starts: list[ir.Value], words: list[ir.Value]
) -> ir.Value:
    """Stores a word in each list in shared memory and moves `offset` on, all without a branch."""
    stores = "".join(
        f"@$1 st.shared.b32 [${3 + i}], ${3 + len(words) + i}; " for i in range(len(words))
    )
    addresses = [add(start, offset) for start in starts]
    return llvm.inline_asm(
        integer(32),
        [condition, offset, *addresses, *(arith.bitcast(integer(32), word) for word in words)],
        f"{stores}@$1 add.s32 $0, $0, 4;",
        ",".join(["=r", "b", "0", *["r"] * (2 * len(words)), "~{memory}"]),
        has_side_effects=True,
    )


def load_unaligned(address: ir.Value, last: ir.Value, like: ir.Value) -> ir.Value:
    """16 bytes, cut out of the two aligned runs that hold them. No run past `last`'s is touched."""
    kind, first = (
        ir.VectorType.get((4,), integer(32)),
        arith.andi(address, constant_like(address, -LOAD_BYTES)),
    )
    runs = [
        load_if(arith.cmpi(arith.CmpIPredicate.ule, at, last), at, utils.c(0, kind))
        for at in (first, add(first, LOAD_BYTES))
    ]
    words = [element(run, i) for run in runs for i in range(4)]
    offset = arith.trunci(integer(32), address)
    for skip in (2, 1):
        bit = arith.andi(offset, constant_like(offset, 4 * skip))
        is_set = arith.cmpi(arith.CmpIPredicate.ne, bit, constant_like(bit, 0))
        words = [arith.select(is_set, b, a) for a, b in zip(words, words[skip:], strict=False)]
    shift = mul(arith.andi(offset, constant_like(offset, 2)), 8)
    words = [llvm.intr_fshr(words[i + 1], words[i], shift) for i in range(4)]
    return vector.bitcast(like.type, vector.from_elements(kind, words))


def prefix_sum(count: ir.Value, warp_counts: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The sum of `count` over earlier threads, and over all of them."""
    thread = utils.thread_idx()
    lane, warp = (
        arith.remui(thread, constant_like(thread, _WARP)),
        arith.divui(thread, constant_like(thread, _WARP)),
    )
    zero, running = constant_like(count, 0), count
    for distance in (constant_like(count, 1 << step) for step in range(5)):
        other = nvvm.shfl_sync(constant_like(count, -1), running, distance, zero, nvvm.ShflKind.up)
        exists = arith.cmpi(arith.CmpIPredicate.uge, lane, distance)
        running = add(running, arith.select(exists, other, zero))
    with utils.when(arith.cmpi(arith.CmpIPredicate.eq, lane, constant_like(lane, _WARP - 1))):
        memref.store(running, warp_counts, [as_index(warp)])
    gpu.barrier()
    before, total = arith.subi(running, count), zero
    for other_warp in (constant_like(warp, i) for i in range(*warp_counts.type.shape)):
        theirs = memref.load(warp_counts, [as_index(other_warp)])
        is_earlier = arith.cmpi(arith.CmpIPredicate.ult, other_warp, warp)
        before, total = add(before, arith.select(is_earlier, theirs, zero)), add(total, theirs)
    return before, total


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def constant_like(value: ir.Value, constant: int) -> ir.Value:
    return utils.c(constant, value.type)


def add(left: ir.Value, right: ir.Value | int) -> ir.Value:
    right = constant_like(left, right) if isinstance(right, int) else right
    return (arith.addi if isinstance(left.type, ir.IntegerType) else arith.addf)(left, right)


def mul(left: ir.Value, right: int) -> ir.Value:
    return arith.muli(left, constant_like(left, right))


def add_all(terms: list[ir.Value]) -> ir.Value:
    half = len(terms) // 2
    return add(add_all(terms[:half]), add_all(terms[half:])) if half else terms[0]


def as_index(value: ir.Value) -> ir.Value:
    return arith.index_cast(ir.IndexType.get(), value)


def element(run: ir.Value, position: int) -> ir.Value:
    return vector.extract(run, [], ir.DenseI64ArrayAttr.get([position]))


def elements(array: Any) -> list[ir.Value]:
    """What this thread holds of an array inside `inline_mgpu`."""
    return [element(run, i) for run in array.registers.flat for i in range(run.type.shape[0])]


def objects(values: list[ir.Value]) -> np.ndarray:
    return np.fromiter(values, dtype=object, count=len(values))


def from_runs(like: Any, runs: list[ir.Value], is_signed: bool | None) -> Any:
    registers = objects(runs).reshape(like.registers.shape)
    return mgpu.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=is_signed)
