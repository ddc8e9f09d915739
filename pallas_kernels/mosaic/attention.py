"""Attention of a few queries over a long KV cache, as in Flash-Decoding (Dao et al., 2023).

A program takes up to 64 queries of one group, which is one tensor-core tile. It streams its share
of the filled blocks through shared memory, and keeps an online softmax. When there are too few
rows to fill the GPU, a row's blocks are split among several programs, and the caller merges them.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.mosaic.primitives import Ref
from pallas_kernels.mosaic.tensor_cores import (
    COLUMN,
    MATRIX,
    across,
    add_product,
    matrix_buffer,
    store,
    times_transpose,
)

__all__ = ["MOST_NEW_TOKENS", "Cached", "New", "attend"]

# By head size. Their keys and values stay in shared memory, of which a program has 227 KiB. With
# heads of 256, the other buffers take 192 KiB of that, and every 16 new tokens take 16 KiB.
MOST_NEW_TOKENS = {64: 128, 128: 128, 256: 16}
_TILE = 64  # Queries in a program, and keys in a block.
_STAGES = 2  # Blocks in flight. With more, fewer programs fit on a multiprocessor.
_PROGRAMS, _MOST_SPLITS = 264, 16  # Two programs for each multiprocessor of an H100.
_UNSEEN = -1e30  # Finite, so that seeing no key at all gives no NaN.


class Cached(NamedTuple):
    """A layer of the cache.

    Attributes:
      first_entries: under a window, each query sees only the entries from this one on. The cache is
        then a ring, so a row can be longer than its room.
      pages: where each row's blocks of 64 entries lie, if the cache is one row that all share.
    """

    keys: Float[Array, "rows layers groups entries size"]
    values: Float[Array, "rows layers groups entries size"]
    lengths: Int32[Array, " rows"]
    layer: Int32[Array, ""]
    first_entries: Int32[Array, "rows queries"] | None
    pages: Int32[Array, "rows blocks"] | None = None

    @property
    def blocks(self) -> int:
        """The most that a row can have."""
        return self.keys.shape[3] // _TILE if self.pages is None else self.pages.shape[1]


class New(NamedTuple):
    """The keys and values of the new tokens, which are not in the cache, and who sees which."""

    keys: Float[Array, "rows groups new size"]
    values: Float[Array, "rows groups new size"]
    visible: Bool[Array, "rows queries new"]


class _Inputs(NamedTuple):
    packed: Any  # Queries, new keys and new values in one array, so that one fusion writes them.
    shared: Cached | None
    cached: Cached
    first_blocks: Any
    visible: Any


class _Scratch(NamedTuple):
    queries: Any
    outputs: Any
    log_sums: Any
    keys: Any
    values: Any
    new_keys: Any
    new_values: Any
    packed_arrived: Any
    block_arrived: Any


class _Softmax(NamedTuple):
    """The online softmax, in base 2."""

    weighted: Float32[Array, "tile size"]
    maximum: Float32[Array, " tile"]
    total: Float32[Array, " tile"]


def attend(
    queries: Float[Array, "rows groups queries size"],
    cached: Cached,
    new: New | None,
    shared: Cached | None = None,
    *,
    scale: float,
    softcap: float | None,
    heads: int,
) -> tuple[Float[Array, "splits rows groups queries size"], Float32[Array, "splits ..."]]:
    """Each split's attention, and the log of its softmax's sum. `entries` is a multiple of 64.

    A group has so many `heads`, whose queries for one token lie side by side. Each row of `shared`
    comes before as many rows of `cached`, and has no window.
    """
    rows, groups, count, size = queries.shape
    tiles = -(-count // _TILE)
    # Copies move 8 rows at a time. If it takes no more tiles, each holds whole tokens.
    whole = _round_up(-(-count // tiles), 8 if tiles == 1 else math.lcm(heads, 8))
    tile, reach = min(whole, _TILE), (tiles - 1) * min(whole, _TILE) + _TILE
    blocks = cached.blocks + (shared.blocks if shared else 0)
    splits = max(min(_PROGRAMS // (rows * groups * tiles), blocks // 4, _MOST_SPLITS), 1)
    width = 0 if new is None else _round_up(new.keys.shape[2], 16)

    packed, visible, first_blocks = [_pad(queries, 2, tiles * tile)], None, None
    if new is not None:
        # Copies move 8 rows at a time and products take 16. Where that leaves 8 over, the 8 rows
        # that come before in the packed array fill the gap, and are masked.
        stored = _round_up(new.keys.shape[2], 8)
        packed += [_pad(new.keys, 2, stored), _pad(new.values, 2, stored)]
        visible = _pad(_pad(new.visible.astype(jnp.int32), 1, reach), 2, stored)
        visible = jnp.pad(visible, ((0, 0), (0, 0), (width - stored, 0)))
    if cached.first_entries is not None:
        first_blocks = jnp.maximum(cached.first_entries.min(1), 0) // _TILE
        cached = cached._replace(first_entries=_pad(cached.first_entries, 1, reach))
    cached = cached._replace(layer=cached.layer[None])
    shared = shared and shared._replace(layer=shared.layer[None])
    leaves, tree = jax.tree.flatten(
        _Inputs(jnp.concatenate(packed, axis=2), shared, cached, first_blocks, visible)
    )

    def matrix(*shape: int, swizzle: int = 128) -> Any:
        return matrix_buffer((*shape, size), queries.dtype, swizzle)

    scratch = _Scratch(
        queries=matrix(_TILE),
        outputs=plgpu.SMEM((_TILE, size), queries.dtype),
        log_sums=plgpu.SMEM((_TILE,), jnp.float32),
        keys=matrix(_STAGES, _TILE),
        values=matrix(_STAGES, _TILE),
        new_keys=matrix(max(width, 8)),
        # A product sums over whole swizzles, so a narrow one lets it sum over only 16 tokens.
        new_values=matrix(max(width, 8), swizzle=32),
        packed_arrived=plgpu.Barrier(num_arrivals=len(packed)),
        block_arrived=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
    )

    def body(*refs: Ref) -> None:
        outputs, log_sums, *rest = refs[len(leaves) :]
        inputs = jax.tree.unflatten(tree, refs[: len(leaves)])
        _program(inputs, outputs, log_sums, _Scratch(*rest), tile, scale=scale, softcap=softcap)

    # The next matrix product wants a token's heads together. If no token straddles two tiles they
    # are written that way, which saves a launch to transpose them.
    written = count if tiles == 1 else tiles * tile
    together = heads if tiles == 1 or not tile % heads else tile
    kernel = plgpu.kernel(
        body,
        out_type=(
            jax.ShapeDtypeStruct(
                (splits * rows, written // together, groups, together, size), queries.dtype
            ),
            jax.ShapeDtypeStruct((splits, rows, groups, tiles * tile), jnp.float32),
        ),
        scratch_types=tuple(scratch),
        grid=(rows, groups, tiles * splits),
        grid_names=("row", "group", "part"),
        kernel_name="jaxdecode_attention",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )
    with jax.enable_x64(False):  # Python's numbers stay 32 bits wide, whatever the caller has set.
        outputs, log_sums = kernel(*leaves)
    outputs = outputs.swapaxes(1, 2).reshape(splits, rows, groups, written, size)
    return outputs[:, :, :, :count], log_sums[..., :count]


def _program(
    inputs: _Inputs,
    outputs: Ref,
    log_sums: Ref,
    scratch: _Scratch,
    tile: int,
    *,
    scale: float,
    softcap: float | None,
) -> None:
    row, group, part = map(lax.axis_index, ("row", "group", "part"))
    (splits, rows, _, padded_count), size = log_sums.shape, outputs.shape[4]
    tile_index, split = lax.div(part, jnp.int32(splits)), lax.rem(part, jnp.int32(splits))
    own_queries, whole_tile = (pl.ds(tile_index * tile, count) for count in (tile, _TILE))
    cached = inputs.cached

    # Rows of the tile past the queries hold garbage, which stays in those rows and is never stored.
    copies = [(own_queries, scratch.queries.at[pl.ds(0, tile)])]
    if inputs.visible is not None:
        width, end = inputs.visible.shape[2], inputs.packed.shape[2]
        copies += [(pl.ds((padded_count + end) // 2 - width, width), scratch.new_keys)]
        copies += [(pl.ds(end - width, width), scratch.new_values)]
    for source, buffer in copies:
        plgpu.copy_gmem_to_smem(
            inputs.packed.at[row, group, source], buffer, scratch.packed_arrived
        )

    streams = [
        _Stream.of(each, row, rows, group, split, splits, inputs.first_blocks, scratch)
        for each in (inputs.shared, cached)
        if each is not None
    ]
    streams[0].start()
    add = functools.partial(_add, queries=scratch.queries, scale=scale, softcap=softcap)
    # The maximum starts far above an unseen key's score, whose weight is then 0 with no mask.
    softmax = _Softmax(
        plgpu.layout_cast(jnp.zeros((_TILE, size), jnp.float32), MATRIX),
        plgpu.layout_cast(jnp.full(_TILE, _UNSEEN / 2, jnp.float32), COLUMN),
        plgpu.layout_cast(jnp.zeros(_TILE, jnp.float32), COLUMN),
    )
    first_entries, sees_new = None, None
    if cached.first_entries is not None:
        first_entries = plgpu.load(
            cached.first_entries.at[row, whole_tile],  # type: ignore[arg-type]
            layout=COLUMN,
            optimized=False,
        )
    if inputs.visible is not None:
        sees_new = plgpu.load(inputs.visible.at[row, whole_tile], layout=MATRIX, optimized=False)
    plgpu.barrier_wait(scratch.packed_arrived)
    if sees_new is not None:
        # Only the last split, which has the fewest blocks, counts the new tokens.
        visible = sees_new * (split == splits - 1).astype(jnp.int32) != 0
        softmax = add(softmax, scratch.new_keys, scratch.new_values, visible)

    for stream in streams:
        if stream is not streams[0]:
            stream.start()
        softmax = stream.read(add, softmax, first_entries)
    total = jnp.maximum(
        softmax.total, 1.0
    )  # The best key has weight 1, so only an empty sum moves.
    result = (softmax.weighted / across(total, size)).astype(outputs.dtype)
    store(scratch.outputs, result)
    store(scratch.log_sums, softmax.maximum * math.log(2) + jnp.log(total))
    plgpu.commit_smem()
    together = outputs.shape[3]
    runs = min(outputs.shape[1], tile // together)
    for run in range(runs):
        plgpu.copy_smem_to_gmem(
            scratch.outputs.at[pl.ds(run * together, together)],
            outputs.at[split * rows + row, tile_index * runs + run, group],
            commit_group=False,
        )
    plgpu.copy_smem_to_gmem(
        scratch.log_sums.at[pl.ds(0, tile)], log_sums.at[split, row, group, own_queries]
    )
    plgpu.wait_smem_to_gmem(0)


class _Stream(NamedTuple):
    """The blocks of a cache that one program reads.

    The splits take turns at the blocks, so that they share the work at any length.
    """

    cached: Cached
    row: Int32[Array, ""]
    group: Int32[Array, ""]
    layer: Int32[Array, ""]
    length: Int32[Array, ""]
    first: Int32[Array, ""]
    splits: int
    scratch: _Scratch

    @classmethod
    def of(
        cls,
        cached: Cached,
        row: Array,
        rows: int,
        group: Array,
        split: Array,
        splits: int,
        first_blocks: Ref | None,
        scratch: _Scratch,
    ) -> "_Stream":
        row = lax.div(row, jnp.int32(rows // cached.lengths.shape[0]))
        length, first = cached.lengths[row], split
        if first_blocks is None:
            length = jnp.minimum(length, cached.blocks * _TILE)
        else:
            first += first_blocks[row]
        return cls(cached, row, group, cached.layer[0], length, first, splits, scratch)

    def start(self) -> None:
        for stage in range(_STAGES):
            self._fetch(stage, stage)

    def read(self, add: Any, softmax: _Softmax, first_entries: Array | None) -> _Softmax:
        scratch, length = self.scratch, self.length

        def read(step: Int32[Array, ""], softmax: _Softmax, is_full: bool) -> _Softmax:
            stage = lax.rem(step, jnp.int32(_STAGES))
            start = (self.first + step * self.splits) * _TILE
            plgpu.barrier_wait(scratch.block_arrived.at[stage])
            values, visible = scratch.values.at[stage], None
            if not is_full:  # A weight of 0 would not cancel a NaN left in an empty entry.
                entry = start + plgpu.broadcasted_iota(jnp.int32, values.shape, 0, layout=MATRIX)
                values[...] = jnp.where(entry < length, values[...], 0)
                plgpu.commit_smem()
            if not is_full or first_entries is not None:
                entry = start + plgpu.broadcasted_iota(jnp.int32, (_TILE, _TILE), 1, layout=MATRIX)
                visible = entry < length
                if first_entries is not None:
                    visible &= entry >= across(first_entries, _TILE)
            softmax = add(softmax, scratch.keys.at[stage], values, visible)
            # Every warp must be done with this stage before the next block overwrites it.
            plgpu.commit_smem()
            self._fetch(step + _STAGES, stage)
            return softmax

        # Only a row's last block can have empty entries, so the others need no mask.
        full, steps = self._steps_to(length), self._steps_to(length + _TILE - 1)
        softmax = lax.fori_loop(0, full, functools.partial(read, is_full=True), softmax)
        return lax.fori_loop(full, steps, functools.partial(read, is_full=False), softmax)

    def _steps_to(self, entry: Int32[Array, ""]) -> Int32[Array, ""]:
        blocks = jnp.maximum(lax.div(entry, jnp.int32(_TILE)) - self.first, 0)
        return lax.div(blocks + self.splits - 1, jnp.int32(self.splits))

    def _fetch(self, step: Any, stage: Any) -> None:
        cached, scratch, index = self.cached, self.scratch, self.first + step * self.splits

        @pl.when(index * _TILE < self.length)
        def _() -> None:
            owner, block = self.row, index
            if cached.first_entries is not None:
                block = lax.rem(block, jnp.int32(cached.blocks))
            if cached.pages is not None:
                owner, block = jnp.int32(0), cached.pages[owner, block]
            place = owner, self.layer, self.group, pl.ds(block * _TILE, _TILE)
            for source, buffer in ((cached.keys, scratch.keys), (cached.values, scratch.values)):
                arrived = scratch.block_arrived.at[stage]
                plgpu.copy_gmem_to_smem(source.at[place], buffer.at[stage], arrived)  # type: ignore[arg-type]


def _add(
    softmax: _Softmax,
    keys: Ref,
    values: Ref,
    visible: Bool[Array, "tile keys"] | None,
    *,
    queries: Ref,
    scale: float,
    softcap: float | None,
) -> _Softmax:
    """The softmax after one more block of keys."""
    scores = times_transpose(queries, keys)
    if softcap is not None:
        # The hardware's own tanh has only 11 bits, which a cap of 50 would magnify.
        scores, scale = 1 - 2 / (jnp.exp(scores * (2 * scale / softcap)) + 1), softcap
    scores *= scale * math.log2(math.e)
    if visible is not None:
        scores = jnp.where(visible, scores, _UNSEEN)
    maximum = jnp.maximum(softmax.maximum, scores.max(axis=1))
    weights = jnp.exp2(scores - across(maximum, scores.shape[1]))
    shrink = jnp.exp2(softmax.maximum - maximum)
    weighted = softmax.weighted * across(shrink, values.shape[1])
    weighted = add_product(weighted, weights.astype(values.dtype), values)
    return _Softmax(weighted, maximum, softmax.total * shrink + weights.sum(axis=1))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _pad(array: Array, axis: int, size: int) -> Array:
    extra = size - array.shape[axis]
    return jnp.pad(array, [(0, extra if i == axis else 0) for i in range(array.ndim)])
