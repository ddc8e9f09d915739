"""Stage 2: the exact score at which a row's filters cut, and what lies above it.

Most rows are settled by a sorted shortlist of their best tokens. The rest bisect the whole row.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode.reductions.columns import Columns
from jaxdecode.reductions.constants import BLOCK
from jaxdecode.reductions.sharding import vary_like
from jaxdecode.reductions.xla.blocks import take
from jaxdecode.reductions.xla.control import group_size, update_rows
from jaxdecode.reductions.xla.summary import Group, row_sum
from jaxdecode.reductions.xla.top_k import from_ordinal, to_ordinal

Tree = TypeVar("Tree")

# The first holds the usual k of 50 with its ties. The second is tried only where that fails.
SHORTLISTS = (64, 256)


class Kept(NamedTuple):
    """Candidates that include all of a row's kept tokens, which are those that reach `floor`.

    `columns` says whether other devices hold some of the candidates.
    """

    scores: Float32[Array, "rows candidates"]
    tokens: Int32[Array, "rows candidates"]
    floor: Float32[Array, "rows 1"]
    columns: Columns


def map_kept(
    group: Group,
    wanted: Bool[Array, "rows 1"],
    finish: Callable[[Group, Int32[Array, " some"], Kept], Tree],
    results: Tree,
    shortlists: tuple[int, ...] = SHORTLISTS,
) -> Tree:
    """Replaces the wanted rows of `results` by `finish(those rows, their places, kept tokens)`."""
    vocab, pending = group.batch.vocab, wanted[:, 0]
    for length in shortlists:

        def try_shortlist(
            rows: Int32[Array, " some"], length: int = length
        ) -> tuple[Tree, Bool[Array, " some"]]:
            kept, complete = shortlist(group[rows], length)
            return finish(group[rows], rows, kept), ~complete[:, 0]

        size = group_size(min(length * BLOCK, vocab))
        results, pending = update_rows(pending, try_shortlist, (results, pending), size)
        if length >= vocab:
            return results

    def bisect(rows: Int32[Array, " some"]) -> Tree:
        return finish(group[rows], rows, _bisect(group[rows]))

    return update_rows(pending, bisect, results, group_size(vocab))


def shortlist(group: Group, length: int) -> tuple[Kept, Bool[Array, "rows 1"]]:
    """The filters applied to the best `length` tokens, and whether no other token matters."""
    rule, length = group.rule, min(length, group.batch.vocab)
    scores, tokens = group.best(length, is_stable=False)
    weights = rule.weight(scores, group.peak)
    places = jnp.broadcast_to(jnp.minimum(rule.count_limit, length) - 1, group.peak.shape)
    k_floor = jnp.where(rule.count_limit <= length, take(scores, places), rule.lowest)
    k_mass = jnp.where(scores >= k_floor, weights, 0.0).sum(1, keepdims=True)
    limit = rule.mass_limit(jnp.where(rule.is_nested, k_mass, group.mass))
    # The token that brings the mass to the limit is the last one kept, along with its ties.
    p_floor = jnp.where(weights.cumsum(1) >= limit, scores, rule.lowest).max(1, keepdims=True)
    floor = jnp.maximum(jnp.maximum(k_floor, p_floor), rule.least(group.peak))
    needed = jnp.where(rule.is_nested, jnp.maximum(k_floor, rule.lowest), floor)
    kept = Kept(scores, tokens, floor, Columns(length, length))
    return kept, (scores[:, -1:] < needed) | (length == rule.vocab)


def _bisect(group: Group) -> Kept:
    rule, columns, (scores, tokens) = group.rule, group.batch.columns, group.read_all()
    weights = rule.weight(scores, group.peak)

    def mass_from(floor: Float32[Array, "rows 1"]) -> Float32[Array, "rows 1"]:
        return columns.add(row_sum(jnp.where(scores >= floor, weights, 0.0)))

    def count_from(floor: Float32[Array, "rows 1"]) -> Int32[Array, "rows 1"]:
        return columns.sum(scores >= floor)

    floor, mass = rule.least(group.peak), group.mass
    if rule.top_k is not None:
        k_floor = _highest(lambda floor: count_from(floor) >= rule.count_limit, group)
        mass = jnp.where(rule.is_nested, mass_from(k_floor), mass)
        floor = jnp.maximum(floor, k_floor)
    if rule.top_p is not None:
        limit = rule.mass_limit(mass)
        floor = jnp.maximum(floor, _highest(lambda floor: mass_from(floor) >= limit, group))
    return Kept(scores, tokens, floor, columns)


def _highest(
    holds: Callable[[Float32[Array, "rows 1"]], Bool[Array, "rows 1"]], group: Group
) -> Float32[Array, "rows 1"]:
    """The highest score up to the peak at which `holds` is true, or else the lowest score."""

    def set_bit(step: Int32[Array, ""], found: Int32[Array, "rows 1"]) -> Int32[Array, "rows 1"]:
        trial = found + (jnp.int32(1) << (31 - step))  # The first step wraps round to zero.
        floor = from_ordinal(trial)
        possible = (floor <= group.peak) & holds(floor)
        return jnp.where((trial < lowest) | possible, trial, found)

    lowest = to_ordinal(jnp.float32(group.rule.lowest))
    start = vary_like(jnp.full(group.peak.shape, np.iinfo(np.int32).min, jnp.int32), group.peak)
    found = lax.fori_loop(jnp.int32(0), jnp.int32(32), set_bit, start)
    return from_ordinal(jnp.maximum(found, lowest))
