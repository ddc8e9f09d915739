"""Narrowing down the level above which the tokens' count or mass reaches a goal."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.mosaic.counting import Count, CountAndMass, Flag, Level
from pallas_kernels.mosaic.order import Order


class Span(NamedTuple):
    """The levels from `low` to `last`, among which is the threshold.

    Attributes:
      reaching: an upper bound on the number of tokens at `low` or above.
      above: the tokens above `last`.
    """

    low: Level
    last: Level
    reaching: Count
    above: CountAndMass

    @property
    def inside(self) -> Count:
        """An upper bound on the number of tokens in the span."""
        return self.reaching - self.above.count


def pick(condition: Flag, if_true: Span, if_false: Span) -> Span:
    """One of two spans, without a branch."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def narrow(
    order: Order,
    span: Span,
    measure: Callable[[Level], CountAndMass],
    goal: CountAndMass,
    is_settled: Callable[[Span, Count], Flag],
    trim: Callable[[Span], Span] | None = None,
) -> Span:
    """Bisects. Each step shrinks the span, and one level is left after 44.

    After a step that rules out no token, `trim` may cut the empty levels off the span's ends.
    """

    def unfinished(state: tuple[Span, Count]) -> Flag:
        span, step = state
        return (span.low < span.last) & ~is_settled(span, step)

    def bisect(state: tuple[Span, Count]) -> tuple[Span, Count]:
        span, step = state
        pivot = order.pivot(span.low, span.last, step)
        found = measure(pivot)
        raised = span._replace(low=pivot, reaching=found.count)
        lowered = span._replace(last=pivot - 1, above=found)
        half = pick(found.reaches(goal), raised, lowered)
        if trim is not None:
            half = lax.cond(half.inside == span.inside, trim, lambda span: span, half)
        return half, step + 1

    return lax.while_loop(unfinished, bisect, (span, jnp.int32(0)))[0]
