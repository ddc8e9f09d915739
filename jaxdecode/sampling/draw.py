"""Drawing tokens."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Float32, Int32, PRNGKeyArray

from jaxdecode import reductions
from jaxdecode.arguments import as_int32, jitted
from jaxdecode.pytrees import pytree
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.batch import flatten, flatten_keys
from jaxdecode.sampling.filtered import Filtered
from jaxdecode.sampling.params import SamplingParams


@pytree
class Sample:
    """Drawn tokens and how likely they were. Token -1 has log-probabilities of 0.

    Attributes:
      token: the token, or -1 from an invalid row.
      logprob: its log-probability after the temperature and the filters.
      raw_logprob: its log-probability under `softmax(logits)`.
    """

    token: Int32[Array, "*batch"]
    logprob: Float32[Array, "*batch"]
    raw_logprob: Float32[Array, "*batch"]


def sample(
    key: PRNGKeyArray,
    logits: Float[Array, "*batch vocab"],
    params: SamplingParams | None = None,
    *,
    rows: ArrayLike | None = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> Int32[Array, "..."]:
    """Draws a token from each row, with exactly the probabilities of `softmax(logits, params)`.

    Args:
      key: one key, or keys over the leading axes. Rows that share a key fold their index into it.
        With one key per row, a row's token does not depend on the rest of the batch.
      logits: float32, bfloat16 or float16.
      params: the temperature and filters.
      rows: draws from `logits[rows]` without building it, so that many draws can share a row.
        Keys and parameters then align with the result.
      vocab_size: columns from here on are padding. Static.
      implementation: forces a back end. Static.

    Returns:
      The tokens. A row with a NaN, with nothing but -inf, or with a bad setting gives -1.

    Example:
      >>> logits = jnp.array([[0.0, 9.0, 1.0], [jnp.nan, 2.0, 1.0]])
      >>> jd.sample(jax.random.key(0), logits, jd.SamplingParams(top_p=0.9))
      Array([ 1, -1], dtype=int32)
    """
    return _draw(key, logits, params, _as_rows(rows, logits), False, vocab_size, implementation)


def sample_from_probs(
    key: PRNGKeyArray,
    probs: Float[Array, "*batch vocab"],
    params: SamplingParams | None = None,
    *,
    rows: ArrayLike | None = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> Int32[Array, "..."]:
    """As `sample` on `log(probs)`. Rows need not sum to 1. A negative entry makes a row invalid.

    Example:
      >>> jd.sample_from_probs(jax.random.key(0), jnp.array([0.0, 0.0, 1.0]))
      Array(2, dtype=int32)
    """
    return _draw(key, probs, params, _as_rows(rows, probs), True, vocab_size, implementation)


@jitted("vocab_size", "implementation")
def sample_with_logprobs(
    key: PRNGKeyArray,
    logits: Float[Array, "*batch vocab"],
    params: SamplingParams | None = None,
    *,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> Sample:
    """As `sample`, with each token's log-probability after and before the filters.

    Under `jit`, a field that is not used is not computed.

    Example:
      >>> logits = jnp.log(jnp.array([0.25, 0.75]))
      >>> drawn = jd.sample_with_logprobs(jax.random.key(0), logits, jd.SamplingParams(top_k=1))
      >>> print(drawn.token, drawn.logprob, jnp.exp(drawn.raw_logprob).round(2))
      1 0.0 0.75
    """
    token = _draw(key, logits, params, None, False, vocab_size, implementation)

    def logprob_under(params: SamplingParams | None) -> Float32[Array, "*batch"]:
        batch, shape = flatten(logits, params, vocab_size)
        column = token.reshape(-1, 1)
        stored = jnp.take_along_axis(batch.scores, column, axis=1, mode="clip")
        value = Filtered.of(batch, implementation).logprobs(stored, column >= 0)
        return jnp.where(column >= 0, value, 0.0).reshape(shape)

    return Sample(token, logprob_under(params), logprob_under(None))


@jitted("from_probs", "vocab_size", "implementation")
def _draw(
    key: PRNGKeyArray,
    scores: Float[Array, "*batch vocab"],
    params: SamplingParams | None,
    rows: Int32[Array, "..."] | None,
    from_probs: bool,
    vocab_size: int | None,
    implementation: Implementation | None,
) -> Int32[Array, "..."]:
    batch, shape = flatten(scores, params, vocab_size, from_probs=from_probs, rows=rows)
    return reductions.draw(batch, flatten_keys(key, shape), implementation).reshape(shape)


def _as_rows(rows: Any, scores: Any) -> Int32[Array, "..."] | None:
    if rows is None:
        return None
    shape = getattr(scores, "shape", ())
    return as_int32("rows", rows, 0, shape[0] - 1) if shape else as_int32("rows", rows)
