"""The k best scores of each row, in order."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.contract import Rows
from pallas_kernels.mosaic import primitives
from pallas_kernels.mosaic.counting import Count
from pallas_kernels.mosaic.filters import FilteredRow
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.primitives import THREADS, Ref, strided
from pallas_kernels.mosaic.ranking import rank_best
from pallas_kernels.mosaic.reading import padding, raw_reader
from pallas_kernels.mosaic.row import Row, Scratch, iota, load_summary, per_thread
from pallas_kernels.mosaic.summary import Summary, block_maxima, summarise


def top_k(batch: Rows, *, k: int) -> tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]:
    """What `lax.top_k` gives for each row."""
    scores, vocab = batch.scores, batch.vocab

    def top_k(
        index: Count, stored: Ref, top: Ref, values: Ref, tokens: Ref, scratch: Scratch
    ) -> None:
        row = Row(
            read=raw_reader(stored, index, vocab),
            vocab=vocab,
            block_size=batch.constants.BLOCK,
            fill=padding(stored.dtype, None),
            order=Order(stored.dtype, total=True),
            top=load_summary(top, index),
            scratch=scratch,
        )

        def write(ranks: Array, scores: Array, ids: Array) -> None:
            primitives.scatter(values.at[index], ranks, scores.astype(values.dtype))
            primitives.scatter(tokens.at[index], ranks, ids)

        rank_best(row, jnp.int32(row.order.bottom), k, write)

    shape = (len(scores), k)
    outputs = (jax.ShapeDtypeStruct(shape, scores.dtype), jax.ShapeDtypeStruct(shape, jnp.int32))
    inputs = (scores, block_maxima(batch))
    values, tokens = launch(top_k, len(scores), inputs, outputs, (Scratch.types(batch),))
    return values, tokens


def best(batch: Rows, *, k: int) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
    """The log-probabilities of each row's k most likely tokens, and the tokens.

    Past a row's last possible token they are -inf and -1. A row with a NaN has NaN and -1.
    """

    def best(
        index: Count, batch: Rows, summary: Summary, values: Ref, tokens: Ref, scratch: Scratch
    ) -> None:
        filtered = FilteredRow.open(batch, index, summary, scratch)
        row, rule = filtered.row, filtered.rule

        def write(ranks: Array, scores: Array, ids: Array) -> None:
            logprobs = rule.log_weight(scores, filtered.peak) - jnp.log(filtered.mass)
            primitives.scatter(values.at[index], ranks, logprobs)
            primitives.scatter(tokens.at[index], ranks, ids)

        lowest = row.order.ceiling(jnp.float32(rule.lowest))
        found = lax.cond(
            filtered.is_valid, lambda: rank_best(row, lowest, k, write), lambda: jnp.int32(0)
        )
        missing = per_thread(jnp.where(filtered.mass > 0, -jnp.inf, jnp.nan), jnp.float32)
        for start in range(0, k, THREADS):
            places = found + start + iota(THREADS, strided(THREADS))
            primitives.scatter(values.at[index], places, missing)
            primitives.scatter(tokens.at[index], places, per_thread(-1, jnp.int32))

    outputs = tuple(jax.ShapeDtypeStruct((batch.count, k), t) for t in (jnp.float32, jnp.int32))
    inputs = (batch, summarise(batch))
    values, tokens = launch(best, batch.count, inputs, outputs, (Scratch.types(batch),))
    return values, tokens
