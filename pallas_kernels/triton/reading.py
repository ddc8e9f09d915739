"""Reading some scores of a row, and editing them on the way."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pallas_kernels.triton.launch import (
    BAND_FLOOR,
    BIAS_RUNS,
    BIAS_TABLE,
    BITMASK,
    CENTER,
    COUNTS,
    FREQUENCY,
    PRESENCE,
    RADIUS,
    REPETITION,
    SCORES,
    SOURCE,
)
from pallas_kernels.triton.rule import INF, entry, from_bits, lowest, masked, nan


class Reader(NamedTuple):
    """Where one stored row and its edits lie, and its penalties and band."""

    scores: Any
    counts: Any
    bitmask: Any
    bias_runs: Any
    bias_table: Any
    repetition: Any
    presence: Any
    frequency: Any
    floor: Any
    center: Any
    radius: Any


@triton.jit
def source_of(batch: tl.tuple, row: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The row of the scores to read, which is always in range, and whether the index given was."""
    source = row
    if spec.source != 0:
        source = tl.load(batch[SOURCE] + row // spec.source)
    exists = (source >= 0) & (source < spec.stored)
    return tl.where(exists, source, 0), exists


@triton.jit
def reader_of(batch: tl.tuple, source: tl.tensor, spec: tl.constexpr) -> Reader:
    """For one stored row. Offsets are 64-bit."""
    repetition = entry(batch[REPETITION], source, spec.repetition, 1, tl.float32)
    presence = entry(batch[PRESENCE], source, spec.presence, 0, tl.float32)
    frequency = entry(batch[FREQUENCY], source, spec.frequency, 0, tl.float32)
    is_valid = (repetition > 0) & (repetition + tl.abs(presence) < INF)
    row = source.to(tl.int64)
    return Reader(
        scores=batch[SCORES] + row * spec.width,
        counts=batch[COUNTS] + row * spec.counts_width,
        bitmask=batch[BITMASK] + row * spec.bitmask_width,
        bias_runs=batch[BIAS_RUNS] + row * spec.bias_runs_width,
        bias_table=batch[BIAS_TABLE] + row * spec.bias_table_width,
        repetition=repetition,
        presence=presence,
        frequency=tl.where(is_valid, frequency, nan()),
        floor=entry(batch[BAND_FLOOR], source, spec.band_floor, -INF, tl.float32),
        center=entry(batch[CENTER], source, spec.center, 0, tl.float32),
        radius=entry(batch[RADIUS], source, spec.radius, INF, tl.float32),
    )


@triton.jit
def read(reader: Reader, tokens: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Scores in float32. Past the vocabulary they are masked, or the bottom of the total order."""
    inside = tokens < spec.vocab
    scores = _widen(tl.load(reader.scores + tokens, inside), spec)
    if spec.from_probs:
        scores = tl.where(scores >= lowest(spec), scores, tl.where(scores >= 0, 0.0, nan()))
    if spec.bias_table_width != 0:
        back = tl.load(reader.bias_runs + tokens // 32, inside, 0)
        places = spec.bias_table_width - back + tokens % 32
        scores += tl.load(reader.bias_table + places, back > 0, 0.0)
    if spec.counts_width != 0:
        counts = tl.load(reader.counts + tokens, tokens < spec.counts_width, 0).to(tl.float32)
        scaled = scores * tl.where(scores < 0, reader.repetition, 1 / reader.repetition)
        times = tl.maximum(counts - 1, 0.0)
        cost = times * reader.frequency + tl.minimum(times, 1.0) * reader.presence
        scores = tl.where(counts > 0, scaled, scores) - cost
    if spec.bitmask_width != 0:
        words = tl.load(reader.bitmask + tokens // 32, tokens < 32 * spec.bitmask_width, 0)
        inside &= ((words >> (tokens & 31)) & 1) == 1
    if spec.radius != 0:
        inside &= ~((scores < reader.floor) | (tl.abs(scores - reader.center) > reader.radius))
    return tl.where(inside, scores, from_bits(-1) if spec.total else masked(spec))


@triton.jit
def _widen(stored: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """To float32, keeping the sign of a NaN, which the hardware's conversion drops."""
    if stored.dtype == tl.bfloat16:
        wide = (stored.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.float16 and spec.total:
        sign = stored.to(tl.int16, bitcast=True).to(tl.int32) & -(2**31)
        rest = stored.to(tl.float32).to(tl.int32, bitcast=True) & (2**31 - 1)
        wide = (sign | rest).to(tl.float32, bitcast=True)
    else:
        wide = stored.to(tl.float32)
    return wide
