"""Verifying a tree of drafted tokens."""

from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import as_float32
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.keys import fold_places
from jaxdecode._core.sharding import over_devices
from jaxdecode.reductions import AxisName, Implementation
from jaxdecode.sampling.batch import VocabOptions, flatten, key_per_row
from jaxdecode.sampling.draw import sample
from jaxdecode.sampling.filtered import Filtered
from jaxdecode.sampling.params import SamplingParams, params_or_default
from jaxdecode.speculative import rejection
from jaxdecode.speculative.paths import TreeVerdict, as_nodes, conclude_paths, match_paths
from jaxdecode.speculative.scores import Scores, check_shapes
from jaxdecode.speculative.verdict import Limits
from jaxdecode.trees.tree import Tree, tree_per_request, with_batch_axis

TreeMethod: TypeAlias = Literal["exact", "lossy_typical"]

_TYPICAL = (0.09, 0.3)
# Added to a node's depth before it is folded into the key. It is far from the numbers that callers
# and `sample_distinct` fold in, so one key can both draft and verify.
_KEY_OFFSET = 0x6A650000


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
    draft = None if draft_logits is None else Scores(draft_logits, draft_params or params)
    # Without a batch axis, sharding could mistake the tree's node axis for the batch.
    tree = with_batch_axis(tree)
    target, limits = Scores(target_logits, params), Limits.of(eos, budget)
    return _verify(
        key, drafts, draft, target, tree, typical, limits, vocab_size, implementation, axis_name
    )


def as_typical(threshold: Any) -> Float32[Array, "#batch 2"]:
    """Checks and casts typical acceptance's epsilon and alpha."""
    pair = as_float32("threshold", _TYPICAL if threshold is None else threshold, 0)
    if pair.shape[-1:] != (2,) or pair.ndim > 2:
        raise ValueError(
            f"threshold must be (epsilon, alpha) for 'lossy_typical', got shape {pair.shape}."
        )
    return jnp.atleast_2d(pair)


@over_devices("target", "vocab_size", "implementation", wide=("target", "draft"), batch_rank=1)
def judge_tree(
    keys: PRNGKeyArray,
    drafts: Int32[Array, "batch nodes"],
    draft: tuple[Array, SamplingParams | None] | None,
    target: tuple[Array, SamplingParams | None],
    tree: Tree,
    typical: Float32[Array, "#batch 2"] | None,
    limits: Limits,
    vocab_size: int | None,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> TreeVerdict:
    """`verify_tree` on checked arguments, where `keys[batch, nodes]` depend on the depth alone.

    Only one node of a depth is reached, so they can share noise. Siblings with the same token then
    get the same sample, and choosing the longer of their paths favours no token.

    `draft` and `target` are `Scores`, or plain pairs of logits and settings.
    """
    target, vocab_options = (
        Scores._make(target),
        VocabOptions(vocab_size, implementation, axis_name),
    )
    if typical is not None:
        return _typical(keys, drafts, target, tree, typical, limits, vocab_options)
    if draft is None:
        sampled = sample(keys, target.values, target.params, **vocab_options._asdict())
        return match_paths(drafts, sampled, tree.paths, limits, implementation)
    draft = Scores._make(draft)
    node, token = rejection.walk(keys[:, 0], drafts, draft, target, tree, vocab_options)
    passing = get_in_rows(get_in_rows(tree.mask, node, False), tree.paths[..., 1:], False)
    next_tokens = jnp.broadcast_to(token[:, None], drafts.shape)
    return conclude_paths(drafts, next_tokens, tree.paths, passing, limits)


def keys_by_depth(keys: PRNGKeyArray, first: ArrayLike, tree: Tree) -> PRNGKeyArray:
    """Each request's key, with `first` plus each node's depth folded in."""
    return fold_places(keys, jnp.reshape(first, (-1, 1)) + tree.depths)


@over_devices("target", "vocab_size", "implementation", wide=("target", "draft"), batch_rank=1)
def _verify(
    key: PRNGKeyArray,
    drafts: Int32[Array, "batch nodes"],
    draft: Scores | None,
    target: Scores,
    tree: Tree,
    typical: Float32[Array, "#batch 2"] | None,
    limits: Limits,
    vocab_size: int | None,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> TreeVerdict:
    batch, nodes = drafts.shape
    vocab_options = VocabOptions(vocab_size, implementation, axis_name)
    tree = tree_per_request(tree, batch)
    if nodes != tree.num_nodes:
        raise ValueError(f"draft_tokens has {nodes} columns, but tree has {tree.num_nodes} nodes.")
    check_shapes(
        draft, target, "logits", vocab_options, draft_shape=drafts.shape, target_shape=drafts.shape
    )
    keys = keys_by_depth(key_per_row(key, batch), _KEY_OFFSET, tree)
    return judge_tree(keys, drafts, draft, target, tree, typical, limits, *vocab_options)


def _typical(
    keys: PRNGKeyArray,
    drafts: Int32[Array, "batch nodes"],
    target: Scores,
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
    entropies = filtered.entropy().reshape(drafts.shape)
    thresholds = get_in_rows(
        jnp.minimum(epsilon, alpha * jnp.exp(-entropies)), tree.parents, jnp.nan
    )
    # Score every draft under every node, and then keep each draft's score under its parent.
    table = filtered.score(jnp.repeat(drafts, drafts.shape[1], axis=0)).reshape(*drafts.shape, -1)
    logprobs = jnp.take_along_axis(table, jnp.maximum(tree.parents, 0)[:, None], axis=1)[:, 0]
    passing = get_in_rows(jnp.exp(logprobs) > thresholds, tree.paths[..., 1:], False)
    best = sample(keys, logits, SamplingParams(temperature=0), **vocab_options._asdict())
    best = jnp.where(jnp.isnan(entropies), -1, best)
    logprobs = get_in_rows(logprobs, tree.paths[..., 1:], 0.0)
    return conclude_paths(drafts, best, tree.paths, passing, limits, logprobs)
