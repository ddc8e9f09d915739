"""Filling a tree with a drafter's best guesses, a level at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from jaxdecode import reductions
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.sharding import over_devices
from jaxdecode.drafters.interface import AnyTree, Draft, DraftRequest
from jaxdecode.reductions import AxisName, Implementation, vary_like
from jaxdecode.reductions.xla import control
from jaxdecode.sampling.batch import VocabOptions, flatten
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.speculative.candidates import scatter_drafts, temperature_of
from jaxdecode.trees.dynamic import DynamicTree
from jaxdecode.trees.tree import Tree

_MOST_CHILDREN = 10
# A drafter's probabilities already overstate how often it is right. So paths are scored at a
# temperature of at least 1, even if the target decodes greedily.
_LOWEST_TEMPERATURE = 1.0


class Guesses(NamedTuple):
    """The best tokens to follow some nodes, best first. -1 and -inf stand for none."""

    logprobs: Float32[Array, "batch nodes children"]
    tokens: Int32[Array, "batch nodes children"]


class Frontier(NamedTuple):
    """The nodes of one level that get children.

    Attributes:
      depth: the level, where the root's is 0.
      tokens: the nodes' tokens, or -1.
      parents: each one's place in the frontier before.
    """

    depth: Int32[Array, ""]
    tokens: Int32[Array, "batch width"]
    parents: Int32[Array, "batch width"]


Expand: TypeAlias = Callable[[Any, Frontier], tuple[Any, Guesses]]


def frontier_width(tree: AnyTree) -> int:
    """The most nodes that a frontier holds."""
    if isinstance(tree, DynamicTree):
        return tree.width
    # Of the nodes within a depth, one at least lies on each earlier level.
    most = max((size - depth for depth, size in enumerate(tree._sizes[:-1])), default=1)
    return min(most, tree.paths.shape[-2])


def best_guesses(
    logits: Float[Array, "batch nodes draft_vocab"],
    token_ids: Int32[Array, " draft_vocab"] | None,
    request: DraftRequest,
) -> Guesses:
    """As many as the request's tree can use, as tokens of the target."""
    tree = request.tree
    assert tree is not None
    count = tree.width if isinstance(tree, Tree) else min(tree.num_nodes - 1, _MOST_CHILDREN)
    temperature = jnp.maximum(temperature_of(request.params), _LOWEST_TEMPERATURE)
    params, found = SamplingParams(temperature=temperature), min(max(count, 1), logits.shape[2])
    logprobs, tokens = _best(logits, params, found, request.implementation, None)
    if token_ids is not None:
        tokens = jnp.where(tokens >= 0, token_ids[tokens], -1)
    exists = (tokens >= 0) & (tokens < request.vocab_size)
    padding = (0, 0), (0, 0), (0, max(count - found, 0))
    return Guesses(
        # No child may round to a higher score than its parent.
        jnp.pad(
            jnp.where(exists, jnp.minimum(logprobs, 0), -jnp.inf), padding, constant_values=-jnp.inf
        ),
        jnp.pad(jnp.where(exists, tokens, -1), padding, constant_values=-1),
    )


def by_depth(
    logits: Float[Array, "batch depth draft_vocab"],
    token_ids: Int32[Array, " draft_vocab"] | None,
    request: DraftRequest,
) -> Draft:
    """Fills the request's tree from logits that are the same whichever token came before."""
    tree = request.tree
    assert tree is not None
    best = best_guesses(logits[:, : tree.depth], token_ids, request)
    if isinstance(tree, Tree):
        wanted = request.counts[:, None, None] > 0
        return Draft(scatter_drafts(jnp.where(wanted, best.tokens, -1), tree))

    def expand(_: None, frontier: Frontier) -> tuple[None, Guesses]:
        depth = jnp.full(tree.width, frontier.depth)
        return None, Guesses(best.logprobs[:, depth], best.tokens[:, depth])

    return grow(request, expand, None, unroll=True)


def if_wanted(request: DraftRequest, guess: Callable[[], Draft], reads: Any) -> Draft:
    """`guess()`, which `reads` these arrays too, or a blank draft if no row wants any."""
    if request.is_steady:
        return guess()
    guess = jax.jit(guess)  # So that it is traced once.

    def nothing() -> Draft:
        shapes = jax.eval_shape(guess)
        return jax.tree.map(lambda x: jnp.full(x.shape, -(x.dtype.kind == "i"), x.dtype), shapes)

    branches = (lambda each=each: vary_like(each(), (request, reads)) for each in (guess, nothing))
    return lax.cond((request.counts > 0).any(), *branches)


def grow(request: DraftRequest, expand: Expand, carry: Any, unroll: bool = False) -> Draft:
    """Fills the request's tree, where `expand` guesses what follows each frontier.

    Levels that no row wants may be skipped. With `unroll` they are computed and then left out,
    which is quicker if `expand` costs little.
    """
    tree = request.tree
    assert tree is not None
    newest = get_in_rows(request.tokens, request.lengths - 1)
    tokens = jnp.pad(newest[:, None], ((0, 0), (0, frontier_width(tree) - 1)), constant_values=-1)
    root = Frontier(jnp.int32(0), tokens, parents=jnp.zeros_like(tokens))

    def over_levels(level: Callable[[Any], Any], start: Any) -> Any:
        start = vary_like(start, (request, start))
        levels = tree.depth if unroll or request.is_steady else request.counts.max()
        # A level is a few small kernels, and a loop's own bookkeeping would double their number.
        is_flat = unroll or (request.is_steady and control.on_accelerator())
        return lax.fori_loop(0, levels, lambda _, old: level(old), start, unroll=is_flat or None)

    if isinstance(tree, Tree):
        return _fill(tree, root, expand, carry, over_levels)
    return _choose(tree, request.counts, root, expand, carry, over_levels)


def _fill(tree: Tree, root: Frontier, expand: Expand, carry: Any, over_levels: Any) -> Draft:
    """Gives each node of a fixed tree the guess of its rank."""
    (rows, nodes), width = jnp.indices(tree.parents.shape, jnp.int32), root.tokens.shape[1]
    has_children = (tree.parents[:, None] == nodes[..., None]).any(2)
    is_before = (tree.depths[:, None] == tree.depths[..., None]) & (
        nodes[:, None] < nodes[..., None]
    )
    places = (is_before & has_children[:, None]).sum(2, dtype=jnp.int32)
    parent_places = get_in_rows(places, tree.parents, 0)

    def level(state: tuple[Any, Frontier, Array]) -> tuple[Any, Frontier, Array]:
        carry, frontier, tokens = state
        carry, guesses = expand(carry, frontier)
        is_next = tree.depths == frontier.depth + 1
        tokens = jnp.where(is_next, guesses.tokens[rows, parent_places, tree.ranks], tokens)
        at = rows, jnp.where(is_next & has_children, places, width)
        following = Frontier(
            depth=frontier.depth + 1,
            tokens=jnp.full_like(frontier.tokens, -1).at[at].set(tokens, mode="drop"),
            parents=jnp.zeros_like(frontier.parents).at[at].set(parent_places, mode="drop"),
        )
        return carry, following, tokens

    return Draft(over_levels(level, (carry, root, jnp.full_like(nodes, -1)))[2])


class _Candidates(NamedTuple):
    """Every guess of every level. Each is known by its index in a row's flattened array."""

    scores: Float32[Array, "batch depth guesses"]
    tokens: Int32[Array, "batch depth guesses"]
    parents: Int32[Array, "batch depth guesses"]  # -1 is the root.


def _choose(
    tree: DynamicTree,
    counts: Int32[Array, " batch"],
    root: Frontier,
    expand: Expand,
    carry: Any,
    over_levels: Any,
) -> Draft:
    """Grows the likeliest paths, and keeps the best nodes."""
    batch, children = len(counts), min(tree.num_nodes - 1, _MOST_CHILDREN)
    shape = batch, tree.depth, tree.width * children

    def level(state: tuple[Any, ...]) -> tuple[Any, ...]:
        carry, frontier, frontier_scores, frontier_ids, found = state
        carry, guesses = expand(carry, frontier)
        scores = (frontier_scores[..., None] + guesses.logprobs).reshape(batch, -1)
        scores = jnp.where(frontier.depth < counts[:, None], scores, -jnp.inf)
        tokens = guesses.tokens.reshape(batch, -1)
        new = _Candidates(scores, tokens, parents=jnp.repeat(frontier_ids, children, 1))
        # A select fuses with whatever reads it, where a write in place is a kernel of its own.
        is_level = jnp.indices(shape, jnp.int32)[1] == frontier.depth
        found = jax.tree.map(lambda new, old: jnp.where(is_level, new[:, None], old), new, found)
        best_scores, best = lax.top_k(scores, tree.width)
        following = Frontier(
            frontier.depth + 1, get_in_rows(tokens, best), parents=best // children
        )
        return carry, following, best_scores, frontier.depth * shape[2] + best, found

    nothing = jnp.full(shape, -1, jnp.int32)
    found = _Candidates(jnp.full(shape, -jnp.inf, jnp.float32), nothing, nothing)
    root_scores = jnp.where(root.tokens >= 0, jnp.float32(0), -jnp.inf)
    found = over_levels(level, (carry, root, root_scores, jnp.full_like(root.tokens, -1), found))[4]
    scores, tokens, parents = (part.reshape(batch, -1) for part in found)
    # Ties go to the earlier level, so each node comes after its parent.
    scores, kept = lax.top_k(scores, min(tree.num_nodes - 1, scores.shape[1]))
    is_parent = get_in_rows(parents, kept)[..., None] == kept[:, None]
    parents = jnp.where(is_parent, 1 + jnp.indices(is_parent.shape, jnp.int32)[2], 0).max(2)

    def after_root(values: Int32[Array, "batch kept"]) -> Int32[Array, "batch nodes"]:
        padding = (0, 0), (1, tree.num_nodes - 1 - kept.shape[1])
        return jnp.pad(jnp.where(scores > -jnp.inf, values, -1), padding, constant_values=-1)

    return Draft(after_root(get_in_rows(tokens, kept)), parents=after_root(parents))


@over_devices("logits", "k", "implementation", batch_rank=1)
def _best(
    logits: Float[Array, "batch nodes vocab"],
    params: SamplingParams,
    k: int,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> tuple[Float32[Array, "batch nodes k"], Int32[Array, "batch nodes k"]]:
    rows, shape = flatten(logits, params, VocabOptions(None, implementation, axis_name))
    logprobs, tokens = reductions.best(rows, k, implementation)
    return logprobs.reshape(*shape, k), tokens.reshape(*shape, k)
