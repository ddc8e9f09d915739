"""A row together with its rule: its peak, its mass, and where its filters cut."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from pallas_kernels.contract import Rows, Rule
from pallas_kernels.mosaic import team
from pallas_kernels.mosaic.launch import rule_of, source_of
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.primitives import Ref
from pallas_kernels.mosaic.reading import padding, reader, score_dtype
from pallas_kernels.mosaic.row import NO_TOKEN, POOL, Row, Scratch, first_best, load_summary
from pallas_kernels.mosaic.search import (
    Count,
    Flag,
    Level,
    Mass,
    Pool,
    Tally,
    Weights,
    search,
    tally_pool,
)
from pallas_kernels.mosaic.summary import shares_summary, team_size


class Kept(NamedTuple):
    """The tokens at level `floor` or above, their mass, and the pool that the search left."""

    floor: Level
    mass: Mass
    pool: Pool


def scratch_types(batch: Rows) -> tuple[Any, ...]:
    """The shared memory that `FilteredRow.open` takes."""
    return Scratch.types(batch.vocab, warpgroups(batch)) if batch.has_filters else ()


def warpgroups(batch: Rows) -> int:
    """How many work on each row. The batch has no say, since this sets the order of sums.

    Top-p alone can reread a whole row, which more threads speed up. Under top-k a row's time goes
    to short steps, which they slow down.
    """
    is_open = "top_p" in batch.settings and "top_k" not in batch.settings
    return team_size(batch.vocab) if is_open else 1


@dataclasses.dataclass(frozen=True)
class FilteredRow:
    """One row in stage 2.

    Attributes:
      row: its scores.
      rule: its rule.
      peak: its largest score.
      total: each block's sum of weights, where the block's largest score weighs 1.
      weights: weights where the peak weighs 1.
      mass: their sum.
      is_valid: whether it has a token to draw.
    """

    row: Row
    rule: Rule
    peak: Float32[Array, ""]
    total: Float32[Array, " blocks"]
    weights: Weights
    mass: Mass
    is_valid: Flag

    @classmethod
    def open(
        cls,
        batch: Rows,
        index: Int32[Array, ""],
        summary: tuple[Ref, Ref],
        scratch: tuple[Ref, ...],
    ) -> "FilteredRow":
        """Loads a row's settings and its summary."""
        rule, (source, exists) = rule_of(batch, index), source_of(batch, index)
        top, total = (
            load_summary(ref, source if shares_summary(batch) else index) for ref in summary
        )
        row = Row(
            read=reader(batch, rule, source),
            vocab=batch.vocab,
            fill=padding(batch.scores.dtype, rule.dead),
            order=Order(score_dtype(batch), linear=not batch.from_probs),
            top=top,
            scratch=Scratch(*scratch) if scratch else None,
        )
        peak = team.largest(top)
        weights = Weights(lambda scores: rule.weight(scores, peak), rule.weight(top, peak) * total)
        mass = team.total(weights.blocks)
        is_valid = exists & rule.is_valid(peak) & (mass > 0)  # A NaN anywhere reaches the mass.
        return cls(row, rule, peak, total, weights, mass, is_valid)

    def best_token(self) -> Int32[Array, ""]:
        """The lowest token among the maxima."""
        return first_best(*self.row.read_block(first_best(self.row.top, self.row.blocks)))

    def find_kept(self) -> Kept:
        """Applies the filters. Top-p within top-k takes a second search, on the same pool."""
        row, rule = self.row, self.rule
        nested, peak = rule.is_nested, row.order.level(self.peak)
        least = row.order.ceiling(rule.least(self.peak))
        lowest = row.order.ceiling(jnp.float32(rule.lowest))

        def apply(stage: Count, kept: Kept) -> Kept:
            count_only = nested & (stage == 0)
            low = jnp.where(count_only, kept.floor, jnp.maximum(kept.floor, least))
            goal = Tally(
                jnp.where(stage == 0, rule.count_limit, NO_TOKEN),
                jnp.where(count_only, jnp.inf, rule.mass_limit(kept.mass)),
            )
            span, pool = search(row, self.weights, low, peak, goal, kept.pool)
            # A span that never fitted the pool is one level, so its tokens all weigh the same.
            tied = span.inside.astype(jnp.float32) * self.weights.of(row.order.score(span.low))
            mass = lax.cond(
                pool.size <= POOL,
                lambda: tally_pool(row, self.weights, pool, span.low).mass,
                lambda: span.above.mass + tied,
            )
            return Kept(span.low, mass, pool)

        stages = 1 + nested.astype(jnp.int32)
        return lax.fori_loop(jnp.int32(0), stages, apply, Kept(lowest, self.mass, Pool.unfilled()))
