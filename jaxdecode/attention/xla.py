"""Attention in plain JAX, a block at a time. It is the specification."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxdecode.attention.operands import PageTable, Partial, Queries, Segment, Weighting
from jaxdecode.reductions import vary_like

# The score of a key that is not seen. It is finite, so that seeing no key at all gives no NaN.
_UNSEEN = -1e30


class _Softmax(NamedTuple):
    """The online softmax (Milakov and Gimelshein, 2018), over the keys read so far."""

    weighted: Float32[Array, "rows groups queries size"]
    maximum: Float32[Array, "rows groups queries"]
    total: Float32[Array, "rows groups queries"]

    @classmethod
    def empty(cls, queries: Queries, size: int) -> "_Softmax":
        zeros = jnp.zeros(queries.vectors.shape[:3], jnp.float32)
        return cls(jnp.zeros((*zeros.shape, size), jnp.float32), zeros + _UNSEEN, zeros)

    def add(
        self,
        scores: Float32[Array, "rows groups queries keys"],
        visible: Bool[Array, "rows queries keys"],
        values: Float[Array, "rows groups keys size"],
    ) -> "_Softmax":
        scores = jnp.where(visible[:, None], scores, _UNSEEN)
        maximum = lax.stop_gradient(jnp.maximum(self.maximum, scores.max(3)))
        weights = jnp.where(visible[:, None], jnp.exp(scores - maximum[..., None]), 0)
        shrink = jnp.exp(self.maximum - maximum)
        added = _contract("rgqk,rgkd->rgqd", weights.astype(values.dtype), values)
        weighted = self.weighted * shrink[..., None] + added
        return _Softmax(weighted, maximum, self.total * shrink + weights.sum(3))

    def finish(self) -> Partial:
        total = jnp.where(self.total == 0, 1, self.total)
        outputs = self.weighted / total[..., None]
        return Partial(outputs[None], (self.maximum + jnp.log(total))[None])


def over_segment(
    queries: Queries,
    segment: Segment,
    layer: Int32[Array, ""] | int,
    weighting: Weighting,
    *,
    causal: bool = True,
    differentiable: bool = False,
) -> Partial:
    """Attention over a segment's filled entries. It skips the blocks that no query sees.

    Reverse-mode differentiation needs loops of a fixed length, so `differentiable` skips none.
    """
    (rows, groups, count, _), entries = queries.vectors.shape, segment.room
    # A turn of a loop costs a CPU almost nothing, and makes an accelerator wait for the host.
    key_block, query_block = (128, 768) if jax.default_backend() == "cpu" else (1024, 2048)
    key_block = min(key_block, entries)
    blocks, lengths = -(-entries // key_block), segment.lengths[:, None]

    def over_keys(queries: Queries, first_query: Int32[Array, ""] | int) -> Partial:
        def read(block: Int32[Array, ""] | int, softmax: _Softmax) -> _Softmax:
            # The last block may overlap the one before, and the entries read twice are masked.
            start = jnp.minimum(block * key_block, entries - key_block).astype(jnp.int32)
            entry = start + jnp.arange(key_block, dtype=jnp.int32)[None]
            filled = (entry >= block * key_block) & (entry < lengths)
            if weighting.window is not None:
                # In a ring, an entry holds the latest position that falls on it.
                entry += jnp.maximum(lengths - 1 - entry, 0) // entries * entries
                # There, an entry that is out of every window may hold a dropped draft.
                filled &= (lengths <= entries) | (entry >= lengths - weighting.window)
            keys, values = (
                _block(cached, segment.table, layer, start, key_block)
                for cached in (segment.keys, segment.values)
            )
            # A weight of 0 would not cancel a NaN left in an empty entry.
            values = jnp.where(filled[:, None, :, None], values, 0)
            offsets = (segment.starts[:, None] + entry)[:, None] - queries.positions[..., None]
            visible = filled[:, None] & _in_window(offsets, weighting)
            scores = _scores(queries, first_query, keys, offsets, weighting)
            return softmax.add(scores, visible & (offsets <= 0) if causal else visible, values)

        softmax = vary_like(_Softmax.empty(queries, segment.values.shape[4]), (queries, segment))
        if blocks == 1:
            return read(0, softmax).finish()
        if differentiable:
            return lax.fori_loop(0, blocks, jax.checkpoint(read), softmax).finish()
        places = queries.positions - segment.starts[:, None]
        ends = jnp.minimum(segment.lengths, places.max(1) + 1) if causal else segment.lengths
        first = jnp.int32(0)
        if weighting.window is not None:
            first = jnp.maximum(places.min() - weighting.window + 1, 0) // key_block
            first = jnp.where(lengths.max() > entries, 0, first)
        last = jnp.minimum(-(-ends.max() // key_block), blocks)
        return lax.fori_loop(first, last, read, softmax).finish()

    if count <= query_block:
        return over_keys(queries, 0)
    # A long prompt goes in blocks of queries too, so that its memory is linear in its length.
    chunks = -(-count // query_block)
    size = -(-count // chunks)

    def chunked(array: Array, axis: int) -> Array:
        padding = [(0, chunks * size - count if i == axis else 0) for i in range(array.ndim)]
        return jnp.stack(jnp.split(jnp.pad(array, padding, mode="edge"), chunks, axis))

    pieces = Queries(chunked(queries.vectors, 2), chunked(queries.positions, 1))
    firsts = size * jnp.arange(chunks, dtype=jnp.int32)
    results = lax.map(lambda piece: over_keys(piece[0], first_query=piece[1]), (pieces, firsts))

    def joined(array: Array) -> Array:
        array = jnp.moveaxis(array, 0, 3)
        return array.reshape(1, rows, groups, -1, *array.shape[5:])[:, :, :, :count]

    return jax.tree.map(joined, results)


def _block(
    cached: Float[Array, "rows layers groups entries size"],
    table: PageTable | None,
    layer: Int32[Array, ""] | int,
    start: Int32[Array, ""],
    count: int,
) -> Float[Array, "rows groups count size"]:
    """So many entries of each row, which with a table are whole pages."""
    rows, layers, groups, _, size = cached.shape
    if table is None:
        corner = [jnp.int32(index) for index in (0, layer, 0, start, 0)]
        return lax.dynamic_slice(cached, corner, (rows, 1, groups, count, size))[:, 0]
    pages = lax.dynamic_slice_in_dim(table.pages, start // table.size, count // table.size, axis=1)
    found = (
        cached.reshape(layers, groups, -1, table.size, size).at[layer, :, pages].get(mode="clip")
    )
    return found.swapaxes(1, 2).reshape(len(pages), groups, count, size)


def over_masked(
    queries: Queries,
    keys: Float[Array, "rows groups new size"],
    values: Float[Array, "rows groups new value_size"],
    positions: Int32[Array, "rows new"],
    mask: Bool[Array, "rows new new"],
    weighting: Weighting,
) -> Partial:
    """Attention among a few new tokens, such as the nodes of a tree."""
    offsets = positions[:, None] - queries.positions[..., None]
    visible = visible_among_new(queries, positions, mask, weighting)
    scores = _scores(queries, 0, keys, offsets, weighting)
    return _Softmax.empty(queries, values.shape[3]).add(scores, visible, values).finish()


def visible_among_new(
    queries: Queries,
    positions: Int32[Array, "rows new"],
    mask: Bool[Array, "rows new new"] | None,
    weighting: Weighting,
) -> Bool[Array, "rows queries new"]:
    """Which of the new tokens each query sees."""
    offsets = positions[:, None] - queries.positions[..., None]
    heads = offsets.shape[1] // offsets.shape[2]
    allowed = offsets <= 0 if mask is None else jnp.repeat(mask, heads, axis=1)
    return allowed & _in_window(offsets, weighting)


def _in_window(offsets: Int32[Array, "*shape"], weighting: Weighting) -> Bool[Array, "*shape"]:
    return jnp.ones_like(offsets, bool) if weighting.window is None else -offsets < weighting.window


def _scores(
    queries: Queries,
    first_query: Int32[Array, ""] | int,
    keys: Float[Array, "rows groups keys size"],
    offsets: Int32[Array, "rows queries keys"],
    weighting: Weighting,
) -> Float32[Array, "rows groups queries keys"]:
    scores = _contract("rgqd,rgkd->rgqk", queries.vectors, keys) * weighting.scale
    if weighting.softcap is not None:
        scores = weighting.softcap * jnp.tanh(scores / weighting.softcap)
    if weighting.bias is None:
        return scores
    reach = weighting.bias.shape[1] // 2
    table = weighting.bias.astype(jnp.float32).reshape(keys.shape[1], -1, 2 * reach + 1)
    head = (first_query + jnp.arange(offsets.shape[1], dtype=jnp.int32)) % table.shape[1]
    bias = table[:, head[None, :, None], jnp.clip(offsets, -reach, reach) + reach]
    return scores + bias.swapaxes(0, 1)


def _contract(
    formula: str, a: Float[Array, "..."], b: Float[Array, "..."]
) -> Float32[Array, "..."]:
    """`einsum` in full precision: left alone, a GPU multiplies float32 with 10-bit mantissas."""
    highest = lax.Precision.HIGHEST
    return jnp.einsum(formula, a, b, precision=highest, preferred_element_type=jnp.float32)
