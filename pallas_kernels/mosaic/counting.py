"""Counting and weighing the tokens that reach a level: in their blocks, or in the pool."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.mosaic import cluster, primitives, warpgroups
from pallas_kernels.mosaic.primitives import Layout
from pallas_kernels.mosaic.row import POOL, SWEEP_BLOCKS, Row, filled, per_thread

Count: TypeAlias = Int32[Array, ""]
Level: TypeAlias = Int32[Array, ""]
Flag: TypeAlias = Bool[Array, ""]
Mass: TypeAlias = Float32[Array, ""]

# The parts of a row's mass in a fixed-point sum, and the subdivisions of each.
PARTS, _FINE = 2.0**30, 2.0**14


class Weights(NamedTuple):
    """What a search needs to measure mass.

    Attributes:
      of: the weights of some scores.
      whole: the row's mass.
      blocks: each block's mass, or `None` if a higher score need not weigh more.
      block_size: the length of a block.
    """

    of: Callable[[Float32[Array, "..."]], Float32[Array, "..."]]
    whole: Mass
    blocks: Float32[Array, " blocks"] | None
    block_size: int

    def lower_bound(self, top: Float32[Array, " blocks"], score: Mass) -> Float32[Array, " blocks"]:
        """A lower bound on the mass above `score` in each block whose maximum is above it.

        It is the best token's weight, or the block's mass less the most that its other tokens
        could weigh at or below `score`.
        """
        assert self.blocks is not None
        return jnp.maximum(self.of(top), self.blocks - (self.block_size - 1) * self.of(score))


class CountAndMass(NamedTuple):
    """How many tokens, and of what mass."""

    count: Count  # type: ignore[assignment]
    mass: Mass

    @classmethod
    def zero(cls) -> "CountAndMass":
        """No tokens."""
        return cls(jnp.int32(0), jnp.float32(0))

    def reaches(self, goal: "CountAndMass") -> Flag:
        """Whether either measure is enough."""
        return (self.count >= goal.count) | (self.mass >= goal.mass)

    def plus(self, other: "CountAndMass") -> "CountAndMass":
        """The sum of both."""
        return CountAndMass(self.count + other.count, self.mass + other.mass)


class Pool(NamedTuple):
    """The candidates in shared memory: how many, and the tokens that score above them all.

    A `size` above `POOL` means that they did not fit.
    """

    size: Count
    above: CountAndMass

    @classmethod
    def unfilled(cls) -> "Pool":
        """A pool that holds nothing of use."""
        return cls(jnp.int32(POOL + 1), CountAndMass.zero())

    @property
    def is_complete(self) -> Flag:
        """Whether it holds every token from its lowest level up."""
        return (self.size <= POOL) & (self.above.count == 0)


class _Parts(NamedTuple):
    """A mass in fixed point: parts of the row's, and `_FINE`ths of a part.

    Integers sum alike in any order. So how many members share a sweep, which depends on the batch
    size, cannot change a row's result.
    """

    coarse: Int32[Array, "..."]
    fine: Int32[Array, "..."]

    @classmethod
    def zero(cls) -> "_Parts":
        return cls(per_thread(0, jnp.int32), per_thread(0, jnp.int32))

    def plus(self, weights: Weights, scores: Array, chosen: Array, layout: Layout) -> "_Parts":
        parts = primitives.thread_sum(weights.of(scores), chosen, layout) * (PARTS / weights.whole)
        coarse = parts.astype(jnp.int32)
        fine = ((parts - coarse.astype(jnp.float32)) * _FINE).astype(jnp.int32)
        return _Parts(self.coarse + coarse, self.fine + fine)

    def mass(self, weights: Weights) -> Mass:
        parts = self.coarse.astype(jnp.float32) + self.fine.astype(jnp.float32) * (1 / _FINE)
        return parts * (weights.whole * (1 / PARTS))


def collect_window(
    row: Row, weights: Weights | None, low: Level, last: Level
) -> tuple[CountAndMass, CountAndMass]:
    """Pools the tokens from `low` to `last`. Measures those from `low` up, and above `last`."""
    scratch, listed = row.scratch, row.list_blocks(low)

    def visit(carry: Any, scores: Array, places: Array, layout: Layout) -> Any:
        size, count, masses = carry
        exceeds = row.order.exceeds(scores, last)
        is_inside = row.order.reaches(scores, low) & ~exceeds
        count += primitives.thread_sum(filled(1, len(scores), layout), exceeds, layout)
        if weights is not None:
            pairs = zip(masses, (exceeds, is_inside), strict=True)
            masses = [mass.plus(weights, scores, chosen, layout) for mass, chosen in pairs]
        found = scratch.findings, size, is_inside, places, layout, scratch.warp_counts
        return primitives.append_places(*found), count, masses

    start = jnp.int32(0), per_thread(0, jnp.int32), [] if weights is None else [_Parts.zero()] * 2
    size, *partials = row.sweep_share(listed, visit, start)
    leaves, tree = jax.tree.flatten(partials)
    sizes, *sums = cluster.exchange(scratch.mailbox, [size, *warpgroups.reduce_sums(*leaves)])
    row.pool_findings(listed, sizes)
    count, masses = jax.tree.unflatten(tree, map(add_up, sums))
    above, inside = [jnp.float32(0)] * 2 if weights is None else [m.mass(weights) for m in masses]
    return CountAndMass(count + add_up(sizes), above + inside), CountAndMass(count, above)


def mass_above(row: Row, weights: Weights, score: Float32[Array, ""]) -> Mass:
    """The mass above `score`, in fewer instructions than `collect_window` would take."""

    def visit(mass: _Parts, scores: Array, _: Array, layout: Layout) -> _Parts:
        return mass.plus(weights, scores, scores > score, layout)

    listed = row.list_blocks(row.order.level(score) + 1)
    # A lone warpgroup needs more loads under way to keep busy.
    blocks = SWEEP_BLOCKS * (2 if warpgroups.count() == 1 else 1)
    own = warpgroups.reduce_sums(*row.sweep_share(listed, visit, _Parts.zero(), blocks))
    return _Parts(*map(add_up, cluster.exchange(row.scratch.mailbox, own))).mass(weights)


def add_up(terms: list[Int32[Array, "*shape"]]) -> Int32[Array, "*shape"]:
    """The sum of what each member found."""
    return sum(terms[1:], terms[0])


def measure_pool(row: Row, weights: Weights | None, pool: Pool, level: Level) -> CountAndMass:
    """The tokens at `level` or above, for a level within the pool's span."""

    def visit(partials: CountAndMass, scores: Array, _: Array, layout: Layout) -> CountAndMass:
        chosen, (count, mass) = row.order.reaches(scores, level), partials
        count += primitives.thread_sum(filled(1, len(scores), layout), chosen, layout)
        if weights is not None:
            mass += primitives.thread_sum(weights.of(scores), chosen, layout)
        return CountAndMass(count, mass)

    nothing = CountAndMass(per_thread(0, jnp.int32), per_thread(0, jnp.float32))
    partials = row.scan_pool(pool.size, visit, nothing, run=min(4 * warpgroups.count(), 8))
    if weights is None:
        return pool.above._replace(count=pool.above.count + warpgroups.reduce_sum(partials.count))
    return pool.above.plus(CountAndMass(*warpgroups.reduce_sums(*partials)))
