"""Verifying a chain of drafted tokens."""

import dataclasses
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, Int32, PRNGKeyArray

from jaxdecode import reductions
from jaxdecode._core.arguments import as_float32, as_int32, spread
from jaxdecode._core.keys import as_keys
from jaxdecode._core.sharding import over_devices
from jaxdecode.reductions import AxisName, Cut, Implementation, Residuals, Rows
from jaxdecode.sampling.batch import VocabOptions, flatten_keys
from jaxdecode.sampling.filtered import Filtered
from jaxdecode.sampling.params import SamplingParams, params_or_default
from jaxdecode.speculative import rules
from jaxdecode.speculative.scores import Kind, Scores, flatten_scores
from jaxdecode.speculative.tree import as_typical, judge_tree
from jaxdecode.speculative.verdict import Limits, Verdict, conclude, count_leading
from jaxdecode.trees.tree import Tree, tree_per_request

Method: TypeAlias = Literal["block", "token", "lossy_threshold", "lossy_typical"]


def verify_ids(
    draft_tokens: ArrayLike, target_tokens: ArrayLike, *, eos: Any = None, budget: Any = None
) -> Verdict:
    """Accepts drafts for as long as they equal the target's own choices.

    It is exact for any drafter, whether the target chose greedily or by sampling.

    Args:
      draft_tokens: `[batch, d]`. -1 is padding, and ends a row's draft.
      target_tokens: `[batch, d + 1]`: the target's choice before each draft, and after the last.
      eos: an id or a list of ids, or `[batch, n]` padded with -1.
      budget: the most tokens to emit, shared or per request.

    Example:
      >>> jd.verify_ids([[5, 6, 7]], [[5, 6, 9, 1]]).tokens
      Array([[ 5,  6,  9, -1]], dtype=int32)
    """
    drafts, targets = _as_drafts(draft_tokens), as_int32("target_tokens", target_tokens, -1)
    if targets.shape != (wanted := (len(drafts), drafts.shape[1] + 1)):
        raise ValueError(f"target_tokens must have shape {wanted}, got {targets.shape}.")
    return _verify_ids(drafts, targets, Limits.of(eos, budget))


def verify_chain(
    key: PRNGKeyArray,
    draft_tokens: ArrayLike,
    draft_logits: Float[Array, "batch drafts vocab"] | None,
    target_logits: Float[Array, "batch drafts+1 vocab"],
    params: SamplingParams | None = None,
    *,
    method: Method = "block",
    draft_params: SamplingParams | None = None,
    threshold: Any = None,
    eos: Any = None,
    budget: Any = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Verdict:
    """Accepts drafts, and draws one more token, so that the output has the target's distribution.

    Args:
      key: one key, or one per request. It may be the key that `sample` drafted with.
      draft_tokens: `[batch, d]`. -1 ends a row's draft, and later logits are ignored.
      draft_logits: what each draft was sampled from, or `None` for a deterministic drafter.
      target_logits: the target's logits before each draft, and after the last.
      params: the temperature and filters of both, shared or per request.
      method: `"token"` accepts each draft with probability `min(1, p / q)` (Leviathan et al.,
        2023). `"block"` judges whole prefixes (Sun et al., 2024), and accepts at least as many on
        average. `"lossy_threshold"` accepts if `p >= threshold * q`, and `"lossy_typical"` is
        as in `verify_tree`. Those two are not exact. Static.
      draft_params: what the drafts were sampled with, if not `params`.
      threshold: for a lossy method, shared or per request.
      eos: an id or a list of ids, or `[batch, n]` padded with -1.
      budget: the most tokens to emit, shared or per request.
      vocab_size: columns from here on are padding. With it, the two widths may differ. Static.
      implementation: forces a back end. Static.
      axis_name: the mesh axis that the vocabulary is split over, if JAX cannot tell. Static.

    Example:
      >>> target = 100 * jax.nn.one_hot(jnp.array([[2, 0, 1]]), 3)
      >>> jd.verify_chain(jax.random.key(0), [[2, 1]], None, target).tokens
      Array([[ 2,  0, -1]], dtype=int32)
    """
    if draft_params is not None:
        params_or_default(draft_params, "draft_params")
    draft = None if draft_logits is None else Scores(draft_logits, draft_params or params)
    threshold, limits = as_threshold(method, threshold), Limits.of(eos, budget)
    return _verify(
        key,
        _as_drafts(draft_tokens),
        draft,
        Scores(target_logits, params),
        threshold,
        limits,
        method=method,
        kind="logits",
        vocab_size=vocab_size,
        implementation=implementation,
        axis_name=axis_name,
    )


def verify_chain_from_probs(
    key: PRNGKeyArray,
    draft_tokens: ArrayLike,
    draft_probs: Float[Array, "batch drafts vocab"] | None,
    target_probs: Float[Array, "batch drafts+1 vocab"],
    *,
    method: Method = "block",
    threshold: Any = None,
    eos: Any = None,
    budget: Any = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Verdict:
    """As `verify_chain`, from probabilities that are filtered already. Rows need not sum to 1."""
    draft = None if draft_probs is None else Scores(draft_probs, params=None)
    threshold, limits = as_threshold(method, threshold), Limits.of(eos, budget)
    return _verify(
        key,
        _as_drafts(draft_tokens),
        draft,
        Scores(target_probs, params=None),
        threshold,
        limits,
        method=method,
        kind="probs",
        vocab_size=vocab_size,
        implementation=implementation,
        axis_name=axis_name,
    )


def as_threshold(method: Method, threshold: Any) -> Float32[Array, "..."] | None:
    """Checks a method, and casts its threshold if it has one."""
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {get_args(Method)}, got {method!r}.")
    if method == "lossy_typical":
        return as_typical(threshold)
    if (method == "lossy_threshold") != (threshold is not None):
        raise ValueError("Pass threshold with method='lossy_threshold', and with no exact method.")
    return None if threshold is None else as_float32("threshold", threshold, 0)


def _as_drafts(draft_tokens: ArrayLike) -> Int32[Array, "batch drafts"]:
    drafts = as_int32("draft_tokens", draft_tokens, -1)
    if drafts.ndim != 2 or not len(drafts):
        raise ValueError(f"draft_tokens must have shape [batch, drafts], got {drafts.shape}.")
    return drafts


def _are_real(drafts: Int32[Array, "batch drafts"], length: Int32[Array, " batch"]) -> Array:
    return jnp.indices(drafts.shape, jnp.int32)[1] < length[:, None]


@over_devices("targets", wide=(), batch_rank=1)
def _verify_ids(
    drafts: Int32[Array, "batch drafts"], targets: Int32[Array, "batch drafts+1"], limits: Limits
) -> Verdict:
    passing = (drafts == targets[:, :-1]) & _are_real(drafts, count_leading(drafts >= 0))
    accepted = count_leading(passing)
    next_token = jnp.take_along_axis(targets, accepted[:, None], axis=1)[:, 0]
    return conclude(drafts, accepted, next_token, passing, limits)


@over_devices(
    "target_scores",
    "method",
    "kind",
    "vocab_size",
    "implementation",
    wide=("target_scores", "draft_scores"),
    batch_rank=1,
)
def _verify(
    key: PRNGKeyArray,
    drafts: Int32[Array, "batch drafts"],
    draft_scores: Scores | None,
    target_scores: Scores,
    threshold: Float32[Array, "..."] | None,
    limits: Limits,
    method: Method,
    kind: Kind,
    vocab_size: int | None,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> Verdict:
    batch, vocab_options = len(drafts), VocabOptions(vocab_size, implementation, axis_name)
    draft_rows, target_rows = flatten_scores(
        drafts.shape, draft_scores, target_scores, kind, vocab_options
    )
    if method == "lossy_typical":
        scores, params = target_scores
        logits = scores if kind == "logits" else jnp.log(scores.astype(jnp.float32))
        chain = tree_per_request(
            Tree.from_choices([(0,) * (i + 1) for i in range(drafts.shape[1])]), batch
        )
        nodes = jnp.pad(drafts, ((0, 0), (1, 0)))
        verdict = judge_tree(
            as_keys(key, (batch,)),
            nodes,
            draft=None,
            target=Scores(logits, params),
            tree=chain,
            typical=threshold,
            limits=limits,
            **vocab_options._asdict(),
        )
        return Verdict(**{f.name: getattr(verdict, f.name) for f in dataclasses.fields(Verdict)})
    target, p = _look_up(target_rows, jnp.pad(drafts, ((0, 0), (0, 1))), implementation)
    if draft_rows is None:
        ones = jnp.ones(drafts.shape, jnp.float32)
        draft, q = Cut(peak=ones, floor=ones, mass=ones, greedy_token=drafts), ones
    else:
        draft, q = _look_up(draft_rows, drafts, implementation)

    # An invalid row ends the draft, as padding does. A draw from an invalid target row gives -1.
    length = count_leading((drafts >= 0) & ~jnp.isnan(target.peak[:, :-1]) & ~jnp.isnan(draft.peak))
    is_real, p = _are_real(drafts, length), p[:, :-1]
    keys = flatten_keys(key, (batch,))
    noise = reductions.noise_of(keys, batch, jnp.arange(batch, dtype=jnp.int32))
    uniforms = noise.for_acceptance(jnp.indices(drafts.shape, jnp.int32)[1])
    if threshold is None:
        passing = is_real & (uniforms * q < p)
    else:
        passing = is_real & (p > 0) & (p >= spread("threshold", threshold, (batch,))[:, None] * q)
    min_mass, scale = (
        rules.block(p, q, uniforms, length) if method == "block" else rules.first_failure(passing)
    )

    def per_prefix(field: Array, absent: float) -> Array:
        return jnp.pad(jnp.where(is_real, field, absent), ((0, 0), (0, 1)), constant_values=absent)

    draft = Cut(
        peak=per_prefix(draft.peak, jnp.nan),
        floor=per_prefix(draft.floor, jnp.nan),
        mass=per_prefix(draft.mass, 1.0),
        greedy_token=per_prefix(draft.greedy_token, -1),
    )
    residuals = Residuals(min_mass, scale, target, draft)
    accepted, next_token = reductions.residual(
        target_rows, draft_rows, residuals, keys, implementation
    )
    return conclude(drafts, accepted, next_token, passing, limits)


def _look_up(
    rows: Rows, tokens: Int32[Array, "batch positions"], implementation: Implementation | None
) -> tuple[Cut, Float32[Array, "batch positions"]]:
    """Each position's cut, and the probability of its token."""
    filtered, column = Filtered.of(lax.stop_gradient(rows), implementation), tokens.reshape(-1, 1)
    stored = rows.columns.take(filtered.batch.scores, column)
    found = filtered.cut.probabilities(filtered.rule, stored, column)
    found = jnp.where(column < rows.vocab, found, 0.0)
    return jax.tree.map(lambda leaf: leaf.reshape(tokens.shape), (filtered.cut, found))
