"""Limiting the output to one of a list of token sequences."""

import itertools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.arguments import is_on_host, jitted
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.prompts import Prompts, as_padded
from jaxdecode._core.pytrees import checked_pytree, replace
from jaxdecode._core.stopping import as_eos
from jaxdecode.processors.bans import bits_of
from jaxdecode.processors.history import History
from jaxdecode.processors.settings import Logits, or_invalid
from jaxdecode.processors.trie import MOST_TOKENS, Trie
from jaxdecode.reductions import Columns, mask


@checked_pytree
class Catalogue:
    """Allows only outputs that are one of these sequences, and then an EOS if there is one.

    Without an EOS, a row stops at the end of its item, as it would at a stop sequence. Other items
    of the same number and greatest length do not recompile. All requests of a batch share it.

    Args:
      sequences: token lists, or an array `[items, length]` padded with -1 on the right. One may be
        the start of another if there is an EOS. It cannot be made under `jit`.
      eos: an id or a list of ids. By default the loops, and `beam_step`, give it their own.

    Example:
      >>> catalogue = jd.Catalogue([[2, 0], [1], [2, 1]])
      >>> jd.process(jnp.zeros((1, 3)), [catalogue], jd.history_init([[0]], 2))
      Array([[-inf,   0.,   0.]], dtype=float32)
      >>> catalogue.index([[2, 1], [2, -1]])
      Array([ 2, -1], dtype=int32)
    """

    _trie: Trie
    eos: Int32[Array, "#batch ids"] | None

    def __init__(self, sequences: Any, *, eos: Any = None) -> None:
        trie = Trie.of(_as_items(sequences))
        vars(self).update(_trie=jax.device_put(trie), eos=None if eos is None else as_eos(eos))
        # `check_catalogues` reads these on the host. They are not fields of the pytree, so under
        # `jit` they are absent and that check is skipped.
        is_inner = np.unpackbits(trie.inner.view(np.uint8), bitorder="little")
        inner = set(np.flatnonzero(is_inner).tolist())
        vars(self)["_facts"] = int(trie.largest[0]), bool(trie.has_prefixes[0]), inner
        _check_inner(inner, eos)

    def index(self, tokens: Prompts) -> Int32[Array, "*batch"]:
        """Which item each output is, by its place in `sequences`, or -1 if it is none.

        `tokens` is `[..., length]` padded with -1, as a result's are, or lists of any lengths. An
        item may be followed by an EOS. If the catalogue has no `eos`, any one token counts as that.
        """
        if not (padded := as_padded("tokens", tokens)).ndim:
            raise ValueError("tokens must be a list of tokens, or several. Wrap one token in [].")
        return self._index(padded)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """See `Processor`."""
        columns = history._columns or Columns(logits.shape[1], logits.shape[1])
        allowed = self._allowed(history, words=-(-columns.vocab // 32))
        masked = jnp.where(jnp.isnan(logits), logits, mask(logits, allowed, columns))
        return or_invalid(masked, self._is_valid(columns.vocab))

    @jitted()
    def _index(self, tokens: Int32[Array, "*batch length"]) -> Int32[Array, "*batch"]:
        if not tokens.size:
            return jnp.full(tokens.shape[:-1], -1, jnp.int32)
        rows = tokens.reshape(-1, tokens.shape[-1])
        nodes, depths = self._trie.walk(rows)
        more = (rows >= 0).sum(1, dtype=jnp.int32) - depths
        is_whole = more <= 1
        if self.eos is not None:
            following = get_in_rows(rows, depths)
            is_whole &= (more == 0) | (following[:, None] == self.eos.ravel()[None]).any(1)
        return jnp.where(is_whole, self._trie.item(nodes), -1).reshape(tokens.shape[:-1])

    def _banned(self, history: History) -> "_Unlisted":
        return _Unlisted(self, history)

    def _completes(self, history: History, tokens: Int32[Array, "batch some"]) -> Array:
        """Whether each token would end its row's item, where no EOS is to follow."""
        children = self._trie.child(self._node(history), tokens)
        return (self._trie.item(children) >= 0) & ~self._has_eos[:, None]

    def _node(self, history: History) -> Int32[Array, " batch"]:
        """Where each row's output leads, or -1 if it has left the trie."""
        places = (
            history.prompt_lengths[:, None] + jnp.arange(self._trie.depth, dtype=jnp.int32)[None]
        )
        nodes, depths = self._trie.walk(
            jnp.take_along_axis(history.tokens, places, 1, fill_value=-1)
        )
        return jnp.where(depths == history.lengths - history.prompt_lengths, nodes, -1)

    def _allowed(self, history: History, words: int) -> Int32[Array, "batch words"]:
        nodes = self._node(history)
        allowed = self._trie.bitmask(nodes, words)
        if self.eos is None:
            return allowed
        return allowed | bits_of(
            jnp.where(self._trie.item(nodes)[:, None] >= 0, self.eos, -1), words
        )

    @property
    def _has_eos(self) -> Bool[Array, " #batch"]:
        return jnp.zeros(1, bool) if self.eos is None else (self.eos >= 0).any(1)

    def _is_valid(self, vocab: int) -> Bool[Array, " #batch"]:
        """Otherwise some items could never be reached."""
        is_valid = (self._trie.largest < vocab) & (self._has_eos | ~self._trie.has_prefixes)
        return is_valid if self.eos is None else is_valid & ~self._trie.is_inner(self.eos).any(1)

    def _with_eos(self, eos: Int32[Array, "#batch ids"]) -> Self:
        return self if self.eos is not None else replace(self, eos=eos)


class _Unlisted(NamedTuple):
    """As `Banned`, for every token that leads to no item."""

    catalogue: Catalogue
    history: History

    def in_bitmask(
        self, bitmask: Int32[Array, "batch words"], vocab: int
    ) -> Int32[Array, "batch words"]:
        allowed = bitmask & self.catalogue._allowed(self.history, bitmask.shape[1])
        return jnp.where(self.catalogue._is_valid(vocab)[:, None], allowed, 0)


def with_eos(processors: Any, eos: Int32[Array, "#batch ids"]) -> tuple[Any, ...]:
    """The processors, where a catalogue that has no EOS ids of its own has these."""
    return tuple(x._with_eos(eos) if isinstance(x, Catalogue) else x for x in processors)


def check_catalogues(processors: Any, eos: Any, vocab_size: int | None) -> None:
    """Refuses what is known on the host to put some items out of reach."""
    for each in processors:
        largest, has_prefixes, inner = getattr(each, "_facts", (-1, False, set()))
        _check_inner(inner, eos)
        if vocab_size is not None and largest >= vocab_size:
            raise ValueError(
                f"The Catalogue has the token {largest}, and the model only {vocab_size}."
            )
        if has_prefixes and each.eos is None and _is_unset(eos):
            raise ValueError(
                "An item of the Catalogue is the start of another, so only an EOS can tell them "
                "apart. Pass eos=."
            )


def _check_inner(inner: set[int], eos: Any) -> None:
    """Refuses an EOS among the tokens that stand before the end of an item."""
    if is_on_host(eos) and (found := inner.intersection(np.ravel(eos).tolist())):
        raise ValueError(
            f"The EOS {min(found)} stands inside an item of the Catalogue, and would cut it short. "
            "Pass another eos=, or eos=[] for none."
        )


def _is_unset(eos: Any) -> bool:
    return is_on_host(eos) and all(np.all(x < 0) for x in jax.tree.leaves(eos))


def _as_items(sequences: Any) -> Int32[np.ndarray, "items length"]:
    advice = "sequences must be a list of token lists, or an array [items, length] padded with -1"
    if isinstance(sequences, list | tuple):
        try:
            lengths = np.fromiter(map(len, sequences), int, len(sequences))
            tokens = np.array([*itertools.chain.from_iterable(sequences)])
        except (TypeError, ValueError) as error:
            raise TypeError(f"{advice}.") from error
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise TypeError(
                f"{advice}. For strings, pass [tokenizer.encode(x, special=False), ...]."
            )
        items = np.full((len(lengths), lengths.max(initial=0)), -1)
        items[np.arange(items.shape[1]) < lengths[:, None]] = tokens
    else:
        items = np.asarray(jax.device_get(sequences))
    if items.ndim != 2 or items.dtype.kind not in "iu":
        raise TypeError(f"{advice}. Got {items.dtype} of shape {items.shape}.")
    if not items.size:
        raise ValueError("sequences needs at least one item, of at least one token.")
    is_bad = (items < -1) | (items >= MOST_TOKENS)
    is_bad[:, 0] |= items[:, 0] < 0
    is_bad[:, 1:] |= (items[:, :-1] < 0) & (items[:, 1:] >= 0)
    for row in np.flatnonzero(is_bad.any(1))[:1]:
        raise ValueError(
            f"sequences[{row}] is {items[row].tolist()!r:.80}. It needs at least one token from 0 "
            f"to {MOST_TOKENS - 1:,}, and -1 only after them."
        )
    return items.astype(np.int32)
