"""Counting and weighing the tokens that reach a level: in their blocks, or in the pool."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.mosaic import primitives, warpgroups
from pallas_kernels.mosaic.primitives import Layout
from pallas_kernels.mosaic.row import POOL, Row, per_thread

Count: TypeAlias = Int32[Array, ""]
Level: TypeAlias = Int32[Array, ""]
Flag: TypeAlias = Bool[Array, ""]
Mass: TypeAlias = Float32[Array, ""]


class Weights(NamedTuple):
    """What a search needs to measure mass.

    Attributes:
      of: the weights of some scores.
      blocks: each block's mass.
      block_size: the length of a block.
    """

    of: Callable[[Float32[Array, "..."]], Float32[Array, "..."]]
    blocks: Float32[Array, " blocks"]
    block_size: int

    def lower_bound(self, top: Float32[Array, " blocks"], score: Mass) -> Float32[Array, " blocks"]:
        """A lower bound on the mass above `score` in each block whose maximum is above it.

        It is the best token's weight, or the block's mass less the most that its other tokens
        could weigh at or below `score`.
        """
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


def collect_window(
    row: Row, weights: Weights | None, low: Level, last: Level
) -> tuple[CountAndMass, CountAndMass]:
    """Pools the tokens from `low` to `last`. Measures those from `low` up, and above `last`."""

    def visit(
        carry: tuple[Count, Array, CountAndMass], scores: Array, tokens: Array, layout: Layout
    ) -> tuple[Count, Array, CountAndMass]:
        size, mass, above = carry
        reaches, exceeds = row.order.reaches(scores, low), row.order.exceeds(scores, last)
        above = _count_in(above, weights, scores, exceeds, layout)
        if weights is not None:
            mass += primitives.thread_sum(jnp.where(reaches, weights.of(scores), 0.0), layout)
        return row.add_to_pool(size, reaches & ~exceeds, scores, tokens, layout), mass, above

    start = jnp.int32(0), per_thread(0, jnp.float32), _no_partials()
    size, mass, above = row.sweep(row.list_blocks(low), visit, start)
    above = _total(above, weights)
    return CountAndMass(
        above.count + size, above.mass if weights is None else warpgroups.reduce_sum(mass)
    ), above


def mass_above(row: Row, weights: Weights, score: Float32[Array, ""]) -> Mass:
    """The mass above `score`, in fewer instructions than `collect_window` would take."""

    def visit(partials: Array, scores: Array, _: Array, layout: Layout) -> Array:
        chosen = jnp.where(scores > score, weights.of(scores), 0.0)
        return partials + primitives.thread_sum(chosen, layout)

    listed = row.list_blocks(row.order.level(score) + 1)
    return warpgroups.reduce_sum(row.sweep(listed, visit, per_thread(0, jnp.float32)))


def measure_pool(row: Row, weights: Weights | None, pool: Pool, level: Level) -> CountAndMass:
    """The tokens at `level` or above, for a level within the pool's span."""

    def visit(partials: CountAndMass, scores: Array, _: Array, layout: Layout) -> CountAndMass:
        return _count_in(partials, weights, scores, row.order.reaches(scores, level), layout)

    partials = row.scan_pool(pool.size, visit, _no_partials(), run=2 * warpgroups.count())
    return _total(partials, weights).plus(pool.above)


def _count_in(
    partials: CountAndMass, weights: Weights | None, scores: Array, chosen: Array, layout: Layout
) -> CountAndMass:
    count = partials.count + primitives.thread_sum(chosen.astype(jnp.int32), layout)
    if weights is None:
        return partials._replace(count=count)
    mass = primitives.thread_sum(jnp.where(chosen, weights.of(scores), 0.0), layout)
    return CountAndMass(count, partials.mass + mass)


def _no_partials() -> CountAndMass:
    return CountAndMass(per_thread(0, jnp.int32), per_thread(0, jnp.float32))


def _total(partials: CountAndMass, weights: Weights | None) -> CountAndMass:
    mass = jnp.float32(0) if weights is None else warpgroups.reduce_sum(partials.mass)
    return CountAndMass(warpgroups.reduce_sum(partials.count), mass)
