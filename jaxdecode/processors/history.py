"""The tokens that processors look back on."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int16, Int32

from jaxdecode._core.arguments import as_int32, check_count, jitted
from jaxdecode._core.prompts import Prompts, as_prompts, pad_on_the_right
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.reductions import BLOCK, Columns
from jaxdecode.trees.tree import Tree, tree_per_request, with_batch_axis

_MOST_COUNTED = 2**15 - 2
_OUT_OF_ROOM = 2**30  # The length of a row that was given more tokens than it can hold.


@pytree
class History:
    """Each row's prompt and output so far. Get one from `history_init`.

    Attributes:
      tokens: the prompt, then the output, then -1.
      lengths: how many tokens there are.
      prompt_lengths: how many of them are the prompt.
    """

    tokens: Int32[Array, "*batch size"]
    lengths: Int32[Array, "*batch"]
    prompt_lengths: Int32[Array, "*batch"]
    _counts: Int16[Array, "*batch padded_vocab"] | None = None  # As `Strengths.apply` takes them.
    _touched: Int32[Array, "*batch runs"] | None = None  # As in `Edits`.
    _columns: Columns | None = static(default=None)  # Set while processors run.

    @jitted("count")
    def last(self, count: int) -> Int32[Array, "*batch count"]:
        """The newest tokens, oldest first, with -1 before a row that has fewer."""
        places = self.lengths[..., None] - count + _places((*self.lengths.shape, count))
        return jnp.where(places >= 0, jnp.take_along_axis(self.tokens, places, -1, mode="clip"), -1)

    def columns(self, tokens: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
        """Where tokens lie in the logits that a processor is handed, for `.at[...]` with `"drop"`.

        Token -1, and one that another device holds, get a column past the end.
        """
        if self._columns is None:
            return jnp.where(tokens >= 0, tokens, jnp.iinfo(jnp.int32).max)
        return self._columns.local(tokens)

    def append(self, tokens: ArrayLike) -> "History":
        """Adds a token to each row, or a run of tokens on a further axis. -1 adds nothing."""
        new, batch = as_int32("tokens", tokens, -1), self.lengths.shape
        if batch not in (new.shape, new.shape[:-1]):
            raise ValueError(f"tokens must have shape {batch}, or one more axis. Got {new.shape}.")
        return _append(self, new.reshape(*batch, -1))

    def reorder(self, parents: ArrayLike) -> "History":
        """A history for each beam, from `info.parents[batch, beams]`. Append its token next."""
        chosen = as_int32("parents", parents, 0)
        if chosen.ndim != 2 or len(chosen) != len(self.tokens):
            raise ValueError(
                f"parents must have shape [{len(self.tokens)}, beams], got {chosen.shape}."
            )
        return _reorder(self, chosen)

    def branch(self, draft_tokens: ArrayLike, tree: Tree | None = None) -> "History":
        """A history for each of the target's positions, as if the drafts before it were accepted.

        Args:
          draft_tokens: `[batch, d]`, which has `d + 1` positions, or with a tree `[batch, nodes]`.
            The root's token must be in this history already.
          tree: the drafts' tree, if they are not a chain.
        """
        drafts = as_int32("draft_tokens", draft_tokens, -1)
        if drafts.ndim != 2 or drafts.shape[:1] != self.lengths.shape:
            raise ValueError(
                f"draft_tokens must have shape [{len(self.tokens)}, n], got {drafts.shape}."
            )
        return _branch(self, drafts, tree and with_batch_axis(tree))


def history_init(
    prompts: Prompts, max_new_tokens: int, *, vocab_size: int | None = None
) -> History:
    """A history of these prompts, with room for so many more tokens.

    A row that is given more is invalid for any processor that would need them.

    Args:
      prompts: a list of token lists, or an array `[batch, length]` padded with -1 on either side.
      max_new_tokens: the room. Static.
      vocab_size: the width of the logits. With it the history also counts each token as it comes,
        in two bytes for each row and column, and `sample` applies `Penalties` as it reads. Static.

    Example:
      >>> jd.history_init([[5, 6], [7]], 1).append([8, 9]).tokens
      Array([[ 5,  6,  8],
             [ 7,  9, -1]], dtype=int32)
    """
    room = check_count("max_new_tokens", max_new_tokens, 0)
    vocab = None if vocab_size is None else check_count("vocab_size", vocab_size, 1)
    return _init(as_prompts(prompts), room, vocab if room <= _MOST_COUNTED else None)


def has_every_token(history: History) -> Bool[Array, "*batch"]:
    """False for a row that has run out of room."""
    return history.lengths < _OUT_OF_ROOM


def count_tokens(history: History, width: int) -> Int32[Array, "batch width"]:
    """0 for a token that has not come up, and else 1 plus its count in the output."""
    rows, places = jnp.indices(history.tokens.shape, jnp.int32)
    is_output = (places >= history.prompt_lengths[:, None]).astype(jnp.int32)
    counts, at = jnp.zeros((len(rows), width), jnp.int32), (rows, history.columns(history.tokens))
    return counts.at[at].max(1, mode="drop").at[at].add(is_output, mode="drop")


@jitted("room", "vocab")
def _init(prompts: Int32[Array, "batch length"], room: int, vocab: int | None) -> History:
    tokens = jnp.pad(pad_on_the_right(prompts), ((0, 0), (0, room)), constant_values=-1)
    lengths = (tokens >= 0).sum(1, dtype=jnp.int32)
    history = History(tokens, lengths, lengths)
    if vocab is None:
        return history
    # Whole blocks, so that a kernel's loads are aligned.
    counts = count_tokens(history, vocab + -vocab % BLOCK).astype(jnp.int16)
    touched = counts.reshape(len(counts), -1, 32).max(2).astype(jnp.int32)
    return dataclasses.replace(history, _counts=counts, _touched=touched)


@jitted()
def _append(history: History, new: Int32[Array, "*batch new"]) -> History:
    *rows, offsets = jnp.indices(new.shape, jnp.int32)
    size, places = history.tokens.shape[-1], history.lengths[..., None] + offsets
    used = jnp.cumsum(new < 0, -1, jnp.int32) == 0
    lengths = history.lengths + used.sum(-1, dtype=jnp.int32)
    counts, touched = history._counts, history._touched
    if counts is not None and touched is not None:
        columns = jnp.where(used, new, counts.shape[-1])
        counts = (
            counts.at[*rows, columns].max(1, mode="drop").at[*rows, columns].add(1, mode="drop")
        )
        touched = touched.at[*rows, columns >> 5].set(1, mode="drop")
    return dataclasses.replace(
        history,
        tokens=history.tokens.at[*rows, jnp.where(used, places, size)].set(new, mode="drop"),
        lengths=jnp.where(lengths > size, _OUT_OF_ROOM, lengths),
        _counts=counts,
        _touched=touched,
    )


@jitted()
def _reorder(history: History, parents: Int32[Array, "batch beams"]) -> History:
    index = (jnp.indices(parents.shape, jnp.int32)[0], parents)[: history.lengths.ndim]
    return History(history.tokens[index], history.lengths[index], history.prompt_lengths[index])


@jitted()
def _branch(history: History, drafts: Int32[Array, "batch n"], tree: Tree | None) -> History:
    if tree is None:
        runs = jnp.where(
            jnp.tri(drafts.shape[1] + 1, drafts.shape[1], -1, bool)[None], drafts[:, None], -1
        )
    else:
        tree = tree_per_request(tree, len(drafts))
        levels = tree.depths[..., None] == 1 + _places((*tree.depths.shape, tree.depth))
        runs = jnp.where(tree.mask[..., None] & levels[:, None], drafts[:, None, :, None], -1).max(
            2
        )
    copies = history.reorder(jnp.zeros(runs.shape[:2], jnp.int32))
    room = jnp.pad(copies.tokens, ((0, 0), (0, 0), (0, runs.shape[2])), constant_values=-1)
    return _append(dataclasses.replace(copies, tokens=room), runs)


def _places(shape: tuple[int, ...]) -> Int32[Array, "..."]:
    return jnp.indices(shape, jnp.int32)[-1]
