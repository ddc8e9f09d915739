"""Finding given sequences, and repeats, at the end of a history."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxdecode._core.arguments import as_int32
from jaxdecode.processors.history import History
from jaxdecode.reductions import vary_like


class _Match(NamedTuple):
    """Each place's match against the newest tokens, after comparing `back` of them."""

    back: Int32[Array, ""]
    earlier: Int32[Array, "batch size"]
    alive: Bool[Array, "batch size"]
    lengths: Int32[Array, "batch size"]


def as_sequences(name: str, sequences: Any) -> Int32[Array, "#batch sequences length"]:
    """A list of token lists, or one such list for each request, as a table padded with -1."""
    table = as_int32(name, pad_lists(name, sequences, -1), -1)
    if not table.size:
        return as_int32(name, np.full((len(table) if table.ndim > 1 else 1, 1, 1), -1))
    if table.ndim not in (2, 3):
        raise ValueError(
            f"{name} must be a list of token lists such as [[5], [6, 7]], or one such list for "
            f"each request. Got shape {table.shape}."
        )
    return table if table.ndim == 3 else table[None]


def pad_lists(name: str, lists: Any, fill: float) -> Any:
    """Nested lists of different lengths as one array. Anything else is left as it is."""
    if not isinstance(lists, list | tuple):
        return lists
    parts = [np.asarray(pad_lists(name, part, fill)) for part in lists]
    if not (filled := [part for part in parts if part.size]):
        return np.zeros((len(parts), 0) if parts else 0, type(fill))
    if len({part.ndim for part in filled}) > 1 or (len(filled) < len(parts) and not filled[0].ndim):
        raise ValueError(f"{name} mixes numbers and lists. Nest each entry equally deep.")
    shape = np.max([part.shape for part in filled], 0).astype(int)
    table = np.full((len(parts), *shape), fill, np.result_type(*filled, np.int8))
    for row, part in enumerate(parts):
        if part.size:
            table[row, ...][tuple(map(slice, part.shape))] = part
    return table


def completions(
    history: History, sequences: Int32[Array, "#batch sequences length"], in_output: bool = False
) -> Int32[Array, "batch sequences"]:
    """The last token of each sequence whose other tokens end the history, or else -1."""
    sequences = jnp.broadcast_to(sequences, (len(history.tokens), *sequences.shape[1:]))
    width, before = sequences.shape[2], (sequences >= 0).sum(2, keepdims=True, dtype=jnp.int32) - 1
    places = jnp.indices(sequences.shape, jnp.int32)[2]
    recent = jnp.take_along_axis(
        history.last(width)[:, None], width - before + places, 2, mode="clip"
    )
    matches = ((places >= before) | (sequences == recent)).all(2)
    if in_output:
        matches &= before[..., 0] <= (history.lengths - history.prompt_lengths)[:, None]
    return jnp.where(matches, jnp.take_along_axis(sequences, before, 2)[..., 0], -1)


def repeat_lengths(
    history: History, most: Int32[Array, " #batch"], usable: Bool[Array, "batch size"]
) -> Int32[Array, "batch size"]:
    """For each place, how many usable tokens before it equal the newest ones, up to `most`."""
    tokens = jnp.where(usable, history.tokens, -1)
    places = jnp.indices(tokens.shape, jnp.int32)[1]

    def extend(state: _Match) -> _Match:
        back, earlier, alive, lengths = state
        earlier = jnp.pad(earlier[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        newest = jax.vmap(lambda row, at: row[at])(tokens, history.lengths - 1 - back)[:, None]
        alive &= (earlier == newest) & (earlier >= 0) & (back < most[:, None])
        return _Match(back + 1, earlier, alive, lengths + alive.astype(jnp.int32))

    alive, lengths = places < history.lengths[:, None], jnp.zeros_like(places)
    earlier, alive, lengths = vary_like((tokens, alive, lengths), (history, most))
    start = _Match(jnp.int32(0), earlier, alive, lengths)
    return lax.while_loop(lambda state: state.alive.any(), extend, start).lengths
