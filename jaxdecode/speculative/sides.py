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
    _check(f"target_{kind}", target, (batch, count + 1), vocab_size)
    dtype = target[0].dtype
    if draft is not None:
        _check(f"draft_{kind}", draft, (batch, count), vocab_size)
        widths = draft[0].shape[-1], target[0].shape[-1]
        if vocab_size is None and widths[0] != widths[1]:
            raise ValueError(
                f"draft_{kind} has {widths[0]} columns and target_{kind} has {widths[1]}. "
                "If they differ only in padding, pass vocab_size."
            )
        dtype = dtype if draft[0].dtype == dtype else jnp.float32

    def rows(side: Side) -> Rows:
        return flatten(side[0].astype(dtype), side[1], vocab_size, from_probs=kind == "probs")[0]

    return rows(draft) if draft and count else None, rows(target)


def _check(name: str, side: Side, shape: tuple[int, int], vocab_size: int | None) -> None:
    scores, params = side
    check_scores(name, scores, vocab_size)
    if scores.shape[:-1] != shape:
        raise ValueError(
            f"{name} must have shape [{shape[0]}, {shape[1]}, vocab], got {scores.shape}."
        )
    for path, setting in jax.tree.leaves_with_path(params_or_default(params)):
        check_leading(path[0].name, jnp.shape(setting), shape[:1])
