"""Accepting a path through a tree of drafts, and packing the accepted paths of a batch."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float32, Int32

from jaxdecode._core.arguments import as_int32, is_on_host, jitted
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.pytrees import pytree
from jaxdecode._core.sharding import over_devices
from jaxdecode.reductions import Implementation, platforms
from jaxdecode.speculative.verdict import Limits, Verdict, conclude, count_leading


@pytree
class TreeVerdict(Verdict):
    """A `Verdict` on a tree. `num_passing` counts along the winning path.

    Attributes:
      path: the index of the winning path.
      node: the last accepted node, which is the root if no draft was accepted.
      nodes: the node before each of `tokens`, and then -1. A cache should keep just these.
    """

    path: Int32[Array, " batch"]
    node: Int32[Array, " batch"]
    nodes: Int32[Array, "batch depth+1"]


@pytree
class PackedPaths:
    """The accepted drafts of a whole batch, end to end.

    Attributes:
      cumulative_lengths: request `i` has the entries from `cumulative_lengths[i]` up to the next.
      offsets: each draft's node less 1, which is its offset from the slot after the root's. -1
        fills the rest.
    """

    cumulative_lengths: Int32[Array, " batch+1"]
    offsets: Int32[Array, " batch*depth"]


def accept_paths(
    draft_tokens: ArrayLike,
    target_tokens: ArrayLike,
    paths: ArrayLike,
    *,
    eos: Any = None,
    budget: Any = None,
) -> TreeVerdict:
    """Accepts the longest path whose drafts equal the target's own choices. The first wins a tie.

    Args:
      draft_tokens: `[batch, nodes]`. The root's is ignored, and -1 is never accepted.
      target_tokens: `[batch, nodes]`: the target's choice after each node.
      paths: `[paths, depth + 1]` or `[batch, paths, depth + 1]`, as in `Tree.paths`. Each starts
        at node 0 and is padded with -1.
      eos: an id or a list of ids, or `[batch, n]` padded with -1.
      budget: the most tokens to emit, shared or per request.

    Example:
      >>> verdict = jd.accept_paths([[0, 5, 6, 7]], [[6, 1, 2, 3]], [[0, 1, 3], [0, 2, -1]])
      >>> print(verdict.tokens, verdict.path, verdict.node)
      [[ 6  2 -1]] [1] [2]
    """
    drafts, targets = as_nodes(draft_tokens), as_int32("target_tokens", target_tokens, -1)
    if targets.shape != drafts.shape:
        raise ValueError(f"target_tokens must have shape {drafts.shape}, got {targets.shape}.")
    batch, nodes = drafts.shape
    lines = _as_paths(paths, batch, nodes)
    return match_paths(drafts, targets, lines, Limits.of(eos, budget), None)


@jitted()
def pack_paths(verdict: TreeVerdict) -> PackedPaths:
    """Packs each request's accepted drafts, for a kernel that compacts a paged KV cache.

    As in TensorRT-LLM, a request has `length - 1` entries: its last token has not been read yet.

    Example:
      >>> paths = [[0, 1, 3], [0, 2, -1]]
      >>> verdict = jd.accept_paths([[0, 5, 6, 7]] * 2, [[5, 7, 0, 0], [6, 1, 2, 3]], paths)
      >>> packed = jd.pack_paths(verdict)
      >>> print(packed.cumulative_lengths, packed.offsets)
      [0 2 3] [ 0  2  1 -1]
    """
    if not isinstance(verdict, TreeVerdict):
        raise TypeError(
            f"verdict must come from accept_paths or verify_tree, got {type(verdict).__name__}."
        )
    nodes = verdict.nodes[:, 1:]
    starts = jnp.pad(jnp.maximum(verdict.length - 1, 0), (1, 0)).cumsum(dtype=jnp.int32)
    places = starts[:-1, None] + jnp.indices(nodes.shape, jnp.int32)[1]
    places = jnp.where(nodes >= 0, places, nodes.size)
    offsets = jnp.full(nodes.size, -1, jnp.int32).at[places].set(nodes - 1, mode="drop")
    return PackedPaths(starts, offsets)


def as_nodes(draft_tokens: ArrayLike) -> Int32[Array, "batch nodes"]:
    """Checks and casts a token for each node."""
    drafts = as_int32("draft_tokens", draft_tokens, -1)
    if drafts.ndim != 2 or not drafts.size:
        raise ValueError(f"draft_tokens must have shape [batch, nodes], got {drafts.shape}.")
    return drafts


@over_devices("targets", "implementation", wide=(), batch_rank=1)
def match_paths(
    drafts: Int32[Array, "batch nodes"],
    targets: Int32[Array, "batch nodes"],
    paths: Int32[Array, "#batch paths depth+1"],
    limits: Limits,
    implementation: Implementation | None,
) -> TreeVerdict:
    """`accept_paths`, on checked arguments."""
    paths = paths.reshape(-1, *paths.shape[-2:])
    given = {"drafts": drafts, "targets": targets, "paths": paths, "limits": limits}
    sizes = paths.shape[1], paths.shape[2] - 1
    return platforms.in_one_launch("paths", sizes, _in_kernel, _in_xla, implementation, **given)


def _in_kernel(
    kernel: ModuleType, drafts: Array, targets: Array, paths: Array, limits: Limits
) -> TreeVerdict:
    accepted = kernel.accept(drafts, targets, paths, limits.eos, limits.budget.ravel())
    return TreeVerdict(**accepted._asdict())


def _in_xla(drafts: Array, targets: Array, paths: Array, limits: Limits) -> TreeVerdict:
    paths = jnp.broadcast_to(paths, (len(drafts), *paths.shape[-2:]))
    along = get_in_rows(drafts, paths[..., 1:])
    passing = (along >= 0) & (along == get_in_rows(targets, paths[..., :-1]))
    return conclude_paths(drafts, targets, paths, passing, limits)


def conclude_paths(
    drafts: Int32[Array, "batch nodes"],
    next_tokens: Int32[Array, "batch nodes"],
    paths: Int32[Array, "batch paths depth+1"],
    passing: Bool[Array, "batch paths depth"],
    limits: Limits,
    logprobs: Float32[Array, "batch paths depth"] | None = None,
) -> TreeVerdict:
    """Takes the longest accepted prefix. Ties go to the largest sum of `logprobs`, then first."""
    lengths = jnp.where(paths[..., 0] == 0, count_leading(passing), -1)
    wins = lengths == lengths.max(1, keepdims=True)
    if logprobs is not None:
        counted = jnp.indices(passing.shape, jnp.int32)[2] < lengths[..., None]
        totals = jnp.where(wins, jnp.where(counted, logprobs, 0.0).sum(2), -jnp.inf)
        wins &= totals == totals.max(1, keepdims=True)
    path = count_leading(~wins)
    nodes, accepted = get_in_rows(paths, path), get_in_rows(lengths, path)
    next_token = get_in_rows(next_tokens, get_in_rows(nodes, accepted))
    along, passed = get_in_rows(drafts, nodes[:, 1:]), get_in_rows(passing, path, False)
    verdict = conclude(along, jnp.maximum(accepted, 0), next_token, passed, limits)
    return TreeVerdict(
        **vars(verdict),
        path=path,
        node=jnp.maximum(get_in_rows(nodes, verdict.num_accepted), 0),
        nodes=jnp.where(verdict.tokens >= 0, nodes, -1),
    )


def _as_paths(paths: ArrayLike, batch: int, nodes: int) -> Int32[Array, "#batch paths depth+1"]:
    lines = as_int32("paths", paths, -1, nodes - 1)
    if lines.ndim < 2 or lines.shape[:-2] not in ((), (batch,)) or not lines.size:
        raise ValueError(
            f"paths must have shape [paths, depth + 1] or [{batch}, paths, depth + 1], "
            f"got {lines.shape}."
        )
    if is_on_host(paths) and (np.asarray(paths)[..., 0] > 0).any():
        raise ValueError("Each of paths must start at node 0, the root.")
    return lines.reshape(-1, *lines.shape[-2:])
