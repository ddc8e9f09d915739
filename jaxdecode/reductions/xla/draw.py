"""One token from each row, by the plan in `jaxdecode.reductions.noise`.

A CPU takes the plan step by step, and does costly work only for the rows that need it. On an
accelerator every such decision costs as much as ten small operations. So there all rows first go
through a fixed sequence of operations, and only those that it leaves open take the steps.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode.reductions.constants import BLOCK, ROUNDS
from jaxdecode.reductions.noise import Keys, Noise, Pair
from jaxdecode.reductions.rows import Cut, Rows
from jaxdecode.reductions.sharding import vary_like
from jaxdecode.reductions.xla import control
from jaxdecode.reductions.xla.blocks import first_best, take
from jaxdecode.reductions.xla.control import group_size, update_rows
from jaxdecode.reductions.xla.cut import cut
from jaxdecode.reductions.xla.entries import noise_of
from jaxdecode.reductions.xla.summary import Group, map_groups, row_sum
from jaxdecode.reductions.xla.threshold import SHORTLISTS, Kept, map_kept, shortlist


class _Proposal(NamedTuple):
    """A row's latest candidate. If rounding could decide, it is neither accepted nor rejected."""

    token: Int32[Array, "rows 1"]
    score: Float32[Array, "rows 1"]
    accepted: Bool[Array, "rows 1"]
    rejected: Bool[Array, "rows 1"]


def draw(batch: Rows, keys: Keys) -> Int32[Array, " rows"]:
    """A token from each row's filtered distribution, or -1 from an invalid row."""

    def select(group: Group) -> Int32[Array, " rows"]:
        token = _draw(group, noise_of(keys, batch.count, group.index))
        return jnp.where(group.is_valid, token, -1)[:, 0]

    return map_groups(select, batch, weigh=not _starts_without_mass(batch))


def draw_and_cut(batch: Rows, keys: Keys) -> tuple[Int32[Array, " rows"], Cut]:
    """What `draw` and `cut` give."""
    return draw(batch, keys), cut(batch)


def _starts_without_mass(batch: Rows) -> bool:
    """Whether the fixed sequence is a shortlist, and top-p measures only what top-k kept."""
    return control.on_accelerator() and "top_k" in batch.settings and not batch.joint


def _draw(group: Group, noise: Noise) -> Int32[Array, "rows 1"]:
    rule = group.rule
    random = group.is_valid & ~rule.is_greedy

    def unless_greedy(token: Int32[Array, "rows 1"]) -> Int32[Array, "rows 1"]:
        return jnp.where(rule.is_greedy, group.best_token(), token)

    if not group.batch.has_filters:
        return unless_greedy(_propose(group, noise, jnp.int32(0), group.top >= rule.lowest)[0])
    if not control.on_accelerator():
        return unless_greedy(_draw_in_steps(group, noise, random))

    def by_rejection(wanted: Bool[Array, "rows 1"]) -> Int32[Array, "rows 1"]:
        weighed = group.weighed() if _starts_without_mass(group.batch) else group
        token = jnp.where(rule.has_top_k, -1, _all_rounds(weighed, noise))
        in_steps = functools.partial(_draw_in_steps, weighed, noise)
        return unless_greedy(_complete(token, wanted & random, in_steps))

    if rule.top_k is None:
        return by_rejection(random)
    return _complete(_from_shortlist(group, noise), group.is_valid, by_rejection)


def _from_shortlist(group: Group, noise: Noise) -> Int32[Array, "rows 1"]:
    """The token of a greedy or top-k row, if its best tokens settle it, or else -1."""
    kept, is_complete = shortlist(group, SHORTLISTS[0])
    drawn = jnp.where(group.rule.has_top_k & is_complete, _gumbel_max(group, noise, kept), -1)
    is_best = kept.scores == group.peak
    first = jnp.where(is_best, kept.tokens, group.batch.vocab).min(1, keepdims=True)
    # If even the last token ties with the best, a lower one that ties may have been left out.
    return jnp.where(group.rule.is_greedy, jnp.where(is_best[:, -1:], -1, first), drawn)


def _complete(
    token: Int32[Array, "rows 1"],
    wanted: Bool[Array, "rows 1"],
    draw: Callable[[Bool[Array, "rows 1"]], Int32[Array, "rows 1"]],
) -> Int32[Array, "rows 1"]:
    """Calls `draw` for the wanted rows that have no token yet, if there are any."""
    is_open = wanted & (token < 0)
    return lax.cond(is_open.any(), lambda: jnp.where(is_open, draw(is_open), token), lambda: token)


def _all_rounds(group: Group, noise: Noise) -> Int32[Array, "rows 1"]:
    """Proposes every round's token at once, and judges them all in one read of the row.

    It gives what the steps give, or else -1.
    """
    rule, least = group.rule, group.rule.least(group.peak)

    def propose(attempt: Int32[Array, ""], key: Pair) -> tuple[Array, Array]:
        return _propose(group, Noise(noise.threefry, key), attempt, group.top >= least)

    # The keys are mapped too, since JAX's Threefry fails on a CPU if only the counters are.
    keys = jax.tree.map(lambda word: lax.broadcast(word, (ROUNDS,)), noise.key)
    tokens, scores = jax.vmap(propose)(jnp.arange(ROUNDS, dtype=jnp.int32), keys)
    masses = [None] * ROUNDS if rule.top_p is None else _masses_above(group, scores)
    chosen, is_open, highest = jnp.full_like(tokens[0], -1), group.is_valid, jnp.float32(-jnp.inf)
    for token, score, above in zip(tokens, scores, masses, strict=True):
        accepted, rejected = score >= least, score < least
        if above is not None:
            limit = rule.mass_limit(group.mass)
            accepted &= (score == group.peak) | rule.surely_under(above, limit)
            rejected |= rule.surely_over(above, limit)
            # The token stands only if the rejections so far would still have offered its block.
            is_open &= take(group.top, token // BLOCK) > rule.ruled_out(highest)
        chosen = jnp.where(is_open & accepted, token, chosen)
        is_open, highest = is_open & rejected, jnp.maximum(highest, score)
    return chosen


def _masses_above(
    group: Group, scores: Float32[Array, "rounds rows 1"]
) -> list[Float32[Array, "rows 1"]]:
    row = group.read_all()[0]
    weights = group.rule.weight(row, group.peak)
    parts = [jnp.where(row > score, weights, 0.0) for score in scores]
    zeros = vary_like([jnp.float32(0)] * len(parts), parts)
    # As one reduction, since a GPU would end each of several with a launch of its own.
    sums = lax.reduce(parts, zeros, lambda a, b: jax.tree.map(jnp.add, a, b), dimensions=(1,))
    return [group.batch.columns.add(each[:, None]) for each in sums]


def _draw_in_steps(
    group: Group, noise: Noise, wanted: Bool[Array, "rows 1"]
) -> Int32[Array, "rows 1"]:
    last = _rejection_rounds(group, noise, wanted & ~group.rule.has_top_k)

    def draw_exactly(
        some: Group, rows: Int32[Array, " some"], kept: Kept
    ) -> Int32[Array, "some 1"]:
        is_kept = ~last.rejected[rows] & (last.score[rows] >= kept.floor)
        return jnp.where(is_kept, last.token[rows], _gumbel_max(some, _rows_of(noise, rows), kept))

    # Rows seldom get here on an accelerator, where each shortlist takes seconds to compile.
    shortlists = SHORTLISTS[1:] if control.on_accelerator() else SHORTLISTS
    return map_kept(group, wanted & ~last.accepted, draw_exactly, last.token, shortlists)


def _gumbel_max(group: Group, noise: Noise, kept: Kept) -> Int32[Array, "rows 1"]:
    """The kept token with the largest log weight plus noise."""
    perturbed = group.rule.log_weight(kept.scores, group.peak) + noise.for_kept(kept.tokens)
    perturbed = jnp.where(kept.scores >= kept.floor, perturbed, -jnp.inf)
    winner = take(kept.tokens, first_best(perturbed))
    if not kept.columns.is_split:
        return winner
    has_best = (best := perturbed.max(1, keepdims=True)) == kept.columns.largest(best)
    return -kept.columns.largest(jnp.where(has_best, -winner, -kept.columns.vocab))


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
        offered = (group.top > rule.ruled_out(last.score)) & (group.top >= least)
        token, score = _propose(group, noise, number, offered)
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
