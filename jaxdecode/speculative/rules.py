"""The acceptance rules, from the drafts' probabilities under the target, `p`, and the draft, `q`.

Each gives, for every prefix of the draft, the sum that its residual must exceed for the prefix to
pass, and the target's factor in that residual. The longest passing prefix wins.
"""

from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jaxdecode.speculative.verdict import count_leading

PerDraft: TypeAlias = Float32[Array, "batch drafts"]
PerPrefix: TypeAlias = Float32[Array, "batch drafts+1"]

_PASSES, _FAILS = -1.0, jnp.inf


def first_failure(passing: Bool[Array, "batch drafts"]) -> tuple[PerPrefix, PerPrefix]:
    """Accepts drafts up to the first that fails its own test."""
    batch, drafts = passing.shape
    prefixes = jnp.indices((batch, drafts + 1), jnp.int32)[1]
    min_mass = jnp.where(prefixes == count_leading(passing)[:, None], _PASSES, _FAILS)
    return min_mass.astype(jnp.float32), jnp.ones(min_mass.shape, jnp.float32)


def block(
    p: PerDraft, q: PerDraft, uniforms: PerDraft, length: Int32[Array, " batch"]
) -> tuple[PerPrefix, PerPrefix]:
    """Block verification (Sun et al., 2024) of the first `length` drafts.

    With `w[0] = 1` and `w[i] = min(1, w[i - 1] * p / q)`, and `S[i]` the sum of
    `max(w[i] * p - q, 0)` at the next position, prefix `i` passes with probability
    `S[i] / (S[i] + 1 - w[i])`. The whole draft passes with probability `w`.
    """
    columns = [jnp.ones(len(p), jnp.float32)]
    for i in range(p.shape[1]):
        carried = columns[-1] * p[:, i]
        columns.append(jnp.where(carried > 0, jnp.minimum(carried / q[:, i], 1.0), 0.0))
    w, u = jnp.stack(columns, 1), jnp.pad(uniforms, ((0, 0), (1, 0)))
    prefixes = jnp.indices(w.shape, jnp.int32)[1]
    is_whole = prefixes == length[:, None]
    # As S <= w, a prefix passes only if u < w. So few residuals need to be summed.
    possible = (u < w) & (prefixes <= length[:, None])
    certain = possible & (is_whole | (w == 1))
    longest_certain = jnp.where(certain, prefixes, 0).max(1, keepdims=True)
    min_mass = jnp.where(certain, _PASSES, u * (1 - w) / (1 - u))
    return jnp.where(possible & (prefixes >= longest_certain), min_mass, _FAILS), jnp.where(
        is_whole, 1.0, w
    )
