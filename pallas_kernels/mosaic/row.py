"""Stage 2's view of one row: its summary in registers, and ways to reread some of its blocks."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from pallas_kernels.contract import Rows
from pallas_kernels.limits import NO_TOKEN, too_large
from pallas_kernels.mosaic import primitives, warpgroups
from pallas_kernels.mosaic.mlir import LOAD_BYTES
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.primitives import THREADS, Carry, Layout, Ref, strided
from pallas_kernels.mosaic.reading import Read
from pallas_kernels.mosaic.summary import count_blocks

# Folds in some scores: (carry, scores, tokens, layout) -> carry.
Visit = Callable[[Carry, Float32[Array, " size"], Int32[Array, " size"], Layout], Carry]

POOL = 4096
SWEEP_BLOCKS = 32


def size_obstacle(vocab: int, k: int) -> str | None:
    """Why the vocabulary or k is too large for these kernels, or `None` if neither is."""
    return too_large(vocab, k, max_vocab=2**21, max_k=1024)


class Scratch(NamedTuple):
    """Shared memory: a list of blocks to reread, and a pool of candidates found in them."""

    blocks: Ref
    scores: Ref
    tokens: Ref
    warp_counts: Ref

    @staticmethod
    def types(batch: Rows, num_warpgroups: int = 1) -> "Scratch":
        """What to allocate."""
        return Scratch(
            blocks=plgpu.SMEM((count_blocks(batch),), jnp.int32),
            scores=plgpu.SMEM((POOL,), jnp.float32),
            tokens=plgpu.SMEM((POOL,), jnp.int32),
            warp_counts=plgpu.SMEM((4 * num_warpgroups,), jnp.int32),
        )


def iota(size: int, layout: Layout) -> Int32[Array, " size"]:
    """0, 1, 2, ... in a layout."""
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout)


def per_thread(value: Any, dtype: Any) -> Shaped[Array, " threads"]:
    """An array with one element in each thread, to start a loop's carry from."""
    return plgpu.layout_cast(jnp.full((THREADS,), value, dtype), strided(THREADS))


def first_best(values: Shaped[Array, " size"], index: Int32[Array, " size"]) -> Int32[Array, ""]:
    """The lowest index among the maxima."""
    return warpgroups.reduce_min(
        jnp.where(values == warpgroups.reduce_max(values), index, NO_TOKEN)
    )


def load_summary(ref: Ref, row: Int32[Array, ""]) -> Float32[Array, " blocks"]:
    """This warpgroup's share of one row of a summary."""
    share = ref.shape[1] // warpgroups.count()
    own = ref.at[row, pl.ds(warpgroups.index() * share, share)]
    return plgpu.load(own, layout=warpgroups.share_layout(share), optimized=False)


def block_indices(share: int) -> Int32[Array, " blocks"]:
    """The index of each element that `load_summary` gives."""
    return warpgroups.index() * share + iota(share, warpgroups.share_layout(share))


@dataclasses.dataclass(frozen=True)
class Row:
    """One row of scores.

    Attributes:
      read: reads some of it.
      vocab: its length.
      block_size: the length of a block.
      fill: what is stored, in effect, past its end.
      order: the order of scores.
      top: the largest score of each of this warpgroup's blocks.
      scratch: shared memory, if the kernel has any.
    """

    read: Read
    vocab: int
    block_size: int
    fill: np.floating
    order: Order
    top: Float32[Array, " blocks"]
    scratch: Any

    @property
    def blocks(self) -> Int32[Array, " blocks"]:
        """The index of each block."""
        return block_indices(len(self.top))

    def read_block(
        self, block: Int32[Array, ""]
    ) -> tuple[Float32[Array, " threads"], Int32[Array, " threads"]]:
        """The scores and tokens of one block. Every warpgroup gets them all."""
        layout = strided(self.block_size)
        tokens = block * self.block_size + iota(self.block_size, layout)
        return self.read(tokens, layout), tokens

    def list_blocks(self, level: Int32[Array, ""]) -> Int32[Array, ""]:
        """Lists the blocks that reach a level, and returns how many they are."""
        chosen = self.order.reaches(self.top, level)
        layout, scratch = warpgroups.share_layout(len(self.top)), self.scratch
        return primitives.append(
            [scratch.blocks], jnp.int32(0), chosen, [self.blocks], layout, scratch.warp_counts
        )

    def sweep(
        self,
        listed: Int32[Array, ""],
        visit: Visit[Carry],
        carry: Carry,
        blocks: int = SWEEP_BLOCKS,
    ) -> Carry:
        """Visits the listed blocks, `blocks` to a warpgroup at once. Spare places hold padding."""
        run = min(LOAD_BYTES // self.fill.itemsize, blocks)
        layout, shift = strided(blocks * self.block_size, run), self.block_size.bit_length() - 1

        def step(tile: Int32[Array, ""], carry: Carry) -> Carry:
            place = iota(blocks * self.block_size, layout)
            slot = (tile * warpgroups.count() + warpgroups.index()) * blocks + (place >> shift)
            block = primitives.lookup_runs(self.scratch.blocks, slot, listed, layout)
            tokens = block * self.block_size + (place & (self.block_size - 1))
            return visit(carry, self.read(tokens, layout), tokens, layout)

        return lax.fori_loop(
            jnp.int32(0), _chunks(listed, blocks * warpgroups.count()), step, carry
        )

    def add_to_pool(
        self,
        size: Int32[Array, ""],
        chosen: Bool[Array, " size"],
        scores: Float32[Array, " size"],
        tokens: Int32[Array, " size"],
        layout: Layout,
    ) -> Int32[Array, ""]:
        """Appends candidates to a pool of `size`. A new size above `POOL` means it overflowed."""
        lists, counts = [self.scratch.scores, self.scratch.tokens], self.scratch.warp_counts
        return primitives.append(lists, size, chosen, [scores, tokens], layout, counts)

    def scan_pool(
        self, size: Int32[Array, ""], visit: Visit[Carry], carry: Carry, run: int = 1
    ) -> Carry:
        """Visits a pool of `size`, `run` to a thread at a time. Spare places hold padding.

        A warpgroup with no share of it takes no turn, so `visit` must not wait for the others.
        """
        chunk = THREADS * run
        layout = strided(chunk, run)

        def step(index: Int32[Array, ""], carry: Carry) -> Carry:
            start = (index * warpgroups.count() + warpgroups.index()) * chunk
            scores, tokens = (
                plgpu.load(ref.at[pl.ds(start, chunk)], layout=layout, optimized=False)
                for ref in (self.scratch.scores, self.scratch.tokens)
            )
            used = start + iota(chunk, layout) < size
            scores = jnp.where(used, scores, np.float32(self.fill))
            return visit(carry, scores, jnp.where(used, tokens, NO_TOKEN), layout)

        turns = _chunks(size - warpgroups.index() * chunk, chunk * warpgroups.count())
        return lax.fori_loop(jnp.int32(0), turns, step, carry)


def _chunks(count: Int32[Array, ""], size: int) -> Int32[Array, ""]:
    return lax.div(count + (size - 1), jnp.int32(size))
