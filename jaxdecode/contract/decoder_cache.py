"""A `Decoder`'s cache: that of each kind of layer, and how far each row has read."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.axes import LARGE, Axes
from jaxdecode._core.mesh import MeshAxes
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.layer_caches import LayerCache, Places

# Layers are stacked with the others of their kind and shape, under a name for it.
Layers: TypeAlias = dict[str, LayerCache]


@pytree
class DecoderCache:
    """What a decoder has read.

    Attributes:
      lengths: how many tokens each row holds, not counting a shared prompt.
      context: what `apply` gets besides tokens: the request's inputs, or the encoder's output.
      mesh_axes: the model's, for the calls that get a cache and no model.
      most_tokens: no row can hold more, counting a shared prompt.
      prompt_lengths: with beams or samples, those of the prompts that they share.
      agreed: with those, how many first tokens each pair of a prompt's rows have in common.
      tree: the nodes that `extend_tree` read, until `keep_path` chooses among them.
    """

    layers: Layers
    lengths: Int32[Array, " rows"]
    context: Any
    mesh_axes: MeshAxes
    most_tokens: int = static()
    prompt_lengths: Int32[Array, " batch"] | None = None
    agreed: Int32[Array, "batch copies copies"] | None = None
    tree: Layers | None = None

    @classmethod
    def of(
        cls, new: Layers, lengths: Int32[Array, " rows"], context: Any, axes: MeshAxes, room: int
    ) -> "DecoderCache":
        """From the pass over the prompts, with room for so many tokens in all."""
        layers = {name: each.with_room(room) for name, each in new.items()}
        return cls(layers, lengths, context, axes, room)

    def _stated_axes(self) -> dict[str, Axes]:
        return {"context": LARGE}

    @property
    def batch(self) -> int:
        """The number of prompts."""
        return len(self.lengths if self.prompt_lengths is None else self.prompt_lengths)

    def places(
        self, depths: Int32[Array, "rows new"], mask: Bool[Array, "rows new new"] | None
    ) -> Places:
        """Those of new tokens that lie so far past the end of each row."""
        ends = self.lengths
        if self.prompt_lengths is not None:
            ends += jnp.repeat(self.prompt_lengths, len(ends) // self.batch)
        return Places(ends[:, None] + depths, mask, self.lengths, self.prompt_lengths)

    def append(self, new: Layers, counts: Int32[Array, " rows"]) -> "DecoderCache":
        """Keeps each row's first `counts` new tokens."""
        layers = {
            name: each.append(new[name], self.lengths, counts) for name, each in self.layers.items()
        }
        return dataclasses.replace(self, layers=layers, lengths=self.lengths + counts, tree=None)

    def keep_path(self, path: Int32[Array, "rows length"]) -> "DecoderCache":
        """Keeps these nodes of the tree, padded with -1."""
        if self.tree is None:
            raise ValueError("keep_path must follow extend_tree, and get the cache that it gave.")
        kept = {name: each.along(path) for name, each in self.tree.items()}
        return self.append(kept, (path >= 0).sum(1, dtype=jnp.int32))

    def branch(self, copies: int, room: int) -> "DecoderCache":
        """Turns each prompt into the shared start of so many empty rows."""
        lengths = jnp.repeat(jnp.zeros_like(self.lengths), copies)
        return dataclasses.replace(
            self,
            layers={name: each.branch(len(lengths), room) for name, each in self.layers.items()},
            lengths=lengths,
            most_tokens=self.most_tokens + room,
            prompt_lengths=self.lengths,
            agreed=jnp.repeat(lengths, copies).reshape(-1, copies, copies),
        )

    def reorder(self, parents: Int32[Array, "batch copies"]) -> "DecoderCache":
        """Gives each of a prompt's beams what its parent has read."""
        lengths, beams = (
            self.lengths.reshape(parents.shape),
            jnp.arange(parents.shape[1], dtype=jnp.int32),
        )

        @jax.vmap
        def compare(agreed: Any, lengths: Array, parents: Array) -> tuple[Array, Array]:
            agreed = agreed.at[beams, beams].set(lengths)
            return agreed[beams, parents], agreed[parents[:, None], parents[None]]

        with_parent, agreed = compare(self.agreed, lengths, parents)
        layers = {
            name: each.follow(parents, with_parent, lengths) for name, each in self.layers.items()
        }
        # A prompt's beams are all equally long, so their lengths need not move.
        return dataclasses.replace(self, layers=layers, agreed=agreed)
