"""A few tokens times a matrix of 8 or 4 bits, which is read once and widened in registers.

Each warp works alone. It loads its rows straight into registers, widens two weights at a time with
a few operations on their bits, and hands them to the tensor cores. To fill the GPU, a row's inputs
are split among several warps, and the caller adds up their sums.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16, Float, Float32, Int8, Int32, Shaped

from pallas_kernels.mosaic import fragments
from pallas_kernels.mosaic.fragments import LAYOUT, SIZE, Words
from pallas_kernels.mosaic.launch import launch, split_index
from pallas_kernels.mosaic.primitives import Ref, scatter
from pallas_kernels.mosaic.row import filled, iota, to_bits

__all__ = ["fits", "multiply"]

_MOST_TOKENS, _MOST_SPLITS = 64, 16
_RUN_BITS = 128  # What a thread loads at once. Four threads share a row.


class _Plan(NamedTuple):
    """A warp's tiles of 16 rows, a thread's runs of a row in each step, and the programs wanted."""

    tiles: int
    runs: int
    programs: int
    prefetch: bool = False


def _plan(tokens: int, bits: int) -> _Plan:
    return _Plan(2, 2, 256) if tokens > 16 else _Plan(1, 4, 512)


class _Operands(NamedTuple):
    x: Any
    values: Any
    scales: Any
    zeros: Any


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
    """`x @ ((values - zeros) * scales).T`, with those weights rounded to bfloat16."""
    (outputs, inputs), bits = values.shape, jax.dtypes.itemsize_bits(values.dtype)
    plan, runs = _plan(len(x), bits), inputs * bits // (4 * _RUN_BITS)
    plan = plan._replace(runs=math.gcd(plan.runs, runs))
    blocks = -(-outputs // (64 * plan.tiles))
    choices = [count for count in range(1, _MOST_SPLITS + 1) if not runs // plan.runs % count]
    splits = next((count for count in choices if blocks * count >= plan.programs), choices[-1])

    def narrow_product(program: Int32[Array, ""], given: _Operands, out: Ref) -> None:
        _program(*split_index(program, splits), given, out, plan)

    output = jax.ShapeDtypeStruct((splits, len(x), blocks * 64 * plan.tiles), jnp.float32)
    operands = (_Operands(x, values, scales, zeros),)
    [parts] = launch(narrow_product, blocks * splits, operands, (output,))
    # Unlike a reduction, a few additions fuse into whatever reads the result.
    return functools.reduce(jnp.add, list(parts))[:, :outputs]


def _program(block: Array, split: Array, given: _Operands, out: Ref, plan: _Plan) -> None:
    (outputs, inputs), tokens = given.values.shape, given.x.shape[0]
    run = _RUN_BITS // jax.dtypes.itemsize_bits(given.values.dtype)
    steps = inputs // (4 * run * plan.runs * out.shape[0])
    index = iota(SIZE, LAYOUT)
    warp, quad, thread = index >> 7, (index >> 4) & 7, (index >> 2) & 3
    height = 64 * plan.tiles
    first_row = warp * (16 * plan.tiles) + quad
    rows = [block * height + first_row + 8 * half for half in range(2 * plan.tiles)]
    # Rows and tokens past the end repeat the last, and their sums are dropped.
    rows = [jnp.minimum(row, outputs - 1) for row in rows]
    columns = [jnp.minimum(quad + first, tokens - 1) for first in range(0, tokens, 8)]

    def places_at(step: Any) -> list[Words]:
        return [((split * steps + step) * plan.runs + i) * 4 + thread for i in range(plan.runs)]

    def load(row: Words, place: Words) -> tuple[Any, ...]:
        groups = given.scales.shape[1]
        group = lax.div(place, jnp.int32(inputs // groups // run)) if groups > 1 else place * 0
        factors = (
            None if ref is None else fragments.load_entries(ref, row, group)
            for ref in (given.scales, given.zeros)
        )
        return fragments.load_words(given.values, row, place, is_read_once=True), *factors

    def fetch(step: Any) -> Any:
        return [[load(row, place) for row in rows] for place in places_at(step)]

    def add_step(step: Any, carry: Any) -> Any:
        sums, loaded = carry
        ahead = fetch(jnp.minimum(step + 1, steps - 1)) if plan.prefetch else None
        for place, packed in zip(places_at(step), loaded or fetch(step), strict=True):
            wide = [_widened(given.values.dtype, *each) for each in packed]
            for i, column in enumerate(columns):
                runs = (place * (run // 8) + part for part in range(run // 8))
                x = [fragments.load_words(given.x, column, each) for each in runs]
                sums[i] = [
                    fragments.add_product(total, wide[2 * tile], wide[2 * tile + 1], x)
                    for tile, total in enumerate(sums[i])
                ]
        return sums, ahead

    nothing = [[filled(0, SIZE, LAYOUT, jnp.float32)] * plan.tiles for _ in columns]
    sums, _ = lax.fori_loop(0, steps, add_step, (nothing, fetch(0) if plan.prefetch else None))
    for i, tile in np.ndindex(len(columns), plan.tiles):
        token, row = 8 * i + 2 * thread + (index & 1), first_row + 16 * tile + 4 * (index & 2)
        own = out.at[split, :, pl.ds(block * height, height)]
        scatter(own, (token, row), sums[i][tile], LAYOUT)


def _widened(dtype: Any, words: Words, scale: Array, zero: Array | None) -> list[Words]:
    """The weights of a run, as `fragments.add_product` takes them."""
    bits, one = jax.dtypes.itemsize_bits(dtype), _twice(1.0)
    offset = 0.0 if zero is None else zero.astype(jnp.int32).astype(jnp.float32)
    # A scale of more than bfloat16's precision is applied in two parts.
    high = (exact := scale.astype(jnp.float32)).astype(jnp.bfloat16).astype(jnp.float32)
    low = None if scale.dtype == jnp.bfloat16 else _twice(exact - high)
    high, less_offset = _twice(high), _twice(-offset - 136.0 * (bits == 4))

    def widen(words: Words) -> Words:
        if bits == 4:  # As the mantissa of 128, a value plus 8 reads as that value plus 136.
            values = fragments.multiply_add(words & 0x000F000F ^ 0x43084308, one, less_offset)
        elif dtype == jnp.int8:  # The sign bit counts as -128.
            values, signs = (words & mask | 0x43004300 for mask in (0x007F007F, 0x00800080))
            values = fragments.multiply_add(signs, _twice(-1.0), values)
            values = values if zero is None else fragments.multiply_add(values, one, less_offset)
        else:  # Float8's fields go to bfloat16's, whose exponent has a bias that is larger by 120.
            moved = (words << 4) & 0x07F007F0 | (words << 8) & np.int32(-0x7FFF8000)
            values = fragments.multiply_add(moved, _twice(2.0**120), less_offset)
        rest = _twice(-0.0) if low is None else fragments.multiply_add(values, low, _twice(-0.0))
        return fragments.multiply_add(values, high, rest)

    return [widen(words >> shift) for shift in range(0, 16, bits)]


def _twice(value: Any) -> Words:
    """A float32, cut to bfloat16, in both halves of each word."""
    if isinstance(value, float):
        return filled(np.full(2, value, jnp.bfloat16).view(np.int32)[0], SIZE, LAYOUT)
    half = lax.shift_right_logical(to_bits(value), jnp.int32(16))
    return half | half << 16
