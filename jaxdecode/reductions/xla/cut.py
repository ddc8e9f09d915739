"""Each row's exact threshold and the mass that it keeps."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from jaxdecode.reductions.rows import Cut, Rows
from jaxdecode.reductions.xla.summary import Group, map_groups, row_sum
from jaxdecode.reductions.xla.threshold import Kept, map_kept


def cut(batch: Rows) -> Cut:
    """Which tokens of each row the filters keep, and their mass."""
    return jax.tree.map(lambda column: column[:, 0], map_groups(_cut, batch))


def _cut(group: Group) -> Cut:
    rule, greedy = group.rule, group.rule.is_greedy
    floor, mass = jnp.full_like(group.peak, rule.lowest), group.mass
    if group.batch.has_filters:
        wanted = group.is_valid & ~greedy & rule.is_filtered
        floor, mass = map_kept(group, wanted, _floor_and_mass, (floor, mass))
    return Cut(
        peak=group.peak,
        floor=jnp.where(greedy, group.peak, floor),
        mass=jnp.where(greedy, 1.0, mass),
        greedy_token=jnp.where(greedy, group.best_token(), -1),
    )


def _floor_and_mass(
    group: Group, _: Int32[Array, " rows"], kept: Kept
) -> tuple[Float32[Array, "rows 1"], Float32[Array, "rows 1"]]:
    weights = group.rule.weight(kept.scores, group.peak)
    return kept.floor, kept.columns.add(row_sum(jnp.where(kept.scores >= kept.floor, weights, 0.0)))
