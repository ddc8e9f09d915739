"""Stage 2's view of one row: its summary in registers, and ways to reread some of its blocks."""

import dataclasses
import functools
import itertools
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
from pallas_kernels.mosaic import cluster, primitives, warpgroups
from pallas_kernels.mosaic.mlir import LOAD_BYTES
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.primitives import THREADS, Carry, Layout, Ref, strided
from pallas_kernels.mosaic.reading import Reader
from pallas_kernels.mosaic.summary import count_blocks

# Folds in some scores: (carry, scores, tokens or places, layout) -> carry.
Visit = Callable[[Carry, Float32[Array, " size"], Int32[Array, " size"], Layout], Carry]

POOL = 4096
SWEEP_BLOCKS = 32


def size_obstacle(vocab: int, k: int) -> str | None:
    """Why the vocabulary or k is too large for these kernels, or `None` if neither is."""
    return too_large(vocab, k, max_vocab=2**21)


class Scratch(NamedTuple):
    """Shared memory: a list of blocks to reread, and a pool of candidates found in them.

    The pool is the bits of `POOL` scores, and then their tokens. The cluster's other members read
    `findings`, which is a histogram or the places of candidates, and a few numbers in `mailbox`.
    """

    blocks: Ref
    pool: Ref
    findings: Ref
    mailbox: Ref
    warp_counts: Ref

    @staticmethod
    def types(batch: Rows, num_warpgroups: int = 1) -> "Scratch":
        """What to allocate."""
        return Scratch(
            blocks=plgpu.SMEM((count_blocks(batch),), jnp.int32),
            pool=plgpu.SMEM((2 * POOL,), jnp.int32),
            findings=plgpu.SMEM((POOL + 2 * THREADS,), jnp.int32),
            mailbox=plgpu.SMEM((8,), jnp.int32),
            warp_counts=plgpu.SMEM((4 * num_warpgroups,), jnp.int32),
        )


def load(ref: Ref, start: Any, size: int, layout: Layout) -> Int32[Array, " size"]:
    """Some words of shared memory."""
    return plgpu.load(ref.at[pl.ds(start, size)], layout=layout, optimized=False)


def to_bits(values: Float32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """Floats as words of the pool."""
    return lax.bitcast_convert_type(values, jnp.int32)


def from_bits(words: Int32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """The inverse of `to_bits`."""
    return lax.bitcast_convert_type(words, jnp.float32)


def iota(size: int, layout: Layout) -> Int32[Array, " size"]:
    """0, 1, 2, ... in a layout."""
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout)


def filled(value: Any, size: int, layout: Layout, dtype: Any = jnp.int32) -> Shaped[Array, " size"]:
    """One value all over, in a layout."""
    return plgpu.layout_cast(jnp.full((size,), value, dtype), layout)


def per_thread(value: Any, dtype: Any) -> Shaped[Array, " threads"]:
    """An array with one element in each thread, to start a loop's carry from."""
    return filled(value, THREADS, strided(THREADS), dtype)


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

    read: Reader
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

    @property
    def run(self) -> int:
        """How many neighbouring scores a thread loads at once."""
        return LOAD_BYTES // self.fill.itemsize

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
            scratch.blocks, jnp.int32(0), chosen, [self.blocks], layout, scratch.warp_counts
        )

    def sweep(
        self,
        listed: Int32[Array, ""],
        visit: Visit[Carry],
        carry: Carry,
        blocks: int = SWEEP_BLOCKS,
    ) -> Carry:
        """Visits the listed blocks, `blocks` to a warpgroup at once. Spare places hold padding."""
        tokens_at = functools.partial(self._listed_tokens, listed)

        def visit_tokens(carry: Carry, scores: Array, places: Array, layout: Layout) -> Carry:
            return visit(carry, scores, tokens_at(places, layout), layout)

        length = listed * self.block_size
        return self._stream(tokens_at, length, visit_tokens, carry, blocks, is_split=False)

    def sweep_share(
        self,
        listed: Int32[Array, ""],
        visit: Visit[Carry],
        carry: Carry,
        blocks: int = SWEEP_BLOCKS,
    ) -> Carry:
        """As `sweep` over this member's share, with places in the listed blocks for tokens."""
        tokens_at = functools.partial(self._listed_tokens, listed)
        return self._stream(
            tokens_at, listed * self.block_size, visit, carry, blocks, is_split=True
        )

    def sample_share(self, stride: int, visit: Visit[Carry], carry: Carry) -> Carry:
        """Visits this member's share of one run of scores in every `stride`."""

        def tokens_at(places: Int32[Array, " size"], _: Layout) -> Int32[Array, " size"]:
            return (places & -self.run) * stride + (places & (self.run - 1))

        length, blocks = jnp.int32(pl.cdiv(self.vocab, stride)), SWEEP_BLOCKS // warpgroups.count()
        return self._stream(tokens_at, length, visit, carry, blocks, is_split=True)

    def pool_findings(self, listed: Int32[Array, ""], sizes: list[Int32[Array, ""]]) -> None:
        """Fills the pool, if they fit, with the tokens at the places that the members found."""
        chunk, ends = 4 * THREADS, list(itertools.accumulate(sizes))
        layout, size = strided(chunk), jnp.where(ends[-1] <= POOL, ends[-1], 0)

        # Storing waits at a barrier, so every warpgroup takes as many turns.
        @pl.loop(jnp.int32(0), _chunks(size, chunk * warpgroups.count()))
        def _(turn: Int32[Array, ""]) -> None:
            start = (turn * warpgroups.count() + warpgroups.index()) * chunk
            slots = start + iota(chunk, layout)
            members, index = filled(0, chunk, layout), slots
            for member, end in enumerate(ends[:-1]):
                members = jnp.where(slots >= end, member + 1, members)
                index = jnp.where(slots >= end, slots - end, index)
            places = cluster.gather(self.scratch.findings, members, index, layout)
            tokens = self._listed_tokens(listed, jnp.where(slots < size, places, 0), layout)
            self.scratch.pool[pl.ds(start, chunk)] = to_bits(self.read(tokens, layout))
            self.scratch.pool[pl.ds(POOL + start, chunk)] = tokens

        cluster.barrier()

    def _listed_tokens(
        self, listed: Int32[Array, ""], places: Int32[Array, " size"], layout: Layout
    ) -> Int32[Array, " size"]:
        slots = places >> (self.block_size.bit_length() - 1)
        block = primitives.lookup_runs(self.scratch.blocks, slots, listed, layout)
        return block * self.block_size + (places & (self.block_size - 1))

    def _stream(
        self,
        tokens_at: Callable[[Int32[Array, " size"], Layout], Int32[Array, " size"]],
        length: Int32[Array, ""],
        visit: Visit[Carry],
        carry: Carry,
        blocks: int,
        is_split: bool,
    ) -> Carry:
        """Visits `length` places, and loads each tile while it visits the one before."""
        size = blocks * self.block_size
        layout = strided(size, min(self.run, blocks))
        first, end = jnp.int32(0), _chunks(length, size * warpgroups.count())
        if is_split:
            share = _chunks(end, cluster.size())
            first, end = cluster.index() * share, jnp.minimum((cluster.index() + 1) * share, end)

        def places_of(tile: Int32[Array, ""]) -> Int32[Array, " size"]:
            return (tile * warpgroups.count() + warpgroups.index()) * size + iota(size, layout)

        def fetch(tile: Int32[Array, ""]) -> Array:
            return self.read.load(tokens_at(places_of(tile), layout), layout)

        def step(tile: Int32[Array, ""], state: tuple[Array, Carry]) -> tuple[Array, Carry]:
            (stored, carry), following, places = state, fetch(tile + 1), places_of(tile)
            scores = self.read.finish(stored, tokens_at(places, layout), layout)
            return following, visit(carry, scores, places, layout)

        return lax.fori_loop(first, end, step, (fetch(first), carry))[1]

    def add_to_pool(
        self,
        size: Int32[Array, ""],
        chosen: Bool[Array, " size"],
        scores: Float32[Array, " size"],
        tokens: Int32[Array, " size"],
        layout: Layout,
    ) -> Int32[Array, ""]:
        """Appends candidates to a pool of `size`. A new size above `POOL` means it overflowed."""
        pool, counts = self.scratch.pool, self.scratch.warp_counts
        return primitives.append(pool, size, chosen, [to_bits(scores), tokens], layout, counts)

    def scan_pool(
        self, size: Int32[Array, ""], visit: Visit[Carry], carry: Carry, run: int = 1
    ) -> Carry:
        """Visits a pool of `size`, `run` to a thread at a time. Spare places hold padding.

        A warpgroup with no share of it takes no turn, so `visit` must not wait for the others.
        """
        chunk = THREADS * run
        layout = strided(chunk, run)

        def step(turn: Int32[Array, ""], carry: Carry) -> Carry:
            start = (turn * warpgroups.count() + warpgroups.index()) * chunk
            bits, tokens = (load(self.scratch.pool, start + at, chunk, layout) for at in (0, POOL))
            used = iota(chunk, layout) < size - start
            scores = jnp.where(used, from_bits(bits), np.float32(self.fill))
            return visit(carry, scores, jnp.where(used, tokens, NO_TOKEN), layout)

        turns = _chunks(size - warpgroups.index() * chunk, chunk * warpgroups.count())
        return lax.fori_loop(jnp.int32(0), turns, step, carry)


def _chunks(count: Int32[Array, ""], size: int) -> Int32[Array, ""]:
    return lax.div(count + (size - 1), jnp.int32(size))
