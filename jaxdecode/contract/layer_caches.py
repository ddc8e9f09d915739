"""What each kind of layer keeps of the tokens that it has read."""

import abc
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.axes import Axes
from jaxdecode._core.indexing import rows_of_parents
from jaxdecode._core.mesh import by_rows_and_heads
from jaxdecode._core.pytrees import pytree, replace, static
from jaxdecode.attention import Heads, Past, Segment
from jaxdecode.reductions import platforms, vary_like

_ALIGNMENT = 64  # The attention kernel reads whole blocks of cached tokens.
_REORDERED_AT_ONCE = 16


class Places(NamedTuple):
    """Where the new tokens of a pass stand, which is the same in every layer.

    Attributes:
      positions: each one's position in its text.
      mask: in a tree, which new tokens each one sees. `None` means itself and those before it.
      lengths: how many tokens each row has cached, not counting a shared prompt.
      prompt_lengths: with beams or samples, those of the prompts that they share.
      counts: how many of each row's new tokens will be kept, if they are a prompt's.
      follows: where each row is a piece of a prompt, the earlier row that it goes on from, or -1.
    """

    positions: Int32[Array, "rows new"]
    mask: Bool[Array, "rows new new"] | None = None
    lengths: Int32[Array, " rows"] | None = None
    prompt_lengths: Int32[Array, " batch"] | None = None
    counts: Int32[Array, " rows"] | None = None
    follows: Int32[Array, " rows"] | None = None


class NewTokens(abc.ABC):
    """What a pass would add to all layers of one kind and shape, as `[rows, layers, ...]`."""

    @abc.abstractmethod
    def start(self, counts: Int32[Array, " rows"], room: int, undo: int) -> "LayerCache":
        """The cache of these prompts. See `Prefill` for `undo`. `room` counts the prompts too."""

    @abc.abstractmethod
    def along(self, path: Int32[Array, "rows length"]) -> Self:
        """Of the tokens of a tree, those on a path."""


class LayerCache(abc.ABC):
    """A pytree for all layers of one kind and shape, whose arrays are `[rows, layers, ...]`.

    A pass only reads it, and returns `NewTokens`. Those that are accepted are then appended, in one
    write for all the layers.
    """

    @abc.abstractmethod
    def _stated_axes(self) -> dict[str, Axes]:
        """See `jaxdecode._core.axes`."""

    @abc.abstractmethod
    def append(
        self, new: Any, lengths: Int32[Array, " rows"], counts: Int32[Array, " rows"]
    ) -> Self:
        """Adds the first `counts` new tokens after each row's first `lengths`."""

    @abc.abstractmethod
    def branch(self, rows: int, room: int) -> "LayerCache":
        """Lets the rows go on as so many rows in all, with room for so many more tokens."""

    @abc.abstractmethod
    def follow(
        self,
        parents: Int32[Array, "batch beams"],
        agreed: Int32[Array, "batch beams"],
        lengths: Int32[Array, "batch beams"],
    ) -> Self:
        """Gives each beam its parent's tokens, of which it already has the first `agreed`."""


@pytree
class KeysAndValues(NewTokens, LayerCache):
    """The cache of attention.

    Attributes:
      prompt: with beams or samples, each prompt's, which its rows attend to and none holds.
    """

    keys: Float[Array, "rows layers groups tokens size"]
    values: Float[Array, "rows layers groups tokens value_size"]
    prompt: "KeysAndValues | None" = None

    @classmethod
    def of_layer(cls, key: Heads, value: Heads) -> "KeysAndValues":
        """From one layer's `[rows, new, groups, size]`."""
        return cls(key.swapaxes(1, 2)[:, None], value.swapaxes(1, 2)[:, None])

    def _stated_axes(self) -> dict[str, Axes]:
        return dict.fromkeys(("keys", "values"), Axes(is_large=True, model=2))

    def past(self, places: Places, new: "KeysAndValues | None" = None) -> Past:
        """What new tokens attend to. With pages, that can be the `new` tokens of other rows."""
        positions, mask, lengths, prompt_lengths, *_ = places
        assert lengths is not None
        starts, shared = jnp.zeros_like(lengths), None
        if self.prompt is not None and prompt_lengths is not None:
            starts = jnp.repeat(prompt_lengths, len(lengths) // len(prompt_lengths))
            shared = self.prompt.segment(prompt_lengths, jnp.zeros_like(prompt_lengths))
        return Past(positions, mask, self.segment(lengths, starts), shared)

    def segment(self, lengths: Int32[Array, " rows"], starts: Int32[Array, " rows"]) -> Segment:
        """Each row's first entries, for attention."""
        return Segment(self.keys, self.values, lengths, starts)

    def start(self, counts: Array, room: int, undo: int) -> Self:
        return self.with_room(room)

    def with_room(self, tokens: int) -> Self:
        """These first tokens, with room for so many in all."""
        extra = _aligned(tokens) - self.keys.shape[3]
        return self._map(lambda old: jnp.pad(old, [(0, extra * (axis == 3)) for axis in range(5)]))

    def append(self, new: Self, lengths: Array, counts: Array) -> Self:
        offsets = jnp.arange(new.keys.shape[3], dtype=jnp.int32)[None]
        places = jnp.where(offsets < counts[:, None], lengths[:, None], self.keys.shape[3])
        return self._written(new, places + offsets)

    def _written(self, new: "KeysAndValues", entries: Int32[Array, "rows new"]) -> Self:
        # With an index for every leading axis, XLA scatters in place and transposes nothing.
        places = jnp.broadcast_to(entries[:, None, None], new.keys.shape[:4])

        def write(old: Array, new: Array, places: Array) -> Array:
            return old.at[places].set(new, mode="drop", unique_indices=True)

        write_all = jax.vmap(jax.vmap(jax.vmap(write)))
        return self._map(lambda old, new: write_all(old, new, places), new)

    def along(self, path: Array) -> Self:
        nodes = jnp.maximum(path, 0)[:, None, None, :, None]
        return self._map(lambda new: jnp.take_along_axis(new, nodes, axis=3, mode="clip"))

    def branch(self, rows: int, room: int) -> "KeysAndValues":
        empty = self._map(lambda old: jnp.repeat(old[:1, :, :, :0], rows, axis=0))
        return KeysAndValues(empty.keys, empty.values, prompt=self).with_room(room)

    def follow(self, parents: Array, agreed: Array, lengths: Array) -> Self:
        own = self.keys, self.values
        run = by_rows_and_heads(
            lambda given, _: _from_parents(*given), len(parents), self.keys.shape[2], own
        )
        keys, values = run((own, parents, agreed, lengths), None)
        return replace(self, keys=keys, values=values)

    def _map(self, function: Callable[..., Array], *others: "KeysAndValues") -> Self:
        keys = function(self.keys, *(each.keys for each in others))
        values = function(self.values, *(each.values for each in others))
        return replace(self, keys=keys, values=values)


@pytree
class Window(KeysAndValues):
    """The cache of sliding attention: a ring, in which each token takes the place of an old one.

    Attributes:
      size: how many of the last tokens it must hold.
    """

    size: int = static(default=0)

    def start(self, counts: Array, room: int, undo: int) -> Self:
        # Attention reads whole blocks, so the first one in the window must be as it was written.
        ring = replace(self, size=_aligned(self.size + undo + _ALIGNMENT - 1))
        if self.keys.shape[3] <= ring.size:
            return ring.with_room(min(room, ring.size))
        last = counts[:, None] - 1
        return ring.along(last - (last - jnp.arange(ring.size, dtype=jnp.int32)[None]) % ring.size)

    def append(self, new: Self, lengths: Array, counts: Array) -> Self:
        if self.keys.shape[3] < self.size:
            return super().append(new, lengths, counts)
        offsets = jnp.arange(new.keys.shape[3], dtype=jnp.int32)[None]
        is_kept = (offsets < counts[:, None]) & (offsets >= counts[:, None] - self.size)
        places = (lengths[:, None] + offsets) % self.size
        return self._written(new, jnp.where(is_kept, places, self.size + offsets))

    def branch(self, rows: int, room: int) -> "Window":
        own = super().branch(rows, min(room, self.size))
        return Window(own.keys, own.values, prompt=self, size=self.size)


def _aligned(tokens: int) -> int:
    return -(-tokens // _ALIGNMENT) * _ALIGNMENT


def _from_parents(
    arrays: tuple[Array, Array], parents: Array, agreed: Array, lengths: Array
) -> tuple[Array, Array]:
    """Beams share all but their last tokens, so only the blocks that hold those are copied."""
    sizes = parents.shape[1], *(array.shape[4] for array in arrays)
    given = {"arrays": arrays, "parents": parents, "agreed": agreed, "lengths": lengths}
    # Pallas cannot write in place under a caller's `shard_map`, which tracks what varies by device.
    if any(jax.typeof(each).manual_axis_type.varying for each in jax.tree.leaves(given)):
        return _moved_in_xla(arrays, parents, agreed, lengths)
    return platforms.in_one_launch("reorder", sizes, _moved_in_kernel, _moved_in_xla, None, **given)


def _moved_in_kernel(kernel: ModuleType, **operands: Any) -> tuple[Array, Array]:
    return kernel.from_parents(**operands)


def _moved_in_xla(
    arrays: tuple[Array, Array], parents: Array, agreed: Array, lengths: Array
) -> tuple[Array, Array]:
    rows = rows_of_parents(parents)

    def move(block: Int32[Array, ""], arrays: tuple[Array, Array]) -> tuple[Array, Array]:
        def gather(array: Array) -> Array:
            start = block * _REORDERED_AT_ONCE % array.shape[3]
            tokens = lax.dynamic_slice_in_dim(array, start, _REORDERED_AT_ONCE, axis=3)
            moved = jnp.take(tokens, rows, axis=0, mode="clip")
            return lax.dynamic_update_slice_in_dim(array, moved, start, axis=3)

        return jax.tree.map(gather, arrays)

    differs = agreed < lengths
    first = jnp.where(differs, agreed, lengths.max()).min() // _REORDERED_AT_ONCE
    last = -(-jnp.where(differs, lengths, 0).max() // _REORDERED_AT_ONCE)
    # In a ring, a block that came round twice would be moved twice.
    first = jnp.maximum(first, last - arrays[0].shape[3] // _REORDERED_AT_ONCE)
    return lax.fori_loop(first, last, move, vary_like(arrays, (parents, lengths)))
