"""How far from a central score a row's tokens reach a given mass: typical sampling's threshold.

It is the search for top-p's threshold, on the tokens' nearness to the center in place of scores.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from pallas_kernels.contract import Rows
from pallas_kernels.limits import NO_TOKEN
from pallas_kernels.mosaic import cluster
from pallas_kernels.mosaic.counting import Count, CountAndMass, Mass, Pool
from pallas_kernels.mosaic.filters import FilteredRow
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.order import Order
from pallas_kernels.mosaic.primitives import Ref
from pallas_kernels.mosaic.row import Scratch, from_bits, to_bits
from pallas_kernels.mosaic.search import search
from pallas_kernels.mosaic.summary import Summary, max_warpgroups, summarise

Floats = Float32[Array, "..."]


def radius(
    batch: Rows, center: Float32[Array, " rows"], mass: Float32[Array, " rows"]
) -> Float32[Array, " rows"]:
    """The least distance from `center` within which the kept tokens have `mass`."""

    def radius(
        index: Count,
        batch: Rows,
        summary: Summary,
        centers: Ref,
        masses: Ref,
        radii: Ref,
        scratch: Scratch,
    ) -> None:
        filtered, mass = FilteredRow.open(batch, index, summary, scratch), masses[index]
        radii[index] = lax.cond(
            filtered.is_valid & (mass < jnp.inf),
            lambda: _search(filtered, centers[index], mass),
            lambda: jnp.float32(jnp.inf),
        )

    output, warpgroups = jax.ShapeDtypeStruct((batch.count,), jnp.float32), max_warpgroups(batch)
    inputs, scratch = (batch, summarise(batch), center, mass), (Scratch.types(batch, warpgroups),)
    sizes = {
        "num_warpgroups": warpgroups,
        "cluster_size": cluster.size_for(batch.count, batch.vocab),
    }
    return launch(radius, batch.count, inputs, (output,), scratch, **sizes)[0]


def _search(filtered: FilteredRow, center: Float32[Array, ""], mass: Mass) -> Float32[Array, ""]:
    row, floor = filtered.row, filtered.rule.least(filtered.peak)

    def nearness(scores: Floats) -> Floats:
        """Minus the distance. Its last bit says which side it is on, so that it can be weighed."""
        bits = (to_bits(-jnp.abs(scores - center)) & -2) | (scores > center).astype(jnp.int32)
        return jnp.where(scores >= floor, from_bits(bits), -jnp.inf)

    def weigh(nearness: Floats) -> Floats:
        return filtered.weights.of(
            center + jnp.where(to_bits(nearness) & 1 == 1, -nearness, nearness)
        )

    by_nearness = dataclasses.replace(
        row,
        read=row.read._replace(finish=lambda *loaded: nearness(row.read.finish(*loaded))),
        order=Order(jnp.float32),
        top=jnp.where(row.top > center, 0.0, nearness(row.top)),
    )
    kept = filtered.weights._replace(of=weigh, blocks=None)
    lowest = by_nearness.order.ceiling(jnp.float32(filtered.rule.lowest))
    goal, nearest = CountAndMass(jnp.int32(NO_TOKEN), mass), jnp.int32(0)
    span, _ = search(by_nearness, kept, lowest, nearest, goal, Pool.unfilled(), few=jnp.int32(-1))
    return from_bits(to_bits(jnp.abs(by_nearness.order.score(span.low))) | 1)
