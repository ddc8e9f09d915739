"""One token from each row: rejection rounds on the summary, or else Gumbel-max on kept tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.contract import Cut, Keys, Noise, Rows
from pallas_kernels.limits import NO_TOKEN
from pallas_kernels.mosaic import warpgroups
from pallas_kernels.mosaic.counting import Count, Flag, Mass, mass_above
from pallas_kernels.mosaic.cut import as_cut, cut_types, write_cut
from pallas_kernels.mosaic.filters import FilteredRow, Kept, launch_rows
from pallas_kernels.mosaic.launch import noise_of
from pallas_kernels.mosaic.primitives import Layout
from pallas_kernels.mosaic.row import first_best, per_thread
from pallas_kernels.mosaic.summary import Summary


class _Proposal(NamedTuple):
    """A row's latest candidate. If rounding could decide, it is neither accepted nor rejected."""

    token: Int32[Array, ""]
    score: Float32[Array, ""]
    accepted: Flag
    rejected: Flag


class _Argmax(NamedTuple):
    """Each thread's largest perturbed log weight so far, and its token."""

    perturbed: Float32[Array, " threads"]
    token: Int32[Array, " threads"]


def draw(batch: Rows, keys: Keys) -> Int32[Array, " rows"]:
    """A token from each row's filtered distribution, or -1 from an invalid row."""

    def draw(index: Count, batch: Rows, summary: Summary, keys: Keys, *refs: Any) -> None:
        tokens, scratch = refs
        noise = noise_of(keys, batch.count, index)
        tokens[index] = _token(FilteredRow.open(batch, index, summary, scratch), batch, noise, None)

    return launch_rows(draw, batch, (keys,), (_tokens_type(batch),))[0]


def draw_and_cut(batch: Rows, keys: Keys) -> tuple[Int32[Array, " rows"], Cut]:
    """What `draw` and `cut` give. With the threshold known, a draw need not sum any mass."""

    def draw_and_cut(index: Count, batch: Rows, summary: Summary, keys: Keys, *refs: Any) -> None:
        tokens, *outputs, scratch = refs
        noise = noise_of(keys, batch.count, index)
        filtered = FilteredRow.open(batch, index, summary, scratch)
        tokens[index] = _token(filtered, batch, noise, write_cut(filtered, batch, index, outputs))

    outputs = _tokens_type(batch), *cut_types(batch)
    tokens, *cut = launch_rows(draw_and_cut, batch, (keys,), outputs)
    return tokens, as_cut(batch, cut)


def _tokens_type(batch: Rows) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((batch.count,), jnp.int32)


def _token(filtered: FilteredRow, batch: Rows, noise: Noise, kept: Kept | None) -> Int32[Array, ""]:
    def at_random() -> Int32[Array, ""]:
        if batch.has_filters:
            return _draw_filtered(filtered, noise, batch.constants.ROUNDS, kept)
        return _propose(filtered, noise, jnp.int32(0), filtered.row.top >= filtered.rule.lowest)[0]

    valid, greedy = filtered.is_valid, filtered.rule.is_greedy
    token = lax.cond(valid & greedy, filtered.best_token, lambda: jnp.int32(-1))
    return lax.cond(valid & ~greedy, at_random, lambda: token)


def _draw_filtered(
    filtered: FilteredRow, noise: Noise, rounds: int, known: Kept | None
) -> Int32[Array, ""]:
    last = _rejection_rounds(filtered, noise, rounds, known)

    def draw_exactly() -> Int32[Array, ""]:
        kept = known or filtered.find_kept()
        is_kept = ~last.rejected & (filtered.row.order.level(last.score) >= kept.floor)
        return lax.cond(~is_kept, lambda: _gumbel_max(filtered, noise, kept), lambda: last.token)

    return lax.cond(~last.accepted, draw_exactly, lambda: last.token)


def _rejection_rounds(
    filtered: FilteredRow, noise: Noise, rounds: int, kept: Kept | None
) -> _Proposal:
    """Proposes tokens until one is not rejected, or the rounds run out. Top-k has no rounds."""
    rule, top = filtered.rule, filtered.row.top
    least = rule.least(filtered.peak)

    def unfinished(state: tuple[Count, _Proposal]) -> Flag:
        number, last = state
        return (number < rounds) & last.rejected & ~rule.has_top_k

    def attempt(state: tuple[Count, _Proposal]) -> tuple[Count, _Proposal]:
        number, last = state
        offered = (top > rule.ruled_out(last.score)) & (top >= least)
        token, score = _propose(filtered, noise, number, offered)
        accepted, rejected = _judge(filtered, score, (score > last.score) & (score >= least), kept)
        return number + 1, _Proposal(token, jnp.maximum(score, last.score), accepted, rejected)

    true = filtered.is_valid  # Mosaic GPU has no boolean constants.
    nothing = _Proposal(jnp.int32(-1), jnp.float32(-jnp.inf), accepted=~true, rejected=true)
    return lax.while_loop(unfinished, attempt, (jnp.int32(0), nothing))[1]


def _propose(
    filtered: FilteredRow, noise: Noise, attempt: Count, offered: Bool[Array, " blocks"]
) -> tuple[Int32[Array, ""], Float32[Array, ""]]:
    """A token of the offered blocks, in proportion to its weight, and its score."""
    row, rule = filtered.row, filtered.rule
    perturbed = rule.log_weight(row.top, filtered.peak) + jnp.log(filtered.total)
    perturbed += noise.for_blocks(attempt, row.blocks)
    scores, tokens = row.read_block(first_best(jnp.where(offered, perturbed, -jnp.inf), row.blocks))
    perturbed = noise.for_tokens(attempt, tokens) + rule.log_weight(scores, filtered.peak)
    token = first_best(perturbed, tokens)
    return token, warpgroups.reduce_max(jnp.where(tokens == token, scores, -jnp.inf))


def _judge(
    filtered: FilteredRow, score: Float32[Array, ""], possible: Flag, kept: Kept | None
) -> tuple[Flag, Flag]:
    """Whether top-p surely keeps, and whether it surely drops, a token with this score."""
    row, rule, weights = filtered.row, filtered.rule, filtered.weights
    if rule.top_p is None:
        return possible, ~possible
    limit, higher = rule.mass_limit(filtered.mass), row.top > score
    assert weights.blocks is not None
    bounds = weights.lower_bound(row.top, score), weights.blocks
    at_least, at_most = warpgroups.reduce_sums(*(jnp.where(higher, each, 0.0) for each in bounds))
    is_kept = score == filtered.peak
    if kept is not None:  # All the kept tokens lie above one that is dropped.
        is_kept = row.order.level(score) >= kept.floor
        at_least = jnp.where(is_kept, at_least, jnp.maximum(at_least, kept.mass))
    decided = is_kept | rule.surely_under(at_most, limit) | rule.surely_over(at_least, limit)

    def sum_above() -> tuple[Mass, Mass]:
        above = mass_above(row, weights, score)
        return above, above

    at_least, at_most = lax.cond(possible & ~decided, sum_above, lambda: (at_least, at_most))
    accepted = possible & (is_kept | rule.surely_under(at_most, limit))
    return accepted, ~possible | rule.surely_over(at_least, limit)


def _gumbel_max(filtered: FilteredRow, noise: Noise, kept: Kept) -> Int32[Array, ""]:
    """The kept token with the largest log weight plus noise."""
    row = filtered.row

    def visit(best: _Argmax, scores: Array, tokens: Array, _: Layout) -> _Argmax:
        perturbed = filtered.rule.log_weight(scores, filtered.peak) + noise.for_kept(tokens)
        is_better = (row.order.level(scores) >= kept.floor) & (perturbed > best.perturbed)
        return _Argmax(
            jnp.where(is_better, perturbed, best.perturbed),
            jnp.where(is_better, tokens, best.token),
        )

    def over_blocks() -> _Argmax:
        listed = row.list_blocks(kept.floor)
        return row.sweep(listed, visit, best, blocks=1)

    best = _Argmax(per_thread(-jnp.inf, jnp.float32), per_thread(NO_TOKEN, jnp.int32))
    best = row.scan_pool(jnp.where(kept.pool.is_complete, kept.pool.size, 0), visit, best)
    final = lax.cond(~kept.pool.is_complete, over_blocks, lambda: best)
    return first_best(final.perturbed, final.token)
