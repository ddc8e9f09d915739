"""Stage 1: one read gives each block of 128 scores its maximum and its sum of weights."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Int32

from pallas_kernels.contract import Rows, shares_summary
from pallas_kernels.limits import TILE_BLOCKS
from pallas_kernels.mosaic import warpgroups
from pallas_kernels.mosaic.launch import launch, rule_of, source_of, split_index
from pallas_kernels.mosaic.mlir import LOAD_BYTES
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.primitives import THREADS, Layout, Ref, is_interpreted
from pallas_kernels.mosaic.reading import raw_reader, reader


class Summary(NamedTuple):
    """Each block's largest score, and its sum of weights where that score weighs 1."""

    top: Any
    total: Any


def count_blocks(batch: Rows) -> int:
    """A row's blocks, with masked ones added so that every thread of stage 2 holds as many."""
    threads = THREADS * max_warpgroups(batch)
    return pl.cdiv(batch.vocab, batch.constants.BLOCK * threads) * threads


def max_warpgroups(batch: Rows) -> int:
    """The most warpgroups that share a row."""
    if is_interpreted():
        return 1
    needed = pl.cdiv(batch.vocab, batch.constants.BLOCK * THREADS)
    return min(pl.next_power_of_2(needed), warpgroups.MAX_PER_ROW)


def summarise(batch: Rows) -> Summary:
    """The summary of every row, as `[rows, blocks]` arrays.

    The filters are left out, so that XLA runs one summary for all reductions of the same scores.
    """
    settings = {name: value for name, value in batch.settings.items() if name == "temperature"}
    return _summarise(dataclasses.replace(batch, settings=settings, joint=False))  # type: ignore[type-var]


@jax.jit
def _summarise(batch: Rows) -> Summary:
    shared = shares_summary(batch)

    def summary(batch: Rows, row: Int32[Array, ""], tile: Int32[Array, ""]) -> tuple[Array, ...]:
        rule = rule_of(batch, jnp.int32(0) if shared else row)
        source = row if shared else source_of(batch, row)[0]
        layout = tile_layout(batch.scores.dtype)
        read = reader(batch, rule, source, is_first=True)
        scores = read(tile_tokens(batch, tile), layout)
        top = scores.max(axis=1)
        wide = lax.broadcast_in_dim(top, scores.shape, (0,))
        wide = plgpu.layout_cast(wide, layout)
        return top, rule.weight(scores, wide).sum(axis=1)

    rows = batch.scores.shape[0] if shared else batch.count
    top, total = _stream(summary, batch, rows, count_blocks(batch), results=2)
    return Summary(top, total)


def block_maxima(batch: Rows) -> Float32[Array, "rows blocks"]:
    """Each block's largest score in the total order."""
    scores = batch.scores
    order = Order(scores.dtype, total=True)

    def maxima(ref: Ref, row: Int32[Array, ""], tile: Int32[Array, ""]) -> tuple[Array, ...]:
        read = raw_reader(ref, row, batch.vocab)
        ordinals = order.ordinal(read(tile_tokens(batch, tile), tile_layout(ref.dtype)))
        return (order.from_ordinal(ordinals.max(axis=1)),)

    return _stream(maxima, scores, len(scores), count_blocks(batch), results=1)[0]


def tile_layout(dtype: Any) -> Layout:
    """Each block sits in four neighbouring lanes, which take turns to load 16 bytes of it."""
    run = LOAD_BYTES // np.dtype(dtype).itemsize
    tiling = plgpu.Tiling(((32, 4 * run), (8, 4 * run), (run,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def tile_tokens(batch: Rows, tile: Int32[Array, ""]) -> Int32[Array, "blocks size"]:
    """The tokens of one tile of a row."""
    size = batch.constants.BLOCK
    shape, layout = (TILE_BLOCKS, size), tile_layout(batch.scores.dtype)
    block, lane = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=layout) for i in (0, 1))
    return (tile * TILE_BLOCKS + block) * size + lane


def _stream(
    reduce: Callable[..., tuple[Array, ...]], operand: Any, rows: int, blocks: int, results: int
) -> tuple[Float32[Array, "rows blocks"], ...]:
    """Runs `reduce(operand, row, tile)` on every tile of every row."""
    tiles = blocks // TILE_BLOCKS

    def body(program: Int32[Array, ""], operand: Any, *outputs: Ref) -> None:
        row, tile = split_index(program, tiles)
        for ref, values in zip(outputs, reduce(operand, row, tile), strict=True):
            ref[row, pl.ds(tile * TILE_BLOCKS, TILE_BLOCKS)] = values

    body.__name__ = reduce.__name__
    output = jax.ShapeDtypeStruct((rows, blocks), jnp.float32)
    return launch(body, rows * tiles, (operand,), (output,) * results)
