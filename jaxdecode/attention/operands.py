"""What every form of attention takes and gives."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxdecode._core.axes import SHARED, Axes
from jaxdecode._core.pytrees import pytree, static

Heads: TypeAlias = Float[Array, "batch new heads size"]


@pytree
class PageTable:
    """Where each row's entries lie in a pool that all rows share, a page at a time.

    Attributes:
      pages: each row's pages in order, padded with -1.
      size: the entries in a page.
      has_common_prefix: whether to look for first pages that all rows share, and read them once.
    """

    pages: Int32[Array, "rows most_pages"]
    size: int = static()
    has_common_prefix: bool = static(default=False)


class Segment(NamedTuple):
    """Cached keys and values at consecutive positions. Entries past a row's length hold junk.

    Under a window it is a ring: a row that is longer than its room goes on from the first entry.

    Attributes:
      keys: of every layer, so that a cache is two buffers however deep the model is.
      values: the same.
      lengths: how many entries each row has filled.
      starts: the position of each row's first entry.
      table: with this, `keys` and `values` have just one row, which is the pool of pages.
    """

    keys: Float[Array, "rows layers groups entries size"]
    values: Float[Array, "rows layers groups entries value_size"]
    lengths: Int32[Array, " rows"]
    starts: Int32[Array, " rows"]
    table: PageTable | None = None

    def _stated_axes(self) -> dict[str, Axes]:
        return {} if self.table is None else {"keys": SHARED, "values": SHARED}

    @property
    def room(self) -> int:
        """The most entries that a row can have."""
        table = self.table
        return self.keys.shape[3] if table is None else table.pages.shape[1] * table.size

    def split_common_prefix(self) -> tuple["Segment", "Segment"]:
        """The full pages that every row with pages starts with, as one row, and the rest of each.

        Attending to the two apart is cascade attention (Ye et al., 2024).
        """
        assert self.table is not None
        pages, size = self.table.pages, self.table.size
        places, first = jnp.indices(pages.shape, jnp.int32)[1], pages.max(0, keepdims=True)
        is_same = (pages == first) & (places < self.lengths[:, None] // size)
        is_common = (is_same | (pages[:, :1] < 0)).all(0) & (first[0] >= 0)
        count = jnp.where(is_common, len(is_common), places[0]).min()
        later = jnp.take_along_axis(pages, places + count, axis=1, fill_value=-1)
        lengths, starts = jnp.maximum(self.lengths - count * size, 0), self.starts + count * size
        return (
            Segment(*self[:2], count[None] * size, self.starts[:1], PageTable(first, size)),
            Segment(*self[:2], lengths, starts, PageTable(later, size)),
        )


class Past(NamedTuple):
    """What the new tokens of one pass can see.

    A row is one sequence. A request has several rows if it has beams or several samples, and they
    lie side by side in the `new` axis of the queries.

    Attributes:
      positions: each new token's position in its sequence.
      mask: which new tokens each new token sees. `None` means itself and those before it.
      own: what each row has read.
      shared: what all rows of a request read before that, such as its prompt.
    """

    positions: Int32[Array, "rows new"]
    mask: Bool[Array, "rows new new"] | None
    own: Segment | None
    shared: Segment | None


@pytree
class Weighting:
    """How a layer turns the product of a query and a key into a score.

    Attributes:
      scale: multiplies the product.
      softcap: the score becomes `softcap * tanh(score / softcap)`.
      window: a token sees only the last so many positions, its own included.
      bias: is added last, by the key's position less the query's, clipped to `-reach` to `reach`.
      sinks: a score for each head, which joins the softmax's sum and has no value.
    """

    scale: float = static()
    softcap: float | None = static(default=None)
    window: Int32[Array, ""] | None = None
    bias: Float[Array, "heads 2*reach+1"] | None = None
    sinks: Float[Array, " heads"] | None = None


class Queries(NamedTuple):
    """Queries in the layout of the cache, so that a group's keys are read once for all its heads.

    The `queries` axis runs over tokens, and within a token over the heads of the group.
    """

    vectors: Float[Array, "rows groups queries size"]
    positions: Int32[Array, "rows queries"]

    @classmethod
    def of(cls, query: Heads, positions: Int32[Array, "..."], rows: int, groups: int) -> "Queries":
        """Regroups a pass's queries into so many rows."""
        heads, size = query.shape[2:]
        vectors = query.reshape(rows, -1, groups, heads // groups, size).swapaxes(1, 2)
        repeated = jnp.repeat(positions.reshape(rows, -1), heads // groups, axis=1)
        return cls(vectors.reshape(rows, groups, -1, size), repeated)


class Partial(NamedTuple):
    """Attention over each of some disjoint sets of keys, and the log of each softmax's sum."""

    outputs: Float[Array, "parts rows groups queries size"]
    log_sums: Float32[Array, "parts rows groups queries"]


def merge(
    partials: list[Partial], query: Heads, sinks: Array | None = None, in_one_pass: bool = False
) -> Heads:
    """Attention over all the keys, laid out as `query` is. This is the online softmax's merge.

    `in_one_pass` takes more arithmetic and one launch fewer, which suits a few tokens on a GPU.
    """
    batch, new, heads, _ = query.shape

    def as_heads(array: Array) -> Array:
        parts, rows, groups, _, size = array.shape
        by_token = array.reshape(parts, rows, groups, -1, heads // groups, size).swapaxes(2, 3)
        return by_token.reshape(parts, batch, new, heads, size)

    outputs = jnp.concatenate([as_heads(each.outputs).astype(jnp.float32) for each in partials])
    log_sums = [as_heads(each.log_sums[..., None]) for each in partials]
    if in_one_pass and len(outputs) > 1 and sinks is None:
        both = outputs, jnp.broadcast_to(jnp.concatenate(log_sums), outputs.shape)
        nothing = jnp.float32(0), jnp.finfo(jnp.float32).min
        return lax.reduce(both, nothing, _merge_two, (0,))[0].astype(query.dtype)
    if sinks is not None:
        log_sums.append(
            jnp.broadcast_to(sinks[:, None].astype(jnp.float32), (1, batch, new, heads, 1))
        )
    if len(outputs) > 1 or sinks is not None:
        outputs *= jax.nn.softmax(jnp.concatenate(log_sums), axis=0)[: len(outputs)]
    return outputs.sum(0).astype(query.dtype)


def _merge_two(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    """Each is an output and the log of its softmax's sum."""
    share = jax.nn.sigmoid(second[1] - first[1])
    return first[0] * (1 - share) + second[0] * share, jnp.logaddexp(first[1], second[1])
