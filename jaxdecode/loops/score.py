"""Scoring given continuations, as a trainer does with its rollouts."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from jaxdecode._core.axes import map_unshared
from jaxdecode._core.mesh import program
from jaxdecode._core.prompts import Prompts, as_padded, pad_on_the_right
from jaxdecode._core.pytrees import pytree, reveal_constants
from jaxdecode._core.stopping import as_eos
from jaxdecode.contract.decoder import Decoder
from jaxdecode.contract.door import as_runner, own_eos
from jaxdecode.contract.guidance import interleave, requests_under, separate
from jaxdecode.contract.protocols import Model
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.loops.options import as_prefill
from jaxdecode.processors.catalogue import with_eos
from jaxdecode.processors.history import History, history_init
from jaxdecode.processors.pipeline import check_batch, process
from jaxdecode.processors.processor import Processors, changing, in_order
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.chunks import Targets, score_in_chunks
from jaxdecode.sampling.linear import score_linear
from jaxdecode.sampling.params import SamplingParams


@pytree
class Scored:
    """A value for each token of the continuations, and 0 at padding.

    Attributes:
      logprobs: the token's log-probability. It is -inf if a filter drops the token, and NaN after
        an empty prompt, on invalid logits, or for an id outside the vocabulary.
      entropy: that of the distribution which it was scored under, in nats.
    """

    logprobs: Float32[Array, "batch *samples length"]
    entropy: Float32[Array, "batch *samples length"]


def score(
    model: Model,
    prompts: Prompts,
    continuations: Prompts,
    params: SamplingParams | None = None,
    *,
    kept: ArrayLike | None = None,
    kept_bitmask: ArrayLike | None = None,
    processors: Processors = (),
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    inputs: Any = None,
) -> Scored:
    """How likely each token of the continuations is, from one pass, with gradients for the model.

    A bundled model, or one from `from_decoder` with a `head`, never holds all the logits at once.
    It reads a prompt only once for all its samples.

    Args:
      model: see `Model`.
      prompts: as in `generate`, and so are `vocab_size`, `implementation` and `inputs`.
      continuations: `[batch, length]` or `[batch, samples, length]`, as nested lists of any
        lengths or as an array padded with -1, such as a `Generation`'s tokens.
      params: `None` scores the raw model. Otherwise this scores the distribution that `generate`
        draws from, as its `filtered_logprobs` do. Gradients hold the kept sets fixed.
      kept: a `Generation`'s. Each distribution is then over these tokens and the scored one, at
        the temperature of `params`, whose filters are not applied again. So an update to the model
        cannot push a sampled token out. Only where a list overflowed do the filters find its set
        again. If `params` has none, that place is NaN.
      kept_bitmask: the same, from a `Generation`'s bitmask, which has no cap.
      processors: those that the continuations were drawn with. A `Catalogue` takes the model's own
        EOS ids, unless it was given others.

    Example:
      >>> bigrams = jnp.log(jnp.array([[0.25, 0.75], [0.5, 0.5]]))
      >>> model = jd.from_step(lambda table, token, position, cache: (table[token], cache), bigrams)
      >>> jnp.exp(jd.score(model, [[0]], [[1, 0]]).logprobs).round(2)
      Array([[0.75, 0.5 ]], dtype=float32)
    """
    tokens = as_padded("continuations", continuations)
    if tokens.ndim not in (2, 3) or not tokens.size:
        raise ValueError(
            "continuations must be a list of token lists, or an array [batch, length] or "
            f"[batch, samples, length], with at least one token. Got shape {tokens.shape}."
        )
    copies = tokens.shape[1] if tokens.ndim == 3 else None
    prefill = as_prefill(prompts, inputs, room=tokens.shape[-1], copies=copies)
    if len(tokens) != len(prefill.prompts):
        raise ValueError(
            f"continuations has {len(tokens)} rows for {len(prefill.prompts)} prompts. "
            "For several samples of each prompt, pass [batch, samples, length]."
        )
    targets = Targets.of(tokens, params, kept, kept_bitmask, vocab_size, implementation)
    can_extend = callable(getattr(model, "extend", None))
    processors = with_eos(changing(in_order(processors)), as_eos(own_eos(model, None)))
    return _score(as_runner(model), prefill, targets, processors, can_extend)


@program("can_extend")
def _score(
    runner: Runner,
    prefill: Prefill,
    targets: Targets,
    processors: tuple[Any, ...],
    can_extend: bool,
) -> Scored:
    prefill, shape = prefill.aligned(), targets.tokens.shape
    tokens = targets.tokens.reshape(-1, shape[-1])
    text = pad_on_the_right(tokens)
    # The padding was moved behind the tokens, so each one's output goes back to its own place.
    places = jnp.maximum((tokens >= 0).cumsum(1, dtype=jnp.int32) - 1, 0)

    def outputs_after(prefill: Prefill) -> Float[Array, "tokens width"]:
        if isinstance(runner, Decoder):
            outputs = runner.teacher_forced(prefill, text)
        else:
            outputs = _logits_through_cache(runner, prefill, text, can_extend)
        outputs = jnp.take_along_axis(outputs, places[..., None], axis=1, mode="clip")
        return outputs.reshape(tokens.size, -1)

    outputs = [outputs_after(each) for each in requests_under(prefill, processors)]
    if processors:
        head = _with_processors(runner, prefill, text, processors, targets.vocab_size)
        where = jnp.stack([jnp.indices(tokens.shape, jnp.int32)[0], places], axis=2).reshape(-1, 2)
        results = score_in_chunks(head, (outputs, where), targets.flat())[:2]
    else:
        results = _from_outputs(runner, outputs[0], targets.flat())
    is_empty = jnp.repeat((prefill.prompts < 0).all(1), tokens.size // len(prefill.prompts))
    is_invalid = is_empty & (tokens.ravel() != -1)
    return Scored(*(jnp.where(is_invalid, jnp.nan, each).reshape(shape) for each in results))


def _from_outputs(
    runner: Runner, outputs: Float[Array, "rows width"], targets: Targets
) -> tuple[Float32[Array, " rows"], Float32[Array, " rows"]]:
    """The log-probabilities and the entropies, from hidden states or from logits."""
    matrix = None
    if isinstance(runner, Decoder) and runner.output_matrix:
        matrix = runner.output_matrix(reveal_constants(runner.weights))
    if matrix is None:
        return score_in_chunks(functools.partial(_logits, runner), outputs, targets)[:2]
    scored = score_linear(outputs, matrix, targets)
    return scored.value, scored.entropy


def _logits(runner: Runner, outputs: Float[Array, "rows width"]) -> Float[Array, "rows vocab"]:
    return runner.logits(outputs[:, None])[:, 0] if isinstance(runner, Decoder) else outputs


def _with_processors(
    runner: Runner,
    prefill: Prefill,
    text: Int32[Array, "rows length"],
    processors: tuple[Any, ...],
    vocab_size: int | None,
) -> Callable[[Any], Float32[Array, "chunk vocab"]]:
    """Gives the processed logits of any tokens, from their outputs, their rows and their places."""
    batch, copies = len(prefill.prompts), prefill.copies or 1
    check_batch(processors, batch)
    prompts = jnp.repeat(runner.decoder_prompts(prefill), copies, axis=0)
    whole = history_init(prompts, text.shape[1]).append(text)

    def head(chunk: Any) -> Float32[Array, "chunk vocab"]:
        outputs, (rows, places) = chunk[0], chunk[1].T

        def for_each_token(setting: Array) -> Array:
            return setting[rows // copies] if jnp.shape(setting)[:1] == (batch,) else setting

        tokens, starts = whole.tokens[rows], whole.prompt_lengths[rows]
        is_earlier = jnp.indices(tokens.shape, jnp.int32)[1] < (starts + places)[:, None]
        history = History(jnp.where(is_earlier, tokens, -1), starts + places, starts)
        both = interleave([_logits(runner, each) for each in outputs])
        logits, own = separate(both, map_unshared(for_each_token, processors))
        return process(logits, own, history, vocab_size=vocab_size)

    return head


def _logits_through_cache(
    runner: Runner, prefill: Prefill, tokens: Int32[Array, "rows length"], can_extend: bool
) -> Float[Array, "rows length vocab"]:
    """The logits before each token, from a model that brings its own cache."""
    first, _, cache = runner.prefill(prefill)
    if tokens.shape[1] == 1:
        return first[:, None]

    def read(cache: Any, column: Int32[Array, " rows"]) -> tuple[Any, Array]:
        result = runner.decode(column, cache)
        return result.cache, result.logits

    if can_extend:
        later = runner.extend(tokens[:, :-1], cache).logits
    else:
        later = lax.scan(read, cache, tokens[:, :-1].T)[1].swapaxes(0, 1)
    return jnp.concatenate([first[:, None], later], axis=1)
