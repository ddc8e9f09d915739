"""How far from a central score a row's tokens reach a given mass: typical sampling's threshold."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from jaxdecode.reductions.rows import Rows
from jaxdecode.reductions.sharding import vary_like
from jaxdecode.reductions.xla.summary import Group, map_groups, row_sum

_INFINITY_BITS = 0x7F800000


def radius(
    batch: Rows, center: Float32[Array, " rows"], mass: Float32[Array, " rows"]
) -> Float32[Array, " rows"]:
    """The least distance from `center` within which the kept tokens have `mass`."""

    def select(group: Group) -> Float32[Array, " rows"]:
        rule, scores, goal = group.rule, group.read_all()[0], mass[group.index, None]
        weights = jnp.where(scores >= rule.least(group.peak), rule.weight(scores, group.peak), 0.0)
        # Floats that are not negative have the order of their bits.
        distances = lax.bitcast_convert_type(jnp.abs(scores - center[group.index, None]), jnp.int32)

        def set_bit(step: Int32[Array, ""], found: Int32[Array, "rows 1"]) -> Array:
            trial = found | (jnp.int32(1) << (30 - step))
            nearer = batch.columns.add(row_sum(jnp.where(distances < trial, weights, 0.0)))
            return jnp.where((nearer < goal) & (trial <= _INFINITY_BITS), trial, found)

        start = vary_like(jnp.zeros(goal.shape, jnp.int32), (group.peak, center, goal))
        found = lax.fori_loop(jnp.int32(0), jnp.int32(31), set_bit, start)
        return lax.bitcast_convert_type(found[:, 0], jnp.float32)

    return map_groups(select, batch)
