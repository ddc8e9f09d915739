"""What a verifier returns."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.arguments import spread
from jaxdecode._core.pytrees import pytree
from jaxdecode._core.stopping import as_budget, as_eos, eos_per_request, is_eos, is_past_eos


@pytree
class Verdict:
    """The tokens that one pass of the target gave.

    Attributes:
      tokens: the accepted drafts, then one token from the target, then -1. They end at the first
        EOS, which is included, or at the budget.
      length: how many they are.
      num_accepted: how many of them are drafts.
      num_passing: how many drafts pass the test on their own, even after one that failed. This is
        FlashInfer's `output_accepted_token_num`.
      done: whether the request met an EOS, its budget, or an invalid row of the target.
    """

    tokens: Int32[Array, "batch drafts+1"]
    length: Int32[Array, " batch"]
    num_accepted: Int32[Array, " batch"]
    num_passing: Int32[Array, " batch"]
    done: Bool[Array, " batch"]


class Limits(NamedTuple):
    """Where a verifier's output ends."""

    eos: Int32[Array, "#batch ids"]
    budget: Int32[Array, "..."]

    @classmethod
    def of(cls, eos: Any, budget: Any) -> "Limits":
        """Checks and casts a caller's arguments."""
        return cls(as_eos(eos), as_budget(budget))


def count_leading(flags: Bool[Array, "*batch size"]) -> Int32[Array, "*batch"]:
    """How many flags are true before the first false one."""
    places, size = jnp.indices(flags.shape, jnp.int32)[-1], flags.shape[-1]
    return jnp.where(flags, size, places).min(-1, initial=size)


def conclude(
    drafts: Int32[Array, "batch drafts"],
    accepted: Int32[Array, " batch"],
    next_token: Int32[Array, " batch"],
    passing: Bool[Array, "batch drafts"],
    limits: Limits,
) -> Verdict:
    """Puts the target's token behind the accepted drafts, and cuts the run at its limits."""
    batch = len(drafts)
    eos, budget = eos_per_request(limits.eos, batch), spread("budget", limits.budget, (batch,))
    tokens = jnp.pad(drafts, ((0, 0), (0, 1)))
    places = jnp.indices(tokens.shape, jnp.int32)[1]
    tokens = jnp.where(places < accepted[:, None], tokens, next_token[:, None])
    used = (places <= accepted[:, None]) & (places < budget[:, None]) & (tokens >= 0)
    used &= ~is_past_eos(tokens, eos)
    tokens, length = jnp.where(used, tokens, -1), used.sum(1, dtype=jnp.int32)
    return Verdict(
        tokens=tokens,
        length=length,
        num_accepted=jnp.minimum(accepted, length),
        num_passing=passing.sum(1, dtype=jnp.int32),
        done=is_eos(tokens, eos).any(1) | (length >= budget) | (next_token < 0),
    )
