"""A row together with its rule: its peak, its mass, and where its filters cut."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int32

from pallas_kernels.contract import Rows, Rule, shares_summary
from pallas_kernels.limits import NO_TOKEN
from pallas_kernels.mosaic import cluster, warpgroups
from pallas_kernels.mosaic.counting import (
    Count,
    CountAndMass,
    Flag,
    Level,
    Mass,
    Pool,
    Weights,
    measure_pool,
)
from pallas_kernels.mosaic.launch import launch, rule_of, source_of
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.pooling import filter_pool
from pallas_kernels.mosaic.primitives import THREADS, fold_lists, strided
from pallas_kernels.mosaic.reading import padding, reader, score_dtype
from pallas_kernels.mosaic.row import (
    POOL,
    Row,
    Scratch,
    first_best,
    from_bits,
    iota,
    load,
    load_summary,
    per_thread,
    to_bits,
)
from pallas_kernels.mosaic.search import search
from pallas_kernels.mosaic.summary import Summary, max_warpgroups, summarise


class Kept(NamedTuple):
    """The tokens at level `floor` or above, their mass, and the pool that the search left."""

    floor: Level
    mass: Mass
    pool: Pool


def launch_rows(
    body: Callable[..., None],
    batch: Rows,
    inputs: tuple[Any, ...],
    outputs: tuple[jax.ShapeDtypeStruct, ...],
) -> tuple[Array, ...]:
    """Runs `body(index, batch, summary, *inputs, *outputs, scratch)` for each row."""
    inputs, scratch = (batch, summarise(batch), *inputs), (scratch_type(batch),)
    sizes = {"num_warpgroups": warpgroups_per_row(batch), "cluster_size": members_per_row(batch)}
    return launch(body, batch.count, inputs, outputs, scratch, **sizes)


def scratch_type(batch: Rows) -> Scratch | None:
    """The shared memory that `FilteredRow.open` takes."""
    return Scratch.types(batch, warpgroups_per_row(batch)) if batch.has_filters else None


def warpgroups_per_row(batch: Rows) -> int:
    """How many warpgroups work on each row.

    It sets the order of sums, so it must not depend on the batch size, or a row's token could too.

    Top-p alone can reread a whole row, which more threads speed up. Under top-k a row's time goes
    to short steps, which they slow down.
    """
    is_top_p_alone = "top_p" in batch.settings and "top_k" not in batch.settings
    return max_warpgroups(batch) if is_top_p_alone else 1


def members_per_row(batch: Rows) -> int:
    """How many multiprocessors work on each row."""
    if not batch.settings.keys() & {"top_k", "top_p"}:
        return 1
    return cluster.size_for(batch.count, batch.vocab)


@dataclasses.dataclass(frozen=True)
class FilteredRow:
    """One row in stage 2.

    Attributes:
      row: its scores.
      rule: its rule.
      peak: its largest score.
      total: each block's sum of weights, where the block's largest score weighs 1.
      weights: weights where the peak weighs 1.
      is_valid: whether it has a token to draw.
    """

    row: Row
    rule: Rule
    peak: Float32[Array, ""]
    total: Float32[Array, " blocks"]
    weights: Weights
    is_valid: Flag

    @classmethod
    def open(
        cls, batch: Rows, index: Int32[Array, ""], summary: Summary, scratch: Scratch | None
    ) -> "FilteredRow":
        """Loads a row's settings and its summary."""
        rule, (source, exists) = rule_of(batch, index), source_of(batch, index)
        top, total = (
            load_summary(ref, source if shares_summary(batch) else index) for ref in summary
        )
        row = Row(
            read=reader(batch, rule, source),
            vocab=batch.vocab,
            block_size=batch.constants.BLOCK,
            fill=padding(batch.scores.dtype, rule.masked),
            order=Order(score_dtype(batch), linear=not batch.from_probs),
            top=top,
            scratch=scratch,
        )
        peak = warpgroups.reduce_max(top)
        blocks = rule.weight(top, peak) * total
        mass = warpgroups.reduce_sum(blocks)
        weights = Weights(
            of=lambda scores: rule.finite_weight(scores, peak),
            whole=mass,
            blocks=blocks,
            block_size=row.block_size,
        )
        is_valid = exists & rule.is_valid(peak) & (mass > 0)  # A NaN anywhere reaches the mass.
        return cls(row, rule, peak, total, weights, is_valid)

    @property
    def mass(self) -> Mass:
        """The sum of all the row's weights."""
        return self.weights.whole

    def best_token(self) -> Int32[Array, ""]:
        """The lowest token among the maxima."""
        scores, tokens = self.row.read_block(first_best(self.row.top, self.row.blocks))
        return first_best(scores, tokens)

    def find_kept(self) -> Kept:
        """Applies the filters. Top-p within top-k takes a second search, on the same pool."""
        row, rule = self.row, self.rule
        nested, peak = rule.is_nested, row.order.level(self.peak)
        # Tokens at +inf hold all the mass, so top-p keeps just them. `weights.of` gives them NaN.
        is_infinite = self.peak == jnp.inf
        least = row.order.ceiling(rule.least(self.peak))
        least = jnp.where(is_infinite & rule.has_top_p, peak, least)
        lowest = row.order.ceiling(jnp.float32(rule.lowest))
        stages = 1 + nested.astype(jnp.int32)
        # With these the peak weighs exactly 1, so a lone kept token has a probability of exactly 1.
        exact = self.weights._replace(of=lambda scores: rule.weight(scores, self.peak))

        def apply(state: tuple[Count, Kept]) -> tuple[Count, Kept]:
            stage, kept = state
            count_only = nested & (stage == 0)
            low = jnp.where(count_only, kept.floor, jnp.maximum(kept.floor, least))
            goal = CountAndMass(
                jnp.where(stage == 0, rule.count_limit, NO_TOKEN),
                jnp.where(count_only, jnp.inf, rule.mass_limit(kept.mass)),
            )
            few = jnp.where(rule.has_top_k & (stage == 0), THREADS, -1)
            span, pool = search(row, self.weights, low, peak, goal, kept.pool, few)

            def go_on() -> tuple[Count, Kept]:
                # A span that never fitted the pool is one level, so its tokens weigh the same.
                tied = span.inside.astype(jnp.float32) * self.weights.of(row.order.score(span.low))
                mass = lax.cond(
                    pool.size <= POOL,
                    lambda: measure_pool(row, exact, pool, span.low).mass,
                    lambda: span.above.mass + tied,
                )
                return stage + 1, Kept(span.low, mass, pool)

            def finish() -> tuple[Count, Kept]:
                size = lax.cond(
                    pool.size > THREADS,
                    lambda: filter_pool(row, pool.size, span.low),
                    lambda: pool.size,
                )
                return stages, self._keep_among_few(size, least)

            if rule.top_k is None:
                return go_on()
            return lax.cond(pool.is_complete & (span.reaching <= few), finish, go_on)

        start = jnp.int32(0), Kept(lowest, self.mass, Pool.unfilled())
        kept = lax.while_loop(lambda state: state[0] < stages, apply, start)[1]
        return kept._replace(mass=jnp.where(is_infinite, self.mass, kept.mass))

    def _keep_among_few(self, size: Count, least: Level) -> Kept:
        """Applies all the filters at once, to a pool with a thread for each of its tokens."""
        rule, layout = self.rule, strided(THREADS)
        lists = [self.row.scratch.pool.at[pl.ds(start, THREADS)] for start in (0, THREADS)]
        used = iota(THREADS, layout) < size
        scores = jnp.where(used, from_bits(load(lists[0], 0, THREADS, layout)), -jnp.inf)
        weights = jnp.where(used, rule.weight(scores, self.peak), 0.0)
        lists[0][...], lists[1][...] = to_bits(scores), to_bits(weights)  # The rest is free.

        def add(above: CountAndMass, _: Count, score: Array, weight: Array) -> CountAndMass:
            is_higher = scores < from_bits(score)
            mass = jnp.where(is_higher, from_bits(weight), 0.0)
            return above.plus(CountAndMass(is_higher.astype(jnp.int32), mass))

        nothing = CountAndMass(per_thread(0, jnp.int32), per_thread(0, jnp.float32))
        above = fold_lists(lists, size, add, nothing)
        kept = used & (above.count < rule.count_limit)
        whole = jnp.where(
            rule.is_nested, warpgroups.reduce_sum(jnp.where(kept, weights, 0.0)), self.mass
        )
        levels = self.row.order.level(scores)
        kept &= ((above.mass < rule.mass_limit(whole)) | (above.count == 0)) & (levels >= least)
        return Kept(
            warpgroups.reduce_min(jnp.where(kept, levels, NO_TOKEN)),
            warpgroups.reduce_sum(jnp.where(kept, weights, 0.0)),
            Pool(size, CountAndMass.zero()),
        )
