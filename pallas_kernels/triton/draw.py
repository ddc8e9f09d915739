"""One token from each row: rejection rounds on the summary, or else Gumbel-max on kept tokens."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Int32

from pallas_kernels import limits
from pallas_kernels.contract import Cut, Keys, Rows
from pallas_kernels.triton.cut import cut
from pallas_kernels.triton.launch import describe, key_options, launch, scratch_type
from pallas_kernels.triton.noise import gumbel, key_of
from pallas_kernels.triton.order import level_of
from pallas_kernels.triton.row import (
    POOL,
    WARPS,
    Row,
    best_token,
    list_blocks,
    mass_above,
    open_row,
    read_block,
    read_listed,
    read_pool,
    warps_for,
)
from pallas_kernels.triton.rule import INF, least, log_weight, lowest, mass_limit
from pallas_kernels.triton.search import Kept, find_kept, mass_lower_bounds
from pallas_kernels.triton.summary import summarise

_NO_TOKEN = tl.constexpr(limits.NO_TOKEN)
_GUMBEL_BLOCKS = tl.constexpr(WARPS // 4)


def draw(batch: Rows, keys: Keys) -> Int32[Array, " rows"]:
    """A token from each row's filtered distribution, or -1 from an invalid row."""
    arrays, spec = describe(batch)
    inputs = arrays, keys.words, summarise(arrays, spec, batch.count)
    outputs = jax.ShapeDtypeStruct((batch.count,), jnp.int32), scratch_type(batch.count, spec)
    static = key_options(keys, batch.count)
    return launch(
        jaxdecode_draw, batch.count, inputs, outputs, warps_for(spec), spec=spec, **static
    )[0]


def draw_and_cut(batch: Rows, keys: Keys) -> tuple[Int32[Array, " rows"], Cut]:
    """What `draw` and `cut` give."""
    return draw(batch, keys), cut(batch)


@triton.jit
def jaxdecode_draw(
    batch: tl.tuple,
    words: tl.tensor,
    summary: tl.tensor,
    tokens: tl.tensor,
    scratch: tl.tensor,
    spec: tl.constexpr,
    rows_per_key: tl.constexpr,
    folds: tl.constexpr,
) -> None:
    """One row."""
    index = tl.program_id(0)
    key, row = key_of(words, index, rows_per_key, folds), open_row(batch, summary, scratch, spec)
    token = index * 0 - 1
    if row.is_valid & row.rule.is_greedy:
        token = best_token(row, spec)
    if row.is_valid & ~row.rule.is_greedy:
        if spec.has_filters:
            token = _draw_filtered(row, key, spec)
        else:
            token = _propose(row, key, index * 0, row.top >= lowest(spec), spec)[0]
    tl.store(tokens + index, token)


@triton.jit
def _draw_filtered(row: Row, key: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    floor, attempt = least(row.rule, row.peak, spec), tl.zeros((), tl.int32)
    token, score = attempt - 1, tl.full((), -INF, tl.float32)
    accepted, rejected = attempt > 0, attempt == 0
    while (attempt < spec.rounds) & rejected & (row.rule.count_limit == spec.no_limit):
        ruled_out = tl.where(row.rule.top_p < spec.independent_top_p, score, -INF)
        token, fresh = _propose(row, key, attempt, (row.top > ruled_out) & (row.top >= floor), spec)
        accepted, rejected = _judge(row, fresh, (fresh > score) & (fresh >= floor), spec)
        score = tl.maximum(score, fresh)
        attempt += 1
    if ~accepted:
        kept = find_kept(row, spec)
        if rejected | (level_of(score, spec) < kept.floor):
            token = _gumbel_max(row, key, kept, spec)
    return token


@triton.jit
def _propose(
    row: Row, key: tl.tuple, attempt: tl.tensor, offered: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """A token of the offered blocks, in proportion to its weight, and its score."""
    perturbed = log_weight(row.rule, row.top, row.peak, spec) + tl.log(row.total)
    perturbed += gumbel(key, 2 * attempt, tl.arange(0, spec.blocks), spec)
    block = tl.argmax(tl.where(offered, perturbed, -INF), 0)
    scores, tokens = read_block(row, block, spec)
    noise = gumbel(key, 2 * attempt + 1, tokens, spec)
    token = block * spec.block_size + tl.argmax(
        noise + log_weight(row.rule, scores, row.peak, spec), 0
    )
    return token, tl.max(tl.where(tokens == token, scores, -INF))


@triton.jit
def _judge(row: Row, score: tl.tensor, possible: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Whether top-p surely keeps, and whether it surely drops, a token with this score."""
    accepted, rejected = possible, ~possible
    if spec.top_p != 0:
        limit, higher = mass_limit(row.rule, row.mass), row.top > score
        under, over = limit * (1 - spec.rounding), limit * (1 + spec.rounding)
        at_most = tl.sum(tl.where(higher, row.masses, 0.0))
        at_least, is_best = at_most * 0, score == row.peak
        if possible & ~is_best & (at_most >= under):
            at_least = tl.sum(tl.where(higher, mass_lower_bounds(row, score, spec), 0.0))
            if at_least <= over:
                at_least = mass_above(row, score, spec)
                at_most = at_least
        accepted, rejected = possible & (is_best | (at_most < under)), ~possible | (at_least > over)
    return accepted, rejected


@triton.jit
def _gumbel_max(row: Row, key: tl.tuple, kept: Kept, spec: tl.constexpr) -> tl.tensor:
    """The kept token with the largest log weight plus noise."""
    places = (
        tl.arange(0, _GUMBEL_BLOCKS)[:, None] * spec.block_size
        + tl.arange(0, spec.block_size)[None, :]
    )
    best, best_tokens = (
        tl.full(places.shape, -INF, tl.float32),
        tl.full(places.shape, _NO_TOKEN, tl.int32),
    )
    start, blocks = kept.size * 0, (kept.size + spec.block_size - 1) // spec.block_size
    if kept.size > POOL:
        blocks = list_blocks(row, kept.floor, spec)
    while start < blocks:
        if kept.size > POOL:
            scores, tokens = read_listed(row, start, blocks, _GUMBEL_BLOCKS, spec)
        else:
            scores, tokens = read_pool(row, start * spec.block_size + places, kept.size, spec)
        perturbed = log_weight(row.rule, scores, row.peak, spec)
        perturbed += gumbel(key, start * 0 + 2 * spec.rounds, tokens, spec)
        is_ahead = (level_of(scores, spec) >= kept.floor) & (perturbed > best)
        best, best_tokens = (
            tl.where(is_ahead, perturbed, best),
            tl.where(is_ahead, tokens, best_tokens),
        )
        start += _GUMBEL_BLOCKS
    return tl.min(tl.where(best == tl.max(best), best_tokens, _NO_TOKEN))
