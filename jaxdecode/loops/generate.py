"""Sampling a whole generation, at once or a step at a time."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_scores
from jaxdecode._core.keys import check_keys_differ
from jaxdecode._core.mesh import program
from jaxdecode._core.prompts import Prompts
from jaxdecode._core.pytrees import pytree
from jaxdecode._core.stopping import is_eos
from jaxdecode.contract.door import as_runner, own_eos
from jaxdecode.contract.guidance import guided, separate
from jaxdecode.contract.protocols import Cache, Model
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.loops import output as outputs
from jaxdecode.loops.details import Details
from jaxdecode.loops.output import Generation
from jaxdecode.loops.repeat import until_done
from jaxdecode.loops.request import Request, aligned
from jaxdecode.processors.history import History, history_init
from jaxdecode.processors.pipeline import Pipeline, as_bitmask, run_pipeline, stop_tokens
from jaxdecode.processors.processor import Processors, reads_counts
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.draw import sample_with_logprobs
from jaxdecode.sampling.params import SamplingParams


@pytree
class GenerateState:
    """A generation under way.

    Attributes:
      output: what has been generated so far.
      cache: the model's cache, which lacks each row's newest token.
    """

    output: Generation
    cache: Cache
    _request: Request
    _history: History | None

    @property
    def done(self) -> Bool[Array, " batch"]:
        """Whether each row has stopped."""
        return self.output.done

    def _stop(self, rows: Bool[Array, " batch"]) -> "GenerateState":
        return dataclasses.replace(self, output=outputs.stop(self.output, rows))


@pytree
class GenerateInfo:
    """What one step added. A speculative step has a further axis, of tokens and their values.

    Attributes:
      tokens: each row's new token, or -1 if it had stopped.
      logprobs: its log-probability, or 0.
      done: whether the row has now stopped.
    """

    tokens: Int32[Array, "batch *new"]
    logprobs: Float32[Array, "batch *new"]
    done: Bool[Array, " batch"]


def generate(
    key: PRNGKeyArray,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    eos: Any = None,
    budget: Any = None,
    processors: Processors = (),
    filtered_logprobs: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    inputs: Any = None,
    num_samples: int | None = None,
    top_n: int = 0,
    max_kept: int | None = None,
    kept_bitmask: bool = False,
) -> Generation:
    """Samples a continuation of each prompt, in one jitted loop that ends once all rows have.

    Args:
      key: one key, or one per prompt. With its own key, a row's noise ignores the other rows.
      model: see `Model`.
      prompts: a list of token lists, or an array `[batch, length]` padded with -1 on either side.
      params: the temperature and filters, shared or per row.
      max_new_tokens: the width of the result. Static.
      eos: an id or a list of ids that end every row, or `[batch, n]` padded with -1. By default a
        model from `load_model` stops at its own. `[]` runs on.
      budget: a lower limit than `max_new_tokens`, shared or per row, that does not recompile.
      processors: logit processors, shared or per row. See `process`.
      filtered_logprobs: reports log-probabilities after the processors, the temperature and the
        filters, and not the model's raw ones. Static.
      vocab_size: the model's logits from this column on are padding. Static.
      implementation: forces a back end. Static.
      inputs: what the model reads besides tokens, such as audio or image features: a pytree of
        arrays with a row for each prompt.
      num_samples: draws so many continuations of each prompt, which is read and cached only once.
        The result's arrays are then `[batch, num_samples, ...]`. Static.
      top_n: also reports so many of the most likely tokens at each place. Static.
      max_kept: also lists the tokens that each was drawn from, up to so many, for `score`. Static.
      kept_bitmask: also packs all of those tokens, at a bit for each of the vocabulary. Static.

    Example:
      >>> def count(weights, token, position, cache):
      ...     return 100 * jax.nn.one_hot(token + 1, 10), cache
      >>> model = jd.from_step(count)
      >>> jd.generate(jax.random.key(0), model, [[0], [1, 2, 3]], max_new_tokens=4, eos=5).tokens
      Array([[ 1,  2,  3,  4],
             [ 4,  5, -1, -1]], dtype=int32)
    """
    request = Request.of(
        key,
        params,
        eos=own_eos(model, eos),
        budget=budget,
        processors=processors,
        max_new_tokens=max_new_tokens,
        filtered_logprobs=filtered_logprobs,
        vocab_size=vocab_size,
        implementation=implementation,
        details=Details.of(top_n, max_kept, kept_bitmask),
    )
    return _generate(as_runner(model), request.prefill(prompts, inputs, num_samples), request)


def generate_init(
    key: PRNGKeyArray,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    eos: Any = None,
    budget: Any = None,
    processors: Processors = (),
    filtered_logprobs: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    bitmask: ArrayLike | None = None,
    inputs: Any = None,
) -> tuple[GenerateState, GenerateInfo]:
    """Starts what `generate` would run: reads the prompts and draws each row's first token.

    `bitmask` limits that token, as in `process`.

    Example:
      >>> model = jd.from_step(lambda _, token, place, cache: (100 * jnp.eye(3)[place], cache))
      >>> state, info = jd.generate_init(jax.random.key(0), model, [[0]], max_new_tokens=3)
      >>> while not info.done.all():
      ...     state, info = jd.generate_step(model, state)
      ...     print(info.tokens)
      [1]
      [2]
    """
    request = Request.of(
        key,
        params,
        eos=own_eos(model, eos),
        budget=budget,
        processors=processors,
        max_new_tokens=max_new_tokens,
        filtered_logprobs=filtered_logprobs,
        vocab_size=vocab_size,
        implementation=implementation,
    )
    return start(as_runner(model), request.prefill(prompts, inputs), request, as_bitmask(bitmask))


def generate_step(
    model: Model, state: GenerateState, *, bitmask: ArrayLike | None = None
) -> tuple[GenerateState, GenerateInfo]:
    """Runs the model once and draws each running row's next token, within `bitmask` if given.

    Wrap it as `jax.jit(jd.generate_step, donate_argnames="state")` to update the cache in place.
    To show tokens as they come, `stream` is faster.
    """
    return step(as_runner(model), state, as_bitmask(bitmask))


@program()
def start(
    runner: Runner, prefill: Prefill, request: Request, bitmask: Any = None
) -> tuple[GenerateState, GenerateInfo]:
    """`generate_init`, on checked arguments."""
    return start_with_hidden(runner, prefill, request, bitmask)[:2]


def start_with_hidden(
    runner: Runner, prefill: Prefill, request: Request, bitmask: Any
) -> tuple[GenerateState, GenerateInfo, Float[Array, "batch *length width"] | None]:
    """`start`, and the hidden states of its pass, for a drafter."""
    prefill, history, copies = aligned(prefill), None, prefill.copies or 1
    logits, hidden, cache = guided(runner, request.processors).prefill(prefill)
    check_keys_differ(request.key, logits, axis_name=None)
    if prefill.copies is not None:
        request = request.for_samples(len(prefill.prompts), copies)
    own = separate(logits, request.processors)[0]
    request = request.per_row(len(logits), check_scores("logits", own, request.vocab_size))
    if request.processors:
        # Only a draw of one token at a time can use the counts.
        counts = reads_counts(request.processors) and prefill.room == request.max_new_tokens
        seen = jnp.repeat(runner.decoder_prompts(prefill), copies, axis=0)
        history = history_init(
            seen, request.max_new_tokens, vocab_size=own.shape[1] if counts else None
        )
    prompts = jnp.repeat(prefill.prompts, copies, axis=0)
    assert request.vocab_size is not None
    details = request.details.blank((len(prompts), request.max_new_tokens), request.vocab_size)
    output = outputs.start(prompts, request.budget, request.max_new_tokens, details)
    return *_draw(GenerateState(output, cache, request, history), logits, bitmask), hidden


@program()
def step(
    runner: Runner, state: GenerateState, bitmask: Any = None
) -> tuple[GenerateState, GenerateInfo]:
    """`generate_step`, on checked arguments."""
    return step_with_hidden(runner, state, bitmask)[:2]


def step_with_hidden(
    runner: Runner, state: GenerateState, bitmask: Any
) -> tuple[GenerateState, GenerateInfo, Float[Array, "batch width"] | None]:
    """`step`, and the hidden states of its pass, for a drafter."""
    runner, newest = guided(runner, state._request.processors), outputs.newest(state.output)
    logits, hidden, cache = runner.decode(newest, state.cache, done=state.done)
    return *_draw(dataclasses.replace(state, cache=cache), logits, bitmask), hidden


@program()
def _generate(runner: Runner, prefill: Prefill, request: Request) -> Generation:
    state, _ = start(runner, prefill, request)
    output = until_done(lambda state: step(runner, state)[0], state).output
    return outputs.by_sample(output, prefill.copies)


def _draw(
    state: GenerateState, logits: Float[Array, "batch vocab"], bitmask: Any
) -> tuple[GenerateState, GenerateInfo]:
    output, request, history = state.output, state._request, state._history
    logits, processors = separate(logits, request.processors)
    drawn = sample_with_logprobs(
        request.keys_at(output.lengths),
        logits,
        request.params,
        processors=processors,
        history=history,
        bitmask=bitmask,
        **request.vocab_options._asdict(),
    )
    tokens = jnp.where(output.done, -1, drawn.token)
    logprobs = drawn.logprob if request.filtered_logprobs else drawn.raw_logprob
    logprobs = jnp.where(output.done, 0.0, logprobs)
    stop_ids = stop_tokens(processors, history)
    stops = jnp.zeros_like(output.done) if stop_ids is None else is_eos(tokens, stop_ids)
    processed = logits
    if (
        any(request.details)
        and not (pipeline := Pipeline.of(processors, history, bitmask)).is_empty
    ):
        processed = run_pipeline(logits, pipeline, request.vocab_size, axis_name=None)
    output = outputs.append(
        output,
        tokens[:, None],
        logprobs[:, None],
        request.details_of(logits[:, None], processed[:, None]),
        eos=request.eos,
        budget=request.budget,
        ends=tokens < 0,
        stops=stops,
    )
    state = GenerateState(output, state.cache, request, history and history.append(tokens))
    return state, GenerateInfo(tokens, logprobs, output.done)
