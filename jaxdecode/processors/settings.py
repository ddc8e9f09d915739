"""The settings of a processor. Each array has one entry for all requests, or one for each."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from jaxdecode.processors.history import History

Logits = Float32[Array, "batch vocab"]


def per_request(name: str, value: Shaped[Array, "..."]) -> Shaped[Array, " #batch"]:
    """Checks a scalar setting."""
    if value.ndim > 1:
        raise ValueError(
            f"{name} must be a number, or one for each request. Got shape {value.shape}."
        )
    return jnp.atleast_1d(value)


def at_tokens(logits: Logits, tokens: Int32[Array, "#batch some"], history: History) -> Any:
    """`logits.at[...]` for some tokens of each row. Update it with `mode="drop"`."""
    rows = jnp.arange(len(logits), dtype=jnp.int32)[:, None]
    return logits.at[rows, history.columns(tokens)]


def or_invalid(logits: Logits, is_valid: Bool[Array, " #batch"]) -> Logits:
    """NaN for the rows with a bad setting."""
    return jnp.where(is_valid[:, None], logits, jnp.nan)
