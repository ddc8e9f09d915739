"""Filling a tree with drafts: Medusa's top guesses, or samples from a draft model."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int32, PRNGKeyArray

from jaxdecode import reductions
from jaxdecode._core.arguments import as_int32, check_count, check_scores, spread
from jaxdecode._core.keys import fold_places
from jaxdecode._core.sharding import over_devices
from jaxdecode.reductions import AxisName, Implementation, vary_like
from jaxdecode.sampling.batch import VocabOptions, flatten, key_per_row
from jaxdecode.sampling.distribution import filter_logits
from jaxdecode.sampling.draw import sample
from jaxdecode.sampling.params import SamplingParams, params_or_default
from jaxdecode.trees.tree import Tree, tree_per_request, with_batch_axis


def head_top_k(
    head_logits: Float[Array, "batch *nodes heads vocab"],
    max_k: int,
    *,
    k: Any = None,
    node: ArrayLike | None = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Int32[Array, "batch heads max_k"]:
    """Each Medusa head's best tokens, in order. -1 stands for one that is unwanted or impossible.

    Args:
      head_logits: `[batch, heads, vocab]`, from the hidden state of each request's accepted node.
      max_k: the width of the result, such as `tree.width`. Static.
      k: a lower number of tokens: shared, `[batch]` or `[batch, heads]`.
      node: `verdict.node`, if `head_logits` is `[batch, nodes, heads, vocab]`. Other nodes' logits
        are then not read.
      vocab_size: columns from here on are padding. Static.
      implementation: forces a back end. Static.
      axis_name: the mesh axis that the vocabulary is split over, if JAX cannot tell. Static.

    Example:
      >>> jd.head_top_k(jnp.array([[[1.0, 3.0, 2.0], [5.0, 4.0, 0.0]]]), 2, k=[[2, 1]]).tolist()
      [[[1, 2], [0, -1]]]
    """
    check_scores("head_logits", head_logits, None)
    if head_logits.ndim != (3 if node is None else 4):
        raise ValueError(
            "head_logits must have shape [batch, heads, vocab], or with `node` "
            f"[batch, nodes, heads, vocab]. Got {head_logits.shape}."
        )
    check_count("max_k", max_k, 0)
    counts = None if k is None else as_int32("k", k, 0, max_k)
    nodes = None if node is None else as_int32("node", node, 0, head_logits.shape[1] - 1)
    return _head_top_k(head_logits, counts, nodes, max_k, vocab_size, implementation, axis_name)


def scatter_drafts(
    candidates: ArrayLike, tree: Tree, root: ArrayLike = -1
) -> Int32[Array, "batch nodes"]:
    """Gives the node of depth `d` and rank `r` the token `candidates[:, d - 1, r]`.

    Args:
      candidates: `[batch, heads, k]`, from `head_top_k`.
      tree: shared, or one for each request. Padding nodes get -1.
      root: each request's newest token, for node 0.

    Example:
      >>> jd.scatter_drafts([[[5, 6], [7, 8]]], jd.Tree.from_choices([[0], [1], [0, 0]]), root=[9])
      Array([[9, 5, 6, 7]], dtype=int32)
    """
    return _scatter(
        as_int32("candidates", candidates, -1), with_batch_axis(tree), as_int32("root", root, -1)
    )


@over_devices("logits", "k", "vocab_size", "implementation")
def sample_distinct(
    key: PRNGKeyArray,
    logits: Float[Array, "*batch vocab"],
    k: int,
    params: SamplingParams | None = None,
    *,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Int32[Array, "*batch k"]:
    """Draws `k` tokens from each row without replacement, as `verify_tree` expects of siblings.

    Once the tokens that the filters keep have run out, the best of the others follow, so greedy
    settings give the top k. -1 fills the places of a row with too few possible tokens. `k` is
    static, and the other arguments are as in `sample`.

    Example:
      >>> jd.sample_distinct(jax.random.key(0), jnp.array([0.0, 90.0, 45.0]), 2)
      Array([1, 2], dtype=int32)
    """
    vocab_options = VocabOptions(vocab_size, implementation, axis_name)
    options, columns = vocab_options._asdict(), vocab_options.columns(logits)
    kept, keys = filter_logits(logits, params, **options), key_per_row(key, *logits.shape[:-1])
    tokens = columns.tokens(logits.shape)

    def draw(taken: Array, number: Int32[Array, ""]) -> tuple[Array, Array]:
        fresh = fold_places(keys, jnp.full(keys.shape, number))
        rest = jnp.where(taken, -jnp.inf, kept)
        is_empty = ((columns.sum(rest != -jnp.inf) == 0) & (columns.sum(taken) > 0))[..., 0]
        rest = jnp.where(is_empty[..., None] & ~taken, logits, rest)
        temperature = spread("temperature", temperature_of(params), is_empty.shape)
        unfiltered = SamplingParams(temperature=jnp.where(is_empty, 0.0, temperature))
        token = sample(fresh, rest, unfiltered, **options)
        return taken | (tokens == token[..., None]), token

    numbers = jnp.arange(check_count("k", k, 0), dtype=jnp.int32)
    start = vary_like(jnp.zeros(logits.shape, bool), (kept, keys))
    return jnp.moveaxis(lax.scan(draw, start, numbers)[1], 0, -1)


def temperature_of(params: SamplingParams | None) -> Float[Array, "..."]:
    """The temperature, which is all that is left to apply to filtered logits."""
    temperature = params_or_default(params).temperature
    return jnp.float32(1) if temperature is None else temperature


@over_devices("logits", "max_k", "vocab_size", "implementation", batch_rank=1)
def _head_top_k(
    logits: Float[Array, "batch *nodes heads width"],
    counts: Int32[Array, "..."] | None,
    node: Int32[Array, "..."] | None,
    max_k: int,
    vocab_size: int | None,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> Int32[Array, "batch heads max_k"]:
    batch, heads, rows = len(logits), logits.shape[-2], None
    if not max_k * batch * heads:
        return jnp.zeros((batch, heads, max_k), jnp.int32)
    if node is not None:
        node, nodes = spread("node", node, (batch,)), logits.shape[1]
        rows = jnp.arange(batch, dtype=jnp.int32) * nodes + node
        rows, logits = jnp.where((node >= 0) & (node < nodes), rows, -1), lax.collapse(logits, 0, 2)
    flat, _ = flatten(logits, None, VocabOptions(vocab_size, implementation, axis_name), rows=rows)
    tokens = reductions.best(flat, min(max_k, flat.vocab), implementation)[1].reshape(
        batch, heads, -1
    )
    tokens = jnp.pad(tokens, ((0, 0), (0, 0), (0, max_k - tokens.shape[2])), constant_values=-1)
    if counts is None:
        return tokens
    wanted = spread("k", counts, (batch, heads))[..., None]
    return jnp.where(jnp.indices(tokens.shape, jnp.int32)[2] < wanted, tokens, -1)


@over_devices("candidates", wide=(), batch_rank=1)
def _scatter(
    candidates: Int32[Array, "batch heads k"], tree: Tree, root: Int32[Array, "..."]
) -> Int32[Array, "batch nodes"]:
    if candidates.ndim != 3:
        raise ValueError(f"candidates must have shape [batch, heads, k], got {candidates.shape}.")
    batch, heads, k = candidates.shape
    tree = tree_per_request(tree, batch)
    if heads < tree.depth or k < tree.width:
        raise ValueError(
            f"tree needs {tree.width} guesses from each of {tree.depth} heads, but there are "
            f"{k} from each of {heads}. Use a smaller tree."
        )
    rows = jnp.indices(tree.depths.shape, jnp.int32)[0]
    drafts = jnp.full_like(rows, -1)
    if candidates.size:
        drafts = jnp.where(tree.depths > 0, candidates[rows, tree.depths - 1, tree.ranks], -1)
    return jnp.where(tree.depths == 0, spread("root", root, (batch,))[:, None], drafts)
