"""The best tokens of a row, and where given tokens stand in it."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int, Int32

from jaxdecode import reductions
from jaxdecode.arguments import as_int32, check_count, check_scores, jitted
from jaxdecode.pytrees import pytree
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.batch import flatten
from jaxdecode.sampling.filtered import Filtered, known
from jaxdecode.sampling.params import SamplingParams


@pytree
class Logprobs:
    """How likely given tokens are, and the most likely alternatives.

    Attributes:
      value: the token's log-probability. It is -inf if a filter drops the token, 0 for token -1,
        and NaN on an invalid row or for an id outside the vocabulary.
      rank: 1 plus the number of larger logits. It is 0 for token -1, and where `value` is NaN.
      top_tokens: the most likely tokens, best first. -1 fills the places past the kept tokens.
      top_values: their log-probabilities, and -inf in those places.
    """

    value: Float32[Array, "*batch"]
    rank: Int32[Array, "*batch"]
    top_tokens: Int32[Array, "*batch top_n"]
    top_values: Float32[Array, "*batch top_n"]


@jitted("k", "vocab_size", "implementation")
def top_k(
    logits: Float[Array, "*batch vocab"],
    k: int,
    *,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "*batch k"], Int32[Array, "*batch k"]]:
    """The values and indices of `lax.top_k`, ties included, in about one read. `k` is static.

    Example:
      >>> jd.top_k(jnp.array([1.0, 3.0, 2.0, 3.0]), 2)
      (Array([3., 3.], dtype=float32), Array([1, 3], dtype=int32))
    """
    vocab = check_scores("logits", logits, vocab_size)
    shape = (*logits.shape[:-1], check_count("k", k, 0, vocab))
    flat = logits.reshape(-1, logits.shape[-1])
    values, tokens = reductions.top_k(flat, k, vocab, implementation)
    gathered = jnp.take_along_axis(flat, tokens, axis=1, mode="clip")
    return known(values, gathered).reshape(shape), tokens.reshape(shape)


@jitted("top_n", "vocab_size", "implementation")
def logprobs(
    logits: Float[Array, "*batch vocab"],
    tokens: Int[Array, "*batch"],
    params: SamplingParams | None = None,
    *,
    top_n: int = 0,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> Logprobs:
    """Scores one token of each row, without writing out a log-softmax.

    Args:
      logits: float32, bfloat16 or float16.
      tokens: one per row. Token -1 has no gradient, whatever its row holds.
      params: `None` scores the raw model. Otherwise this scores the distribution that `sample`
        draws from, and gradients hold its kept set fixed.
      top_n: how many of the most likely tokens to report. Static.
      vocab_size: columns from here on are padding. Static.
      implementation: forces a back end. Static.

    Example:
      >>> scored = jd.logprobs(jnp.log(jnp.array([0.2, 0.5, 0.3])), 2, top_n=1)
      >>> print(f"{jnp.exp(scored.value):.2f}", scored.rank, scored.top_tokens)
      0.30 2 [1]
    """
    batch, shape = flatten(logits, params, vocab_size)
    top_n = check_count("top_n", top_n, 0, batch.vocab)
    tokens = as_int32("tokens", tokens)
    if tokens.shape != shape:
        raise ValueError(f"tokens must have one id per row, shape {shape}, got {tokens.shape}.")
    filtered, column = Filtered.of(batch, implementation), tokens.reshape(-1, 1)
    _, best = reductions.top_k(batch.scores, top_n, batch.vocab, implementation)

    def score(ids: Int32[Array, "rows some"]) -> tuple[Float[Array, "rows some"], ...]:
        stored = jnp.take_along_axis(batch.scores, ids, axis=1, mode="clip")
        return stored, filtered.logprobs(stored, filtered.keeps(stored, ids))

    stored, value = score(column)
    scored = filtered.is_valid & (column >= 0) & (column < batch.vocab)
    larger = (batch.scores[:, : batch.vocab] > stored).sum(1, keepdims=True, dtype=jnp.int32)
    _, best_values = score(best)
    return Logprobs(
        value=jnp.where(column == -1, 0.0, jnp.where(scored, value, jnp.nan)).reshape(shape),
        rank=jnp.where(scored, larger + 1, 0).reshape(shape),
        top_tokens=jnp.where(best_values > -jnp.inf, best, -1).reshape(*shape, top_n),
        top_values=filtered.or_nan(best_values).reshape(*shape, top_n),
    )
