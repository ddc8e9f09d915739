"""Scoring tokens a chunk at a time, so that the logits of all of them never exist at once."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from jaxdecode._core.arguments import as_int32, spread
from jaxdecode._core.pytrees import pytree, static
from jaxdecode._core.sharding import over_devices
from jaxdecode.processors.pipeline import as_bitmask
from jaxdecode.reductions import AxisName, Implementation, mask
from jaxdecode.sampling.batch import VocabOptions, flatten
from jaxdecode.sampling.filtered import Filtered
from jaxdecode.sampling.kept import OVERFLOWED, among_listed, only_temperature, pack
from jaxdecode.sampling.params import SamplingParams, has_filters, params_or_default

# A chunk has at most so many logits, and is at most so small a share of the whole.
MOST_LOGITS, FEWEST_CHUNKS = 2**26, 16
_FEWEST_ROWS = 32  # Each chunk reads the whole output matrix, which fewer rows would not repay.


@pytree
class Targets:
    """The tokens to score, and the distribution that each is scored under. See `score`.

    Attributes:
      params: with kept sets, only the temperature.
      filters: with `kept`, what finds a set again if its list overflowed.
    """

    tokens: Int32[Array, "*batch"]
    params: SamplingParams
    filters: SamplingParams | None
    kept: Int32[Array, "*batch max_kept"] | None
    kept_bitmask: Int32[Array, "*batch words"] | None
    vocab_size: int | None = static()
    implementation: Implementation | None = static()

    @classmethod
    def of(
        cls,
        tokens: Int32[Array, "*batch"],
        params: SamplingParams | None,
        kept: Any,
        kept_bitmask: Any,
        vocab_size: int | None,
        implementation: Implementation | None,
    ) -> "Targets":
        """Checks a caller's arguments."""
        params, kept_bitmask = params_or_default(params), as_bitmask(kept_bitmask)
        kept = None if kept is None else as_int32("kept", kept, OVERFLOWED)
        filters = None if kept is None else params
        if kept is not None and kept_bitmask is not None:
            raise ValueError("Pass kept or kept_bitmask, and not both.")
        for name, sets in {"kept": kept, "kept_bitmask": kept_bitmask}.items():
            if sets is None:
                continue
            if not sets.ndim or sets.shape[:-1] != tokens.shape:
                raise ValueError(
                    f"{name} must have the tokens' shape {tokens.shape} and one more axis, "
                    f"got {sets.shape}."
                )
            params = only_temperature(params, name)
        return cls(tokens, params, filters, kept, kept_bitmask, vocab_size, implementation)

    @property
    def drops_tokens(self) -> bool:
        """Whether anything but a temperature shapes the distribution."""
        return has_filters(self.params) or self.kept is not None or self.kept_bitmask is not None

    def flat(self) -> "Targets":
        """The same with one batch axis, and with a value of each setting for every row."""
        shape, rows = self.tokens.shape, self.tokens.size

        def each_row(path: Any, setting: Array) -> Array:
            return spread(path[0].name, setting, shape).reshape(rows)

        def merged(sets: Array | None) -> Array | None:
            return None if sets is None else sets.reshape(rows, sets.shape[-1])

        return dataclasses.replace(
            self,
            tokens=self.tokens.reshape(rows),
            params=jax.tree.map_with_path(each_row, self.params),
            filters=jax.tree.map_with_path(each_row, self.filters),
            kept=merged(self.kept),
            kept_bitmask=merged(self.kept_bitmask),
        )


class RowScores(NamedTuple):
    """Each row's results, and what turns any of its logits into a log-probability again.

    Attributes:
      value: the token's log-probability.
      entropy: the distribution's.
      best_logit: the largest that is kept.
      best_logprob: its log-probability.
      kept_bitmask: `None` if no token is dropped.
    """

    value: Float32[Array, " rows"]
    entropy: Float32[Array, " rows"]
    best_logit: Float32[Array, " rows"]
    best_logprob: Float32[Array, " rows"]
    kept_bitmask: Int32[Array, "rows words"] | None


def score_in_chunks(
    head: Callable[[Any], Float[Array, "chunk vocab"]], hidden: Any, targets: Targets
) -> RowScores:
    """Scores flat targets under `head(hidden)`. The gradient computes each chunk's logits again.

    `hidden` is a pytree of arrays `[rows, width]`.
    """
    rows, vocab = len(targets.tokens), jax.eval_shape(head, hidden).shape[1]
    size = min(MOST_LOGITS // vocab, max(rows // FEWEST_CHUNKS, _FEWEST_ROWS))
    chunks = max(-(-rows // max(size, 1)), 1)
    size = 8 * math.ceil(rows / chunks / 8) if chunks > 1 else rows
    chunks = -(-rows // size) if rows else 1

    def cut(array: Array) -> Array:
        padding = [(0, size * chunks - rows)] + [(0, 0)] * (array.ndim - 1)
        # A chunk takes every n-th row, so that with a sharded batch each device has a share of it.
        return (
            jnp.pad(array, padding, mode="edge")
            .reshape(size, chunks, *array.shape[1:])
            .swapaxes(0, 1)
        )

    @jax.checkpoint
    def score_chunk(chunk: tuple[Any, Targets]) -> RowScores:
        hidden, targets = chunk
        # Padding may hold NaN, which a gradient of 0 would not cancel.
        hidden = jax.tree.map(lambda x: jnp.where(targets.tokens[:, None] == -1, 0, x), hidden)
        return _score_rows(head(hidden), targets)

    results = lax.map(score_chunk, jax.tree.map(cut, (hidden, targets)))
    return jax.tree.map(lambda array: lax.collapse(array.swapaxes(0, 1), 0, 2)[:rows], results)


@over_devices("logits")
def _score_rows(
    logits: Float[Array, "rows vocab"], targets: Targets, axis_name: AxisName = None
) -> RowScores:
    options = VocabOptions(targets.vocab_size, targets.implementation, axis_name)
    columns, token = options.columns(logits), targets.tokens[:, None]
    logits = _among_kept(logits, targets, options)
    filtered = Filtered.of(flatten(logits, targets.params, options)[0], targets.implementation)
    value = filtered.or_nan(
        jnp.where((token >= 0) & (token < columns.vocab), filtered.score(token), jnp.nan)
    )
    is_kept = filtered.keeps(filtered.batch.scores, filtered.tokens)

    def largest(values: Array) -> Float32[Array, " rows"]:
        return columns.largest(jnp.where(is_kept, values.astype(jnp.float32), -jnp.inf).max(1))

    return RowScores(
        value=jnp.where(token == -1, 0, value)[:, 0],
        entropy=jnp.where(token == -1, 0, filtered.entropy())[:, 0],
        best_logit=largest(logits),
        best_logprob=largest(filtered.logprobs(filtered.batch.scores, is_kept)),
        kept_bitmask=pack(is_kept, columns) if targets.drops_tokens else None,
    )


def _among_kept(
    logits: Float[Array, "rows width"], targets: Targets, options: VocabOptions
) -> Float[Array, "rows width"]:
    """-inf for all but the given kept set and the scored token."""
    if targets.kept is not None:
        return among_listed(logits, targets.kept, targets.tokens, targets.filters, options)
    if targets.kept_bitmask is None:
        return logits
    columns = options.columns(logits)
    if (words := targets.kept_bitmask.shape[1]) != -(-columns.vocab // 32):
        raise ValueError(
            f"kept_bitmask has {words} words of 32 tokens, and there are {columns.vocab}. "
            "Pass the vocab_size that it was drawn with, and a list of ids as kept."
        )
    masked = mask(logits, targets.kept_bitmask, columns)
    return jnp.where(columns.tokens(logits.shape) == targets.tokens[:, None], logits, masked)
