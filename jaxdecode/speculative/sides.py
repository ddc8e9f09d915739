"""Checking the draft's and the target's scores against each other."""

import dataclasses
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdecode._core.arguments import check_leading
from jaxdecode.reductions import Rows
from jaxdecode.sampling.batch import VocabOptions, flatten
from jaxdecode.sampling.params import SamplingParams, params_or_default

Kind: TypeAlias = Literal["logits", "probs"]
# Scores, and what filters them.
Side: TypeAlias = tuple[Float[Array, "batch positions vocab"], SamplingParams | None]


def flatten_sides(
    shape: tuple[int, ...],
    draft: Side | None,
    target: Side,
    kind: Kind,
    vocab_options: VocabOptions,
) -> tuple[Rows | None, Rows]:
    """Both as flat batches of one dtype, for drafted tokens of this shape."""
    batch, count = shape
    check_sides(batch, (count, draft), (count + 1, target), kind, vocab_options)

    def rows(side: Side) -> Rows:
        return flatten(*side, vocab_options, from_probs=kind == "probs")[0]

    def widen(rows: Rows) -> Rows:
        return dataclasses.replace(rows, scores=rows.scores.astype(jnp.float32))

    targets = rows(target)
    if draft is None or not count:
        return None, targets
    drafts = rows(draft)
    return (
        (drafts, targets)
        if drafts.scores.dtype == targets.scores.dtype
        else (widen(drafts), widen(targets))
    )


def check_sides(
    batch: int,
    draft: tuple[int, Side | None],
    target: tuple[int, Side],
    kind: Kind,
    vocab_options: VocabOptions,
) -> int:
    """Checks each side against its number of positions, and returns the vocabulary's size."""
    vocab = _check(f"target_{kind}", target[1], (batch, target[0]), vocab_options)
    if draft[1] is not None:
        width = _check(f"draft_{kind}", draft[1], (batch, draft[0]), vocab_options)
        if width != vocab:
            raise ValueError(
                f"draft_{kind} has {width} columns and target_{kind} has {vocab}. "
                "If they differ only in padding, pass vocab_size."
            )
        if vocab_options.axis_name and draft[1][0].shape[-1] != target[1][0].shape[-1]:
            raise ValueError(
                f"Sharded draft_{kind} and target_{kind} must be equally wide. Pad one."
            )
    return vocab


def _check(name: str, side: Side, shape: tuple[int, int], vocab_options: VocabOptions) -> int:
    scores, params = side
    vocab = vocab_options.columns(scores, name).vocab
    if scores.shape[:-1] != shape:
        raise ValueError(
            f"{name} must have shape [{shape[0]}, {shape[1]}, vocab], got {scores.shape}."
        )
    for path, setting in jax.tree.leaves_with_path(params_or_default(params)):
        check_leading(path[0].name, jnp.shape(setting), shape[:1])
    return vocab
