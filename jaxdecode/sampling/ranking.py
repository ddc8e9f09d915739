"""The best tokens of a row, and where given tokens stand in it."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int, Int32

from jaxdecode import reductions
from jaxdecode._core.arguments import as_int32, check_count
from jaxdecode._core.pytrees import pytree
from jaxdecode._core.sharding import over_devices
from jaxdecode.reductions import AxisName, Implementation
from jaxdecode.sampling.batch import VocabOptions, flatten
from jaxdecode.sampling.filtered import Filtered, with_gradient_of
from jaxdecode.sampling.kept import among_listed, only_temperature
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


@over_devices("logits", "k", "vocab_size", "implementation")
def top_k(
    logits: Float[Array, "*batch vocab"],
    k: int,
    *,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> tuple[Float[Array, "*batch k"], Int32[Array, "*batch k"]]:
    """The values and indices of `lax.top_k`, ties included, in about one read. `k` is static.

    Example:
      >>> jd.top_k(jnp.array([1.0, 3.0, 2.0, 3.0]), 2)
      (Array([3., 3.], dtype=float32), Array([1, 3], dtype=int32))
    """
    batch, shape = flatten(logits, None, VocabOptions(vocab_size, implementation, axis_name))
    shape = (*shape, check_count("k", k, 0, batch.vocab))
    values, tokens = reductions.top_k(batch, k, implementation)
    gathered = batch.columns.take(batch.scores, tokens)
    return with_gradient_of(values, gathered).reshape(shape), tokens.reshape(shape)


def logprobs(
    logits: Float[Array, "*batch vocab"],
    tokens: Int[Array, "*batch"],
    params: SamplingParams | None = None,
    *,
    top_n: int = 0,
    kept: Int[Array, "*batch some"] | None = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Logprobs:
    """Scores one token of each row, without writing out a log-softmax.

    Args:
      logits: float32, bfloat16 or float16.
      tokens: one per row. Token -1 has no gradient, whatever its row holds.
      params: `None` scores the raw model. Otherwise this scores the distribution that `sample`
        draws from, and gradients hold its kept set fixed.
      top_n: how many of the most likely tokens to report. Static.
      kept: distinct ids padded with -1, such as `Sample.kept`. The distribution is then over these
        and the scored token, at the temperature of `params`. Its filters are applied only where a
        list overflowed. If it has none, such a row is NaN.
      vocab_size: columns from here on are padding. Static.
      implementation: forces a back end. Static.
      axis_name: the mesh axis that the vocabulary is split over, if JAX cannot tell. Static.

    Example:
      >>> scored = jd.logprobs(jnp.log(jnp.array([0.2, 0.5, 0.3])), 2, top_n=1)
      >>> print(f"{jnp.exp(scored.value):.2f}", scored.rank, scored.top_tokens)
      0.30 2 [1]
    """
    tokens = as_int32("tokens", tokens)
    kept = None if kept is None else as_int32("kept", kept)
    return _logprobs(logits, tokens, kept, params, top_n, vocab_size, implementation, axis_name)


@over_devices("logits", "top_n", "vocab_size", "implementation")
def _logprobs(
    logits: Float[Array, "*batch vocab"],
    tokens: Int32[Array, "*batch"],
    kept: Int32[Array, "*batch some"] | None,
    params: SamplingParams | None,
    top_n: int,
    vocab_size: int | None,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> Logprobs:
    vocab_options = VocabOptions(vocab_size, implementation, axis_name)
    raw, shape = flatten(logits, None, vocab_options)
    top_n, columns = check_count("top_n", top_n, 0, raw.vocab), raw.columns
    if tokens.shape != shape:
        raise ValueError(f"tokens must have one id per row, shape {shape}, got {tokens.shape}.")
    column = tokens.reshape(-1, 1)
    if kept is not None:
        if not kept.ndim or kept.shape[:-1] != tokens.shape:
            raise ValueError(
                f"kept must have the shape of tokens and one more axis, got {kept.shape}."
            )
        filters, params = params, only_temperature(params, "kept")
        logits = among_listed(logits, kept, tokens, filters, vocab_options)
    filtered = Filtered.of(flatten(logits, params, vocab_options)[0], implementation)
    _, best = reductions.best(filtered.batch, top_n, implementation)
    value, best_values = filtered.score(column), filtered.score(best)
    scored = filtered.is_valid & (column >= 0) & (column < raw.vocab)
    is_token = columns.tokens(raw.scores.shape) < raw.vocab
    larger = columns.sum(is_token & (raw.scores > columns.take(raw.scores, column)))
    return Logprobs(
        value=jnp.where(column == -1, 0.0, jnp.where(scored, value, jnp.nan)).reshape(shape),
        rank=jnp.where(scored, larger + 1, 0).reshape(shape),
        top_tokens=jnp.where(best_values > -jnp.inf, best, -1).reshape(*shape, top_n),
        top_values=filtered.or_nan(best_values).reshape(*shape, top_n),
    )
