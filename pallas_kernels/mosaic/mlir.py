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
    each = min(count, LOAD_BYTES // 4)
    instructions = "".join(
        f"@${count + 1} ld.global{f'.v{each}' if each > 1 else ''}.b{word} "
        f"{{{', '.join(f'${first + i}' for i in range(each))}}}, [${count}+{4 * first}];"
        for first in range(0, count, each)
    )
    outputs = ["=h" if word == 16 else "=r"] * count
    result = llvm.inline_asm(
        llvm.StructType.get_literal([integer(word)] * count) if count > 1 else integer(word),
        [address, condition, *(element(old, i) for i in range(count))],
        instructions,
        ",".join([*outputs, "l", "b", *map(str, range(count))]),
    )
    new = (
        [llvm.extractvalue(integer(word), result, [i]) for i in range(count)]
        if count > 1
        else [result]
    )
    return vector.bitcast(otherwise.type, vector.from_elements(old.type, new))


def combine_if(condition: ir.Value, operation: str, total: ir.Value, term: ir.Value) -> ir.Value:
    """`total` and `term` under a PTX operation, or else `total`. A select would cost one more."""
    register = "r" if isinstance(total.type, ir.IntegerType) else "f"
    return llvm.inline_asm(
        total.type,
        [condition, total, term],
        f"@$1 {operation} $0, $0, $3;",
        f"={register},b,0,{register}",
    )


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


def pack_flags(flags: list[ir.Value]) -> ir.Value:
    """Up to 32 flags as the bits of a word. A thread has only seven registers for flags."""
    parts = [utils.c(0, integer(32))] * 4  # So that a step need not wait for the one before.
    for place, flag in enumerate(flags):
        bit = constant_like(parts[0], int(np.uint32(1 << place).view(np.int32)))
        parts[place % 4] = combine_if(flag, "or.b32", parts[place % 4], bit)
    return add_all(parts)


def store_places(bits: ir.Value, address: ir.Value, first: ir.Value, run: int, gap: int) -> None:
    """For each set bit `i`, stores `first + i // run * gap + i % run` in shared memory."""
    ptx = f"""{{ .reg .b32 bits, at, i, bit, place; .reg .pred more;
        mov.b32 bits, $0; mov.b32 at, $1; setp.ne.b32 more, bits, 0; @!more bra DONE;
        NEXT: bfind.u32 i, bits; shl.b32 bit, 1, i; xor.b32 bits, bits, bit;
        shr.u32 place, i, {run.bit_length() - 1}; mad.lo.s32 place, place, {gap - run}, $2;
        add.s32 place, place, i; st.shared.b32 [at], place; add.s32 at, at, 4;
        setp.ne.b32 more, bits, 0; @more bra NEXT;
        DONE: }}"""
    execute(ptx, [bits, address, first])


def shared_address(ref: ir.Value) -> ir.Value:
    return llvm.ptrtoint(integer(32), utils.memref_ptr(ref))


def execute(ptx: str, operands: list[ir.Value]) -> None:
    """Runs PTX that has no result."""
    evaluate(ptx, operands, results=[])


def evaluate(ptx: str, operands: list[ir.Value], results: list[ir.Type]) -> list[ir.Value]:
    """Runs PTX on 32-bit values, in program order. It numbers the results before the operands."""

    def register(kind: ir.Type) -> str:
        return "r" if isinstance(kind, ir.IntegerType) else "f"

    kind: ir.Type = llvm.StructType.get_literal(results)
    if len(results) < 2:
        kind = results[0] if results else ir.Type.parse("!llvm.void")
    outputs, inputs = [f"={register(r)}" for r in results], [register(x.type) for x in operands]
    constraints = ",".join([*outputs, *inputs, "~{memory}"])
    found = llvm.inline_asm(kind, operands, ptx, constraints, has_side_effects=True)
    if len(results) < 2:
        return [found] * len(results)
    return [llvm.extractvalue(each, found, [i]) for i, each in enumerate(results)]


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
    # Each lane takes one warp's count.
    warps = constant_like(lane, *warp_counts.type.shape)
    theirs = memref.load(warp_counts, [as_index(arith.remui(lane, warps))])

    def sum_below(limit: ir.Value) -> ir.Value:
        term = arith.select(arith.cmpi(arith.CmpIPredicate.ult, lane, limit), theirs, zero)
        return evaluate("redux.sync.add.s32 $0, $1, -1;", [term], [term.type])[0]

    return add(arith.subi(running, count), sum_below(warp)), sum_below(warps)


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
