"""Walking a trie, and packing the tokens of a node's children. A program takes one row.

A node's children lie side by side, from `firsts[node]` to `firsts[node + 1]`, by rising token.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels.mosaic import warpgroups
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.primitives import (
    THREADS,
    Ref,
    gather,
    gather_runs,
    scatter,
    scatter_add,
    strided,
)
from pallas_kernels.mosaic.row import filled, iota, load

__all__ = ["bitmask", "fits", "walk"]

_MOST_WORDS = 2**15  # A row's bitmask is built in shared memory.
_AT_ONCE = 8 * THREADS  # Children or words, so that a thread has several loads under way.
Scalar = Int32[Array, ""]


def fits(rows: int, words: int) -> bool:
    """Whether the kernels take these sizes."""
    return rows > 0 and words <= _MOST_WORDS


def walk(
    tokens: Int32[Array, "1 nodes"],
    firsts: Int32[Array, "1 nodes+1"],
    texts: Int32[Array, "rows n"],
) -> tuple[Array, ...]:
    """The last node that each row's text reaches from the root, and its depth."""

    def walk(row: Scalar, tokens: Ref, firsts: Ref, texts: Ref, nodes: Ref, depths: Ref) -> None:
        def step(state: tuple[Scalar, Scalar, Scalar]) -> tuple[Scalar, Scalar, Scalar]:
            node, depth, _ = state
            child = _child(tokens, firsts[0, node], firsts[0, node + 1], texts[row, depth])
            return jnp.where(child >= 0, child, node), depth + (child >= 0).astype(jnp.int32), child

        def goes_on(state: tuple[Scalar, Scalar, Scalar]) -> Array:
            return (state[1] < texts.shape[1]) & (state[2] >= 0)

        nodes[row], depths[row], _ = lax.while_loop(goes_on, step, (jnp.int32(0),) * 3)

    output = jax.ShapeDtypeStruct((len(texts),), jnp.int32)
    return launch(walk, len(texts), (tokens, firsts, texts), (output, output))


def _child(tokens: Ref, first: Scalar, end: Scalar, token: Scalar) -> Scalar:
    """The node from `first` to `end` that has this token, or -1. A round cuts them in 128 parts."""
    threads = iota(THREADS, strided(THREADS))

    def narrow(state: tuple[Scalar, Scalar, Scalar]) -> tuple[Scalar, Scalar, Scalar]:
        first, end, _ = state
        stride = lax.div(end - first + (THREADS - 1), jnp.int32(THREADS))
        places = first + threads * stride
        seen = gather(tokens, jnp.int32(0), jnp.where(places < end, places, -1), -1)
        flags = (seen >= 0) & (seen < token), (seen >= 0) & (seen == token)
        below, equal = warpgroups.reduce_sums(*(each.astype(jnp.int32) for each in flags))
        place = first + below * stride  # The first that was seen and is not below the token.
        is_over = (equal > 0) | (below == 0)
        start, end = place - stride + 1, jnp.minimum(place, end)
        return jnp.where(is_over, end, start), end, jnp.where(equal > 0, place, -1)

    start = jnp.where(token < 0, end, first), end, jnp.int32(-1)
    return lax.while_loop(lambda state: state[0] < state[1], narrow, start)[2]


def bitmask(
    tokens: Int32[Array, "1 nodes"],
    firsts: Int32[Array, "1 nodes+1"],
    nodes: Int32[Array, " rows"],
    words: int,
) -> Int32[Array, "rows words"]:
    """The tokens of each node's children, as bits. Node -1 has none."""
    layout, turns = strided(_AT_ONCE), pl.cdiv(words, _AT_ONCE)

    def bitmask(row: Scalar, tokens: Ref, firsts: Ref, nodes: Ref, out: Ref, bits: Ref) -> None:
        node, offsets = nodes[row], iota(_AT_ONCE, layout)
        first, end = firsts[0, jnp.maximum(node, 0)], firsts[0, node + 1]
        bits[...] = filled(0, bits.shape[0], strided(bits.shape[0]))
        warpgroups.barrier()
        # Each thread takes 8 children in a row. Neighbours often share a word, and threads that add
        # to one word must take turns.
        own = (offsets & (THREADS - 1)) * (_AT_ONCE // THREADS) + (offsets >> 7)

        @pl.loop(0, lax.div(end - first + (_AT_ONCE - 1), jnp.int32(_AT_ONCE)))
        def _(turn: Scalar) -> None:
            places, size = first + turn * _AT_ONCE + own, tokens.shape[1]
            found = gather_runs(tokens, jnp.int32(0), places, layout, size, tokens.dtype.type(0))
            is_child = (places < end) & (found < 32 * words)
            # A node's tokens differ, so to add their bits is to set them.
            bit = is_child.astype(jnp.int32) << (found & 31)
            scatter_add(bits, jnp.where(is_child, found >> 5, offsets), bit, layout)

        warpgroups.barrier()

        @pl.loop(0, turns)
        def _(turn: Scalar) -> None:
            start = turn * _AT_ONCE
            scatter(out.at[row], start + offsets, load(bits, start, _AT_ONCE, layout), layout)

    output = jax.ShapeDtypeStruct((len(nodes), words), jnp.int32)
    scratch = (plgpu.SMEM((turns * _AT_ONCE,), jnp.int32),)
    return launch(bitmask, len(nodes), (tokens, firsts, nodes), (output,), scratch)[0]
