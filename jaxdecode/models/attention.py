"""Attention over a KV cache whose slots are filled in order, each row at its own pace."""

import dataclasses
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.pytrees import pytree
from jaxdecode.models.architectures.layers import contract

Heads: TypeAlias = Float[Array, "batch heads new size"]
Bias: TypeAlias = Float[Array, "#batch heads new slots"]


class Memory(NamedTuple):
    """One layer's keys and values."""

    keys: Float[Array, "batch groups slots size"]
    values: Float[Array, "batch groups slots size"]


class Context(NamedTuple):
    """What an encoder gives each layer of its decoder to attend to."""

    layers: tuple[Memory, ...]
    visible: Bool[Array, "batch 1 length"]


@pytree
class KVCache:
    """What a decoder has read.

    Attributes:
      layers: each layer's memory.
      positions: the position in its sequence of the token in each slot.
      lengths: how many slots each row has filled.
      context: the encoder's output, if there is an encoder.
    """

    layers: tuple[Memory, ...]
    positions: Int32[Array, "batch slots"]
    lengths: Int32[Array, " batch"]
    context: Context | None

    def next_slots(self, new: int) -> Int32[Array, "batch new"]:
        """Where the next tokens go."""
        return self.lengths[:, None] + jnp.arange(new, dtype=jnp.int32)[None]

    def slots(self) -> Int32[Array, "1 1 slots"]:
        """The index of each slot, laid out as in a mask."""
        return jnp.arange(self.positions.shape[1], dtype=jnp.int32)[None, None]

    def compact(self, offsets: Int32[Array, "batch kept"]) -> "KVCache":
        """Fills the next slots from these offsets past the filled ones. -1 is padding."""
        sources = self.lengths[:, None] + jnp.maximum(offsets, 0)

        def move(old: Array) -> Array:
            kept = jax.vmap(lambda row, slots: jnp.take(row, slots, 1, mode="clip"))(old, sources)
            return self.write(old, kept)

        lengths = self.lengths + (offsets >= 0).sum(1, dtype=jnp.int32)
        positions = move(self.positions[:, None])[:, 0]
        return KVCache(jax.tree.map(move, self.layers), positions, lengths, self.context)

    def write(self, old: Array, new: Array) -> Array:
        """Puts `new` into the next slots of `old`, whose third axis is the slots."""

        def write_row(old: Array, new: Array, slots: Array) -> Array:
            return old.at[:, slots].set(new, mode="drop", unique_indices=True)

        return jax.vmap(write_row)(old, new, self.next_slots(new.shape[2]))

    def with_room(self, extra: int) -> "KVCache":
        """The same, with more empty slots."""
        padding = ((0, 0), (0, 0), (0, extra), (0, 0))
        layers = jax.tree.map(lambda leaf: jnp.pad(leaf, padding), self.layers)
        return dataclasses.replace(
            self, layers=layers, positions=jnp.pad(self.positions, padding[1:3])
        )


def attend(
    queries: Heads,
    memory: Memory,
    visible: Bool[Array, "#batch #new slots"],
    bias: Bias | None = None,
) -> Heads:
    """Grouped-query attention: neighbouring heads share a group of keys and values."""
    batch, groups, slots, size = memory.keys.shape
    grouped = queries.reshape(batch, groups, -1, queries.shape[2], size)
    scores = contract("bghnd,bgsd->bghns", grouped, memory.keys).astype(jnp.float32)
    if bias is not None:
        scores += bias.astype(jnp.float32).reshape(len(bias), groups, -1, queries.shape[2], slots)
    scores = jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min)
    weights = jax.nn.softmax(scores).astype(queries.dtype)
    return contract("bghns,bgsd->bghnd", weights, memory.values).reshape(queries.shape)


class SelfAttention:
    """One pass of new tokens through a model. Layers call it in order, and it keeps their memory.

    Attributes:
      positions: the new tokens' positions.
      context: the encoder's output, if there is an encoder.
    """

    def __init__(
        self,
        positions: Int32[Array, "batch new"],
        visible: Bool[Array, "#batch #new slots"],
        cache: KVCache | None = None,
        context: Context | None = None,
    ) -> None:
        """Without a cache, the new tokens attend among themselves."""
        self.positions, self.context = positions, cache.context if cache else context
        self._visible, self._old, self._layers = visible, cache, list[Memory]()
        self._slot_positions = positions
        if cache:
            self._slot_positions = cache.write(cache.positions[:, None], positions[:, None])[:, 0]

    def __call__(
        self, queries: Heads, keys: Heads, values: Heads, bias: Bias | None = None
    ) -> Heads:
        """The next layer's attention. The queries are scaled already."""
        memory = Memory(keys, values)
        if self._old:
            memory = jax.tree.map(self._old.write, self._old.layers[len(self._layers)], memory)
        self._layers.append(memory)
        return attend(queries, memory, self._visible, bias)

    def offsets(self) -> Int32[Array, "batch new slots"]:
        """How far each slot's token lies ahead of each new token."""
        return self._slot_positions[:, None] - self.positions[..., None]

    def cache(self, lengths: Int32[Array, " batch"]) -> KVCache:
        """The cache after the pass, with so many slots in use."""
        return KVCache(tuple(self._layers), self._slot_positions, lengths, self.context)
