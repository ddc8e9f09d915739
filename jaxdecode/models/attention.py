"""Attention over a KV cache in which every row has a length of its own."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode.models.layers import contract
from jaxdecode.pytrees import pytree

Heads: TypeAlias = Float[Array, "batch heads new size"]
# A layer's attention, from its scaled queries and its new keys and values. Layers call it in order.
Attend: TypeAlias = Callable[[Heads, Heads, Heads], Heads]


class Memory(NamedTuple):
    """One layer's keys and values."""

    keys: Float[Array, "batch groups slots size"]
    values: Float[Array, "batch groups slots size"]


@pytree
class KVCache:
    """Each layer's memory, and how many slots each row has filled."""

    layers: tuple[Memory, ...]
    lengths: Int32[Array, " batch"]


def attend(queries: Heads, memory: Memory, visible: Bool[Array, "#batch new slots"]) -> Heads:
    """Grouped-query attention: neighbouring heads share a group of keys and values."""
    batch, groups, _, size = memory.keys.shape
    grouped = queries.reshape(batch, groups, -1, queries.shape[2], size)
    scores = contract("bghnd,bgsd->bghns", grouped, memory.keys).astype(jnp.float32)
    scores = jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min)
    weights = jax.nn.softmax(scores).astype(queries.dtype)
    return contract("bghns,bgsd->bghnd", weights, memory.values).reshape(queries.shape)


class Filler:
    """Causal attention over prompts, which keeps each layer's memory with room to grow."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.layers: list[Memory] = []

    def __call__(self, queries: Heads, keys: Heads, values: Heads) -> Heads:
        padding = ((0, 0), (0, 0), (0, self.room), (0, 0))
        self.layers.append(Memory(jnp.pad(keys, padding), jnp.pad(values, padding)))
        return attend(queries, Memory(keys, values), jnp.tri(keys.shape[2], dtype=bool)[None])


class Extender:
    """Causal attention of new tokens over a cache, which keeps each layer's extended memory."""

    def __init__(self, cache: KVCache, new: int) -> None:
        self.slots = cache.lengths[:, None] + jnp.arange(new, dtype=jnp.int32)[None]
        self.layers: list[Memory] = []
        self._old = iter(cache.layers)

    def __call__(self, queries: Heads, keys: Heads, values: Heads) -> Heads:
        def write(old: Array, new: Array, slots: Array) -> Array:
            return old.at[:, slots].set(new, mode="drop", unique_indices=True)

        old, write_rows = next(self._old), jax.vmap(write)
        memory = Memory(
            write_rows(old.keys, keys, self.slots), write_rows(old.values, values, self.slots)
        )
        self.layers.append(memory)
        slots = jnp.arange(memory.keys.shape[2], dtype=jnp.int32)
        return attend(queries, memory, slots[None, None] <= self.slots[..., None])
