"""Layers whose cache is a state of a fixed size, which each token replaces.

A state cannot be cut back as keys and values can. So a pass over drafts leaves it alone, and
records enough to compute the state after any of them, once the verdict is known.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, PyTree

from jaxdecode._core.axes import LARGE, Axes, take_rows
from jaxdecode._core.indexing import rows_of_parents
from jaxdecode._core.pytrees import pytree
from jaxdecode.attention import delta
from jaxdecode.contract.layer_caches import LayerCache, NewTokens
from jaxdecode.reductions import vary_like

ByRow: TypeAlias = PyTree[Float[Array, "rows ..."]]
ByToken: TypeAlias = PyTree[Float[Array, "rows new ..."]]
Counts: TypeAlias = Int32[Array, " rows"]


class _Record(NewTokens):
    """What a pass leaves for the states. Its arrays lead with the rows and the layers."""

    def _stated_axes(self) -> dict[str, Axes]:
        return dict.fromkeys(vars(self), LARGE)

    @abc.abstractmethod
    def after(self, before: ByRow, counts: Counts) -> ByRow:
        """The states after each row's first `counts` new tokens."""

    def along(self, path: Int32[Array, "rows length"]) -> Self:
        return jax.tree.map(lambda array: _take(array, jnp.maximum(path, 0), axis=2), self)

    def start(self, counts: Counts, room: int, undo: int) -> "States":
        return States(self.after(None, counts))


@pytree
class States(_Record, LayerCache):
    """The cache, and also the record of a pass whose tokens are sure to be kept."""

    arrays: PyTree[Float[Array, "rows layers ..."]]

    def after(self, before: ByRow, counts: Counts) -> ByRow:
        return self.arrays

    def append(self, new: Any, lengths: Counts, counts: Counts) -> "States":
        return States(new.after(self.arrays, counts))

    def branch(self, rows: int, room: int) -> "States":
        return jax.tree.map(lambda array: jnp.repeat(array, rows // len(array), axis=0), self)

    def follow(self, parents: Array, agreed: Array, lengths: Array) -> "States":
        return take_rows(self, rows_of_parents(parents), parents.size)


@pytree
class _EachState(_Record):
    arrays: PyTree[Float[Array, "rows layers new ..."]]

    def after(self, before: ByRow, counts: Counts) -> ByRow:
        last = jnp.maximum(counts - 1, 0)[:, None]
        found = jax.tree.map(lambda array: _take(array, last, axis=2)[:, :, 0], self.arrays)
        return where(counts > 0, found, before)


@pytree
class _Updates(_Record):
    """A state of the delta rule can take a megabyte, so only what each token adds is recorded."""

    keys: Float[Array, "rows layers new heads key"]
    log_decay: Float32[Array, "rows layers new heads"]
    updates: Float32[Array, "rows layers new heads value"]

    def after(self, before: ByRow, counts: Counts) -> ByRow:
        is_kept = jnp.indices(self.keys.shape[:3], jnp.int32)[2] < counts[:, None, None]
        kept = _zero_unless(is_kept, (self.keys, self.log_decay, self.updates))
        return delta.updated(before, *(array.swapaxes(2, 3) for array in kept))


class Recurrence(abc.ABC):
    """One layer's rule, for a batch of rows."""

    @abc.abstractmethod
    def over_prompts(
        self, states: ByRow, inputs: ByToken, counts: Counts, follows: Counts | None
    ) -> tuple[ByRow, ByToken]:
        """The states after `counts` tokens, and the outputs. See `Places` for `follows`."""

    @abc.abstractmethod
    def over_drafts(
        self, states: ByRow, inputs: ByToken, mask: Bool[Array, "rows new new"] | None
    ) -> tuple[_Record, ByToken]:
        """A record, as yet with no axis of layers, and the outputs. With no mask it is a chain."""


class Previous(Recurrence):
    """Its state is the last few inputs, oldest first. Each token gets the state before it."""

    def over_prompts(self, states: Array, inputs: Array, counts: Counts, follows: Any) -> Any:
        size, new = states.shape[1], inputs.shape[1]

        def from_place(starts: Array, places: Int32[Array, " rows"]) -> Array:
            places = places[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
            return _take(jnp.concatenate([starts, inputs], axis=1), places, axis=1)

        # Each turn carries inputs on by one row, and a row that is followed is full.
        for _ in range(0 if follows is None else -(-size // new)):
            states = where(follows < 0, states, from_place(states, counts)[follows])
        whole = jnp.concatenate([states, inputs], axis=1)
        return from_place(states, counts), jnp.stack(
            [whole[:, i : i + new] for i in range(size)], 2
        )

    def over_drafts(self, states: Array, inputs: Array, mask: Any) -> Any:
        rows, size, new = *states.shape[:2], inputs.shape[1]
        if mask is None:
            before = self.over_prompts(states, inputs, jnp.zeros(rows, jnp.int32), None)[1]
        else:
            # A token's ancestors are numbered from 0 by depth, and the states from `-size`.
            wanted = mask.sum(2, dtype=jnp.int32)[..., None] - 1 - size
            wanted += jnp.arange(size, dtype=jnp.int32)[None, None]
            is_up_to = mask.cumsum(2, dtype=jnp.int32)[:, :, None] <= wanted[..., None]
            places = size + jnp.where(wanted < 0, wanted, is_up_to.sum(3, dtype=jnp.int32))
            found = _take(jnp.concatenate([states, inputs], axis=1), places.reshape(rows, -1), 1)
            before = found.reshape(rows, new, *states.shape[1:])
        return _EachState(jnp.concatenate([before[:, :, 1:], inputs[:, :, None]], axis=2)), before


class Scan(Recurrence):
    """Any recurrence, a token at a time. `step` is for one row, as in `attention.scan`."""

    def __init__(self, step: Callable[[Any, Any], tuple[Any, Any]]) -> None:
        self._step = jax.vmap(step)

    def over_prompts(self, states: ByRow, inputs: ByToken, counts: Counts, follows: Any) -> Any:
        def advance(states: ByRow, given: tuple[ByToken, Counts]) -> tuple[ByRow, ByToken]:
            def step(old: ByRow, token: _Token) -> tuple[ByRow, ByRow]:
                states, outputs = self._step(old, token.inputs)
                return where(token.place < given[1], states, old), outputs

            states, outputs = lax.scan(step, vary_like(states, given), _Token.each(given[0]))
            return states, _swapped(outputs)

        return _in_turn(advance, states, (inputs, counts), follows)

    def over_drafts(self, states: ByRow, inputs: ByToken, mask: Any) -> Any:
        tokens = _Token.each(inputs)
        rows, new = jax.tree.leaves(inputs)[0].shape[:2]
        places, others = jnp.indices((rows, new, new), jnp.int32)[1:]
        is_ancestor = (others < places) & (True if mask is None else mask)
        parents = jnp.where(is_ancestor, others, -1).max(2)

        def step(each: ByToken, token: _Token) -> tuple[ByToken, ByRow]:
            parent = parents[:, token.place]
            before = jax.tree.map(lambda array: _take(array, parent[:, None], 1)[:, 0], each)
            after, outputs = self._step(where(parent < 0, states, before), token.inputs)
            return jax.tree.map(lambda old, x: old.at[:, token.place].set(x), each, after), outputs

        blank = jax.tree.map(lambda array: jnp.repeat(array[:, None], new, axis=1), states)
        each, outputs = lax.scan(step, vary_like(blank, inputs), tokens)
        return _EachState(each), _swapped(outputs)


class DeltaRule(Recurrence):
    """See `jaxdecode.attention.delta`."""

    def over_prompts(
        self, states: Array, inputs: delta.Tokens, counts: Counts, follows: Any
    ) -> Any:
        is_token = jnp.indices(inputs.beta.shape[:2], jnp.int32)[1] < counts[:, None]
        tokens = _by_head(_zero_unless(is_token, inputs))
        if follows is None:
            states, outputs = delta.over_prompt(states, tokens)
        else:
            chunks = delta.Chunk.of(tokens)
            states, (outputs, _) = _in_turn(lambda old, x: x.advance(old), states, chunks, follows)
        return states, _by_head(outputs).astype(inputs.value.dtype)

    def over_drafts(self, states: Array, inputs: delta.Tokens, mask: Any) -> Any:
        if mask is None:
            outputs, updates = delta.over_chain(states, _by_head(inputs))[1]
        else:
            outputs, updates = delta.Chunk.of(_by_head(inputs), mask).read(states)
        record = _Updates(inputs.key, inputs.log_decay, _by_head(updates))
        return record, _by_head(outputs).astype(inputs.value.dtype)


class _Token(NamedTuple):
    place: Int32[Array, ""]
    inputs: ByRow

    @classmethod
    def each(cls, inputs: ByToken) -> "_Token":
        """Stacked, for `lax.scan`."""
        new = jax.tree.leaves(inputs)[0].shape[1]
        return cls(jnp.arange(new, dtype=jnp.int32), _swapped(inputs))


def _in_turn(
    advance: Callable[[ByRow, ByRow], tuple[ByRow, ByRow]],
    states: ByRow,
    given: ByRow,
    follows: Counts | None,
) -> tuple[ByRow, ByRow]:
    """`advance(states, given)`, but a row that follows another starts where that one ended."""
    if follows is None:
        return advance(states, given)

    def one_row(states: ByRow, row: tuple[Array, Array, ByRow]) -> tuple[ByRow, ByRow]:
        index, source, own = row
        start = jax.tree.map(lambda array: array[source], states)
        result = advance(*jax.tree.map(lambda array: array[None], (start, own)))
        end, outputs = jax.tree.map(lambda array: array[0], result)
        return jax.tree.map(lambda old, new: old.at[index].set(new), states, end), outputs

    rows = jnp.arange(len(follows), dtype=jnp.int32)
    return lax.scan(one_row, states, (rows, jnp.where(follows < 0, rows, follows), given))


def where(rows: Bool[Array, " rows"], these: ByRow, others: ByRow) -> ByRow:
    """Chooses between two trees, row by row."""
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(rows, a, b), these, others)


def _take(array: Array, places: Int32[Array, "rows some"], axis: int) -> Array:
    return jax.vmap(lambda row, own: jnp.take(row, own, axis - 1, mode="clip"))(array, places)


def _zero_unless(is_kept: Bool[Array, "..."], tree: Any) -> Any:
    """A product with 0 would not cancel a NaN."""

    def masked(array: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_kept, range(is_kept.ndim, array.ndim)), array, 0)

    return jax.tree.map(masked, tree)


def _swapped(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.swapaxes(0, 1), tree)


def _by_head(tree: Any) -> Any:
    """Swaps the axes of tokens and of heads."""
    return jax.tree.map(lambda array: array.swapaxes(1, 2), tree)
