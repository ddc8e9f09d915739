"""Reading some scores of a row from global memory, and editing them on the way."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.contract import Rows, Rule, changes_scores
from pallas_kernels.mosaic import primitives
from pallas_kernels.mosaic.launch import entry
from pallas_kernels.mosaic.primitives import Layout, Ref

Tokens: TypeAlias = Int32[Array, "*shape"]
Stored: TypeAlias = Float[Array, "*shape"]
Scores: TypeAlias = Float32[Array, "*shape"]


class Reader(NamedTuple):
    """From tokens in a layout to their scores. Past the vocabulary they are masked.

    It takes two steps, so that a caller can do other work while a load is under way.
    """

    load: Callable[[Tokens, Layout], Stored]
    finish: Callable[[Stored, Tokens, Layout], Scores]

    def __call__(self, tokens: Tokens, layout: Layout) -> Scores:
        """Both steps."""
        return self.finish(self.load(tokens, layout), tokens, layout)


def padding(dtype: Any, masked: float | None) -> np.floating:
    """What stands in for scores past the vocabulary. `None` is the bottom of the total order."""
    dtype = np.dtype(dtype)
    return (
        np.array(-1, f"i{dtype.itemsize}").view(dtype)[()] if masked is None else dtype.type(masked)
    )


def score_dtype(batch: Rows) -> Any:
    """The narrowest dtype that holds every score that `reader` gives."""
    return jnp.float32 if changes_scores(batch) else batch.scores.dtype


def reader(batch: Rows, rule: Rule, source: Int32[Array, ""], is_first: bool = False) -> Reader:
    """Reads one stored row, with its edits if it has any.

    The first read, the summary's, turns bad scores into NaN, so that later ones need not. It also
    loads only the counts that `edits.touched` marks, which saves bandwidth and adds latency.
    """
    edits, fill = batch.edits, padding(batch.scores.dtype, rule.masked)
    strengths, band = jax.tree.map(
        lambda ref: entry(batch, ref, source), (edits and edits.strengths, edits and edits.band)
    )

    def load(tokens: Tokens, layout: Layout) -> Stored:
        return primitives.gather_runs(batch.scores, source, tokens, layout, batch.vocab, fill)

    def finish(stored: Stored, tokens: Tokens, layout: Layout) -> Scores:
        scores = rule.read(stored) if is_first else stored.astype(jnp.float32)
        if edits is None:
            return scores

        def word_of(ref: Ref) -> Tokens:
            return primitives.gather_words(ref, source, tokens >> 5, layout)

        def look_up(ref: Ref, places: Tokens) -> Array:
            zero = np.dtype(ref.dtype).type(0)
            return primitives.gather_runs(ref, source, places, layout, ref.shape[1], zero)

        if edits.biases is not None:
            table = edits.biases.table
            scores += look_up(table, table.shape[1] - word_of(edits.biases.runs) + (tokens & 31))
        if edits.counts is not None:
            places = tokens
            if is_first:
                places = jnp.where(word_of(edits.touched) != 0, tokens, edits.counts.shape[1])
            scores = strengths.apply(scores, look_up(edits.counts, places))
        if edits.bitmask is not None:
            is_allowed = edits.allows(word_of(edits.bitmask), tokens)
            scores = jnp.where(is_allowed, scores, np.float32(rule.masked))
        return scores if band is None else band.apply(scores)

    return Reader(load, finish)


def raw_reader(ref: Ref, row: Int32[Array, ""], vocab: int) -> Reader:
    """Reads one row for the total order, in which a NaN is a value with a sign."""

    def load(tokens: Tokens, layout: Layout) -> Stored:
        return primitives.gather_runs(ref, row, tokens, layout, vocab, padding(ref.dtype, None))

    return Reader(load, finish=lambda stored, *_: _widen(stored))


def _widen(stored: Float[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """To float32, keeping the sign of a NaN, which the hardware's conversion drops."""
    if stored.dtype == jnp.float32:
        return stored
    high = lax.bitcast_convert_type(stored, jnp.int16).astype(jnp.int32) << 16
    if stored.dtype == jnp.float16:
        rest = lax.bitcast_convert_type(stored.astype(jnp.float32), jnp.int32) & (2**31 - 1)
        high = (high & -(2**31)) | rest
    return lax.bitcast_convert_type(high, jnp.float32)
