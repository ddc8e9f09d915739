"""Reading some scores of a row from global memory, and editing them on the way."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.contract import Rows, Rule
from pallas_kernels.mosaic import primitives
from pallas_kernels.mosaic.launch import entry
from pallas_kernels.mosaic.primitives import Layout

# From tokens in a layout to their scores. Past the vocabulary they are masked.
Read: TypeAlias = Callable[[Int32[Array, "*shape"], Layout], Float32[Array, "*shape"]]


def padding(dtype: Any, masked: float | None) -> np.floating:
    """What stands in for scores past the vocabulary. `None` is the bottom of the total order."""
    dtype = np.dtype(dtype)
    return (
        np.array(-1, f"i{dtype.itemsize}").view(dtype)[()] if masked is None else dtype.type(masked)
    )


def score_dtype(batch: Rows) -> Any:
    """The narrowest dtype that holds every score that `reader` gives."""
    is_penalised = batch.edits is not None and batch.edits.counts is not None
    return jnp.float32 if is_penalised else batch.scores.dtype


def reader(batch: Rows, rule: Rule, source: Int32[Array, ""], is_first: bool = False) -> Read:
    """Reads one stored row, with its penalties and its bitmask if it has them.

    The first read, the summary's, turns bad scores into NaN, so that later ones need not. It also
    loads only the counts that `edits.touched` marks, which saves bandwidth and adds latency.
    """
    edits, fill = batch.edits, padding(batch.scores.dtype, rule.masked)
    strengths: Any = edits and jax.tree.map(lambda ref: entry(batch, ref, source), edits.strengths)

    def read(tokens: Int32[Array, "*shape"], layout: Layout) -> Float32[Array, "*shape"]:
        stored = primitives.gather_runs(batch.scores, source, tokens, layout, batch.vocab, fill)
        scores = rule.read(stored) if is_first else stored.astype(jnp.float32)
        if edits is not None and edits.counts is not None:
            limit, places = edits.counts.shape[1], tokens
            if is_first:
                touched = primitives.gather_words(edits.touched, source, tokens >> 5, layout)
                places = jnp.where(touched != 0, tokens, limit)
            counts = primitives.gather_runs(
                edits.counts, source, places, layout, limit, np.int16(0)
            )
            scores = strengths.apply(scores, counts)
        if edits is not None and edits.bitmask is not None:
            words = primitives.gather_words(edits.bitmask, source, tokens >> 5, layout)
            scores = jnp.where(edits.allows(words, tokens), scores, np.float32(rule.masked))
        return scores

    return read


def raw_reader(ref: Any, row: Int32[Array, ""], vocab: int) -> Read:
    """Reads one row for the total order, in which a NaN is a value with a sign."""

    def read(tokens: Int32[Array, "*shape"], layout: Layout) -> Float32[Array, "*shape"]:
        return _widen(
            primitives.gather_runs(ref, row, tokens, layout, vocab, padding(ref.dtype, None))
        )

    return read


def _widen(stored: Float[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """To float32, keeping the sign of a NaN, which the hardware's conversion drops."""
    if stored.dtype == jnp.float32:
        return stored
    high = lax.bitcast_convert_type(stored, jnp.int16).astype(jnp.int32) << 16
    if stored.dtype == jnp.float16:
        rest = lax.bitcast_convert_type(stored.astype(jnp.float32), jnp.int32) & (2**31 - 1)
        high = (high & -(2**31)) | rest
    return lax.bitcast_convert_type(high, jnp.float32)
