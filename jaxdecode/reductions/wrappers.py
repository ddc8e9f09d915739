"""The reductions, made safe under `vmap` and `grad`, and for empty batches.

Under `vmap` the new axis is folded into the batch. JAX's own rule would turn each `cond` into
a select, so that every row would pay for the slow branches.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Float32, Int32, Shaped

from jaxdecode.reductions import backends
from jaxdecode.reductions.backends import Implementation, Select
from jaxdecode.reductions.noise import Keys
from jaxdecode.reductions.residuals import Residuals
from jaxdecode.reductions.rows import Cut, Rows


def draw(batch: Rows, keys: Keys, implementation: Implementation | None) -> Int32[Array, " rows"]:
    """A token from each row's filtered distribution, or -1 from an invalid row."""
    if batch.count == 0:
        return jnp.zeros(0, jnp.int32)
    return _run(lambda backend: backend.draw, implementation, (batch, keys))


def cut(batch: Rows, implementation: Implementation | None) -> Cut:
    """Which tokens of each row the filters keep, and their mass."""
    if batch.count == 0:
        empty = jnp.zeros(0, jnp.float32)
        return Cut(empty, empty, empty, jnp.zeros(0, jnp.int32))
    return _run(lambda backend: backend.cut, implementation, (batch,))


def draw_and_cut(
    batch: Rows, keys: Keys, implementation: Implementation | None
) -> tuple[Int32[Array, " rows"], Cut]:
    """What `draw` and `cut` give."""
    if batch.count == 0:
        return draw(batch, keys, implementation), cut(batch, implementation)
    return _run(lambda backend: backend.draw_and_cut, implementation, (batch, keys))


def radius(
    batch: Rows,
    center: Float32[Array, " rows"],
    mass: Float32[Array, " rows"],
    implementation: Implementation | None,
) -> Float32[Array, " rows"]:
    """The least distance from `center` within which the kept tokens have `mass`."""
    return _run(lambda backend: backend.radius, implementation, (batch, center, mass))


def top_k(
    batch: Rows, k: int, implementation: Implementation | None
) -> tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]:
    """What `lax.top_k` gives for each stored row, with no filter and no gradient."""
    if batch.count == 0 or k == 0:
        shape = batch.count, k
        return jnp.zeros(shape, batch.scores.dtype), jnp.zeros(shape, jnp.int32)
    unfiltered = dataclasses.replace(batch, settings={})
    return _run(lambda backend: backend.top_k, implementation, (unfiltered,), k=k)


def best(
    batch: Rows, k: int, implementation: Implementation | None
) -> tuple[Float32[Array, "rows k"], Int32[Array, "rows k"]]:
    """The log-probabilities of each row's k most likely tokens, and the tokens, with no filter."""
    if batch.count == 0 or k == 0:
        shape = batch.count, k
        return jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)
    # The temperature stays, so that this shares its summary with any other reduction of the rows.
    settings = {name: value for name, value in batch.settings.items() if name == "temperature"}
    batch = dataclasses.replace(batch, settings=settings)
    return _run(lambda backend: backend.best, implementation, (batch,), k=k)


def residual(
    target: Rows,
    draft: Rows | None,
    residuals: Residuals,
    keys: Keys,
    implementation: Implementation | None,
) -> tuple[Int32[Array, " requests"], Int32[Array, " requests"]]:
    """Each request's chosen position, and a token from its residual, or -1 if that is invalid."""
    return _run(lambda backend: backend.residual, implementation, (target, draft, residuals, keys))


def _run(
    select: Select, implementation: Implementation | None, operands: tuple[Any, ...], **options: int
) -> Any:
    @custom_vmap
    def call(*operands: Any) -> Any:
        return backends.run(select, implementation, operands, **options)

    @call.def_vmap
    def call_folded(size: int, mapped: list[Any], *operands: Any) -> tuple[Any, Any]:
        pairs = zip(mapped, operands, strict=True)
        folded = tuple(_fold(size, is_mapped, operand) for is_mapped, operand in pairs)
        flat = _run(select, implementation, folded, **options)
        results = jax.tree.map(lambda leaf: leaf.reshape(size, -1, *leaf.shape[1:]), flat)
        return results, jax.tree.map(lambda _: True, results)

    return call(*lax.stop_gradient(operands))


def _fold(size: int, mapped: Any, operand: Any) -> Any:
    """Merges a mapped axis of `size` into an operand's rows."""

    def merge(is_mapped: bool, leaf: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        stacked = leaf if is_mapped else jnp.broadcast_to(leaf, (size, *leaf.shape))
        return stacked.reshape(-1, *stacked.shape[2:])

    if not isinstance(operand, Rows):
        return jax.tree.map(merge, mapped, operand)

    def merge_setting(is_mapped: bool, leaf: Shaped[Array, "..."]) -> Shaped[Array, " entries"]:
        return merge(is_mapped, leaf) if is_mapped or len(leaf) > 1 else leaf

    scores, source, stored = operand.scores, operand.source, operand.scores.shape[-2]
    if source is not None:
        source = merge(mapped.source, source)
    edits = operand.edits
    if edits is not None:  # Only rows with no source have edits.
        strengths = jax.tree.map(merge_setting, mapped.edits.strengths, edits.strengths)
        rest = jax.tree.map(
            merge, mapped.edits._replace(strengths=None), edits._replace(strengths=None)
        )
        edits = rest._replace(strengths=strengths)
        scores = merge(mapped.scores, scores)
    elif not mapped.scores and source is None:  # Share the scores, and do not copy them.
        source = merge(False, jnp.arange(stored, dtype=jnp.int32))
    elif mapped.scores:
        scores = merge(True, scores)
        if source is not None:
            first = jnp.repeat(jnp.arange(size, dtype=jnp.int32) * stored, len(source) // size)
            source = jnp.where((source >= 0) & (source < stored), source + first, -1)
    settings = jax.tree.map(merge_setting, mapped.settings, operand.settings)
    return dataclasses.replace(
        operand,
        scores=scores,
        source=source,
        settings=settings,
        edits=edits,
        count=size * operand.count,
    )
