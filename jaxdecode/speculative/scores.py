"""The draft's and the target's scores, and checking them against each other."""

import dataclasses
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdecode._core.arguments import check_leading
from jaxdecode.reductions import Rows
from jaxdecode.sampling.batch import VocabOptions, flatten
from jaxdecode.sampling.params import SamplingParams, params_or_default

Kind: TypeAlias = Literal["logits", "probs"]


class Scores(NamedTuple):
    """One model's logits or probabilities, and the settings that filter them."""

    values: Float[Array, "batch positions vocab"]
    params: SamplingParams | None


def flatten_scores(
    shape: tuple[int, ...],
    draft: Scores | None,
    target: Scores,
    kind: Kind,
    vocab_options: VocabOptions,
) -> tuple[Rows | None, Rows]:
    """Both as flat batches of one dtype, for a chain of drafted tokens of this shape."""
    batch, count = shape
    check_shapes(
        draft, target, kind, vocab_options, draft_shape=shape, target_shape=(batch, count + 1)
    )

    def rows(scores: Scores) -> Rows:
        return flatten(scores.values, scores.params, vocab_options, from_probs=kind == "probs")[0]

    def widen(rows: Rows) -> Rows:
        return dataclasses.replace(rows, scores=rows.scores.astype(jnp.float32))

    targets = rows(target)
    if draft is None or not count:
        return None, targets
    drafts = rows(draft)
    if drafts.scores.dtype == targets.scores.dtype:
        return drafts, targets
    return widen(drafts), widen(targets)


def check_shapes(
    draft: Scores | None,
    target: Scores,
    kind: Kind,
    vocab_options: VocabOptions,
    *,
    draft_shape: tuple[int, ...],
    target_shape: tuple[int, ...],
) -> None:
    """Checks that each has its `[batch, positions]` shape, and that they share a vocabulary."""
    vocab = _check(f"target_{kind}", target, target_shape, vocab_options)
    if draft is None:
        return
    width = _check(f"draft_{kind}", draft, draft_shape, vocab_options)
    if width != vocab:
        raise ValueError(
            f"draft_{kind} has {width} columns and target_{kind} has {vocab}. "
            "If they differ only in padding, pass vocab_size."
        )
    if vocab_options.axis_name and draft.values.shape[-1] != target.values.shape[-1]:
        raise ValueError(f"Sharded draft_{kind} and target_{kind} must be equally wide. Pad one.")


def _check(name: str, scores: Scores, shape: tuple[int, ...], vocab_options: VocabOptions) -> int:
    values = scores.values
    vocab = vocab_options.columns(values, name).vocab
    if values.shape[:-1] != shape:
        raise ValueError(
            f"{name} must have shape [{shape[0]}, {shape[1]}, vocab], got {values.shape}."
        )
    for path, setting in jax.tree.leaves_with_path(params_or_default(scores.params)):
        check_leading(path[0].name, jnp.shape(setting), shape[:1])
    return vocab
