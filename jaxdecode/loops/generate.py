"""The loops that run a method to its end, and their forms for a loop of the caller's own."""

from typing import Any, TypeAlias, Unpack

import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxdecode._core.arguments import as_int32, check_count
from jaxdecode._core.keys import any_key, as_keys
from jaxdecode._core.mesh import program
from jaxdecode._core.prompts import Prompts, as_prompts
from jaxdecode._core.pytrees import reveal_constants
from jaxdecode.beam.finalize import Beams
from jaxdecode.beam.params import BeamParams
from jaxdecode.beam.state import BeamInfo
from jaxdecode.contract.door import as_runner
from jaxdecode.contract.protocols import Model, SpeculativeModel, TreeModel
from jaxdecode.contract.runner import Prefill
from jaxdecode.drafters.interface import Drafter
from jaxdecode.loops.beam_sampling import BeamSampling
from jaxdecode.loops.beams import BeamSearch, BeamSearchState
from jaxdecode.loops.costs import time_steps
from jaxdecode.loops.drafting import Proposal, as_argument, as_target
from jaxdecode.loops.method import Method, take_steps, unshared
from jaxdecode.loops.options import LoopRequest, Options
from jaxdecode.loops.output import Generation
from jaxdecode.loops.sampling import GenerateInfo, GenerateState, Sampling
from jaxdecode.loops.speculation import Speculation, Speculative, SpeculativeState
from jaxdecode.processors.pipeline import as_bitmask
from jaxdecode.sampling.params import SamplingParams, params_or_default
from jaxdecode.speculative.policies import ThroughputPolicy, is_auto

Target: TypeAlias = SpeculativeModel | TreeModel


def choose_method(model: Any, drafter: Drafter | None = None, has_beams: bool = False) -> Method:
    """The one place where a driver's arguments become a method."""
    if drafter is not None:
        return _speculative(model, drafter)
    return (BeamSearch if has_beams else Sampling)(as_runner(model))


def drafting_half(drafter: Drafter) -> Method:
    """Speculation with no target, which is enough to `propose`."""
    return Speculative(None, as_argument(drafter))  # type: ignore[arg-type]


def generate(
    key: PRNGKeyArray,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    **options: Unpack[Options],
) -> Generation:
    """Samples a continuation of each prompt, in one jitted loop that ends once all rows have.

    Args:
      key: one key, or one per prompt. With its own key, a row's noise ignores the other rows.
      model: see `Model`.
      prompts: a list of token lists, or an array `[batch, length]` padded with -1 on either side.
      params: the temperature and filters, shared or per row.
      max_new_tokens: the width of the result. Static.
      **options: `eos=`, `processors=`, `num_samples=` and the rest. See `Options`.

    Example:
      >>> def count(weights, token, position, cache):
      ...     return 100 * jax.nn.one_hot(token + 1, 10), cache
      >>> model = jd.from_step(count)
      >>> jd.generate(jax.random.key(0), model, [[0], [1, 2, 3]], max_new_tokens=4, eos=5).tokens
      Array([[ 1,  2,  3,  4],
             [ 4,  5, -1, -1]], dtype=int32)
    """
    request = LoopRequest.of(key, model, params, max_new_tokens, options)
    return _whole(choose_method(model), request, prompts)


def beam_search(
    model: Model,
    prompts: Prompts,
    params: BeamParams | None = None,
    *,
    num_beams: int,
    max_new_tokens: int,
    **options: Unpack[Options],
) -> Beams:
    """Searches for each prompt's best continuations, in one jitted loop.

    The model reads each prompt once, however many beams there are.

    Args:
      model: as in `generate`, and so are all the arguments that are not listed here.
      params: EOS ids, the length penalty and the rest, shared or per request.
      num_beams: the width. Static.

    Example:
      >>> bigrams = jnp.log(jnp.array([[0.0, 0.6, 0.4], [0.5, 0.25, 0.25], [1.0, 0.0, 0.0]]))
      >>> model = jd.from_step(lambda table, token, position, cache: (table[token], cache), bigrams)
      >>> jd.beam_search(model, [[0]], jd.BeamParams(eos=0), num_beams=2, max_new_tokens=2).tokens
      Array([[[2, 0],
              [1, 0]]], dtype=int32)
    """
    beams = check_count("num_beams", num_beams, 1)
    request = LoopRequest.of(None, model, params, max_new_tokens, options, num_beams=beams)
    return _whole(choose_method(model, has_beams=True), request, prompts)


def sample_beams(
    key: PRNGKeyArray,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    num_beams: int,
    max_new_tokens: int,
    **options: Unpack[Options],
) -> Beams:
    """Draws each prompt's `num_beams` sequences without replacement (Kool et al., 2019).

    They are in the order drawn, so the first has the distribution of `generate`. `logprobs` are
    those after the processors and `params`, and a score is their sum. If fewer sequences are
    possible, the last places are empty.

    Args:
      key: as in `generate`, and so are all the arguments that are not listed here.
      num_beams: how many sequences. Static.

    Example:
      >>> model = jd.from_step(lambda _, token, position, cache: (jnp.zeros(2), cache))
      >>> beams = jd.sample_beams(jax.random.key(0), model, [[0]], num_beams=4, max_new_tokens=2)
      >>> sorted(beams.tokens[0].tolist())
      [[0, 0], [0, 1], [1, 0], [1, 1]]
    """
    for name in options.keys() & {"pool", "num_groups", "bias"}:
        raise ValueError(f"{name} is for beam_search, and means nothing to sample_beams.")
    beams = check_count("num_beams", num_beams, 1)
    request = LoopRequest.of(None, model, None, max_new_tokens, options, num_beams=beams)
    method = BeamSampling(
        as_runner(model), as_keys(key, as_prompts(prompts).shape[:1]), params_or_default(params)
    )
    return _whole(method, request, prompts)


def speculative_generate(
    key: PRNGKeyArray,
    model: Target,
    drafter: Drafter,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    **options: Unpack[Options],
) -> Speculation:
    """As `generate`, with the same distribution, but several tokens from each pass of the model.

    Args:
      model: the target. See `SpeculativeModel`, or for a drafter of trees `TreeModel`.
      drafter: a `ModelDrafter`, `PromptLookup`, `EagleDrafter` or `MedusaDrafter`, or your own.
      **options: see `Options`. For speed, pass `drafts="auto"`.

    Example:
      >>> def count(weights, token, position, cache):
      ...     return 100 * jax.nn.one_hot((token + 1) % 3, 3), cache
      >>> key, model = jax.random.key(0), jd.from_step(count)
      >>> drafter = jd.PromptLookup()
      >>> output = jd.speculative_generate(key, model, drafter, [[0, 1, 2]], max_new_tokens=6)
      >>> print(output.tokens, output.target_calls)
      [[0 1 2 0 1 2]] [1]
    """
    request = LoopRequest.of(key, model, params, max_new_tokens, options, drafter)
    return _whole(_speculative(model, drafter), request, prompts)


def generate_init(
    key: PRNGKeyArray,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    bitmask: ArrayLike | None = None,
    **options: Unpack[Options],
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
    request = LoopRequest.of(key, model, params, max_new_tokens, options)
    return _init(choose_method(model), request, prompts, bitmask)


def generate_step(
    model: Model, state: GenerateState, *, bitmask: ArrayLike | None = None
) -> tuple[GenerateState, GenerateInfo]:
    """Runs the model once and draws each running row's next token, within `bitmask` if given.

    Wrap it as `jax.jit(jd.generate_step, donate_argnames="state")` to update the cache in place.
    To show tokens as they come, `stream` is faster.
    """
    return choose_method(model).step(_checked(state, GenerateState), as_bitmask(bitmask))


def beam_search_init(
    model: Model,
    prompts: Prompts,
    params: BeamParams | None = None,
    *,
    num_beams: int,
    max_new_tokens: int,
    bitmask: ArrayLike | None = None,
    **options: Unpack[Options],
) -> tuple[BeamSearchState, BeamInfo]:
    """Starts what `beam_search` would run, up to the first tokens, which `bitmask` limits."""
    beams = check_count("num_beams", num_beams, 1)
    request = LoopRequest.of(None, model, params, max_new_tokens, options, num_beams=beams)
    return _init(choose_method(model, has_beams=True), request, prompts, bitmask)


def beam_search_step(
    model: Model, state: BeamSearchState, *, bitmask: ArrayLike | None = None
) -> tuple[BeamSearchState, BeamInfo]:
    """Runs the model once and extends the beams, within `bitmask[batch, beams, words]` if given."""
    method = choose_method(model, has_beams=True)
    return method.step(_checked(state, BeamSearchState), as_bitmask(bitmask))


def speculative_init(
    key: PRNGKeyArray,
    model: Target,
    drafter: Drafter,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    bitmask: ArrayLike | None = None,
    **options: Unpack[Options],
) -> tuple[SpeculativeState, GenerateInfo]:
    """Starts what `speculative_generate` would run, up to each row's first token.

    The info is as from `speculative_step`, with one column. `bitmask` limits that token.
    """
    request = LoopRequest.of(key, model, params, max_new_tokens, options, drafter)
    return _init(_speculative(model, drafter), request, prompts, bitmask)


def speculative_propose(drafter: Drafter, state: SpeculativeState) -> Proposal:
    """The first half of `speculative_step`, for a caller that must see the drafts to mask them."""
    return drafting_half(drafter).propose(_checked(state, SpeculativeState))


def speculative_step(
    model: Target,
    drafter: Drafter,
    state: SpeculativeState,
    *,
    proposal: Proposal | None = None,
    bitmask: ArrayLike | None = None,
) -> tuple[SpeculativeState, GenerateInfo]:
    """Chooses a length, drafts, and runs the model once.

    Args:
      state: from `speculative_init` or the step before.
      proposal: from `speculative_propose` on this state, in place of drafting again.
      bitmask: `[batch, positions, words]`: what may follow each of the proposal's tokens.

    Returns:
      The state, and an info whose `tokens` and `logprobs` are `[batch, max_drafts + 1]`, padded
      with -1 and 0.
    """
    method = _speculative(model, drafter)
    return method.step(_checked(state, SpeculativeState), as_bitmask(bitmask), proposal)


def measure_step_costs(
    model: Target,
    drafter: Drafter,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_drafts: int = 4,
    inputs: Any = None,
) -> Float[np.ndarray, " max_drafts+1"]:
    """The seconds that a step takes with 0, 1, ... drafts, for a `ThroughputPolicy`.

    It compiles and times real steps, so it cannot run under `jit`. Give it prompts of the number
    and length that you will run. `drafts="auto"` does this for itself.
    """
    policy = ThroughputPolicy(np.ones(check_count("max_drafts", max_drafts, 1) + 1))
    options = Options(drafts=policy, inputs=inputs)
    request = LoopRequest.of(any_key(), model, params, 4 * max_drafts + 5, options, drafter)
    state, _ = _init(method := _speculative(model, drafter), request, prompts, bitmask=None)
    # A tree may be less deep than `max_drafts`.
    lengths = np.minimum(np.arange(max_drafts + 1), state._controller.max_drafts).tolist()
    return np.median(time_steps(method, state, lengths), axis=0)


def _speculative(model: Any, drafter: Any) -> Method:
    drafter = as_argument(drafter)
    return Speculative(as_target(model, reveal_constants(drafter)), drafter)


def _checked(state: Any, kind: type) -> Any:
    if type(state) is not kind:
        raise TypeError(f"state must be a {kind.__name__}, got {type(state).__name__}.")
    return state


def _init(method: Method, request: LoopRequest, prompts: Prompts, bitmask: Any) -> tuple[Any, Any]:
    state, info = method.init(request, request.prefill(prompts), as_bitmask(bitmask))
    return method.with_costs(state), info


def _whole(method: Method, request: LoopRequest, prompts: Prompts) -> Any:
    if not is_auto(request.drafts):
        return _generate(method, request, request.prefill(prompts))
    # The loop is a program of its own, so that the one that is timed is the one that runs.
    state = method.with_costs(_start(method, request, request.prefill(prompts)))
    return take_steps(method, state, as_int32("steps", request.max_new_tokens)).output


@program()
def _generate(method: Method, request: LoopRequest, prefill: Prefill) -> Any:
    return method.run(method.init(request, prefill)[0]).output


@program()
def _start(method: Method, request: LoopRequest, prefill: Prefill) -> Any:
    return unshared(method.init(request, prefill)[0])
