"""Drawing tokens."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32, PRNGKeyArray

from jaxdecode import reductions
from jaxdecode._core.arguments import as_int32, check_count
from jaxdecode._core.pytrees import pytree
from jaxdecode._core.sharding import over_devices
from jaxdecode.processors.history import History
from jaxdecode.processors.pipeline import Pipeline
from jaxdecode.processors.processor import Processors
from jaxdecode.reductions import AxisName, Implementation
from jaxdecode.sampling.batch import VocabOptions, flatten, flatten_keys, flatten_to_draw
from jaxdecode.sampling.filtered import Filtered
from jaxdecode.sampling.kept import KeptSets
from jaxdecode.sampling.params import SamplingParams


@pytree
class Sample:
    """Drawn tokens and how likely they were. Token -1 has log-probabilities of 0.

    Attributes:
      token: the token, or -1 from an invalid row.
      logprob: its log-probability after the temperature and the filters.
      raw_logprob: its log-probability under `softmax(logits)`, with no processor or bitmask.
      kept: with `max_kept`, the tokens that it was drawn from, best first, padded with -1.
      overflow: with `max_kept`, whether there were more. Such a list ends in -2, and for it
        `logprobs` applies the filters again.
      kept_bitmask: if asked for, all the tokens that it was drawn from, packed as in `process`.
    """

    token: Int32[Array, "*batch"]
    logprob: Float32[Array, "*batch"]
    raw_logprob: Float32[Array, "*batch"]
    kept: Int32[Array, "*batch max_kept"] | None = None
    overflow: Bool[Array, "*batch"] | None = None
    kept_bitmask: Int32[Array, "*batch words"] | None = None


def sample(
    key: PRNGKeyArray,
    logits: Float[Array, "*batch vocab"],
    params: SamplingParams | None = None,
    *,
    rows: ArrayLike | None = None,
    processors: Processors = (),
    history: History | None = None,
    bitmask: ArrayLike | None = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Int32[Array, "..."]:
    """Draws a token from each row, with exactly the probabilities of `softmax(logits, params)`.

    Args:
      key: one key, or keys over the leading axes. Rows that share a key fold their index into it.
        With one key per row, a row's token does not depend on the rest of the batch.
      logits: float32, bfloat16 or float16.
      params: the temperature and filters.
      rows: draws from `logits[rows]` without building it, so that many draws can share a row.
        Keys and parameters then align with the result.
      processors: as in `process`, and so are `history` and `bitmask`. A bitmask, bans, a
        `LogitBias`, and `Penalties` on a history that counts, are applied as the logits are read.
        Any other processor makes a copy.
      vocab_size: columns from here on are padding. Static.
      implementation: forces a back end. Static.
      axis_name: the mesh axis that the vocabulary is split over, if JAX cannot tell. Static.

    Returns:
      The tokens. A row with a NaN, with nothing but -inf, or with a bad setting gives -1.

    Example:
      >>> logits = jnp.array([[0.0, 9.0, 1.0], [jnp.nan, 2.0, 1.0]])
      >>> jd.sample(jax.random.key(0), logits, jd.SamplingParams(top_p=0.9))
      Array([ 1, -1], dtype=int32)
    """
    pipeline, rows = Pipeline.of(processors, history, bitmask), _as_rows(rows, logits)
    return _draw(
        key,
        logits,
        pipeline,
        params,
        rows,
        from_probs=False,
        vocab_size=vocab_size,
        implementation=implementation,
        axis_name=axis_name,
    )


def sample_from_probs(
    key: PRNGKeyArray,
    probs: Float[Array, "*batch vocab"],
    params: SamplingParams | None = None,
    *,
    rows: ArrayLike | None = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Int32[Array, "..."]:
    """As `sample` on `log(probs)`. Rows need not sum to 1. A negative entry makes a row invalid.

    Example:
      >>> jd.sample_from_probs(jax.random.key(0), jnp.array([0.0, 0.0, 1.0]))
      Array(2, dtype=int32)
    """
    pipeline, rows = Pipeline.of((), None, None), _as_rows(rows, probs)
    return _draw(
        key,
        probs,
        pipeline,
        params,
        rows,
        from_probs=True,
        vocab_size=vocab_size,
        implementation=implementation,
        axis_name=axis_name,
    )


def sample_with_logprobs(
    key: PRNGKeyArray,
    logits: Float[Array, "*batch vocab"],
    params: SamplingParams | None = None,
    *,
    processors: Processors = (),
    history: History | None = None,
    bitmask: ArrayLike | None = None,
    max_kept: int | None = None,
    kept_bitmask: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Sample:
    """As `sample`, with each token's log-probability after and before the filters.

    With `max_kept`, which is static, it also lists the tokens that were kept, for a trainer to pass
    to `logprobs(kept=...)`. With `kept_bitmask`, which is static too, it packs them all, with no
    cap. Under `jit`, a field that is not used is not computed, but the filters' threshold is always
    found. For the raw log-probability alone, `sample` and then `logprobs` are quicker.

    Example:
      >>> logits = jnp.log(jnp.array([0.25, 0.75]))
      >>> drawn = jd.sample_with_logprobs(jax.random.key(0), logits, jd.SamplingParams(top_k=1))
      >>> print(drawn.token, drawn.logprob, jnp.exp(drawn.raw_logprob).round(2))
      1 0.0 0.75
    """
    cap = None if max_kept is None else check_count("max_kept", max_kept, 1)
    pipeline = Pipeline.of(processors, history, bitmask)
    return _draw_and_score(
        key, logits, pipeline, params, cap, kept_bitmask, vocab_size, implementation, axis_name
    )


@over_devices(
    "logits", "max_kept", "as_bitmask", "vocab_size", "implementation", wide=("logits", "pipeline")
)
def _draw_and_score(
    key: PRNGKeyArray,
    logits: Float[Array, "*batch vocab"],
    pipeline: Pipeline,
    params: SamplingParams | None,
    max_kept: int | None,
    as_bitmask: bool,
    vocab_size: int | None,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> Sample:
    vocab_options = VocabOptions(vocab_size, implementation, axis_name)
    processed = (
        logits if pipeline.is_empty else pipeline.apply(logits, vocab_options.columns(logits))
    )
    batch, shape = flatten(processed, params, vocab_options)
    token, cut = reductions.draw_and_cut(batch, flatten_keys(key, shape), implementation)
    token, sampled = token.reshape(shape), Filtered.at(batch, cut)
    raw = Filtered.of(flatten(logits, None, vocab_options)[0], implementation)

    def logprob_under(filtered: Filtered) -> Float32[Array, "*batch"]:
        column = token.reshape(-1, 1)
        value = filtered.logprobs(
            filtered.batch.columns.take(filtered.batch.scores, column), column >= 0
        )
        return jnp.where(column >= 0, value, 0.0).reshape(token.shape)

    sets = KeptSets.of(sampled, token.shape, max_kept, as_bitmask, implementation)
    return Sample(token, logprob_under(sampled), logprob_under(raw), **sets._asdict())


@over_devices("scores", "from_probs", "vocab_size", "implementation", wide=("scores", "pipeline"))
def _draw(
    key: PRNGKeyArray,
    scores: Float[Array, "*batch vocab"],
    pipeline: Pipeline,
    params: SamplingParams | None,
    rows: Int32[Array, "..."] | None,
    from_probs: bool,
    vocab_size: int | None,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> Int32[Array, "..."]:
    vocab_options, edits = VocabOptions(vocab_size, implementation, axis_name), None
    if not pipeline.is_empty:
        scores, edits = pipeline.defer(scores, vocab_options.columns(scores))
    batch, shape = flatten_to_draw(
        scores, params, vocab_options, from_probs=from_probs, rows=rows, edits=edits
    )
    return reductions.draw(batch, flatten_keys(key, shape), implementation).reshape(shape)


def _as_rows(rows: Any, scores: Any) -> Int32[Array, "..."] | None:
    if rows is None:
        return None
    shape = getattr(scores, "shape", ())
    return as_int32("rows", rows, 0, shape[0] - 1) if shape else as_int32("rows", rows)
