"""The tokens that the filters kept, in forms small enough to hand to a trainer."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode import reductions
from jaxdecode._core.indexing import set_in_rows
from jaxdecode._core.sharding import over_devices
from jaxdecode.reductions import AxisName, Columns, Implementation
from jaxdecode.sampling.batch import VocabOptions, flatten
from jaxdecode.sampling.filtered import Filtered
from jaxdecode.sampling.params import SamplingParams, has_filters, params_or_default

OVERFLOWED = -2  # Ends a list that had no room for all the kept tokens.


class KeptSets(NamedTuple):
    """See the fields of these names in `Sample`."""

    kept: Int32[Array, "*batch max_kept"] | None
    overflow: Bool[Array, "*batch"] | None
    kept_bitmask: Int32[Array, "*batch words"] | None

    @classmethod
    def of(
        cls,
        filtered: Filtered,
        shape: tuple[int, ...],
        max_kept: int | None,
        as_bitmask: bool,
        implementation: Implementation | None,
    ) -> "KeptSets":
        """Those that are asked for, for a batch of this shape."""
        batch = dataclasses.replace(filtered.batch, settings={})
        is_kept = filtered.keeps(batch.scores, filtered.tokens)
        bitmask = pack(is_kept, batch.columns) if as_bitmask else None
        bitmask = None if bitmask is None else bitmask.reshape(*shape, bitmask.shape[1])
        if max_kept is None:
            return cls(None, None, bitmask)
        # One more than is asked for shows whether there are too many.
        best = reductions.best(batch, min(max_kept + 1, batch.vocab), implementation)[1]
        kept = jnp.where(filtered.keeps(batch.columns.take(batch.scores, best), best), best, -1)
        kept = jnp.pad(kept, ((0, 0), (0, max_kept + 1 - kept.shape[1])), constant_values=-1)
        kept, overflow = kept[:, :-1], kept[:, -1] >= 0
        is_last = jnp.arange(max_kept, dtype=jnp.int32)[None] == max_kept - 1
        kept = jnp.where(overflow[:, None] & is_last, OVERFLOWED, kept)
        return cls(kept.reshape(*shape, max_kept), overflow.reshape(shape), bitmask)


@over_devices("logits", "max_kept", "as_bitmask", "vocab_size", "implementation")
def kept_sets(
    logits: Float[Array, "*batch vocab"],
    params: SamplingParams,
    max_kept: int | None,
    as_bitmask: bool,
    vocab_size: int | None,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> KeptSets:
    """What a draw from these logits would choose among."""
    batch, shape = flatten(logits, params, VocabOptions(vocab_size, implementation, axis_name))
    return KeptSets.of(
        Filtered.of(batch, implementation), shape, max_kept, as_bitmask, implementation
    )


def only_temperature(params: SamplingParams | None, name: str) -> SamplingParams:
    """What is left to apply once the kept sets of the argument `name` stand for the filters."""
    if (params := params_or_default(params)).xtc_probability is not None:
        raise ValueError(f"{name} cannot stand for XTC, which reweights tokens. Leave it out.")
    return SamplingParams(temperature=params.temperature)


def among_listed(
    logits: Float[Array, "*batch width"],
    kept: Int32[Array, "*batch max_kept"],
    tokens: Int32[Array, "*batch"],
    params: SamplingParams | None,
    vocab_options: VocabOptions,
) -> Float[Array, "*batch width"]:
    """-inf for all but the listed tokens and the scored one.

    Where a list overflowed, the filters find the rest of the set again. With no filters to do so,
    the row is NaN, so that a part of a set never passes for the whole.
    """
    columns, rows = vocab_options.columns(logits), logits.reshape(-1, logits.shape[-1])
    listed = jnp.concatenate([kept, tokens[..., None]], axis=-1).reshape(len(rows), -1)
    places, overflowed = columns.local(listed), (listed[:, :-1] < -1).any(1, keepdims=True)
    is_kept = set_in_rows(jnp.zeros_like(rows, bool), places, jnp.ones_like(places, bool))
    if has_filters(params_or_default(params)):
        batch, _ = flatten(lax.stop_gradient(logits), params, vocab_options)
        filtered = Filtered.of(batch, vocab_options.implementation)
        is_kept |= overflowed & filtered.keeps(batch.scores, filtered.tokens)
        overflowed &= ~filtered.is_valid
    return jnp.where(overflowed, jnp.nan, jnp.where(is_kept, rows, -jnp.inf)).reshape(logits.shape)


def pack(flags: Bool[Array, "rows width"], columns: Columns) -> Int32[Array, "rows words"]:
    """A bitmask of the whole vocabulary, from this device's columns."""
    rows, words = len(flags), -(-columns.vocab // 32)
    own = -(-columns.width // 32) + 1
    # A device's first token may lie inside a word. No two set the same bit, so their words add up.
    bits = jnp.pad(flags, ((0, 0), (32, 32 * own - columns.width)))
    bits = lax.dynamic_slice_in_dim(bits, 32 - columns.first % 32, 32 * own, axis=1)
    places = jnp.arange(32, dtype=jnp.int32)[None, None]
    packed = (bits.reshape(rows, own, 32).astype(jnp.int32) << places).sum(2, dtype=jnp.int32)
    packed = jnp.pad(packed, ((0, 0), (words, words)))
    return columns.add(lax.dynamic_slice_in_dim(packed, words - columns.first // 32, words, axis=1))
