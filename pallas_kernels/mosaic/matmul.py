"""A few tokens times a matrix of 8 or 4 bits, which is read once and widened in registers.

Each warp works alone. It loads its rows straight into registers, widens two weights at a time with
a few operations on their bits, and hands them to the tensor cores. To fill the GPU, a row's inputs
are split among several warps, and the caller adds up their sums.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float, Float32, Int8, Int32, Shaped

from pallas_kernels.mosaic import fragments
from pallas_kernels.mosaic.fragments import LAYOUT, SIZE, Words, multiply_add
from pallas_kernels.mosaic.launch import launch, split_index
from pallas_kernels.mosaic.primitives import Ref, scatter
from pallas_kernels.mosaic.row import filled, iota, to_bits
from pallas_kernels.mosaic.tensor_cores import MATRIX, add_product, matrix_buffer

__all__ = ["fits", "multiply"]

_MOST_TOKENS, _MOST_SPLITS, _STAGES = 64, 16, 2
_RUN_BITS = 128  # What a thread loads at once. Four threads share a row.


class _Plan(NamedTuple):
    """A warp's tiles of 16 rows, a thread's runs of a row in each step, and the programs wanted."""

    tiles: int
    runs: int
    programs: int
    prefetch: bool = False
    shared: bool = False


def _plan(tokens: int, bits: int) -> _Plan:
    return _Plan(2, 2, 256, True, True) if tokens > 16 else _Plan(1, 4, 512)


class _Operands(NamedTuple):
    x: Any
    values: Any
    scales: Any
    zeros: Any


class _Factors(NamedTuple):
    """What is added to a group's values, and its scale in one or two parts, as pairs."""

    offset: Words
    high: Words | None
    low: Words | None


def fits(tokens: int, inputs: int, groups: int, bits: int) -> bool:
    """Whether `multiply` takes these sizes."""
    run = _RUN_BITS // bits
    return 0 < tokens <= _MOST_TOKENS and not (inputs % (4 * run) or inputs // groups % run)


def multiply(
    x: BFloat16[Array, "tokens in"],
    values: Shaped[Array, "out in"],
    scales: Float[Array, "out groups"],
    zeros: Int8[Array, "out groups"] | None,
) -> Float32[Array, "tokens out"]:
    """`x @ ((values - zeros) * scales).T`. Weights in groups are rounded to bfloat16."""
    (outputs, inputs), bits = values.shape, jax.dtypes.itemsize_bits(values.dtype)
    tokens, runs = len(x), inputs * bits // (4 * _RUN_BITS)
    plan, scratch = _plan(tokens, bits), ()
    plan = plan._replace(runs=math.gcd(plan.runs, runs))
    blocks = -(-outputs // (64 * plan.tiles))
    choices = [count for count in range(1, _MOST_SPLITS + 1) if not runs // plan.runs % count]
    splits = next((count for count in choices if blocks * count >= plan.programs), choices[-1])
    if plan.shared:
        x = jnp.pad(fragments.in_order_of_matrix(x, 16 // bits), ((0, -tokens % 8), (0, 0)))
        buffer = matrix_buffer((_STAGES, len(x), inputs // runs * plan.runs), x.dtype)
        scratch = buffer, plgpu.Barrier(num_barriers=_STAGES)

    def narrow_product(program: Int32[Array, ""], given: _Operands, *refs: Ref) -> None:
        _program(*split_index(program, splits), given, plan, *refs)

    output = jax.ShapeDtypeStruct((splits, tokens, blocks * 64 * plan.tiles), jnp.float32)
    has_groups = scales.shape[1] > 1
    operands = (_Operands(x, values, scales if has_groups else None, zeros),)
    [parts] = launch(narrow_product, blocks * splits, operands, (output,), scratch)
    # Unlike a reduction, a few additions fuse into whatever reads the result.
    sums = functools.reduce(jnp.add, list(parts))[:, :outputs]
    return sums if has_groups else sums * scales.T.astype(jnp.float32)


def _program(
    block: Array, split: Array, given: _Operands, plan: _Plan, out: Ref, *scratch: Ref
) -> None:
    (outputs, inputs), tokens, dtype = given.values.shape, given.x.shape[0], given.values.dtype
    run, height = _RUN_BITS // jax.dtypes.itemsize_bits(dtype), 64 * plan.tiles
    width = 4 * run * plan.runs
    steps, groups = (
        inputs // (width * out.shape[0]),
        1 if given.scales is None else given.scales.shape[1],
    )
    index = iota(SIZE, LAYOUT)
    warp, quad, thread = index >> 7, (index >> 4) & 7, (index >> 2) & 3
    own_rows = [
        64 * tile + 16 * warp + quad + half for tile in range(plan.tiles) for half in (0, 8)
    ]
    # Rows and tokens past the end repeat the last, and their sums are dropped.
    rows = [jnp.minimum(block * height + row, outputs - 1) for row in own_rows]
    columns = [jnp.minimum(quad + first, tokens - 1) for first in range(0, tokens, 8)]
    # If a quad's four runs always lie in one group, each thread fetches one group's factors for all.
    takes_turns = groups > 1 and plan.runs <= 4 and not inputs // groups % (4 * run)

    def place(step: Any, i: Any) -> Words:
        return ((split * steps + step) * plan.runs + i) * 4 + thread

    def fetch(step: Any) -> Any:
        places = [place(step, i) for i in range(plan.runs)]
        wanted = [place(step, jnp.minimum(thread, plan.runs - 1))] if takes_turns else places
        wanted = [lax.div(each, jnp.int32(inputs // groups // run)) for each in wanted]
        entries = (
            lambda row, group: [
                None if ref is None else fragments.load_entries(ref, row, group)
                for ref in given[2:]
            ]
        )
        return [
            (
                [fragments.load_words(given.values, row, each, True) for each in places],
                [entries(row, each) for each in wanted],
            )
            for row in rows
        ]

    def widened(words: list[Words], entries: list[Any]) -> list[list[Words]]:
        factors = [_factors(dtype, *each) for each in entries]
        if takes_turns:
            pick = lambda i: functools.partial(fragments.from_thread_of_quad, thread=i)  # noqa: E731
            factors = [jax.tree.map(pick(i), factors[0]) for i in range(plan.runs)]
        return [
            _widened(dtype, given.zeros is not None, *x) for x in zip(words, factors, strict=True)
        ]

    def copy_x(step: Any, stage: Any) -> None:
        source = given.x.at[:, pl.ds((split * steps + step) * width, width)]
        plgpu.copy_gmem_to_smem(source, scratch[0].at[stage], scratch[1].at[stage])

    def add_step(step: Any, carry: Any) -> Any:
        sums, loaded = carry
        ahead = fetch(jnp.minimum(step + 1, steps - 1)) if plan.prefetch else None
        loaded = loaded or fetch(step)
        if plan.shared:
            stage = lax.rem(step, jnp.int32(_STAGES))
            plgpu.barrier_wait(scratch[1].at[stage])
            for tile in range(plan.tiles):
                matrix = fragments.as_matrix(
                    *(widened(*x) for x in loaded[2 * tile : 2 * tile + 2])
                )
                sums[tile] = add_product(sums[tile], matrix, scratch[0].at[stage], transpose=True)
            plgpu.commit_smem()
            pl.when(step + _STAGES < steps)(lambda: copy_x(step + _STAGES, stage))
            return sums, ahead
        wide = [widened(*each) for each in loaded]
        for i, (c, column) in itertools.product(range(plan.runs), enumerate(columns)):
            runs = (place(step, i) * (run // 8) + part for part in range(run // 8))
            x = [fragments.load_words(given.x, column, each) for each in runs]
            sums[c] = [
                fragments.add_product(total, wide[2 * tile][i], wide[2 * tile + 1][i], x)
                for tile, total in enumerate(sums[c])
            ]
        return sums, ahead

    nothing: Any = [[filled(0, SIZE, LAYOUT, jnp.float32)] * plan.tiles for _ in columns]
    if plan.shared:
        nothing = [plgpu.layout_cast(jnp.zeros((64, tokens), jnp.float32), MATRIX)] * plan.tiles
        for stage in range(min(_STAGES, steps)):
            copy_x(stage, stage)
    sums, _ = lax.fori_loop(0, steps, add_step, (nothing, fetch(0) if plan.prefetch else None))
    own = out.at[split, :, pl.ds(block * height, height)]
    if plan.shared:
        row, token = (
            plgpu.broadcasted_iota(jnp.int32, (64, tokens), i, layout=MATRIX) for i in (0, 1)
        )
        for tile in range(plan.tiles):
            scatter(own, (token, 64 * tile + row), sums[tile], MATRIX)
        return
    for c, tile in np.ndindex(len(columns), plan.tiles):
        token, row = 8 * c + 2 * thread + (index & 1), own_rows[2 * tile] + 4 * (index & 2)
        scatter(own, (token, row), sums[c][tile], LAYOUT)


def _factors(dtype: Any, scale: Array | None, zero: Array | None) -> _Factors:
    offset = 0.0 if zero is None else zero.astype(jnp.int32).astype(jnp.float32)
    offset = _twice(-offset - 136.0 * (dtype == jnp.int4))
    if scale is None:
        return _Factors(offset, None, None)
    exact = scale.astype(jnp.float32)
    if scale.dtype == jnp.bfloat16:
        return _Factors(offset, _twice(exact), None)
    high = exact.astype(jnp.bfloat16).astype(jnp.float32)
    return _Factors(offset, _twice(high), _twice(exact - high))


def _widened(dtype: Any, has_zeros: bool, words: Words, factors: _Factors) -> list[Words]:
    """The weights of a run, as `fragments.add_product` takes them."""
    (offset, high, low), one, zero = factors, _twice(1.0), _twice(-0.0)

    def widen(words: Words) -> Words:
        if dtype == jnp.int4:  # As the mantissa of 128, a value plus 8 reads as that plus 136.
            values = multiply_add(words & 0x000F000F ^ 0x43084308, one, offset)
        elif dtype == jnp.int8:  # The sign bit counts as -128.
            values, signs = (words & mask | 0x43004300 for mask in (0x007F007F, 0x00800080))
            values = multiply_add(signs, _twice(-1.0), values)
            values = multiply_add(values, one, offset) if has_zeros else values
        else:  # Float8's fields go to bfloat16's, whose exponent has a bias that is larger by 120.
            moved = (words << 4) & 0x07F007F0 | (words << 8) & np.int32(-0x7FFF8000)
            values = multiply_add(moved, _twice(2.0**120), offset)
        if high is None:
            return values
        return multiply_add(values, high, zero if low is None else multiply_add(values, low, zero))

    return [widen(words >> shift) for shift in range(0, 16, jax.dtypes.itemsize_bits(dtype))]


def _twice(value: Any) -> Words:
    """A float32, cut to bfloat16, in both halves of each word."""
    if isinstance(value, float):
        return filled(np.full(2, value, jnp.bfloat16).view(np.int32)[0], SIZE, LAYOUT)
    half = lax.shift_right_logical(to_bits(value), jnp.int32(16))
    return half | half << 16
