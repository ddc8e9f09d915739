"""Stage 1: one read gives each block of 128 scores its maximum and its sum of weights."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float32

from pallas_kernels import limits
from pallas_kernels.triton import launch
from pallas_kernels.triton.order import level_of, score_at
from pallas_kernels.triton.reading import read, reader_of, source_of
from pallas_kernels.triton.rule import rule_of, weight

TILE_BLOCKS = tl.constexpr(limits.TILE_BLOCKS)


def summarise(
    arrays: tuple[Array, ...], spec: launch.Spec, count: int
) -> Float32[Array, "rows 2 blocks"]:
    """Each block's largest score, and its sum of weights where that score weighs 1."""
    rows = spec.stored if spec.shares_summary else count
    output = jax.ShapeDtypeStruct((rows, 2, spec.blocks), jnp.float32)
    programs = rows * spec.tiles
    return launch.launch(jaxdecode_summary, programs, (arrays,), (output,), warps=4, spec=spec)[0]


@triton.jit
def tile_quarter(tile: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """A tile's blocks, and the first quarter of the tokens of each.

    Read a quarter at a time, a block sits in four lanes, and its reductions take few shuffles.
    """
    blocks = tile * TILE_BLOCKS + tl.arange(0, TILE_BLOCKS)
    return blocks, blocks[:, None] * spec.block_size + tl.arange(0, spec.block_size // 4)[None, :]


@triton.jit
def jaxdecode_summary(batch: tl.tuple, summary: tl.tensor, spec: tl.constexpr) -> None:
    """One tile of one row."""
    row = tl.program_id(0) // spec.tiles
    blocks, tokens = tile_quarter(tl.program_id(0) % spec.tiles, spec)
    if spec.shares_summary:
        rule, source = rule_of(batch, row * 0, spec), row
    else:
        rule, source = rule_of(batch, row, spec), source_of(batch, row, spec)[0]
    reader = reader_of(batch, source, spec)
    quarter: tl.constexpr = spec.block_size // 4
    a, b = read(reader, tokens, spec), read(reader, tokens + quarter, spec)
    c, d = read(reader, tokens + 2 * quarter, spec), read(reader, tokens + 3 * quarter, spec)
    out = summary + row.to(tl.int64) * (2 * spec.blocks) + blocks
    if spec.total:
        first = tl.maximum(level_of(a, spec), level_of(b, spec))
        second = tl.maximum(level_of(c, spec), level_of(d, spec))
        tl.store(out, score_at(tl.max(tl.maximum(first, second), 1), spec))
    else:
        top = tl.max(tl.maximum(tl.maximum(a, b), tl.maximum(c, d)), 1)
        wide = top[:, None]
        total = weight(rule, a, wide, spec) + weight(rule, b, wide, spec)
        total += weight(rule, c, wide, spec) + weight(rule, d, wide, spec)
        tl.store(out, top)
        tl.store(out + spec.blocks, tl.sum(total, 1))
