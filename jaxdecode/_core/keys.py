"""Callers' PRNG keys, and a key for each row of a batch."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_leading, jitted, to_device


def as_keys(key: Any, batch: tuple[int, ...]) -> PRNGKeyArray:
    """Typed keys from typed or raw ones, aligned with the leading axes of `batch`."""
    advice = "key must come from jax.random.key or jax.random.PRNGKey"
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"{advice}, got {type(key).__name__}.")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        try:
            key = jax.random.wrap_key_data(to_device(key))
        except TypeError as error:
            raise TypeError(f"{advice}, got {key.dtype} of shape {key.shape}.") from error
    check_leading("key", key.shape, batch)
    return key


@jitted()
def any_key() -> PRNGKeyArray:
    """A key for a call whose result does not depend on it."""
    return jax.random.key(0)


def places_under(keys: PRNGKeyArray, batch: tuple[int, ...]) -> Int32[np.ndarray, "*batch"] | None:
    """Each row's place among the rows that share its key, or `None` if each has its own."""
    if keys.shape == batch:
        return None
    sharing = batch[keys.ndim :]
    return np.broadcast_to(np.arange(math.prod(sharing), dtype=np.int32).reshape(sharing), batch)


def fold_places(keys: PRNGKeyArray, places: Int32[Array | np.ndarray, "*batch"]) -> PRNGKeyArray:
    """A key for each place, from keys that are aligned with the leading axes."""
    spread_keys = jnp.broadcast_to(
        keys.reshape(keys.shape + (1,) * (places.ndim - keys.ndim)), places.shape
    )
    return jax.vmap(jax.random.fold_in)(spread_keys.ravel(), places.ravel()).reshape(places.shape)
