"""Giving each beam its parent's last keys and values, in place.

A program takes one request's beams in one layer and group. A thread has the same places of every
beam, and loads them all before it stores any, so nothing is overwritten before it is read.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels.mosaic.launch import launch, split_index
from pallas_kernels.mosaic.primitives import THREADS, Ref

__all__ = ["fits", "from_parents"]

_TOKENS = 8  # Moved at once.
_MOST_BEAMS, _MOST_HELD = 32, 256  # A thread holds so many numbers in its registers.


def fits(beams: int, *sizes: int) -> bool:
    """Whether `from_parents` takes so many beams, with heads of these sizes."""
    fills_threads = not any(_TOKENS * size % THREADS for size in sizes)
    held = beams * _TOKENS * sum(sizes) // THREADS
    return fills_threads and beams <= _MOST_BEAMS and held <= _MOST_HELD


def from_parents(
    arrays: tuple[Float[Array, "rows layers groups entries _"], ...],
    parents: Int32[Array, "batch beams"],
    agreed: Int32[Array, "batch beams"],
    lengths: Int32[Array, "batch beams"],
) -> tuple[Float[Array, "rows layers groups entries _"], ...]:
    """Copies each beam's entries from `agreed` up to its length. They may lie in a ring."""
    (batch, beams), (rows, layers, groups, entries, _) = parents.shape, arrays[0].shape
    blocks = entries // _TOKENS

    def reorder(program: Array, caches: list[Ref], *refs: Ref) -> None:
        request, head = split_index(program, layers * groups)
        parents, agreed, lengths = ([ref[request, i] for i in range(beams)] for ref in refs)
        end = functools.reduce(jnp.maximum, lengths)
        starts = (jnp.where(x < y, x, end + _TOKENS) for x, y in zip(agreed, lengths, strict=True))
        first = lax.div(functools.reduce(jnp.minimum, starts), jnp.int32(_TOKENS))
        last = lax.div(end + (_TOKENS - 1), jnp.int32(_TOKENS))

        # In a ring, a block that came round twice would be moved twice.
        @pl.loop(jnp.maximum(first, last - blocks), last)
        def _(block: Int32[Array, ""]) -> None:
            def of(beam: Array | int) -> list[Ref]:
                place = request * beams + beam, head, lax.rem(block, jnp.int32(blocks))
                return [cache.at[place] for cache in caches]

            loaded = [[plgpu.load(x, optimized=False) for x in of(parent)] for parent in parents]
            for beam, values in enumerate(loaded):
                moves = agreed[beam] < jnp.minimum(lengths[beam], (block + 1) * _TOKENS)
                pl.when(moves)(functools.partial(_store, of(beam), values))

    def in_place(caches: list[Ref]) -> None:
        launch(reorder, batch * layers * groups, (caches, parents, agreed, lengths), ())

    moved = pl.run_state(in_place)([x.reshape(rows, layers * groups, blocks, -1) for x in arrays])
    return tuple(new.reshape(old.shape) for new, old in zip(moved, arrays, strict=True))


def _store(refs: list[Ref], values: list[Array]) -> None:
    for ref, value in zip(refs, values, strict=True):
        ref[...] = value
