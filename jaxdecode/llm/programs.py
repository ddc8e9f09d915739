"""What the scheduler runs on the device.

Each returns the arrays that stay there, by the names that later programs take them under, and then
what the host is to read.
"""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, UInt32

from jaxdecode._core.axes import put_rows, take_rows
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.keys import fold_places
from jaxdecode._core.mesh import program
from jaxdecode._core.pytrees import replace
from jaxdecode.attention import PageTable
from jaxdecode.contract.decoder_cache import DecoderCache
from jaxdecode.contract.paged_cache import Pages, Pool, pageable, with_pool, without_pool
from jaxdecode.contract.recurrence import States
from jaxdecode.contract.runner import Pass, Prefill, Runner
from jaxdecode.loops.method import Method, State, unshared
from jaxdecode.loops.options import LoopRequest

Saved: TypeAlias = dict[str, States]  # The states after some pages, where rows would be.
# For a drafter, the model's hidden states at each token of the pool that was read as a prompt's.
Taps: TypeAlias = Float[Array, "pages page width"] | None
Results: TypeAlias = tuple[dict[str, Any], Any]


@program()
def probe(runner: Runner, inputs: Any) -> tuple[Array, Pass]:
    """For its shapes alone: the decoder's start for a prompt of two tokens, and the first pass."""
    prefill = Prefill(jnp.zeros((1, 2), jnp.int32), room=1, inputs=inputs)
    return runner.decoder_prompts(prefill), runner.prefill(prefill)


@program()
def copy(tree: Any) -> Any:
    """`unshared`, in one call."""
    return unshared(tree)


class Links(NamedTuple):
    """Where each row of a pass over prompts gets its recurrent state, and where it leaves it.

    Attributes:
      reads: the saved state that it starts from.
      follows: or else the earlier row of this pass whose state it starts from. -1 is none.
      writes: where its own is saved. -1 is nowhere.
    """

    reads: Int32[Array, " rows"]
    follows: Int32[Array, " rows"]
    writes: Int32[Array, " rows"]


@program("pages", "page", "states")
def grow(
    method: Method, pool: Pool, saved: Saved, taps: Taps, pages: int, page: int, states: int
) -> Results:
    """A pool of so many pages and so many saved states, which keep what the old ones held."""

    def resized(tree: Any, axis: int, size: int) -> Any:
        def one(array: Array) -> Array:
            more = [(0, (size - array.shape[axis]) * (i == axis), 0) for i in range(array.ndim)]
            return lax.pad(array, jnp.zeros((), array.dtype), more)

        return jax.tree.map(one, tree)

    if not pool and not saved and taps is None:
        _, hidden, cache = probe(method.runner, None)[1]
        pool = {name: Pages(x.keys, x.values) for name, x in pageable(cache).items()}
        pool, saved = resized(pool, 3, 0), resized(cache.states, 0, 0)
        if hidden is not None and hidden.ndim == 3:
            taps = jnp.zeros((0, page, hidden.shape[2]), hidden.dtype)
    grown = {"pool": resized(pool, 3, pages * page), "saved": resized(saved, 0, states)}
    return grown | {"taps": resized(taps, 0, pages)}, None


@program("most_tokens", donate=("pool", "saved", "taps"))
def read(
    method: Method,
    pool: Pool,
    saved: Saved,
    taps: Taps,
    tokens: Int32[Array, "rows page"],
    lengths: Int32[Array, " rows"],
    table: PageTable,
    links: Links,
    ends: Int32[Array, " some"],
    most_tokens: int,
) -> Results:
    """Reads a page of some prompt in each row, and keeps what follows the rows that end one."""
    runner: Any = method.runner
    count = max(map(len, jax.tree.leaves(saved)), default=0)
    layers: Any = {name: replace(x, table=table).packed(lengths) for name, x in pool.items()}
    layers |= take_rows(saved, links.reads, count)
    cache = DecoderCache(layers, lengths, None, runner.mesh_axes, most_tokens)
    logits, hidden, cache = runner.read_pieces(tokens, cache, links.follows, ends)
    cache, pool = without_pool(cache)
    saved = put_rows(saved, links.writes, count, cache.states, with_shared=False)
    cache = take_rows(cache, ends, len(tokens))
    if taps is not None:
        own = get_in_rows(table.pages, lengths // table.size)
        taps, hidden = taps.at[own].set(hidden, mode="drop", wrap_negative_indices=False), None
    kept = {"pool": pool, "saved": saved, "taps": taps}
    return kept | {"prompts_read": Pass(logits, hidden, cache)}, None


class Started(NamedTuple):
    """Which of the prompts that the last pass ended are to start, and their pages."""

    ends: Int32[Array, " some"]
    pages: Int32[Array, "some most_pages"]


@program("width")
def start(
    method: Method,
    pool: Pool,
    taps: Taps,
    prompts_read: Pass | None,
    which: Started | None,
    request: LoopRequest,
    prompts: Int32[Array, "some length"],
    places: Int32[Array, "some folds"],
    bitmask: Any,
    width: int | None,
) -> Results:
    """Takes each request's first token. A row's own cache is made of so much of its prompt."""
    request = replace(request, key=_keys(request.key, places))
    if prompts_read is not None and which is not None:
        prompts_read = take_rows(prompts_read, which.ends, len(prompts_read.logits))
        if taps is not None and width is not None:
            hidden = lax.collapse(taps[which.pages[:, : -(-width // taps.shape[1])]], 1, 3)
            # A drafter's attention would not mask a NaN that another row had left in a page.
            hidden = jnp.where(prompts[:, :width, None] >= 0, hidden[:, :width], 0)
            prompts_read = prompts_read._replace(hidden=hidden)
        no_pages = PageTable(jnp.full((len(prompts), 1), -1, jnp.int32), size=1)
        prompts_read = prompts_read._replace(cache=with_pool(prompts_read.cache, pool, no_pages))
    prefill = replace(request.prefill(prompts), in_slots=True, width=width, read=prompts_read)
    state, info = method.init(request, prefill, bitmask)
    if pool:
        state = replace(state, cache=without_pool(state.cache)[0])
    return {"started": state}, (state._news(None, steps=1), None if bitmask is None else info)


@program("slots")
def spread(method: Method, started: State, slots: int) -> Results:
    """A state with so many slots, in all of which a request has stopped."""
    state = take_rows(started, jnp.zeros(slots, jnp.int32), len(started.done))
    return {"state": unshared(state._stop(jnp.ones(slots, bool)))}, None


@program(donate="state")
def put(method: Method, state: State, started: State, slots: Int32[Array, " some"]) -> Results:
    """Moves the requests that have started into these slots, and drops those whose slot is -1."""
    return {"state": put_rows(state, slots, len(state.done), started, with_shared=False)}, None


@program()
def propose(method: Method, state: State, order: Int32[Array, " some"]) -> Results:
    """The next step's drafts, which the host must see to mask them."""
    proposal = unshared(method.propose(take_rows(state, order, len(state.done))._stop(order < 0)))
    return {"proposal": proposal}, replace(proposal, _logits=None, _drafter=None)


@program("most_steps", "in_place", donate=("state", "pool"))
def step(
    method: Method,
    state: State,
    pool: Pool,
    proposal: Any,
    order: Int32[Array, " some"],
    table: PageTable | None,
    steps: Int32[Array, ""],
    bitmask: Any,
    most_steps: int,
    in_place: bool,
) -> Results:
    """Steps these slots so many times, or once under a bitmask. -1 pads the order.

    With `in_place` no row is copied. The order then has each slot at its own place, and -1 ends it.
    """
    slots, info = len(state.done), None
    before = (state if in_place else take_rows(state, order, slots))._stop(order < 0)
    before = replace(before, cache=with_pool(before.cache, pool, table))
    if bitmask is None:
        after = method.run(before, steps)
    else:
        after, info = method.step(before, bitmask, proposal)
    # However long the round, it cannot bring more than a whole answer.
    whole = -(-after._request.max_new_tokens // getattr(after, "_most_per_step", 1))
    news = after._news(before, min(most_steps, whole))
    if pool:
        cache, pool = without_pool(after.cache)
        after = replace(after, cache=cache)
    state = after if in_place else put_rows(state, order, slots, after, with_shared=True)
    return {"state": state, "pool": pool}, (news, info)


def _keys(words: UInt32[Array, "some 2"] | Any, places: Int32[Array, "some folds"]) -> Array:
    """Each request's key, with each of its places folded in that is not -1."""
    for place in places.T:
        folded = fold_places(jax.random.wrap_key_data(words, impl="threefry2x32"), place)
        words = jnp.where(place[:, None] == -1, words, jax.random.key_data(folded))
    return jax.random.wrap_key_data(words, impl="threefry2x32")
