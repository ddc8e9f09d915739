"""One token from each row: rejection rounds on the summary, or else a race among kept tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.contract import Keys, Noise, Rows
from pallas_kernels.limits import NO_TOKEN
from pallas_kernels.mosaic import team
from pallas_kernels.mosaic.filters import FilteredRow, Kept, scratch_type, warpgroups
from pallas_kernels.mosaic.launch import launch, noise_of
from pallas_kernels.mosaic.primitives import Layout, Ref
from pallas_kernels.mosaic.row import Scratch, first_best, per_thread
from pallas_kernels.mosaic.summary import Summary, summarise
from pallas_kernels.mosaic.tally import Count, Flag, Mass, mass_above


class _Proposal(NamedTuple):
    """A row's latest candidate. One neither accepted nor rejected is too close to call."""

    token: Int32[Array, ""]
    score: Float32[Array, ""]
    accepted: Flag
    rejected: Flag


class _Leaders(NamedTuple):
    """The best of the race so far, in each thread."""

    race: Float32[Array, " threads"]
    token: Int32[Array, " threads"]


def draw(batch: Rows, keys: Keys) -> Int32[Array, " rows"]:
    """A token from each row's filtered distribution, or -1 from an invalid row."""

    def draw(
        index: Count,
        batch: Rows,
        keys: Keys,
        summary: Summary,
        tokens: Ref,
        scratch: Scratch | None,
    ) -> None:
        noise = noise_of(keys, batch.count, index)
        filtered = FilteredRow.open(batch, index, summary, scratch)

        def at_random() -> Int32[Array, ""]:
            if batch.has_filters:
                return _draw_filtered(filtered, noise, batch.constants.ROUNDS)
            return _propose(
                filtered, noise, jnp.int32(0), filtered.row.top >= filtered.rule.lowest
            )[0]

        valid, greedy = filtered.is_valid, filtered.rule.is_greedy
        token = lax.cond(valid & greedy, filtered.best_token, lambda: jnp.int32(-1))
        tokens[index] = lax.cond(valid & ~greedy, at_random, lambda: token)

    output = jax.ShapeDtypeStruct((batch.count,), jnp.int32)
    inputs, scratch = (batch, keys, summarise(batch)), (scratch_type(batch),)
    return launch(draw, batch.count, inputs, (output,), scratch, warpgroups(batch))[0]


def _draw_filtered(filtered: FilteredRow, noise: Noise, rounds: int) -> Int32[Array, ""]:
    last = _rejection_rounds(filtered, noise, rounds)

    def settle() -> Int32[Array, ""]:
        kept = filtered.find_kept()
        stands = ~last.rejected & (filtered.row.order.level(last.score) >= kept.floor)
        return lax.cond(~stands, lambda: _race(filtered, noise, kept), lambda: last.token)

    return lax.cond(~last.accepted, settle, lambda: last.token)


def _rejection_rounds(filtered: FilteredRow, noise: Noise, rounds: int) -> _Proposal:
    """Proposes tokens until one is not rejected, or the rounds run out. Top-k has no rounds."""
    rule, top = filtered.rule, filtered.row.top
    least = rule.least(filtered.peak)

    def unfinished(state: tuple[Count, _Proposal]) -> Flag:
        number, last = state
        return (number < rounds) & last.rejected & ~rule.has_top_k

    def attempt(state: tuple[Count, _Proposal]) -> tuple[Count, _Proposal]:
        number, last = state
        # All kept tokens score above a rejected one, so other blocks need not be offered again.
        token, score = _propose(filtered, noise, number, (top > last.score) & (top >= least))
        accepted, rejected = _judge(filtered, score, (score > last.score) & (score >= least))
        return number + 1, _Proposal(token, jnp.maximum(score, last.score), accepted, rejected)

    true = filtered.is_valid  # Mosaic GPU has no boolean constants.
    nothing = _Proposal(jnp.int32(-1), jnp.float32(-jnp.inf), accepted=~true, rejected=true)
    return lax.while_loop(unfinished, attempt, (jnp.int32(0), nothing))[1]


def _propose(
    filtered: FilteredRow, noise: Noise, attempt: Count, offered: Bool[Array, " blocks"]
) -> tuple[Int32[Array, ""], Float32[Array, ""]]:
    """A token of the offered blocks, in proportion to its weight, and its score."""
    row, rule = filtered.row, filtered.rule
    race = rule.log_weight(row.top, filtered.peak) + jnp.log(filtered.total)
    race += noise.for_blocks(attempt, row.blocks)
    scores, tokens = row.read_block(first_best(jnp.where(offered, race, -jnp.inf), row.blocks))
    race = noise.for_tokens(attempt, tokens) + rule.log_weight(scores, filtered.peak)
    token = first_best(race, tokens)
    return token, team.largest(jnp.where(tokens == token, scores, -jnp.inf))


def _judge(filtered: FilteredRow, score: Float32[Array, ""], possible: Flag) -> tuple[Flag, Flag]:
    """Whether top-p surely keeps, and whether it surely drops, a token with this score."""
    row, rule, weights = filtered.row, filtered.rule, filtered.weights
    if rule.top_p is None:
        return possible, ~possible
    limit, higher = rule.mass_limit(filtered.mass), row.top > score
    at_most = team.total(jnp.where(higher, weights.blocks, 0.0))
    at_least = team.total(jnp.where(higher, weights.sure(row.top, score), 0.0))
    is_best = score == filtered.peak
    decided = is_best | rule.surely_under(at_most, limit) | rule.surely_over(at_least, limit)

    def count_up() -> tuple[Mass, Mass]:
        above = mass_above(row, weights, score)
        return above, above

    at_least, at_most = lax.cond(possible & ~decided, count_up, lambda: (at_least, at_most))
    accepted = possible & (is_best | rule.surely_under(at_most, limit))
    return accepted, ~possible | rule.surely_over(at_least, limit)


def _race(filtered: FilteredRow, noise: Noise, kept: Kept) -> Int32[Array, ""]:
    """The kept token with the largest log weight plus noise."""
    row = filtered.row

    def visit(leaders: _Leaders, scores: Array, tokens: Array, _: Layout) -> _Leaders:
        race = filtered.rule.log_weight(scores, filtered.peak) + noise.for_race(tokens)
        leads = (row.order.level(scores) >= kept.floor) & (race > leaders.race)
        return _Leaders(
            jnp.where(leads, race, leaders.race), jnp.where(leads, tokens, leaders.token)
        )

    def over_blocks() -> _Leaders:
        listed = row.list_blocks(kept.floor)
        return row.sweep(listed, visit, leaders, blocks=1)

    leaders = _Leaders(per_thread(-jnp.inf, jnp.float32), per_thread(NO_TOKEN, jnp.int32))
    leaders = row.scan_pool(jnp.where(kept.pool.is_complete, kept.pool.size, 0), visit, leaders)
    final = lax.cond(~kept.pool.is_complete, over_blocks, lambda: leaders)
    return first_best(final.race, final.token)
