"""Accepting a path through a tree after the draws, in one launch.

A program takes one request. At first each thread follows one path, and then each holds one depth
of the path that won.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from pallas_kernels.mosaic import warpgroups
from pallas_kernels.mosaic.launch import is_eos, launch, own_row
from pallas_kernels.mosaic.primitives import THREADS, Ref, gather, scatter, strided
from pallas_kernels.mosaic.row import first_best, iota

__all__ = ["Accepted", "accept", "fits"]

_DEEPEST = 16  # The walk along a path is unrolled, so that its loads overlap.


class Accepted(NamedTuple):
    """The fields of a `TreeVerdict`."""

    tokens: Int32[Array, "batch depth+1"]
    nodes: Int32[Array, "batch depth+1"]
    length: Int32[Array, " batch"]
    num_accepted: Int32[Array, " batch"]
    num_passing: Int32[Array, " batch"]
    path: Int32[Array, " batch"]
    node: Int32[Array, " batch"]
    done: Bool[Array, " batch"]


def fits(paths: int, depth: int) -> bool:
    """Whether `accept` takes these sizes."""
    return paths <= THREADS and depth <= _DEEPEST


def accept(
    drafts: Int32[Array, "batch nodes"],
    targets: Int32[Array, "batch nodes"],
    paths: Int32[Array, "#batch paths depth+1"],
    eos: Int32[Array, "#batch ids"],
    budget: Int32[Array, " #batch"],
) -> Accepted:
    """Takes the longest run of drafts that equal their parents' targets, up to the limits."""
    batch, width = len(drafts), paths.shape[2]

    def accept(row: Array, *refs: Ref) -> None:
        _program(row, *refs[:5], out=Accepted(*refs[5:]))

    rows, each = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((batch, width), (batch,)))
    outputs = rows, rows, *[each] * 5, jax.ShapeDtypeStruct((batch,), bool)
    inputs = drafts, targets, paths.reshape(len(paths), -1), eos, budget
    return Accepted(*launch(accept, batch, inputs, outputs))


def _program(
    row: Array, drafts: Ref, targets: Ref, paths: Ref, eos: Ref, budgets: Ref, *, out: Accepted
) -> None:
    threads, width = iota(THREADS, strided(THREADS)), out.tokens.shape[1]

    def node_at(path: Array, depth: Array | int) -> Int32[Array, " threads"]:
        return gather(paths, own_row(paths, row), path * width + depth, -1)

    def passes(parents: Array, nodes: Array) -> Bool[Array, " threads"]:
        draft = gather(drafts, row, nodes, -1)
        return (draft >= 0) & (draft == gather(targets, row, parents, -1))

    line = [node_at(threads, depth) for depth in range(width)]
    goes_on = line[0] == 0
    lengths = goes_on.astype(jnp.int32) - 1
    for depth in range(1, width):
        goes_on &= passes(line[depth - 1], line[depth])
        lengths += goes_on.astype(jnp.int32)
    path, longest = first_best(lengths, threads), warpgroups.reduce_max(lengths)

    nodes, following = (
        jnp.where(at < width, node_at(path, at), -1) for at in (threads, threads + 1)
    )
    next_token = gather(targets, row, nodes, -1)
    next_token = warpgroups.reduce_sum(jnp.where(threads == longest, next_token + 1, 0)) - 1
    accepted, budget = jnp.maximum(longest, 0), budgets[own_row(budgets, row)]
    tokens = jnp.where(threads < accepted, gather(drafts, row, following, -1), next_token)
    at_eos = is_eos(tokens, eos, row)
    first_eos = warpgroups.reduce_min(jnp.where(at_eos, threads, THREADS))
    used = (threads <= jnp.minimum(accepted, first_eos)) & (threads < budget) & (tokens >= 0)
    flags = used, passes(nodes, following)
    length, passing = warpgroups.reduce_sums(*(each.astype(jnp.int32) for each in flags))
    kept = jnp.minimum(accepted, length)

    scatter(out.tokens.at[row], threads, jnp.where(used, tokens, -1))
    scatter(out.nodes.at[row], threads, jnp.where(used, nodes, -1))
    out.length[row], out.num_accepted[row], out.num_passing[row] = length, kept, passing
    out.path[row], out.node[row] = path, warpgroups.reduce_max(jnp.where(threads == kept, nodes, 0))
    out.done[row] = (first_eos < length) | (length >= budget) | (next_token < 0)
