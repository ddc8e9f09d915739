"""Each row's exact threshold and the mass that it keeps."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32, Shaped

from pallas_kernels.contract import Rows
from pallas_kernels.mosaic.filters import FilteredRow, scratch_types, warpgroups
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.primitives import Ref
from pallas_kernels.mosaic.summary import summarise


def cut(batch: Rows) -> tuple[Shaped[Array, " rows"], ...]:
    """Each row's peak (NaN if it is invalid), floor, kept mass, and its token if it is greedy."""

    def cut(index: Int32[Array, ""], batch: Rows, top: Ref, total: Ref, *refs: Ref) -> None:
        filtered = FilteredRow.open(batch, index, (top, total), refs[4:])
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
        for ref, result in zip(refs[:4], results, strict=True):
            ref[index] = result

    dtypes = (jnp.float32, jnp.float32, jnp.float32, jnp.int32)
    outputs = tuple(jax.ShapeDtypeStruct((batch.count,), dtype) for dtype in dtypes)
    return launch(
        cut,
        batch.count,
        (batch, *summarise(batch)),
        outputs,
        scratch_types(batch),
        warpgroups(batch),
    )


def _floor_and_mass(filtered: FilteredRow) -> tuple[Float32[Array, ""], Float32[Array, ""]]:
    kept = filtered.find_kept()
    return filtered.row.order.score(kept.floor), kept.mass
