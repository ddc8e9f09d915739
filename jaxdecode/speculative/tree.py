"""Verifying a tree of drafted tokens."""

from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import as_float32
from jaxdecode._core.keys import fold_places
from jaxdecode._core.sharding import over_devices
from jaxdecode.reductions import AxisName, Implementation
from jaxdecode.sampling.batch import VocabOptions, flatten, key_per_row
from jaxdecode.sampling.draw import sample
from jaxdecode.sampling.filtered import Filtered
from jaxdecode.sampling.params import SamplingParams, params_or_default
from jaxdecode.speculative import rejection
from jaxdecode.speculative.paths import TreeVerdict, as_nodes, at_nodes, conclude_paths, match_paths
from jaxdecode.speculative.sides import Side, check_sides
from jaxdecode.speculative.verdict import Limits
from jaxdecode.trees.tree import Tree, tree_per_request, with_batch_axis

TreeMethod: TypeAlias = Literal["exact", "lossy_typical"]

_TYPICAL = (0.09, 0.3)
# Far from the numbers that callers and `sample_distinct` fold in, so one key can serve them all.
_OWN_STREAMS = 0x6A650000


def verify_tree(
    key: PRNGKeyArray,
    draft_tokens: ArrayLike,
    draft_logits: Float[Array, "batch nodes vocab"] | None,
    target_logits: Float[Array, "batch nodes vocab"],
    tree: Tree,
    params: SamplingParams | None = None,
    *,
    method: TreeMethod = "exact",
    draft_params: SamplingParams | None = None,
    threshold: Any = None,
    eos: Any = None,
    budget: Any = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> TreeVerdict:
    """Accepts a path of drafts, and draws one more token, with the target's distribution.

    Args:
      key: one key, or one per request. It may be the key that the drafts were sampled with.
      draft_tokens: `[batch, nodes]`. The root's is ignored. -1 is no draft, as in a first step.
      draft_logits: `None` for drafts such as Medusa's, which are then matched against a sample
        of the target at every node. Otherwise each node's children, in order, must be what
        `sample_distinct` drew from that node's logits, and recursive rejection judges them.
      target_logits: the target's logits after each node.
      tree: shared, or one for each request.
      params: the temperature and filters of both, shared or per request.
      method: `"lossy_typical"` is Medusa's typical acceptance (Cai et al., 2024), which is not
        exact. It takes the likeliest of the longest paths whose drafts all have
        `p > min(epsilon, alpha * exp(-entropy))`, and then the target's best token. Static.
      draft_params: what the drafts were sampled with, if not `params`.
      threshold: `(epsilon, alpha)` for `"lossy_typical"`, or `[batch, 2]`. By default (0.09, 0.3).
      eos: an id or a list of ids, or `[batch, n]` padded with -1.
      budget: the most tokens to emit, shared or per request.
      vocab_size: columns from here on are padding. With it, the two widths may differ. Static.
      implementation: forces a back end. Static.
      axis_name: the mesh axis that the vocabulary is split over, if JAX cannot tell. Static.

    Example:
      >>> tree, target = jd.Tree.from_choices([[0], [1]]), 100 * jnp.eye(3)[None, ::-1]
      >>> jd.verify_tree(jax.random.key(0), [[0, 1, 2]], None, target, tree).tokens
      Array([[2, 0]], dtype=int32)
    """
    if method not in ("exact", "lossy_typical"):
        raise ValueError(f"method must be 'exact' or 'lossy_typical', got {method!r}.")
    if method == "exact" and threshold is not None:
        raise ValueError("Pass threshold only with method='lossy_typical'.")
    if draft_params is not None:
        params_or_default(draft_params, "draft_params")
    drafts = as_nodes(draft_tokens)
    typical = as_typical(threshold) if method == "lossy_typical" else None
    draft = None if draft_logits is None else (draft_logits, draft_params or params)
    # With a leading axis, no other axis can be taken for the batch's.
    tree = with_batch_axis(tree)
    given = drafts, draft, (target_logits, params), tree, typical, Limits.of(eos, budget)
    return _verify(key, *given, vocab_size, implementation, axis_name)


def as_typical(threshold: Any) -> Float32[Array, "#batch 2"]:
    """Checks and casts typical acceptance's epsilon and alpha."""
    pair = as_float32("threshold", _TYPICAL if threshold is None else threshold, 0)
    if pair.shape[-1:] != (2,) or pair.ndim > 2:
        raise ValueError(
            f"threshold must be (epsilon, alpha) for 'lossy_typical', got shape {pair.shape}."
        )
    return jnp.atleast_2d(pair)


def judge_tree(
    keys: PRNGKeyArray,
    drafts: Int32[Array, "batch nodes"],
    draft: Side | None,
    target: Side,
    tree: Tree,
    typical: Float32[Array, "#batch 2"] | None,
    limits: Limits,
    vocab_options: VocabOptions,
) -> TreeVerdict:
    """`verify_tree` on checked arguments, where `keys[batch, nodes]` depend on the depth alone.

    Only one node of a depth is reached, so they can share noise. Twins then get the same sample,
    and choosing the longer of their paths favours no token.
    """
    if typical is not None:
        return _typical(keys, drafts, target, tree, typical, limits, vocab_options)
    if draft is None:
        return match_paths(
            drafts, sample(keys, *target, **vocab_options._asdict()), tree.paths, limits
        )
    node, token = rejection.walk(keys[:, 0], drafts, draft, target, tree, vocab_options)
    passing = at_nodes(at_nodes(tree.mask, node, False), tree.paths[..., 1:], False)
    next_tokens = jnp.broadcast_to(token[:, None], drafts.shape)
    return conclude_paths(drafts, next_tokens, tree.paths, passing, limits)


def keys_by_depth(keys: PRNGKeyArray, first: ArrayLike, tree: Tree) -> PRNGKeyArray:
    """Each request's key, with `first` plus each node's depth folded in."""
    return fold_places(keys, jnp.reshape(first, (-1, 1)) + tree.depths)


@over_devices("target", "vocab_size", "implementation", wide=("target", "draft"), batch_rank=1)
def _verify(
    key: PRNGKeyArray,
    drafts: Int32[Array, "batch nodes"],
    draft: Side | None,
    target: Side,
    tree: Tree,
    typical: Float32[Array, "#batch 2"] | None,
    limits: Limits,
    vocab_size: int | None,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> TreeVerdict:
    (batch, nodes), vocab_options = (
        drafts.shape,
        VocabOptions(vocab_size, implementation, axis_name),
    )
    tree = tree_per_request(tree, batch)
    if nodes != tree.num_nodes:
        raise ValueError(f"draft_tokens has {nodes} columns, but tree has {tree.num_nodes} nodes.")
    check_sides(batch, (nodes, draft), (nodes, target), "logits", vocab_options)
    keys = keys_by_depth(key_per_row(key, batch), _OWN_STREAMS, tree)
    return judge_tree(keys, drafts, draft, target, tree, typical, limits, vocab_options)


def _typical(
    keys: PRNGKeyArray,
    drafts: Int32[Array, "batch nodes"],
    target: Side,
    tree: Tree,
    typical: Float32[Array, "#batch 2"],
    limits: Limits,
    vocab_options: VocabOptions,
) -> TreeVerdict:
    batch, (logits, params) = len(drafts), target
    if len(typical) not in (1, batch):
        raise ValueError(f"threshold has {len(typical)} rows, but the batch has {batch} requests.")
    epsilon, alpha = typical[:, :1], typical[:, 1:]
    filtered = Filtered.of(flatten(logits, params, vocab_options)[0], vocab_options.implementation)
    spreads = filtered.entropy().reshape(drafts.shape)
    bars = at_nodes(jnp.minimum(epsilon, alpha * jnp.exp(-spreads)), tree.parents, jnp.nan)
    # Each node's row is asked for all the drafts. Only its children's are used.
    table = filtered.score(jnp.repeat(drafts, drafts.shape[1], axis=0)).reshape(*drafts.shape, -1)
    merits = jnp.take_along_axis(table, jnp.maximum(tree.parents, 0)[:, None], axis=1)[:, 0]
    passing = at_nodes(jnp.exp(merits) > bars, tree.paths[..., 1:], False)
    best = sample(keys, logits, SamplingParams(temperature=0), **vocab_options._asdict())
    best = jnp.where(jnp.isnan(spreads), -1, best)
    merits = at_nodes(merits, tree.paths[..., 1:], 0.0)
    return conclude_paths(drafts, best, tree.paths, passing, limits, merits)
