"""The rest of a beam step after `best`, in one launch: the ranking, the pool and the new state.

A program takes one request. Its first threads each hold a hypothesis of the pool, and the next each
hold a candidate. A thread counts how many others beat it, and writes its own to that place.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.contract import BeamRules
from pallas_kernels.mosaic import warpgroups
from pallas_kernels.mosaic.launch import is_eos, launch, own_row
from pallas_kernels.mosaic.primitives import (
    THREADS,
    Ref,
    fold_lists,
    gather,
    power,
    scatter,
    strided,
)
from pallas_kernels.mosaic.row import iota, per_thread, to_bits

__all__ = ["Beams", "Offered", "fits", "merge"]


class Beams(NamedTuple):
    """The live beams, and the pool's scores, lengths, reasons, tokens, logprobs and parents."""

    scores: Float32[Array, "batch beams"]
    steps: Int32[Array, " batch"]
    done: Bool[Array, " batch"]
    pool: list[Any]


class Offered(NamedTuple):
    """Each beam's best tokens, side by side. `stops` is 1 where a token ends a hypothesis."""

    logprobs: Float32[Array, "batch candidates"]
    tokens: Int32[Array, "batch candidates"]
    stops: Int32[Array, "batch candidates"] | None


def fits(beams: int, candidates: int) -> bool:
    """Whether `merge` takes these sizes."""
    return beams + candidates <= THREADS


def merge(
    old: Beams, offered: Offered, rules: BeamRules, history: Int32[Array, "batch steps beams*3"]
) -> tuple[Beams, list[Array], Int32[Array, "batch steps beams*3"]]:
    """The next state, each beam's token, logprob and parent, and the history with those added."""
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (old, old.pool[3:]))
    outputs, tree = jax.tree.flatten(like)

    def in_place(refs: tuple[Ref, list[Ref]]) -> None:
        def merge(row: Array, old: Beams, offered: Offered, rules: BeamRules, *rest: Ref) -> None:
            new, links = jax.tree.unflatten(tree, rest[:-1])
            _program(row, old, offered, rules, new, links, history=refs[0], lists=rest[-1])

        scratch = (plgpu.SMEM((3, THREADS), jnp.float32),)
        results = launch(merge, len(history), (old, offered, rules), tuple(outputs), scratch)
        for ref, result in zip(refs[1], results, strict=True):
            ref[...] = result

    # The history is a reference, so that a step writes one column of it and copies none.
    blanks = [lax.empty(each.shape, each.dtype) for each in outputs]
    history, results = pl.run_state(in_place)((history, blanks))
    new, links = jax.tree.unflatten(tree, results)
    return new, links, history


def _program(
    row: Int32[Array, ""],
    old: Beams,
    offered: Offered,
    rules: BeamRules,
    new: Beams,
    links: list[Ref],
    history: Ref,
    lists: Ref,
) -> None:
    beams, candidates = old.scores.shape[1], offered.tokens.shape[1]
    threads, eos = iota(THREADS, strided(THREADS)), rules.eos
    rules = jax.tree.map(lambda ref: ref[own_row(ref, row)], rules._replace(eos=None))
    rules = rules._replace(budget=jnp.minimum(rules.budget, history.shape[1]))
    in_pool, place = threads < beams, jnp.maximum(threads - beams, 0)
    is_candidate = ~in_pool & (place < candidates)
    steps, was_done = old.steps[row], old.done[row]
    parents = lax.div(place, jnp.int32(candidates // beams))
    before = gather(old.scores, row, jnp.where(in_pool, threads, parents), 0)
    logprobs, tokens = (gather(ref, row, place, -1) for ref in offered[:2])
    pool = [gather(ref, row, threads, 0) for ref in old.pool]

    is_live, is_nan = is_candidate & (before > -jnp.inf), logprobs != logprobs
    failed = (warpgroups.reduce_max((is_live & is_nan).astype(jnp.int32)) > 0) | ~rules.is_valid
    totals = jnp.where(is_live & ~is_nan, before + logprobs, -jnp.inf)
    keys = totals + rules.diversity_rate * parents.astype(jnp.float32)
    keys = jnp.where(totals > -jnp.inf, keys, -jnp.inf)
    at_eos = is_eos(tokens, eos, row)
    ends = at_eos if offered.stops is None else at_eos | (gather(offered.stops, row, place, 0) > 0)

    among = range(beams, beams + candidates)
    rank, live_rank = _ranks(
        [keys, jnp.where(ends, -jnp.inf, keys)], among, [lists.at[0], lists.at[1]]
    )
    length, going_on = steps + 1, jnp.where(ends, -jnp.inf, totals)
    is_last, is_kept = length >= rules.budget, is_candidate & (live_rank < beams)
    finishes = is_candidate & (rank < beams) & (ends | is_last)
    scores = jnp.where(finishes, rules.normalise(totals, length, power), -jnp.inf)
    entry = [scores, length, rules.reason(at_eos, ends, is_last), tokens, logprobs, parents]
    entry = [jnp.where(in_pool, *pair) for pair in zip(pool, entry, strict=True)]
    [pool_rank] = _ranks(entry[:1], range(among.stop), [lists.at[2]])
    worst = warpgroups.reduce_max(jnp.where(pool_rank == beams - 1, entry[0], -jnp.inf))
    best_live = warpgroups.reduce_max(jnp.where(is_kept, going_on, -jnp.inf))
    done = rules.is_settled(worst, best_live, length, power) | failed | is_last

    # A request that was done keeps all that it had. Places past the beams are not written.
    entry[0] = jnp.where(failed & ~was_done, -jnp.inf, entry[0])
    for ref, values in zip(new.pool, entry, strict=True):
        scatter(ref.at[row], jnp.where(was_done, threads, pool_rank), values)
    beam = jnp.where(was_done, threads, jnp.where(is_kept, live_rank, beams))
    going_on = jnp.where(failed, -jnp.inf, going_on)
    scatter(new.scores.at[row], beam, jnp.where(was_done, before, going_on))
    is_dead = was_done | (going_on == -jnp.inf)
    pairs: Any = (-1, tokens), (0.0, logprobs), (beam, parents)
    link = [jnp.where(is_dead, none, own) for none, own in pairs]
    for ref, values in zip(links, link, strict=True):
        scatter(ref.at[row], beam, values)
    new.steps[row], new.done[row] = jnp.where(was_done, steps, length), was_done | done

    @pl.when(~was_done & (steps < history.shape[1]))
    def _() -> None:
        for field, values in enumerate([link[0], to_bits(link[1]), link[2]]):
            scatter(history.at[row, steps], 3 * beam + field, values)


def _ranks(
    keys: list[Float32[Array, " threads"]], among: range, lists: list[Ref]
) -> list[Int32[Array, " threads"]]:
    """For each of the keys, how many of these threads beat each thread. Ties go to the first."""
    threads = iota(THREADS, strided(THREADS))
    for ref, own in zip(lists, keys, strict=True):
        ref[...] = own
    warpgroups.barrier()

    def count(ranks: list[Array], other: Array, *theirs: Array) -> list[Array]:
        counts = ((other >= among.start) & (other < among.stop)).astype(jnp.int32)
        return [
            rank + jnp.where((own < key) | ((own == key) & (threads > other)), counts, 0)
            for rank, own, key in zip(ranks, keys, theirs, strict=True)
        ]

    return fold_lists(lists, jnp.int32(among.stop), count, [per_thread(0, jnp.int32) for _ in keys])
