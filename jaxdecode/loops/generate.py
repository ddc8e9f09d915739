"""Sampling a whole generation, at once or a step at a time."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, PRNGKeyArray

from jaxdecode.arguments import check_scores, jitted
from jaxdecode.loops import generation
from jaxdecode.loops.generation import Generation
from jaxdecode.loops.model import Cache, Model, check_model, decode, prefill
from jaxdecode.loops.prompts import Prompts, as_prompts, pad_on_the_right
from jaxdecode.loops.request import Request
from jaxdecode.pytrees import pytree
from jaxdecode.reductions import Implementation, vary_like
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

    @property
    def done(self) -> Bool[Array, " batch"]:
        """Whether each row has stopped."""
        return self.output.done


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
    filtered_logprobs: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> Generation:
    """Samples a continuation of each prompt, in one jitted loop that ends once all rows have.

    Args:
      key: one key, or one per prompt. With its own key, a row's noise ignores the other rows.
      model: see `Model`.
      prompts: a list of token lists, or an array `[batch, length]` padded with -1 on either side.
      params: the temperature and filters, shared or per row.
      max_new_tokens: the width of the result. Static.
      eos: an id or a list of ids that end every row, or `[batch, n]` padded with -1.
      budget: a lower limit than `max_new_tokens`, shared or per row, that does not recompile.
      filtered_logprobs: reports log-probabilities after the temperature and filters, and not the
        model's raw ones. Static.
      vocab_size: the model's logits from this column on are padding. Static.
      implementation: forces a back end. Static.

    Example:
      >>> def count(weights, token, position, cache):
      ...     return 100 * jax.nn.one_hot(token + 1, 10), cache
      >>> model = jd.from_step(count)
      >>> jd.generate(jax.random.key(0), model, [[0], [1, 2, 3]], max_new_tokens=4, eos=5).tokens
      Array([[ 1,  2,  3,  4],
             [ 4,  5, -1, -1]], dtype=int32)
    """
    check_model(model)
    options = max_new_tokens, filtered_logprobs, vocab_size, implementation
    request = Request.of(key, params, eos, budget, *options)
    return _generate(model, as_prompts(prompts), request)


def generate_init(
    key: PRNGKeyArray,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    eos: Any = None,
    budget: Any = None,
    filtered_logprobs: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> tuple[GenerateState, GenerateInfo]:
    """Starts what `generate` would run: reads the prompts and draws each row's first token.

    Example:
      >>> model = jd.from_step(lambda _, token, place, cache: (100 * jnp.eye(3)[place], cache))
      >>> state, info = jd.generate_init(jax.random.key(0), model, [[0]], max_new_tokens=3)
      >>> while not info.done.all():
      ...     state, info = jd.generate_step(model, state)
      ...     print(info.tokens)
      [1]
      [2]
    """
    check_model(model)
    options = max_new_tokens, filtered_logprobs, vocab_size, implementation
    request = Request.of(key, params, eos, budget, *options)
    return start(model, as_prompts(prompts), request, max_new_tokens)


@jitted()
def generate_step(model: Model, state: GenerateState) -> tuple[GenerateState, GenerateInfo]:
    """Runs the model once and draws each running row's next token.

    Wrap it as `jax.jit(jd.generate_step, donate_argnames="state")` to update the cache in place.
    """
    logits, cache = decode(model, generation.newest(state.output), state.cache)
    return _draw(state.output, logits, cache, state._request)


@jitted("room")
def start(
    model: Model, prompts: Int32[Array, "batch length"], request: Request, room: int
) -> tuple[GenerateState, GenerateInfo]:
    """Reads the prompts into a cache with room for so many new tokens, and draws the first."""
    logits, cache = prefill(model, pad_on_the_right(prompts), room)
    request = request.per_row(len(prompts), check_scores("logits", logits, request.vocab_size))
    output = generation.start(prompts, request.budget, request.max_new_tokens)
    return _draw(output, logits, cache, request)


@jitted()
def _generate(model: Model, prompts: Int32[Array, "batch length"], request: Request) -> Generation:
    state, _ = start(model, prompts, request, request.max_new_tokens)
    return lax.while_loop(
        lambda state: ~state.done.all(),
        lambda state: generate_step(model, state)[0],
        vary_like(state, state),
    ).output


def _draw(
    output: Generation, logits: Float[Array, "batch vocab"], cache: Cache, request: Request
) -> tuple[GenerateState, GenerateInfo]:
    drawn = sample_with_logprobs(
        request.keys_at(output.lengths),
        logits,
        request.params,
        vocab_size=request.vocab_size,
        implementation=request.implementation,
    )
    tokens = jnp.where(output.done, -1, drawn.token)
    logprobs = drawn.logprob if request.filtered_logprobs else drawn.raw_logprob
    logprobs = jnp.where(output.done, 0.0, logprobs)
    output = generation.append(
        output, tokens[:, None], logprobs[:, None], request.eos, request.budget, tokens < 0
    )
    return GenerateState(output, cache, request), GenerateInfo(tokens, logprobs, output.done)
