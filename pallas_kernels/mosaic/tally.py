"""Counting and weighing the tokens that reach a level: in their blocks, or in the pool."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.mosaic import primitives, team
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

    def sure(self, top: Float32[Array, " blocks"], score: Mass) -> Float32[Array, " blocks"]:
        """The least mass that a block with a higher top holds above `score`.

        That is its best token, and all that the other tokens could not hold below `score`.
        """
        return jnp.maximum(self.of(top), self.blocks - (self.block_size - 1) * self.of(score))


class Tally(NamedTuple):
    """How many tokens, and of what mass."""

    count: Count  # type: ignore[assignment]
    mass: Mass

    @classmethod
    def nothing(cls) -> "Tally":
        """No tokens."""
        return cls(jnp.int32(0), jnp.float32(0))

    def reaches(self, goal: "Tally") -> Flag:
        """Whether either measure is enough."""
        return (self.count >= goal.count) | (self.mass >= goal.mass)

    def plus(self, other: "Tally") -> "Tally":
        """The tally of both."""
        return Tally(self.count + other.count, self.mass + other.mass)


class Pool(NamedTuple):
    """The pool holds the tokens of an earlier, wider span, if `size` did not overflow it."""

    size: Count
    above: Tally

    @classmethod
    def unfilled(cls) -> "Pool":
        """A pool that holds nothing of use."""
        return cls(jnp.int32(POOL + 1), Tally.nothing())

    @property
    def is_complete(self) -> Flag:
        """Whether it holds every token from that span's low level up."""
        return (self.size <= POOL) & (self.above.count == 0)


def sift(row: Row, weights: Weights | None, low: Level, last: Level) -> tuple[Tally, Tally]:
    """Pools the tokens from `low` to `last`. Tallies those from `low` up, and those over `last`."""

    def visit(
        carry: tuple[Count, Array, Tally], scores: Array, tokens: Array, layout: Layout
    ) -> tuple[Count, Array, Tally]:
        size, mass, above = carry
        reaches, exceeds = row.order.reaches(scores, low), row.order.exceeds(scores, last)
        above = _count_in(above, weights, scores, exceeds, layout)
        if weights is not None:
            mass += primitives.thread_sum(jnp.where(reaches, weights.of(scores), 0.0), layout)
        return row.add_to_pool(size, reaches & ~exceeds, scores, tokens, layout), mass, above

    start = jnp.int32(0), per_thread(0, jnp.float32), _no_partials()
    size, mass, above = row.sweep(row.list_blocks(low), visit, start)
    above = _total(above, weights)
    return Tally(above.count + size, above.mass if weights is None else team.total(mass)), above


def mass_above(row: Row, weights: Weights, score: Float32[Array, ""]) -> Mass:
    """The mass that beats `score`. A sweep is bound by its instructions, so `sift` is slower."""

    def visit(partials: Array, scores: Array, _: Array, layout: Layout) -> Array:
        chosen = jnp.where(scores > score, weights.of(scores), 0.0)
        return partials + primitives.thread_sum(chosen, layout)

    listed = row.list_blocks(row.order.level(score) + 1)
    return team.total(row.sweep(listed, visit, per_thread(0, jnp.float32)))


def tally_pool(row: Row, weights: Weights | None, pool: Pool, level: Level) -> Tally:
    """The tokens at `level` or above, for a level within the pool's span."""

    def visit(partials: Tally, scores: Array, _: Array, layout: Layout) -> Tally:
        return _count_in(partials, weights, scores, row.order.reaches(scores, level), layout)

    partials = row.scan_pool(pool.size, visit, _no_partials(), run=2 * team.size())
    return _total(partials, weights).plus(pool.above)


def _count_in(
    partials: Tally, weights: Weights | None, scores: Array, chosen: Array, layout: Layout
) -> Tally:
    count = partials.count + primitives.thread_sum(chosen.astype(jnp.int32), layout)
    if weights is None:
        return partials._replace(count=count)
    mass = primitives.thread_sum(jnp.where(chosen, weights.of(scores), 0.0), layout)
    return Tally(count, partials.mass + mass)


def _no_partials() -> Tally:
    return Tally(per_thread(0, jnp.int32), per_thread(0, jnp.float32))


def _total(partials: Tally, weights: Weights | None) -> Tally:
    mass = jnp.float32(0) if weights is None else team.total(partials.mass)
    return Tally(team.total(partials.count), mass)
