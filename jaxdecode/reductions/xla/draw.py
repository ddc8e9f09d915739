"""One token from each row, by the plan in `jaxdecode.reductions.noise`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode.reductions.constants import BLOCK, ROUNDS
from jaxdecode.reductions.noise import Keys, Noise
from jaxdecode.reductions.rows import Rows
from jaxdecode.reductions.sharding import vary_like
from jaxdecode.reductions.xla.blocks import first_best, take
from jaxdecode.reductions.xla.control import group_size, update_rows
from jaxdecode.reductions.xla.entries import noise_of
from jaxdecode.reductions.xla.summary import Group, map_groups, row_sum
from jaxdecode.reductions.xla.threshold import Kept, map_kept


class _Proposal(NamedTuple):
    """A row's latest candidate. If rounding could decide, it is neither accepted nor rejected."""

    token: Int32[Array, "rows 1"]
    score: Float32[Array, "rows 1"]
    accepted: Bool[Array, "rows 1"]
    rejected: Bool[Array, "rows 1"]


def draw(batch: Rows, keys: Keys) -> Int32[Array, " rows"]:
    """A token from each row's filtered distribution, or -1 from an invalid row."""

    def select(group: Group) -> Int32[Array, " rows"]:
        noise = noise_of(keys, batch.count, group.index)
        token = jnp.where(group.rule.is_greedy, group.best_token(), _draw(group, noise))
        return jnp.where(group.is_valid, token, -1)[:, 0]

    return map_groups(select, batch)


def _draw(group: Group, noise: Noise) -> Int32[Array, "rows 1"]:
    if not group.batch.has_filters:
        return _propose(group, noise, jnp.int32(0), group.top >= group.rule.lowest)[0]

    random = group.is_valid & ~group.rule.is_greedy
    last = _rejection_rounds(group, noise, random & ~group.rule.has_top_k)

    def draw_exactly(
        some: Group, rows: Int32[Array, " some"], kept: Kept
    ) -> Int32[Array, "some 1"]:
        perturbed = some.rule.log_weight(kept.scores, some.peak)
        perturbed += _rows_of(noise, rows).for_kept(kept.tokens)
        perturbed = jnp.where(kept.scores >= kept.floor, perturbed, -jnp.inf)
        winner = take(kept.tokens, first_best(perturbed))
        if kept.columns.is_split:
            has_best = (best := perturbed.max(1, keepdims=True)) == kept.columns.largest(best)
            winner = -kept.columns.largest(jnp.where(has_best, -winner, -kept.columns.vocab))
        is_kept = ~last.rejected[rows] & (last.score[rows] >= kept.floor)
        return jnp.where(is_kept, last.token[rows], winner)

    return map_kept(group, random & ~last.accepted, draw_exactly, last.token)


def _rejection_rounds(group: Group, noise: Noise, wanted: Bool[Array, "rows 1"]) -> _Proposal:
    """Proposes tokens until one is not rejected, or the rounds run out."""
    rule = group.rule
    least = rule.least(group.peak)

    def unfinished(state: tuple[Int32[Array, ""], _Proposal]) -> Bool[Array, ""]:
        number, last = state
        return (number < ROUNDS) & (wanted & last.rejected).any()

    def attempt(state: tuple[Int32[Array, ""], _Proposal]) -> tuple[Int32[Array, ""], _Proposal]:
        number, last = state
        active = wanted & last.rejected
        # All kept tokens score above a rejected one, so other blocks need not be offered again.
        token, score = _propose(
            group, noise, number, (group.top > last.score) & (group.top >= least)
        )
        possible = active & (score > last.score) & (score >= least)
        accepted, rejected = _judge(group, score, possible)
        new = _Proposal(token, jnp.maximum(score, last.score), accepted, rejected)
        return number + 1, jax.tree.map(lambda a, b: jnp.where(active, a, b), new, last)

    nothing = _Proposal(
        token=jnp.full(wanted.shape, -1, jnp.int32),
        score=jnp.full(wanted.shape, -jnp.inf, jnp.float32),
        accepted=jnp.zeros(wanted.shape, bool),
        rejected=jnp.ones(wanted.shape, bool),
    )
    return lax.while_loop(unfinished, attempt, (jnp.int32(0), vary_like(nothing, wanted)))[1]


def _propose(
    group: Group, noise: Noise, attempt: Int32[Array, ""], offered: Bool[Array, "rows blocks"]
) -> tuple[Int32[Array, "rows 1"], Float32[Array, "rows 1"]]:
    """A token of the offered blocks, in proportion to its weight, and its score."""
    perturbed = group.rule.log_weight(group.top, group.peak) + jnp.log(group.total)
    perturbed += noise.for_blocks(attempt, lax.broadcasted_iota(jnp.int32, perturbed.shape, 1))
    block = first_best(jnp.where(offered, perturbed, -jnp.inf))
    scores, tokens = group.read(block)
    perturbed = group.rule.log_weight(scores, take(group.top, block)) + noise.for_tokens(
        attempt, tokens
    )
    winner = first_best(perturbed)
    return take(tokens, winner), take(scores, winner)


def _judge(
    group: Group, score: Float32[Array, "rows 1"], possible: Bool[Array, "rows 1"]
) -> tuple[Bool[Array, "rows 1"], Bool[Array, "rows 1"]]:
    """Whether top-p surely keeps, and whether it surely drops, a token with this score."""
    rule = group.rule
    if rule.top_p is None:
        return possible, ~possible
    limit, mass, higher = rule.mass_limit(group.mass), group.block_mass, group.top > score
    at_most = jnp.where(higher, mass, 0.0).sum(1, keepdims=True)
    # A lower bound on a block's mass above `score`: its best token's weight, or its mass less the
    # most that its other tokens could weigh at or below `score`.
    sure = mass - (BLOCK - 1) * rule.weight(score, group.peak)
    sure = jnp.maximum(sure, rule.weight(group.top, group.peak))
    at_least = jnp.where(higher, sure, 0.0).sum(1, keepdims=True)
    is_best = score == group.peak
    decided = is_best | rule.surely_under(at_most, limit) | rule.surely_over(at_least, limit)

    def sum_above(rows: Int32[Array, " some"]) -> tuple[Array, Array]:
        some = group[rows]
        scores, _ = some.read_all()
        above = row_sum(jnp.where(scores > score[rows], some.rule.weight(scores, some.peak), 0.0))
        above = group.batch.columns.add(above)
        return above, above

    at_least, at_most = update_rows(
        (possible & ~decided)[:, 0], sum_above, (at_least, at_most), group_size(rule.vocab)
    )
    accepted = possible & (is_best | rule.surely_under(at_most, limit))
    return accepted, ~possible | rule.surely_over(at_least, limit)


def _rows_of(noise: Noise, rows: Int32[Array, " some"]) -> Noise:
    return Noise(noise.threefry, (noise.key[0][rows], noise.key[1][rows]))
