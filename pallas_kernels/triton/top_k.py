"""The k best scores of each row, in order."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.contract import Rows
from pallas_kernels.triton.launch import describe, launch, scratch_type
from pallas_kernels.triton.order import ceiling, level_of
from pallas_kernels.triton.row import POOL, WARPS, Row, collect, list_blocks, open_row, read_pool
from pallas_kernels.triton.rule import INF, log_weight, lowest, nan
from pallas_kernels.triton.search import search
from pallas_kernels.triton.summary import summarise

_CHUNK, _FEW = tl.constexpr(64), tl.constexpr(128)


def top_k(batch: Rows, *, k: int) -> tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]:
    """What `lax.top_k` gives for each row."""
    return _rank(batch, k, total=True)


def best(batch: Rows, *, k: int) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
    """The log-probabilities of each row's k most likely tokens, and the tokens.

    Past a row's last possible token they are -inf and -1. A row with a NaN has NaN and -1.
    """
    return _rank(batch, k, total=False)


def _rank(batch: Rows, k: int, total: bool) -> tuple[Array, Array]:
    arrays, spec = describe(batch, total)
    dtypes = batch.scores.dtype if total else jnp.float32, jnp.int32
    outputs = (
        *(jax.ShapeDtypeStruct((batch.count, k), t) for t in dtypes),
        scratch_type(batch.count, spec),
    )
    inputs = arrays, summarise(arrays, spec, batch.count)
    values, tokens, _ = launch(jaxdecode_rank, batch.count, inputs, outputs, WARPS, spec=spec, k=k)
    return values, tokens


@triton.jit
def jaxdecode_rank(
    batch: tl.tuple,
    summary: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    scratch: tl.tensor,
    spec: tl.constexpr,
    k: tl.constexpr,
) -> None:
    """One row. Ties go to the lowest token."""
    row, size = open_row(batch, summary, scratch, spec), tl.zeros((), tl.int32)
    values += tl.program_id(0).to(tl.int64) * k
    ids += tl.program_id(0).to(tl.int64) * k
    if spec.total:
        size = _fill_pool(row, size + (-(2**31) >> spec.unused_bits), k, spec)
    elif row.is_valid:
        size = _fill_pool(row, ceiling(lowest(spec), spec), k, spec)

    start = size * 0
    while start < tl.maximum(size, k):
        places = start + tl.arange(0, _CHUNK)
        scores, tokens = read_pool(row, places, size, spec)
        ranks = _count_ahead(row, level_of(scores, spec), tokens, size, spec)
        ranks = tl.where(places < size, ranks, places)
        if spec.total:
            found = tl.load(row.reader.scores + tokens, places < size)
        else:
            logprobs = log_weight(row.rule, scores, row.peak, spec) - tl.log(row.mass)
            found = tl.where(places < size, logprobs, tl.where(row.mass > 0, -INF, nan()))
        tl.store(values + ranks, found, ranks < k)
        tl.store(ids + ranks, tl.where(places < size, tokens, -1), ranks < k)
        start += _CHUNK


@triton.jit
def _fill_pool(row: Row, low: tl.tensor, k: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Puts the k best tokens from level `low` up in the pool, with few others, and counts them."""
    peak, zero = tl.max(level_of(row.top, spec)), low * 0
    floor, _, size = search(
        row, low, peak, zero + k, tl.full((), INF, tl.float32), zero + POOL + 1, spec
    )
    if size > _FEW:  # Ranking is quadratic, so take those above the floor and just enough ties.
        listed, size, turn = list_blocks(row, floor, spec), zero, (floor == peak).to(tl.int32)
        while turn < 2:
            size = collect(
                row, listed, floor + 1 - turn, tl.where(turn == 0, peak, floor), size, spec
            )
            turn += 1
        size = tl.minimum(size, k)
    return size


@triton.jit
def _count_ahead(
    row: Row, levels: tl.tensor, tokens: tl.tensor, size: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """How many of the pool rank before each of these."""
    ahead, start = tl.zeros((_CHUNK, _CHUNK), tl.int32), size * 0
    while start < size:
        scores, others = read_pool(row, start + tl.arange(0, _CHUNK), size, spec)
        theirs = level_of(scores, spec)[None, :]
        wins_tie = (theirs == levels[:, None]) & (others[None, :] < tokens[:, None])
        ahead += ((theirs > levels[:, None]) | wins_tie).to(tl.int32)
        start += _CHUNK
    return tl.sum(ahead, 1)
