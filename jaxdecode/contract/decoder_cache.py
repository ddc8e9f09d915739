"""A `Decoder`'s cache: that of each kind of layer, and how far each row has read."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.axes import LARGE, Axes
from jaxdecode._core.mesh import MeshAxes
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.contract.layer_caches import LayerCache, NewTokens, Places
from jaxdecode.contract.recurrence import States, where

# Layers are stacked with the others of their kind and shape, under a name for it.
Layers: TypeAlias = dict[str, LayerCache]
New: TypeAlias = dict[str, NewTokens]


class _Chain(NamedTuple):
    """The recurrent states before a chain, what its pass recorded for them, and its length."""

    before: dict[str, States]
    new: New
    counts: Int32[Array, " rows"]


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
      chain: with recurrent layers, the one that `extend` read, until `drop` says how much stays.
      earlier: or else their states at the last few lengths, in a ring on a second axis.
    """

    layers: Layers
    lengths: Int32[Array, " rows"]
    context: Any
    mesh_axes: MeshAxes
    most_tokens: int = static()
    prompt_lengths: Int32[Array, " batch"] | None = None
    agreed: Int32[Array, "batch copies copies"] | None = None
    tree: New | None = None
    chain: _Chain | None = None
    earlier: dict[str, States] | None = None

    @classmethod
    def of(
        cls,
        new: New,
        lengths: Int32[Array, " rows"],
        context: Any,
        axes: MeshAxes,
        room: int,
        undo: int = 0,
    ) -> "DecoderCache":
        """From the pass over the prompts, with room for so many tokens in all."""
        layers = {name: each.start(lengths, room, undo) for name, each in new.items()}
        return cls(layers, lengths, context, axes, room)

    @property
    def states(self) -> dict[str, States]:
        """The recurrent layers."""
        return {name: each for name, each in self.layers.items() if isinstance(each, States)}

    def keeping_states(self, count: int) -> "DecoderCache":
        """Lets `drop` forget so many tokens that were read one at a time."""
        earlier = jax.tree.map(lambda x: jnp.repeat(x[:, None], count + 1, axis=1), self.states)
        return dataclasses.replace(self, earlier=earlier or None)

    def _stated_axes(self) -> dict[str, Axes]:
        return {"context": LARGE}

    @property
    def batch(self) -> int:
        """The number of prompts."""
        return len(self.lengths if self.prompt_lengths is None else self.prompt_lengths)

    def places(self, depths: Int32[Array, "rows new"]) -> Places:
        """Those of new tokens that lie so far past the end of each row."""
        ends = self.lengths
        if self.prompt_lengths is not None:
            ends += jnp.repeat(self.prompt_lengths, len(ends) // self.batch)
        return Places(ends[:, None] + depths, None, self.lengths, self.prompt_lengths)

    def append(self, new: New, counts: Int32[Array, " rows"]) -> "DecoderCache":
        """Keeps each row's first `counts` new tokens."""
        layers = {
            name: each.append(new[name], self.lengths, counts) for name, each in self.layers.items()
        }
        earlier = self.earlier and jax.tree.map(
            lambda ring, state: _at_length(ring, self.lengths).set(state), self.earlier, self.states
        )
        changed: Any = {"layers": layers, "lengths": self.lengths + counts, "earlier": earlier}
        return dataclasses.replace(self, **changed, tree=None, chain=None)

    def extend(self, new: New, counts: Int32[Array, " rows"]) -> "DecoderCache":
        """As `append`, but `drop` can then take some of these tokens back."""
        chain = _Chain(self.states, {name: new[name] for name in self.states}, counts)
        return dataclasses.replace(self.append(new, counts), chain=chain if self.states else None)

    def drop(self, counts: Int32[Array, " rows"]) -> "DecoderCache":
        """Forgets each row's last tokens. Keys and values need only be left out of its length."""
        lengths, states = self.lengths - counts, self.states
        if self.chain is not None:
            before, new, kept = *self.chain[:2], self.chain.counts - counts
            states = {name: each.append(new[name], lengths, kept) for name, each in before.items()}
            # Nothing on the device can be refused, so a row that drops too many becomes invalid.
            states = where(kept >= 0, states, jax.tree.map(_not_a_number, states))
        elif self.earlier is not None:
            found = jax.tree.map(lambda ring: _at_length(ring, lengths).get(), self.earlier)
            states = where(counts > 0, found, states)
        elif states:
            raise ValueError(
                "A recurrent layer can forget only tokens of the last `extend`. Call `drop` once, "
                "on the cache that it gave."
            )
        return dataclasses.replace(self, layers=self.layers | states, lengths=lengths, chain=None)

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
            earlier=self.earlier
            and {n: x.branch(len(lengths), 0) for n, x in self.earlier.items()},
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


def ends_at(cache: Any, lengths: Int32[Array, " batch"]) -> Bool[Array, " batch"]:
    """Whether each row holds just so many tokens, if that is known of this runner's cache."""
    first, *_ = jax.tree.leaves([cache, lengths], is_leaf=lambda x: isinstance(x, DecoderCache))
    is_known = isinstance(first, DecoderCache) and first.prompt_lengths is None
    return (first.lengths if is_known else lengths) == lengths


def _at_length(ring: Array, lengths: Int32[Array, " rows"]) -> Any:
    return ring.at[jnp.arange(len(ring), dtype=jnp.int32), lengths % ring.shape[1]]


def _not_a_number(array: Array) -> Array:
    return jnp.full_like(array, jnp.nan) if jnp.issubdtype(array.dtype, jnp.inexact) else array
