"""Keys and values in a pool of pages, which rows share and a driver on the host hands out."""

from typing import Any, Self, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxdecode._core.axes import Axes
from jaxdecode._core.pytrees import pytree, replace
from jaxdecode.attention import PageTable, Past, Segment
from jaxdecode.contract.layer_caches import KeysAndValues, Places


@pytree
class Pages(KeysAndValues):
    """Its keys and values have just one row, which holds every page.

    Attributes:
      table: the pages of the rows that a pass runs. A row writes only where it has a page.
      in_pass: while prompts are read, the rows of the pass that hold each row's next pages.
      written: while prompts are read, how many of each row's tokens the pool holds already.
    """

    table: PageTable | None = None
    in_pass: PageTable | None = None
    written: Int32[Array, " rows"] | None = None

    def _stated_axes(self) -> dict[str, Axes]:
        return dict.fromkeys(("keys", "values"), Axes(rows=None, is_large=True, model=2))

    def packed(self, lengths: Int32[Array, " rows"]) -> Self:
        """For a pass in which each row reads one page of a prompt, after so many tokens.

        The pages before it may be read in the same pass, and so be missing from the pool. Those
        come last, since a driver reads pages in order.
        """
        assert self.table is not None
        pages, size = self.table.pages, self.table.size
        rows, places = jnp.indices(pages.shape, jnp.int32)
        before = lengths[:, None] // size
        own = jnp.take_along_axis(pages, before, axis=1, mode="clip")[:, 0]
        readers = jnp.full(self.keys.shape[3] // size, -1, jnp.int32)
        readers = readers.at[own].set(rows[:, 0], mode="drop", wrap_negative_indices=False)[pages]
        written = ((places < before) & (readers < 0)).sum(1, dtype=jnp.int32)
        in_pass = jnp.take_along_axis(
            readers, written[:, None] + places[:, : len(pages)], axis=1, mode="clip"
        )
        return replace(self, in_pass=PageTable(in_pass, size), written=written * size)

    def past(self, places: Places, new: KeysAndValues | None = None) -> Past:
        if self.written is None:
            return super().past(places)
        assert new is not None and places.lengths is not None
        cached = self.segment(self.written, jnp.zeros_like(self.written))
        pool, lengths = _as_one_row(new), places.lengths - self.written
        own = Segment(pool.keys, pool.values, lengths, self.written, self.in_pass)
        return Past(places.positions, places.mask, own, shared=cached)

    def segment(self, lengths: Array, starts: Array) -> Segment:
        assert self.table is not None
        # A row that only pads the batch has no pages, and so costs attention nothing.
        held = (self.table.pages >= 0).sum(1, dtype=jnp.int32) * self.table.size
        return Segment(self.keys, self.values, jnp.minimum(lengths, held), starts, self.table)

    def append(self, new: KeysAndValues, lengths: Array, counts: Array) -> Self:
        assert self.table is not None
        rows, _, _, count, _ = new.keys.shape
        offsets, size = jnp.indices((rows, count), jnp.int32)[1], self.table.size
        places = lengths[:, None] + offsets
        pages = jnp.take_along_axis(self.table.pages, places // size, axis=1, fill_value=-1)
        nowhere = self.keys.shape[3] + jnp.arange(rows * count, dtype=jnp.int32)
        is_kept = ((offsets < counts[:, None]) & (pages >= 0)).ravel()
        entries = jnp.where(is_kept, (pages * size + places % size).ravel(), nowhere)
        return self._written(_as_one_row(new), entries[None])


# By the kind and shape of layer, as in a `DecoderCache`. It is empty if the rows hold their caches.
Pool: TypeAlias = dict[str, Pages]


def with_pool(cache: Any, pool: Pool, table: PageTable | None) -> Any:
    """A cache from `without_pool`, ready for a pass."""
    pages = {name: replace(each, table=table) for name, each in pool.items()}
    return _with_pages(cache, pages) if pool else cache


def without_pool(cache: Any) -> tuple[Any, Pool]:
    """What belongs to the rows, and the pool."""
    pool = {n: Pages(x.keys, x.values) for n, x in pageable(cache).items() if isinstance(x, Pages)}
    hollow: Any = {name: replace(each, keys=None, values=None) for name, each in pool.items()}
    return _with_pages(cache, hollow) if pool else cache, pool


def pageable(cache: Any) -> dict[str, KeysAndValues]:
    """The part of a cache that can be in the pool. For beams that is only the prompt."""
    layers = getattr(cache, "layers", {})
    return {name: x.prompt or x for name, x in layers.items() if isinstance(x, KeysAndValues)}


def _with_pages(cache: Any, pool: Pool) -> Any:
    def placed(pages: Pages, old: Any) -> Any:
        return pages if old.prompt is None else replace(old, prompt=pages)

    paged = {name: placed(pages, cache.layers[name]) for name, pages in pool.items()}
    return replace(cache, layers=cache.layers | paged)


def _as_one_row(new: KeysAndValues) -> KeysAndValues:
    def joined(array: Array) -> Array:
        _, layers, groups, _, size = array.shape
        return jnp.moveaxis(array, 0, 2).reshape(1, layers, groups, -1, size)

    return new._map(joined)
