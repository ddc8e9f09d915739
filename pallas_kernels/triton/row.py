"""Stage 2's view of one row: its summary in registers, and ways to reread some of its blocks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pallas_kernels.triton import launch
from pallas_kernels.triton.order import level_of
from pallas_kernels.triton.reading import read, reader_of, source_of
from pallas_kernels.triton.rule import from_bits, lowest, masked, rule_of, weight
from pallas_kernels.triton.summary import TILE_BLOCKS

WARPS = 8
POOL, SWEEP_BLOCKS = tl.constexpr(launch.POOL), tl.constexpr(64)


def warps_for(spec: launch.Spec) -> int:
    """Top-p alone can reread a whole row, which more threads speed up."""
    return 2 * WARPS if spec.top_p and not spec.top_k else WARPS


class Row(NamedTuple):
    """One row in stage 2.

    Attributes:
      top: each block's largest score.
      total: each block's sum of weights, where that score weighs 1.
      masses: the same, where the peak weighs 1.
      listed: a list of blocks to reread.
      pool: the bits of some candidates' scores, and after `POOL` places their tokens.
    """

    reader: Any
    rule: Any
    top: Any
    total: Any
    masses: Any
    peak: Any
    mass: Any
    is_valid: Any
    listed: Any
    pool: Any


@triton.jit
def open_row(batch: tl.tuple, summary: tl.tensor, scratch: tl.tensor, spec: tl.constexpr) -> Row:
    """Loads the settings and the summary of this program's row."""
    index, blocks = tl.program_id(0), tl.arange(0, spec.blocks)
    source, exists = source_of(batch, index, spec)
    rule, written = rule_of(batch, index, spec), blocks < spec.tiles * TILE_BLOCKS
    first = summary + (source if spec.shares_summary else index).to(tl.int64) * (2 * spec.blocks)
    top = tl.where(
        written, tl.load(first + blocks, written), from_bits(-1) if spec.total else masked(spec)
    )
    total = top if spec.total else tl.load(first + spec.blocks + blocks, written, 0.0)
    peak = tl.max(top)
    masses = weight(rule, top, peak, spec) * total
    mass = tl.sum(masses)
    is_valid = exists & rule.is_valid & (peak >= lowest(spec)) & (mass > 0)  # NaN reaches the mass.
    listed = scratch + index.to(tl.int64) * (spec.blocks + 2 * POOL)
    reader = reader_of(batch, source, spec)
    return Row(reader, rule, top, total, masses, peak, mass, is_valid, listed, listed + spec.blocks)


@triton.jit
def read_block(row: Row, block: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The scores and tokens of one block."""
    tokens = block * spec.block_size + tl.arange(0, spec.block_size)
    return read(row.reader, tokens, spec), tokens


@triton.jit
def best_token(row: Row, spec: tl.constexpr) -> tl.tensor:
    """The lowest token among the maxima."""
    block = tl.argmax(row.top, 0)
    return block * spec.block_size + tl.argmax(read_block(row, block, spec)[0], 0)


@triton.jit
def list_blocks(row: Row, level: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Lists the blocks that reach a level, in order, and returns how many they are."""
    chosen = (level_of(row.top, spec) >= level).to(tl.int32)
    places, count = tl.cumsum(chosen, 0) - 1, tl.sum(chosen)
    tl.store(row.listed + places, tl.arange(0, spec.blocks), chosen == 1)
    tl.debug_barrier()
    return count


@triton.jit
def read_listed(
    row: Row, start: tl.tensor, count: tl.tensor, size: tl.constexpr, spec: tl.constexpr
) -> tl.tuple:
    """The scores and tokens of `size` listed blocks. Spare places hold padding."""
    places = start + tl.arange(0, size)
    blocks = tl.load(row.listed + places, places < count, spec.blocks)
    tokens = blocks[:, None] * spec.block_size + tl.arange(0, spec.block_size)[None, :]
    return read(row.reader, tokens, spec), tokens


@triton.jit
def zeros(dtype: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """As many as a sweep reads at once."""
    size: tl.constexpr = spec.block_size  # Triton 3.6 takes no plain integer in a shape.
    return tl.zeros((SWEEP_BLOCKS, size), dtype)


@triton.jit
def count_and_mass(row: Row, count: tl.tensor, level: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """How many tokens of the listed blocks reach a level, and their mass."""
    counts, masses = zeros(tl.int32, spec), zeros(tl.float32, spec)
    start = count * 0
    while start < count:
        scores, _ = read_listed(row, start, count, SWEEP_BLOCKS, spec)
        reaches = level_of(scores, spec) >= level
        counts += reaches.to(tl.int32)
        if not spec.total:
            masses += tl.where(reaches, weight(row.rule, scores, row.peak, spec), 0.0)
        start += SWEEP_BLOCKS
    return tl.sum(counts), tl.sum(masses)


@triton.jit
def mass_above(row: Row, score: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The mass above `score`, which is below the peak, in fewer instructions."""
    count, start = list_blocks(row, level_of(score, spec) + 1, spec), tl.zeros((), tl.int32)
    masses = zeros(tl.float32, spec)
    while start < count:
        scores, _ = read_listed(row, start, count, SWEEP_BLOCKS, spec)
        masses += tl.where(scores > score, weight(row.rule, scores, row.peak, spec), 0.0)
        start += SWEEP_BLOCKS
    return tl.sum(masses)


@triton.jit
def collect(
    row: Row, count: tl.tensor, low: tl.tensor, last: tl.tensor, size: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Appends the listed blocks' tokens from `low` to `last`, in order, to a pool of `size`.

    A new size above `POOL` means that it overflowed.
    """
    # With the more warps of top-p alone, Triton moves the stores' addresses through shared memory.
    # Those of a whole sweep would take all 64 KiB of a T4's.
    at_once: tl.constexpr = SWEEP_BLOCKS // (2 if spec.top_p != 0 and spec.top_k == 0 else 1)
    start = count * 0
    while start < count:
        scores, tokens = read_listed(row, start, count, at_once, spec)
        levels = level_of(scores, spec)
        chosen = ((levels >= low) & (levels <= last) & (tokens < spec.vocab)).to(tl.int32)
        each = tl.sum(chosen, 1)
        places = (size + tl.cumsum(each, 0) - each)[:, None] + tl.cumsum(chosen, 1) - 1
        fits = (chosen == 1) & (places < POOL)
        tl.store(row.pool + places, scores.to(tl.int32, bitcast=True), fits)
        tl.store(row.pool + POOL + places, tokens, fits)
        size += tl.sum(each)
        start += at_once
    tl.debug_barrier()
    return size


@triton.jit
def read_pool(row: Row, places: tl.tensor, size: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Scores and tokens from a pool of `size`. Spare places hold padding."""
    used = places < size
    scores = tl.load(row.pool + places, used).to(tl.float32, bitcast=True)
    scores = tl.where(used, scores, from_bits(-1) if spec.total else masked(spec))
    return scores, tl.load(row.pool + POOL + places, used, spec.vocab)
