"""Each row's exact threshold and the mass that it keeps."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels.contract import Cut, Rows
from pallas_kernels.mosaic.counting import Pool
from pallas_kernels.mosaic.filters import FilteredRow, Kept, launch_rows
from pallas_kernels.mosaic.primitives import Ref
from pallas_kernels.mosaic.summary import Summary


def cut(batch: Rows) -> Cut:
    """Each row's peak (NaN if it is invalid), floor, kept mass, and its token if it is greedy."""

    def cut(index: Int32[Array, ""], batch: Rows, summary: Summary, *refs: Any) -> None:
        *outputs, scratch = refs
        write_cut(FilteredRow.open(batch, index, summary, scratch), batch, index, outputs)

    return as_cut(batch, launch_rows(cut, batch, (), cut_types(batch)))


def cut_types(batch: Rows) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The outputs that `write_cut` fills."""
    dtypes = (jnp.float32, jnp.float32, jnp.float32, jnp.int32)
    return tuple(jax.ShapeDtypeStruct((batch.count,), dtype) for dtype in dtypes)


def as_cut(batch: Rows, outputs: Sequence[Array]) -> Cut:
    """From those outputs."""
    peak, floor, mass, greedy_token = outputs
    return batch.make_cut(peak=peak, floor=floor, mass=mass, greedy_token=greedy_token)


def write_cut(
    filtered: FilteredRow, batch: Rows, index: Int32[Array, ""], outputs: Sequence[Ref]
) -> Kept:
    """Finds and writes one row's cut."""
    rule, valid, greedy = filtered.rule, filtered.is_valid, filtered.rule.is_greedy
    floor, order = jnp.float32(rule.lowest), filtered.row.order
    kept = Kept(order.ceiling(floor), filtered.mass, Pool.unfilled())
    if batch.has_filters:
        is_cut = valid & ~greedy & rule.is_filtered
        kept = lax.cond(is_cut, filtered.find_kept, lambda: kept)
        floor = jnp.where(is_cut, order.score(kept.floor), floor)
    results = (
        jnp.where(valid, filtered.peak, jnp.nan),
        jnp.where(greedy, filtered.peak, floor),
        jnp.where(greedy, 1.0, kept.mass),
        lax.cond(valid & greedy, filtered.best_token, lambda: jnp.int32(-1)),
    )
    for ref, result in zip(outputs, results, strict=True):
        ref[index] = result
    return kept
