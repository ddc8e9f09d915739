"""EOS ids and token budgets, which every step and loop takes in the same forms."""

import enum
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.arguments import as_int32, spread


class FinishReason(enum.IntEnum):
    """Why a row stopped."""

    RUNNING = 0
    EOS = 1
    LENGTH = 2
    INVALID = 3
    STOP = 4


def first_reason(*cases: tuple[FinishReason, Bool[Array, "*batch"]]) -> Int32[Array, "*batch"]:
    """For each row, the first of these reasons that applies, or else `RUNNING`."""
    reason = jnp.int32(FinishReason.RUNNING.value)
    for candidate, applies in reversed(cases):
        reason = jnp.where(applies, candidate.value, reason)
    return reason


def as_eos(eos: Any) -> Int32[Array, "#batch ids"]:
    """An id, a list for all requests, or `[batch, n]` padded with -1, as a table."""
    return as_ids("eos", eos)


def as_ids(name: str, given: Any) -> Int32[Array, "#batch ids"]:
    """`as_eos`, for any ids."""
    ids = as_int32(name, [] if given is None else given, -1)
    if ids.ndim > 2:
        raise ValueError(
            f"{name} must be an id, a list of ids or [batch, n], got shape {ids.shape}."
        )
    table = jnp.atleast_2d(ids)
    # XLA can crash on an empty array that a `shard_map` closes over.
    return table if table.shape[1] else as_int32(name, [[-1]] * len(table))


def as_budget(budget: Any) -> Int32[Array, "..."]:
    """The most tokens to emit, for all requests or for each. `None` is no limit."""
    return as_int32("budget", jnp.iinfo(jnp.int32).max if budget is None else budget, 0)


def eos_per_request(eos: Int32[Array, "#batch ids"], batch: int) -> Int32[Array, "batch ids"]:
    """Checks a table from `as_eos` against the batch, and gives each request its row."""
    if len(eos) not in (1, batch):
        raise ValueError(f"eos has {len(eos)} rows, but the batch has {batch} requests.")
    return jnp.broadcast_to(eos, (batch, eos.shape[1]))


def budget_per_request(
    budget: Int32[Array, "..."], batch: int, most: int
) -> Int32[Array, " batch"]:
    """Each request's budget, which is never above `most`."""
    return jnp.minimum(spread("budget", budget, (batch,)), most)


def is_eos(
    tokens: Int32[Array, "*batch_and_more"], eos: Int32[Array, "*batch ids"]
) -> Bool[Array, "*batch_and_more"]:
    """Whether each token ends its request. `eos` aligns with the leading axes."""
    ids = jnp.expand_dims(eos, tuple(range(eos.ndim - 1, tokens.ndim)))
    return (tokens >= 0) & (tokens[..., None] == ids).any(-1)


def is_past_eos(
    tokens: Int32[Array, "*batch_and_more steps"], eos: Int32[Array, "*batch ids"]
) -> Bool[Array, "*batch_and_more steps"]:
    """Whether an earlier token of the same sequence ended it."""
    places, steps = jnp.indices(tokens.shape, jnp.int32)[-1], tokens.shape[-1]
    first = jnp.where(is_eos(tokens, eos), places, steps).min(-1, keepdims=True, initial=steps)
    return places > first
