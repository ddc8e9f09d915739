"""The tokens that the filters kept, in forms small enough to hand to a trainer."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode import reductions
from jaxdecode._core.sharding import over_devices
from jaxdecode.reductions import AxisName, Columns, Implementation
from jaxdecode.sampling.batch import VocabOptions, flatten
from jaxdecode.sampling.filtered import Filtered
from jaxdecode.sampling.params import SamplingParams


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
