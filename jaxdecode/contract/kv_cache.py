"""The KV cache of a `Decoder`. A pass only reads it, and then adds all layers in one write."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.mesh import MeshAxes, by_rows_and_heads
from jaxdecode._core.pytrees import pytree
from jaxdecode.attention import Past, Segment
from jaxdecode.contract.tracing import Layers
from jaxdecode.reductions import vary_like

_ALIGNMENT = 64  # The attention kernel reads whole blocks of slots.
_REORDERED_AT_ONCE = 16


class Filled(NamedTuple):
    """Layers whose slots are filled in order, each row at its own pace."""

    layers: Layers
    lengths: Int32[Array, " rows"]

    @classmethod
    def of(cls, layers: Layers, lengths: Int32[Array, " rows"], slots: int) -> "Filled":
        """These first slots, and empty ones up to at least `slots`."""

        def with_room(leaf: Array) -> Array:
            extra = -(-slots // _ALIGNMENT) * _ALIGNMENT - leaf.shape[3]
            return jnp.pad(leaf, [(0, extra if axis == 3 else 0) for axis in range(5)])

        return cls(jax.tree.map(with_room, layers), lengths)

    def append(self, new: Layers, counts: Int32[Array, " rows"]) -> "Filled":
        """Adds each row's first `counts` slots of `new`."""

        def write(old: Array, new: Array) -> Array:
            offsets = jnp.arange(new.shape[3], dtype=jnp.int32)[None]
            slots = self.lengths[:, None] + offsets
            slots = jnp.where(offsets < counts[:, None], slots, old.shape[3] + offsets)

            def write_group(old: Array, new: Array, slots: Array) -> Array:
                return old.at[slots].set(new, mode="drop", unique_indices=True)

            # With an index for every leading axis, XLA scatters in place and transposes nothing.
            each_slot = jnp.broadcast_to(slots[:, None, None], new.shape[:4])
            return jax.vmap(jax.vmap(jax.vmap(write_group)))(old, new, each_slot)

        return Filled(jax.tree.map(write, self.layers, new), self.lengths + counts)


@pytree
class KVCache:
    """What a decoder has read.

    Attributes:
      own: each row's tokens.
      shared: with beams or several samples, each prompt, which its rows follow and none holds.
      agreed: with those, how many first slots each pair of a prompt's rows have in common.
      context: what `apply` gets besides tokens: the request's inputs, or the encoder's output.
      mesh_axes: the model's, for the calls that get a cache and no model.
      tree: the nodes that `extend_tree` read, until `keep_path` chooses among them.
    """

    own: Filled
    shared: Filled | None
    agreed: Int32[Array, "batch copies copies"] | None
    context: Any
    mesh_axes: MeshAxes
    tree: Layers | None = None

    @property
    def batch(self) -> int:
        """The number of prompts."""
        return len((self.shared or self.own).lengths)

    @property
    def slots(self) -> int:
        """The most tokens that a row can hold, its shared prompt included."""
        parts = [part.layers for part in (self.own, self.shared) if part]
        return sum(max((x.shape[3] for x in jax.tree.leaves(part)), default=0) for part in parts)

    @property
    def starts(self) -> Int32[Array, " rows"]:
        """The position of each row's first slot."""
        if self.shared is None:
            return jnp.zeros_like(self.own.lengths)
        return jnp.repeat(self.shared.lengths, len(self.own.lengths) // self.batch)

    def past(
        self,
        shape: str | None,
        positions: Int32[Array, "rows new"],
        mask: Bool[Array, "rows new new"] | None,
    ) -> Past:
        """What new tokens see in the layers of one shape."""
        if shape is None:
            return Past(positions, mask, own=None, shared=None)

        def segment(filled: Filled, starts: Int32[Array, " rows"]) -> Segment:
            layers = filled.layers[shape]
            return Segment(layers.keys, layers.values, filled.lengths, starts)

        shared = self.shared and segment(self.shared, jnp.zeros_like(self.shared.lengths))
        return Past(positions, mask, own=segment(self.own, self.starts), shared=shared)

    def branch(self, copies: int, room: int) -> "KVCache":
        """Turns the prompts into the shared start of so many empty rows each."""

        def empty(leaf: Array) -> Array:
            return jnp.repeat(leaf[:, :, :, :0], copies, axis=0)

        lengths = jnp.repeat(jnp.zeros_like(self.own.lengths), copies)
        own = Filled.of(jax.tree.map(empty, self.own.layers), lengths, room)
        agreed = jnp.repeat(lengths, copies).reshape(-1, copies, copies)
        return dataclasses.replace(self, own=own, shared=self.own, agreed=agreed)

    def reorder(self, parents: Int32[Array, "batch copies"]) -> "KVCache":
        """Copies each parent's slots. Beams share all but their last tokens, so few slots move."""
        assert self.agreed is not None
        heads = math.gcd(*(leaf.shape[2] for leaf in jax.tree.leaves(self.own.layers)))
        given = self.own, self.agreed
        run = by_rows_and_heads(lambda each, _: _reorder(*each), len(parents), heads, given)
        own, agreed = run((*given, parents), None)
        return dataclasses.replace(self, own=own, agreed=agreed)


def _reorder(
    own: Filled, agreed: Int32[Array, "batch copies copies"], parents: Int32[Array, "batch copies"]
) -> tuple[Filled, Int32[Array, "batch copies copies"]]:
    (batch, copies), (requests, beams) = parents.shape, jnp.indices(parents.shape, jnp.int32)
    lengths = own.lengths.reshape(batch, copies)
    agreed = agreed.at[requests, beams, beams].set(lengths)
    differs_from = agreed[requests, beams, parents]
    moves, end = differs_from < lengths, lengths.max()
    rows = (requests * copies + parents).ravel()

    def move(block: Int32[Array, ""], layers: Layers) -> Layers:
        def gather(leaf: Array) -> Array:
            start = block * _REORDERED_AT_ONCE
            slots = lax.dynamic_slice_in_dim(leaf, start, _REORDERED_AT_ONCE, axis=3)
            moved = jnp.take(slots, rows, axis=0, mode="clip")
            return lax.dynamic_update_slice_in_dim(leaf, moved, start, axis=3)

        return jax.tree.map(gather, layers)

    last = -(-jnp.where(moves, lengths, 0).max() // _REORDERED_AT_ONCE)
    first = jnp.where(moves, differs_from, end).min() // _REORDERED_AT_ONCE
    layers = lax.fori_loop(first, last, move, vary_like(own.layers, (parents, lengths)))
    agreed = agreed[requests[..., None], parents[..., None], parents[:, None]]
    return Filled(layers, own.lengths[rows]), agreed
