"""Checking the draft's and the target's scores against each other."""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdecode.arguments import check_leading, check_scores
from jaxdecode.reductions import Rows
from jaxdecode.sampling.batch import flatten
from jaxdecode.sampling.params import SamplingParams, params_or_default

Kind: TypeAlias = Literal["logits", "probs"]
# Scores, and what filters them.
Side: TypeAlias = tuple[Float[Array, "batch positions vocab"], SamplingParams | None]


def flatten_sides(
    shape: tuple[int, ...], draft: Side | None, target: Side, kind: Kind, vocab_size: int | None
) -> tuple[Rows | None, Rows]:
    """Both as flat batches of one dtype, for drafted tokens of this shape."""
    batch, count = shape
    check_sides(batch, (count, draft), (count + 1, target), kind, vocab_size)
    dtype = target[0].dtype if draft is None or draft[0].dtype == target[0].dtype else jnp.float32

    def rows(side: Side) -> Rows:
        return flatten(side[0].astype(dtype), side[1], vocab_size, from_probs=kind == "probs")[0]

    return rows(draft) if draft and count else None, rows(target)


def check_sides(
    batch: int,
    draft: tuple[int, Side | None],
    target: tuple[int, Side],
    kind: Kind,
    vocab_size: int | None,
) -> int:
    """Checks each side against its number of positions, and returns the vocabulary's size."""
    vocab = _check(f"target_{kind}", target[1], (batch, target[0]), vocab_size)
    if draft[1] is not None:
        width = _check(f"draft_{kind}", draft[1], (batch, draft[0]), vocab_size)
        if width != vocab:
            raise ValueError(
                f"draft_{kind} has {width} columns and target_{kind} has {vocab}. "
                "If they differ only in padding, pass vocab_size."
            )
    return vocab


def _check(name: str, side: Side, shape: tuple[int, int], vocab_size: int | None) -> int:
    scores, params = side
    vocab = check_scores(name, scores, vocab_size)
    if scores.shape[:-1] != shape:
        raise ValueError(
            f"{name} must have shape [{shape[0]}, {shape[1]}, vocab], got {scores.shape}."
        )
    for path, setting in jax.tree.leaves_with_path(params_or_default(params)):
        check_leading(path[0].name, jnp.shape(setting), shape[:1])
    return vocab
