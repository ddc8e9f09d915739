"""Guessing where a row's threshold lies, from a histogram of an even sample of its scores.

A wrong guess costs a sweep of the whole row, and nothing else.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int32

from pallas_kernels.mosaic import cluster, primitives, warpgroups
from pallas_kernels.mosaic.bisection import Span
from pallas_kernels.mosaic.counting import PARTS, Count, CountAndMass, Level, Weights, add_up
from pallas_kernels.mosaic.primitives import THREADS, Layout
from pallas_kernels.mosaic.row import POOL, Row, block_indices, filled, per_thread

# A window of this many tokens should have the threshold in it, and fit the pool.
_WINDOW = 13 * POOL // 16
_STRIDE = 8
_BINS_PER_WARPGROUP = 4 * THREADS
# The first histogram spans at most so many nats. Each later one may span 8 times as many.
_NATS = 32


class _Histogram(NamedTuple):
    """This warpgroup's share of some equal bins of logits, from the lowest up.

    Attributes:
      counts: about how many of the row's tokens each bin holds.
      above: about how many the bins above it hold.
      mass_above: about the mass of all the tokens above it.
    """

    counts: Int32[Array, " bins"]
    above: Int32[Array, " bins"]
    mass_above: Float32[Array, " bins"] | None


def estimate_window(
    row: Row, weights: Weights | None, span: Span, goal: CountAndMass, turn: Count
) -> tuple[Level, Level]:
    """The first and last level of a window within the span."""
    order, bins = row.order, _BINS_PER_WARPGROUP * warpgroups.count()
    top, widest = order.to_logit(order.score(span.last)), (_NATS << 3 * turn).astype(jnp.float32)
    width = top - order.to_logit(order.score(span.low))
    step = jnp.maximum(jnp.where(width < widest, width, widest), 1e-30) * (1 / bins)
    bottom = top - bins * step
    counts, above, mass_above = _histogram(row, weights, span, bottom, step)

    is_dropped = span.above.count + above >= goal.count
    if mass_above is not None:
        is_dropped |= mass_above >= goal.mass
    middle = jnp.minimum(warpgroups.reduce_sum(is_dropped.astype(jnp.int32)), bins - 1)
    is_middle = block_indices(len(counts)) == middle
    start, size = warpgroups.reduce_sums(*(jnp.where(is_middle, n, 0) for n in (above, counts)))

    # The window's edges, as ranks. One that holds the best tokens can be reused.
    end, margin = start + size, (_WINDOW - size) >> 1
    roomy = end + (end >> 1) + 2 * THREADS
    start = jnp.where(roomy <= _WINDOW, 0, start - margin)
    end = jnp.where(roomy <= _WINDOW, roomy, end + margin)
    # They are rounded inwards, so that a large tie beside the window stays out of it.
    first, past = warpgroups.reduce_sums(
        (above + counts > end).astype(jnp.int32), (above >= start).astype(jnp.int32)
    )
    first, past = jnp.minimum(first, middle), jnp.maximum(past, middle + 1)

    def edge(index: Count) -> Level:
        return order.ceiling(order.from_logit(bottom + index.astype(jnp.float32) * step))

    low = jnp.where(first == 0, span.low, _clip(edge(first), span.low, span.last))
    return low, jnp.where(past == bins, span.last, _clip(edge(past) - 1, low, span.last))


def _clip(level: Level, low: Level, last: Level) -> Level:
    return jnp.minimum(jnp.maximum(level, low), last)


def _histogram(
    row: Row,
    weights: Weights | None,
    span: Span,
    bottom: Float32[Array, ""],
    step: Float32[Array, ""],
) -> _Histogram:
    """Bins of width `step`, from the logit `bottom` to the end of the span."""
    scratch, share = row.scratch, _BINS_PER_WARPGROUP
    bins, layout = share * warpgroups.count(), warpgroups.share_layout(share)
    # If weights do not rise with scores, a bin's tokens can differ widely in weight, and the few
    # heaviest may be in any bin. Then every token is read, and each bin sums its mass too.
    is_sampled = weights is None or weights.blocks is not None
    # The counts, and then any masses, are each followed by spare bins that are never read.
    starts = [0] if is_sampled else [0, bins + THREADS]
    own = [first + warpgroups.index() * share for first in starts]
    for first in own:
        scratch.findings[pl.ds(first, share)] = filled(0, share, layout)
    warpgroups.barrier()
    per_step, parts = 1 / step, PARTS / (jnp.float32(1) if weights is None else weights.whole)

    def in_parts(masses: Float32[Array, " size"]) -> Int32[Array, " size"]:
        """In fixed point, so that no order of summing, as by atomics, changes the result."""
        return (masses * parts + 0.5).astype(jnp.int32)

    def visit(below: Array, scores: Array, places: Array, layout: Layout) -> Array:
        position = (row.order.to_logit(scores) - bottom) * per_step
        is_binned = (position >= 0) & ~row.order.exceeds(scores, span.last)
        # An atomic under a condition takes a branch, so each thread adds the rest to a spare bin.
        spare = bins + ((places >> row.run.bit_length() - 1) & (THREADS - 1))
        index = jnp.where(is_binned, jnp.minimum(position.astype(jnp.int32), bins - 1), spare)
        primitives.scatter_add(scratch.findings, index, filled(1, len(scores), layout), layout)
        if weights is None:
            return below
        if is_sampled:
            return below + in_parts(primitives.thread_sum(weights.of(scores), position < 0, layout))
        primitives.scatter_add(
            scratch.findings, starts[1] + index, in_parts(weights.of(scores)), layout
        )
        return below

    below, stride = per_thread(0, jnp.int32), _STRIDE if is_sampled else 1
    if is_sampled:
        below = row.sample_share(stride, visit, below)
    else:
        row.sweep_share(row.list_blocks(span.low), visit, below)
    [belows] = cluster.exchange(scratch.mailbox, [warpgroups.reduce_sum(below)])
    counts, *summed = (add_up(cluster.load(scratch.findings, first, share)) for first in own)
    cluster.barrier()

    def above_each(values: Int32[Array, " bins"]) -> Int32[Array, " bins"]:
        return warpgroups.reduce_sum(values) - primitives.running_sum(values, scratch.warp_counts)

    above = stride * above_each(counts)
    if weights is None:
        return _Histogram(stride * counts, above, mass_above=None)
    if not is_sampled:
        mass_above = span.above.mass + above_each(summed[0]).astype(jnp.float32) * (1 / parts)
        return _Histogram(counts, above, mass_above)
    # A sample misses the few tokens that hold most of the mass, so go by the rest.
    middles = bottom + (block_indices(share).astype(jnp.float32) + 0.5) * step
    masses = in_parts(counts.astype(jnp.float32) * weights.of(row.order.from_logit(middles)))
    up_to = add_up(belows) + primitives.running_sum(masses, scratch.warp_counts)
    mass_above = weights.whole - up_to.astype(jnp.float32) * (stride / parts)
    return _Histogram(stride * counts, above, mass_above)
