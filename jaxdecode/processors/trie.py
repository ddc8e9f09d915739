"""A trie of token sequences in flat arrays, which is built on the host and walked on the device."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.arguments import round_up
from jaxdecode._core.axes import Shared
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.reductions import vary_like
from jaxdecode.reductions.platforms import in_one_launch
from jaxdecode.reductions.xla import control

MOST_TOKENS = 2**21  # The largest vocabulary.
_UNROLLED_DEPTH, _CHILDREN_AT_ONCE = 8, 8192


class Walk(NamedTuple):
    """How far some sequences follow the trie: the last node that they reach, and its depth."""

    nodes: Int32[Array, " rows"]
    depths: Int32[Array, " rows"]


@pytree
class Trie(Shared):
    """Nodes are numbered level by level from the root, so that a node's children lie side by side.

    Its shapes follow from the number of sequences and their greatest length alone. Each array leads
    with an axis of size 1, like any setting that requests share.

    Attributes:
      tokens: the one that leads to each node. They rise among a node's children.
      firsts: each node's first child. The next node's first child is the end of its children.
      items: the sequence that ends at each node, or -1.
      largest: the greatest token.
      has_prefixes: whether any sequence ends at a node that has children.
      inner: a bitmask of the tokens that lead to a node with children.
    """

    tokens: Int32[Array, "1 nodes"]
    firsts: Int32[Array, "1 nodes+1"]
    items: Int32[Array, "1 nodes"]
    largest: Int32[Array, " 1"]
    has_prefixes: Bool[Array, " 1"]
    inner: Int32[Array, "1 words"]
    depth: int = static()

    @classmethod
    def of(cls, sequences: Int32[np.ndarray, "items length"]) -> "Trie":
        """From rows that are padded on the right with -1. Of equal ones, the first counts."""
        order = np.lexsort(sequences.T[::-1])
        levels, room = sequences[order].T, 1 + round_up(len(order)) * sequences.shape[1]
        # A sorted sequence adds a node from the level on at which it parts from the one before.
        parts = np.logical_or.accumulate(np.diff(levels, axis=1, prepend=-2) != 0)
        is_new = parts & (levels >= 0)
        nodes = is_new.cumsum(dtype=np.int32).reshape(levels.shape)
        parents = np.vstack([np.zeros_like(nodes[:1]), nodes[:-1]])[is_new]
        tokens, items = np.full((2, room), -1, np.int32)
        tokens[1 : len(parents) + 1] = levels[is_new]
        distinct = np.flatnonzero(parts[-1])
        items[nodes[(levels >= 0).sum(0)[distinct] - 1, distinct]] = order[distinct]
        children = np.bincount(parents, minlength=room)
        firsts = np.r_[1, 1 + children.cumsum()].astype(np.int32)
        is_inner = np.zeros(MOST_TOKENS, bool)
        is_inner[tokens[1:][children[1:] > 0]] = True
        inner = np.packbits(is_inner, bitorder="little").view(np.int32)
        facts = sequences.max(), (children[items >= 0] > 0).any(), inner
        arrays: Any = [np.asarray(each)[None] for each in (tokens, firsts, items, *facts)]
        return cls(*arrays, depth=sequences.shape[1])  # type: ignore[misc]

    def walk(self, tokens: Int32[Array, "rows length"]) -> Walk:
        """Follows each row's tokens from the root, up to the first that is no child."""

        def in_kernel(kernel: ModuleType, trie: Trie, rows: Array) -> Walk:
            return Walk(*kernel.walk(trie.tokens, trie.firsts, rows))

        return _for_rows(in_kernel, Trie._walk, 0, self, tokens[:, : self.depth])

    def _walk(self, tokens: Int32[Array, "rows depth"]) -> Walk:
        depth = tokens.shape[1]

        def step(level: Any, old: Walk) -> Walk:
            child = self.child(old.nodes, tokens[:, level, None])[:, 0]
            goes_on = (old.depths == level) & (child >= 0)
            return Walk(
                jnp.where(goes_on, child, old.nodes), old.depths + goes_on.astype(jnp.int32)
            )

        zeros = jnp.zeros(len(tokens), jnp.int32)
        start = vary_like(Walk(zeros, zeros), (self, tokens))
        if depth <= _UNROLLED_DEPTH:
            return lax.fori_loop(0, depth, step, start, unroll=control.on_accelerator())
        longest = (tokens[:, :depth] >= 0).sum(1, dtype=jnp.int32).max()
        return lax.fori_loop(jnp.int32(0), longest, step, start)

    def child(
        self, nodes: Int32[Array, " rows"], tokens: Int32[Array, "rows some"]
    ) -> Int32[Array, "rows some"]:
        """Where each token leads from its row's node, or -1. It is a binary search."""
        first, end = (each[:, None] for each in self._children(nodes))

        def halve(number: Any, place: Array) -> Array:
            probe = jnp.minimum(place + (self._most_children >> number), end - 1)
            return jnp.where(self._token(probe) <= tokens, probe, place)

        start = vary_like(jnp.broadcast_to(first, tokens.shape), (self, tokens))
        rounds = self._most_children.bit_length()
        # Unrolling spares a GPU the loop's own launches. A CPU would only take longer to compile.
        place = lax.fori_loop(1, rounds, halve, start, unroll=control.on_accelerator())
        return jnp.where((first < end) & (self._token(place) == tokens), place, -1)

    def bitmask(self, nodes: Int32[Array, " rows"], words: int) -> Int32[Array, "rows words"]:
        """The tokens of each node's children, packed as in `process`. Node -1 has none."""

        def in_kernel(kernel: ModuleType, trie: Trie, rows: Array) -> Array:
            return kernel.bitmask(trie.tokens, trie.firsts, rows, words)

        return _for_rows(
            in_kernel, functools.partial(Trie._bitmask, words=words), words, self, nodes
        )

    def _bitmask(self, nodes: Int32[Array, " rows"], words: int) -> Int32[Array, "rows words"]:
        (first, end), size = self._children(nodes), min(self._most_children, _CHILDREN_AT_ONCE)

        def add(number: Any, bitmask: Array) -> Array:
            rows, offsets = jnp.indices((len(nodes), size), jnp.int32)
            places = first[:, None] + number * size + offsets
            tokens = jnp.where(places < end[:, None], self._token(places), 32 * words)
            # A node's tokens differ, so to add their bits is to set them.
            return bitmask.at[rows, tokens >> 5].add(jnp.int32(1) << (tokens & 31), mode="drop")

        start = vary_like(jnp.zeros((len(nodes), words), jnp.int32), (self, nodes))
        return lax.fori_loop(jnp.int32(0), ((end - first).max() + size - 1) // size, add, start)

    def item(self, nodes: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
        """The sequence that ends at each node, or -1."""
        return jnp.where(nodes >= 0, self.items[0].at[nodes].get(mode="clip"), -1)

    def is_inner(self, tokens: Int32[Array, "*shape"]) -> Bool[Array, "*shape"]:
        """Whether each token stands before the end of any sequence."""
        words = self.inner[0].at[tokens >> 5].get(mode="fill", fill_value=0)
        return (tokens >= 0) & ((words >> (tokens & 31)) & 1 == 1)

    @property
    def _most_children(self) -> int:
        return min((self.tokens.shape[1] - 1) // self.depth, MOST_TOKENS)

    def _children(self, nodes: Array) -> tuple[Array, Array]:
        first, end = (self.firsts[0].at[nodes + each].get(mode="clip") for each in (0, 1))
        return first, jnp.where(nodes >= 0, end, first)

    def _token(self, nodes: Array) -> Array:
        return self.tokens[0].at[nodes].get(mode="clip")


def _for_rows(
    in_kernel: Callable[..., Any], in_xla: Callable[..., Any], words: int, trie: Trie, rows: Array
) -> Any:
    """Processors run under `vmap`. Its axis is folded into the rows, so one call takes them all."""

    def plain(trie: Trie, rows: Array) -> Any:  # `in_one_launch` passes them by these names.
        return in_xla(trie, rows)

    @custom_vmap
    def call(trie: Trie, rows: Array) -> Any:
        sizes = rows.size, words
        return in_one_launch("trie", sizes, in_kernel, plain, None, trie=trie, rows=rows)

    @call.def_vmap
    def call_folded(size: int, mapped: list[Any], trie: Trie, rows: Array) -> tuple[Any, Any]:
        if any(jax.tree.leaves(mapped[0])):
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            results = jax.vmap(in_xla, axes)(trie, rows)
        else:
            flat = call(trie, lax.collapse(rows, 0, 2))
            results = jax.tree.map(lambda x: x.reshape(*rows.shape[:2], *x.shape[1:]), flat)
        return results, jax.tree.map(lambda _: True, results)

    return call(trie, rows)
