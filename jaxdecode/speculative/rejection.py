"""Recursive rejection sampling down a tree whose siblings were drawn without replacement.

A child is accepted with probability `min(1, p / q)`. If it is not, `p` becomes `max(p - q, 0)`,
`q` loses the child, and the next sibling is tried (Jeon et al., 2024).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, PRNGKeyArray

from jaxdecode import reductions
from jaxdecode._core.indexing import get_in_rows
from jaxdecode.reductions import vary_like
from jaxdecode.sampling.batch import VocabOptions, flatten_keys
from jaxdecode.sampling.distribution import filter_logits, softmax
from jaxdecode.sampling.draw import sample_from_probs
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.speculative.candidates import temperature_of
from jaxdecode.speculative.scores import Scores
from jaxdecode.speculative.verdict import count_leading
from jaxdecode.trees.tree import Tree


class _Walk(NamedTuple):
    """Where each request stands: at `node`, with its children up to `tried` rejected."""

    node: Int32[Array, " batch"]
    tried: Int32[Array, " batch"]
    target: Float32[Array, "batch vocab"]
    draft_logits: Float[Array, "batch vocab"]


def walk(
    keys: PRNGKeyArray,
    drafts: Int32[Array, "batch nodes"],
    draft: Scores,
    target: Scores,
    tree: Tree,
    vocab_options: VocabOptions,
) -> tuple[Int32[Array, " batch"], Int32[Array, " batch"]]:
    """Each request's last accepted node, and the token that follows it."""
    batch, nodes = drafts.shape
    rows, index = jnp.arange(batch, dtype=jnp.int32), jnp.indices(drafts.shape, jnp.int32)[1]
    noise = reductions.noise_of(flatten_keys(keys, (batch,)), batch, rows)
    uniforms = noise.for_acceptance(index)
    options, columns = vocab_options._asdict(), vocab_options.columns(target.values)
    width = min(draft.values.shape[-1], columns.width)  # They may differ in padding.
    unfiltered = SamplingParams(temperature=temperature_of(draft.params))

    def arrive(node: Int32[Array, " batch"]) -> _Walk:
        p = softmax(target.values[rows, node][:, :width], target.params, **options)
        q = filter_logits(draft.values[rows, node][:, :width], draft.params, **options)
        return _Walk(node, node, p, q)

    def next_child(at: _Walk) -> tuple[Int32[Array, " batch"], Bool[Array, " batch"]]:
        child = count_leading((tree.parents != at.node[:, None]) | (index <= at.tried[:, None]))
        # Padding, or an invalid row of the draft's logits, ends the siblings.
        return child, (get_in_rows(drafts, child) >= 0) & (
            columns.sum(jnp.isnan(at.draft_logits))[:, 0] == 0
        )

    def judge(at: _Walk) -> _Walk:
        child, exists = next_child(at)
        is_child = columns.tokens((batch, width)) == get_in_rows(drafts, child)[:, None]
        q = softmax(at.draft_logits, unfiltered, **options)
        # Past the tokens that the filters kept, children were chosen with no randomness.
        q = jnp.where(jnp.isnan(q), is_child.astype(jnp.float32), q)
        p_child, q_child = (
            columns.sum(jnp.where(is_child, probs, 0.0))[:, 0] for probs in (at.target, q)
        )
        accepted = exists & (get_in_rows(uniforms, child, 1.0) * q_child < p_child)
        left = jnp.maximum(at.target - q, at.target * reductions.RESIDUAL_FLOOR)
        rejected = _Walk(
            at.node,
            child,
            left / columns.sum(left),
            jnp.where(is_child, -jnp.inf, at.draft_logits),
        )
        onward = arrive(jnp.minimum(child, nodes - 1))
        return _choose(accepted, onward, _choose(exists, rejected, at))

    start = vary_like(
        arrive(jnp.zeros_like(rows)), (keys, drafts, draft, target, tree), vocab_options.axis_name
    )
    end = lax.while_loop(lambda at: next_child(at)[1].any(), judge, start)
    return end.node, sample_from_probs(keys, end.target, **options)


def _choose(condition: Bool[Array, " batch"], if_true: _Walk, if_false: _Walk) -> _Walk:
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(condition, a, b), if_true, if_false)
