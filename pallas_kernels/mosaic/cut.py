"""Each row's exact threshold and the mass that it keeps."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from pallas_kernels.contract import Cut, Rows
from pallas_kernels.mosaic.filters import (
    FilteredRow,
    members_per_row,
    scratch_type,
    warpgroups_per_row,
)
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.primitives import Ref
from pallas_kernels.mosaic.row import Scratch
from pallas_kernels.mosaic.summary import Summary, summarise


def cut(batch: Rows) -> Cut:
    """Each row's peak (NaN if it is invalid), floor, kept mass, and its token if it is greedy."""

    def cut(
        index: Int32[Array, ""],
        batch: Rows,
        summary: Summary,
        peaks: Ref,
        floors: Ref,
        masses: Ref,
        tokens: Ref,
        scratch: Scratch | None,
    ) -> None:
        filtered = FilteredRow.open(batch, index, summary, scratch)
        rule, valid, greedy = filtered.rule, filtered.is_valid, filtered.rule.is_greedy
        floor, mass = jnp.float32(rule.lowest), filtered.mass
        if batch.has_filters:
            floor, mass = lax.cond(
                valid & ~greedy & rule.is_filtered,
                lambda: _floor_and_mass(filtered),
                lambda: (floor, mass),
            )
        results = (
            jnp.where(valid, filtered.peak, jnp.nan),
            jnp.where(greedy, filtered.peak, floor),
            jnp.where(greedy, 1.0, mass),
            lax.cond(valid & greedy, filtered.best_token, lambda: jnp.int32(-1)),
        )
        for ref, result in zip((peaks, floors, masses, tokens), results, strict=True):
            ref[index] = result

    dtypes = (jnp.float32, jnp.float32, jnp.float32, jnp.int32)
    outputs = tuple(jax.ShapeDtypeStruct((batch.count,), dtype) for dtype in dtypes)
    inputs, scratch = (batch, summarise(batch)), (scratch_type(batch),)
    sizes = {"num_warpgroups": warpgroups_per_row(batch), "cluster_size": members_per_row(batch)}
    peak, floor, mass, greedy_token = launch(cut, batch.count, inputs, outputs, scratch, **sizes)
    return batch.make_cut(peak=peak, floor=floor, mass=mass, greedy_token=greedy_token)


def _floor_and_mass(filtered: FilteredRow) -> tuple[Float32[Array, ""], Float32[Array, ""]]:
    kept = filtered.find_kept()
    return filtered.row.order.score(kept.floor), kept.mass
