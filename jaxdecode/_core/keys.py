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


def check_keys_differ(key: Any, logits: Any, axis_name: Any) -> None:
    """Under `shard_map`, refuses one key for devices that hold different rows."""
    if not (isinstance(key, jax.Array | np.ndarray) and isinstance(logits, jax.core.Tracer)):
        return
    for_logits, for_key = (jax.typeof(each).manual_axis_type.varying for each in (logits, key))
    if shared := sorted(for_logits - for_key - set(jax.tree.leaves(axis_name))):
        raise ValueError(
            f"key is the same on every device of the mesh axis {shared[0]!r}, and the logits are "
            "not, so different rows would draw with the same noise. Give each row its own key, "
            "split as the rows are. If that axis splits the vocabulary, pass it as axis_name=. If "
            "its devices hold the same rows, say so: "
            f"jax.lax.pcast(key, {shared[0]!r}, to='varying')."
        )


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
