"""What some rows of a batch read: their scores, their rule and their noise."""

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Int32, Shaped

from jaxdecode.reductions.noise import Keys, Noise, Pair
from jaxdecode.reductions.rows import Rows
from jaxdecode.reductions.rule import Rule
from jaxdecode.reductions.sharding import vary_like


def source_of(batch: Rows, index: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
    """The rows of the scores to read, which are always in range."""
    if batch.source is None:
        return index
    return jnp.clip(batch.entry(batch.source, index), 0, len(batch.scores) - 1)


def rule_of(batch: Rows, index: Int32[Array, " rows"]) -> Rule:
    """The rule of these rows, with settings of shape `[rows, 1]`."""

    def column(values: Shaped[Array, " entries"]) -> Shaped[Array, "rows 1"]:
        return batch.entry(values, index)[:, None]

    return batch.rule(jax.tree.map(column, batch.settings))


def noise_of(keys: Keys, count: int, index: Int32[Array, " rows"]) -> Noise:
    """The noise of these rows, in a batch of `count`, with keys of shape `[rows, 1]`."""
    key, place = jnp.divmod(index, count // len(keys.words))
    words = keys.words[key]
    return keys.noise(_threefry, (words[:, :1], words[:, 1:]), place[:, None])


def _threefry(key: Pair, counter: Pair) -> Pair:
    # JAX's own, since XLA's CPU compiler can take hours over the rounds written out.
    words = jnp.broadcast_arrays(*key, *counter)
    high, low = vary_like(threefry2x32_p.bind(*vary_like(words, words)), words)
    return high, low
