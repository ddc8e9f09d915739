"""Matrix products on operands that its threads hold in registers.

Each array gives every thread of a warpgroup four words, and a word can be a pair of bfloat16.
Four neighbouring threads form a quad, and a warp has eight quads. Interpret mode uses plain JAX.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, BFloat16, Float32, Int32, Shaped

from pallas_kernels.mosaic import mlir
from pallas_kernels.mosaic.primitives import INPUT, THREADS, Ref, is_interpreted, strided
from pallas_kernels.mosaic.row import iota
from pallas_kernels.mosaic.tensor_cores import MATRIX

SIZE = 4 * THREADS
LAYOUT = strided(SIZE, 4)
Words: TypeAlias = Int32[Array, " size"]


def quads() -> Words:
    """Which quad of its warp each thread is in."""
    return (iota(SIZE, LAYOUT) >> 4) & 7


def threads_in_quads() -> Words:
    """Which thread of its quad each one is."""
    return (iota(SIZE, LAYOUT) >> 2) & 3


def load_words(ref: Ref, rows: Words, runs: Words, is_read_once: bool = False) -> Words:
    """Each thread's own run of 16 bytes from a matrix of any dtype in global memory."""
    per_word = 32 // jax.dtypes.itemsize_bits(ref.dtype)
    if is_interpreted():
        words = lax.bitcast_convert_type(ref[...].reshape(ref.shape[0], -1, per_word), jnp.int32)
        return words[rows, 4 * runs + jnp.arange(SIZE, dtype=jnp.int32) % 4]

    @plgpu.inline_mgpu(arg_types=(INPUT, LAYOUT, LAYOUT), return_type=_returns(jnp.int32))
    def emit(_: Any, ref: ir.Value, rows: Any, runs: Any) -> Any:
        hint = ".L1::no_allocate.L2::256B" if is_read_once else ""
        address = _address(ref, rows, runs, mlir.LOAD_BYTES)
        ptx = f"ld.global.nc{hint}.v4.b32 {{$0, $1, $2, $3}}, [$4];"
        return _as_array(rows, _pure(ptx, [address], "=r,=r,=r,=r,l", [mlir.integer(32)] * 4))

    return emit(ref, rows, runs)


def load_entries(ref: Ref, rows: Words, columns: Words) -> Shaped[Array, " size"]:
    """`ref[rows, columns]` from global memory, where each thread names one entry four times."""
    if is_interpreted():
        return ref[...][rows, columns]
    size, is_signed = ref.dtype.itemsize, jnp.issubdtype(ref.dtype, jnp.integer) or None

    @plgpu.inline_mgpu(arg_types=(INPUT, LAYOUT, LAYOUT), return_type=_returns(ref.dtype))
    def emit(_: Any, ref: ir.Value, rows: Any, columns: Any) -> Any:
        pointer = llvm.inttoptr(llvm.PointerType.get(1), _address(ref, rows, columns, size))
        entry = llvm.load(ref.type.element_type, pointer, invariant=True)
        run = vector.broadcast(ir.VectorType.get((4,), entry.type), entry)
        return mlir.from_runs(rows, [run], is_signed)

    return emit(ref, rows, columns)


def multiply_add(a: Words, b: Words, c: Words) -> Words:
    """`a * b + c` on pairs of bfloat16, rounded once."""
    if is_interpreted():
        result = (_unpacked(a) * _unpacked(b) + _unpacked(c)).astype(jnp.bfloat16)
        return lax.bitcast_convert_type(result, jnp.int32)

    @plgpu.inline_mgpu(arg_types=(LAYOUT,) * 3, return_type=_returns(jnp.int32))
    def emit(_: Any, *arrays: Any) -> Any:
        ptx, kinds = "fma.rn.bf16x2 $0, $1, $2, $3;", [mlir.integer(32)]
        operands = zip(*map(mlir.elements, arrays), strict=True)
        return _as_array(arrays[0], [_pure(ptx, x, "=r,r,r,r", kinds)[0] for x in operands])

    return emit(*(plgpu.layout_cast(each, LAYOUT) for each in (a, b, c)))


def add_product(
    sums: Float32[Array, " size"], upper: list[Words], lower: list[Words], x: list[Words]
) -> Float32[Array, " size"]:
    """Adds each warp's product of 16 rows and 8 tokens.

    Quad `q` holds row `q` in `upper`, row `q + 8` in `lower`, and token `q` in `x`. Each of its
    threads has the same share of the inputs of all three. `x` has them in order. Of a row's `n`
    arrays, array `j` has every `n`th input from `j` on, which is how packed weights come apart.
    Thread `t` of quad `q` gets the sums for tokens `2t` and `2t + 1`, of rows `q` and `q + 8`.
    """
    count = len(x)
    if is_interpreted():
        rows = jnp.stack([jnp.stack([*map(_unpacked, each)], -1) for each in (upper, lower)])
        tokens = jnp.stack([_unpacked(each).reshape(THREADS, 8) for each in x], 1)
        rows, tokens = rows.reshape(2, 4, 8, -1), tokens.reshape(4, 4, 2, -1)
        return sums + jnp.einsum("hwqi,wtei->wqthe", rows, tokens).ravel()

    lists = [LAYOUT] * count

    @plgpu.inline_mgpu(arg_types=(LAYOUT, lists, lists, lists), return_type=_returns(jnp.float32))
    def emit(_: Any, sums: Any, upper: Any, lower: Any, x: Any) -> Any:
        totals, words = mlir.elements(sums), [w for each in x for w in mlir.elements(each)]

        def inputs(word: int, piece: int) -> ir.Value:
            first = word * count + piece // 2
            ptx = f"prmt.b32 $0, $1, $2, {0x7632 if piece % 2 else 0x5410};"
            return _pure(ptx, [words[first], words[first + count // 2]], "=r,r,r", [words[0].type])[
                0
            ]

        ptx = (
            "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        )
        for word in range(4):
            for pieces in ((first, first + 1) for first in range(0, count, 2)):
                operands = [mlir.elements(half[j])[word] for j in pieces for half in (upper, lower)]
                operands += [*(inputs(word, j) for j in pieces), *totals]
                registers = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
                totals = _pure(ptx, operands, registers, [each.type for each in totals])
        return _as_array(sums, totals)

    return emit(sums, upper, lower, x)


def from_thread_of_quad(words: Words, thread: int) -> Words:
    """What that thread of each quad holds, where each holds one word four times."""
    if is_interpreted():
        return words.reshape(-1, 4, 4)[:, thread].repeat(4, axis=0).ravel()

    @plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=_returns(jnp.int32))
    def emit(_: Any, words: Any) -> Any:
        [word, *_rest] = mlir.elements(words)
        ptx = f"shfl.sync.idx.b32 $0, $1, {thread}, 0x1C1F, -1;"  # Among each 4 lanes.
        return _as_array(words, _pure(ptx, [word], "=r,r", [word.type]) * 4)

    return emit(plgpu.layout_cast(words, LAYOUT))


def as_matrix(upper: list[list[Words]], lower: list[list[Words]]) -> BFloat16[Array, "64 inputs"]:
    """Several runs of the rows that `add_product` takes, as a warpgroup's operand.

    No value leaves its thread, and so the inputs are in the order of `in_order_of_matrix`.
    """
    runs, count = len(upper), len(upper[0])
    if is_interpreted():
        pairs = lax.bitcast_convert_type(jnp.array([upper, lower]), jnp.bfloat16)
        pairs = pairs.reshape(2, runs, count, 4, 8, 4, 4, 2)
        return jnp.einsum("hrjwqtie->whqrijte", pairs).reshape(64, -1)

    lists, shape = [[LAYOUT] * count] * runs, (64, 32 * runs * count)

    @plgpu.inline_mgpu(
        arg_types=(lists, lists), return_type=plgpu.ShapeDtypeStruct(shape, jnp.bfloat16, MATRIX)
    )
    def emit(_: Any, *halves: Any) -> Any:
        kind, layout = ir.VectorType.get((2,), ir.BF16Type.get()), MATRIX.to_mgpu()
        pairs = [
            llvm.bitcast(kind, mlir.elements(half[run][j])[word])
            for run, word, j in np.ndindex(runs, 4, count)
            for half in halves
        ]
        registers = mlir.objects(pairs).reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return emit(upper, lower)


def in_order_of_matrix(x: BFloat16[Array, "tokens in"], count: int) -> BFloat16[Array, "tokens in"]:
    """The inputs in the order of `as_matrix`, where a run is so many arrays."""
    return jnp.einsum("nrtiej->nrijte", x.reshape(len(x), -1, 4, 4, 2, count)).reshape(x.shape)


def _unpacked(words: Words) -> Float32[Array, "size 2"]:
    return lax.bitcast_convert_type(words, jnp.bfloat16).astype(jnp.float32)


def _returns(dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((SIZE,), dtype, LAYOUT)


def _address(ref: ir.Value, rows: Any, columns: Any, size: int) -> ir.Value:
    """That of each thread's first entry, where columns are so many bytes wide."""
    row, column = (arith.extui(mlir.integer(64), mlir.elements(x)[0]) for x in (rows, columns))
    width = ref.type.shape[1] * utils.bitwidth(ref.type.element_type) // 8
    start = llvm.ptrtoint(mlir.integer(64), utils.memref_ptr(ref))
    return mlir.add(start, mlir.add(mlir.mul(row, width), mlir.mul(column, size)))


def _pure(ptx: str, operands: Any, registers: str, results: list[ir.Type]) -> list[ir.Value]:
    """Runs PTX that the compiler is free to move, or to share among its uses."""
    if len(results) == 1:
        return [llvm.inline_asm(results[0], operands, ptx, registers)]
    found = llvm.inline_asm(llvm.StructType.get_literal(results), operands, ptx, registers)
    return [llvm.extractvalue(kind, found, [i]) for i, kind in enumerate(results)]


def _as_array(like: Any, values: list[ir.Value]) -> Any:
    run = vector.from_elements(ir.VectorType.get((4,), values[0].type), values)
    return mlir.from_runs(like, [run], isinstance(values[0].type, ir.IntegerType) or None)
