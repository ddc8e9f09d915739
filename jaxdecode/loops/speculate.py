"""A whole speculative generation, at once or a step at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray

from jaxdecode.arguments import check_count, jitted
from jaxdecode.loops import generation
from jaxdecode.loops.drafters import Draft, Drafter, DraftRequest, ModelDrafter
from jaxdecode.loops.generate import GenerateInfo, GenerateState, generate_step, start
from jaxdecode.loops.generation import Generation
from jaxdecode.loops.model import SpeculativeModel, check_model, extend
from jaxdecode.loops.prompts import Prompts, as_prompts, pad_on_the_right
from jaxdecode.loops.request import Request
from jaxdecode.pytrees import pytree, static
from jaxdecode.reductions import Implementation, vary_like
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.sampling.ranking import logprobs
from jaxdecode.speculative.chain import Method, as_threshold, verify_chain
from jaxdecode.speculative.policies import AcceptanceRate, FixedPolicy, Policy
from jaxdecode.speculative.verdict import count_leading

Tree = TypeVar("Tree")


@pytree
class Speculation(Generation):
    """A `Generation`, and how its drafts fared.

    Attributes:
      drafted: how often each row was offered a first draft, a second, and so on.
      accepted: how often it was accepted.
    """

    drafted: Int32[Array, "batch max_drafts"]
    accepted: Int32[Array, "batch max_drafts"]

    @property
    def acceptance_rate(self) -> Float32[Array, ""]:
        """The share of all drafts that were accepted. The target's own tokens do not count."""
        drafted, accepted = (part.sum(dtype=jnp.float32) for part in (self.drafted, self.accepted))
        return accepted / jnp.maximum(drafted, 1)


@pytree
class _Options:
    policy: Policy
    threshold: Float32[Array, "..."] | None
    method: Method = static()


@pytree
class SpeculativeState:
    """A speculative generation under way."""

    _target: GenerateState
    _drafter: Any
    _drafted: Int32[Array, "batch max_drafts"]
    _accepted: Int32[Array, "batch max_drafts"]
    _rate: AcceptanceRate
    _options: _Options

    @property
    def output(self) -> Speculation:
        """What has been generated so far."""
        return Speculation(
            **vars(self._target.output), drafted=self._drafted, accepted=self._accepted
        )

    @property
    def done(self) -> Bool[Array, " batch"]:
        """Whether each row has stopped."""
        return self._target.done


def speculative_generate(
    key: PRNGKeyArray,
    model: SpeculativeModel,
    drafter: Drafter,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    drafts: int | Policy = 4,
    method: Method = "block",
    threshold: Any = None,
    eos: Any = None,
    budget: Any = None,
    filtered_logprobs: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> Speculation:
    """As `generate`, with the same distribution, but several tokens from each pass of the model.

    Args:
      key: one key, or one per prompt.
      model: the target. See `SpeculativeModel`.
      drafter: a `ModelDrafter`, a `PromptLookup`, or your own `Drafter`.
      prompts: as in `generate`, and so are all the arguments that are not listed here.
      drafts: how many tokens to draft at each step, which is static, or a policy such as
        `TablePolicy` or `ThroughputPolicy`. A step with no drafts is a plain decoding step.
      method: see `verify_chain`. Static.
      threshold: see `verify_chain`.

    Example:
      >>> def count(weights, token, position, cache):
      ...     return 100 * jax.nn.one_hot((token + 1) % 3, 3), cache
      >>> key, model = jax.random.key(0), jd.from_step(count)
      >>> drafter = jd.PromptLookup()
      >>> output = jd.speculative_generate(key, model, drafter, [[0, 1, 2]], max_new_tokens=6)
      >>> print(output.tokens, output.target_calls)
      [[0 1 2 0 1 2]] [1]
    """
    options = max_new_tokens, filtered_logprobs, vocab_size, implementation
    request = Request.of(key, params, eos, budget, *options)
    checked = _check(model, drafter, drafts, method, threshold)
    return _generate(model, drafter, as_prompts(prompts), request, checked)


def speculative_init(
    key: PRNGKeyArray,
    model: SpeculativeModel,
    drafter: Drafter,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    drafts: int | Policy = 4,
    method: Method = "block",
    threshold: Any = None,
    eos: Any = None,
    budget: Any = None,
    filtered_logprobs: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> tuple[SpeculativeState, GenerateInfo]:
    """Starts what `speculative_generate` would run, up to each row's first token.

    The info is as from `speculative_step`, with one column.
    """
    options = max_new_tokens, filtered_logprobs, vocab_size, implementation
    request = Request.of(key, params, eos, budget, *options)
    checked = _check(model, drafter, drafts, method, threshold)
    return _init(model, drafter, as_prompts(prompts), request, checked)


@jitted()
def speculative_step(
    model: SpeculativeModel, drafter: Drafter, state: SpeculativeState
) -> tuple[SpeculativeState, GenerateInfo]:
    """Asks the policy, drafts, and runs the model once.

    The info's `tokens` and `logprobs` are `[batch, max_drafts + 1]`, padded with -1 and 0.
    """
    running = (~state.done).sum(dtype=jnp.int32)
    after = advance(model, drafter, state, state._options.policy(running, state._rate.value))
    width = state._drafted.shape[1] + 1
    return after, _news(after.output, state._target.output.lengths, width)


def advance(
    model: SpeculativeModel,
    drafter: Drafter,
    state: SpeculativeState,
    length: Int32[Array, ""],
    always_verify: bool = False,
) -> SpeculativeState:
    """One step with at most `length` drafts. `always_verify` verifies even if none were found."""
    output, request = state._target.output, state._target._request
    places = jnp.indices(state._drafted.shape, jnp.int32)[1]
    # The target adds a token of its own, so a draft of the last token would be wasted.
    counts = jnp.clip(jnp.minimum(length, request.budget - output.lengths - 1), 0, places.shape[1])
    counts = jnp.where(output.done, 0, counts)
    assert request.vocab_size is not None
    keys = jax.vmap(jax.random.split, out_axes=1)(request.keys_at(output.lengths))
    asked = keys[0], output.tokens, output.lengths, counts, request.params
    static = places.shape[1], request.vocab_size, request.implementation
    draft, drafter_state = drafter.propose(state._drafter, DraftRequest(*asked, *static))
    if draft.tokens.shape != places.shape:
        raise ValueError(
            f"The drafter must give tokens of shape {places.shape}, got {draft.tokens.shape}."
        )
    draft = Draft(jnp.where(places < counts[:, None], draft.tokens, -1), draft.logits)

    def verify(carry: tuple[GenerateState, Array]) -> tuple[GenerateState, Array]:
        return _verify(keys[1], model, carry[0], draft, state._options)

    drafted = count_leading(draft.tokens >= 0)
    has_drafts = (length > 0) if always_verify else drafted.any()
    target, accepted = _when(has_drafts, verify, (state._target, jnp.zeros_like(drafted)))
    return SpeculativeState(
        _when(~has_drafts, lambda target: generate_step(model, target)[0], target),
        drafter_state,
        state._drafted + (places < drafted[:, None]).astype(jnp.int32),
        state._accepted + (places < accepted[:, None]).astype(jnp.int32),
        state._rate.after(drafted, accepted),
        state._options,
    )


def _check(
    model: SpeculativeModel, drafter: Drafter, drafts: int | Policy, method: Method, threshold: Any
) -> _Options:
    check_model(model, "extend", "drop")
    if not all(hasattr(drafter, name) for name in ("init", "propose")):
        raise TypeError(
            "drafter must be jd.ModelDrafter(model), jd.PromptLookup() or another jd.Drafter, "
            f"got {type(drafter).__name__}."
        )
    if isinstance(drafter, ModelDrafter):
        check_model(drafter.model, "drop", name="The draft model")
        digests = {getattr(each, "_vocabulary", None) for each in (model, drafter.model)}
        if len(digests - {None}) > 1:
            raise ValueError(
                "The draft model and the target have different tokenizers. "
                "Draft with a model of the same family, or with prompt lookup."
            )
    policy = drafts if callable(drafts) else FixedPolicy(check_count("drafts", drafts, 0))
    return _Options(policy, as_threshold(method, threshold), method)


@jitted()
def _init(
    model: SpeculativeModel,
    drafter: Drafter,
    prompts: Int32[Array, "batch length"],
    request: Request,
    options: _Options,
) -> tuple[SpeculativeState, GenerateInfo]:
    width = max(options.policy.max_length, 1)
    # A row that has ended is still fed its last token, and drafts after it.
    room = request.max_new_tokens + width + 1
    target, _ = start(model, prompts, request, room)
    zeros = jnp.zeros((len(prompts), width), jnp.int32)
    drafter_state = drafter.init(pad_on_the_right(prompts), room)
    state = SpeculativeState(target, drafter_state, zeros, zeros, AcceptanceRate.initial(), options)
    return state, _news(target.output, zeros[:, 0], 1)


@jitted()
def _generate(
    model: SpeculativeModel,
    drafter: Drafter,
    prompts: Int32[Array, "batch length"],
    request: Request,
    options: _Options,
) -> Speculation:
    state, _ = _init(model, drafter, prompts, request, options)
    return lax.while_loop(
        lambda state: ~state.done.all(),
        lambda state: speculative_step(model, drafter, state)[0],
        vary_like(state, state),
    ).output


def _verify(
    keys: PRNGKeyArray,
    model: SpeculativeModel,
    state: GenerateState,
    draft: Draft,
    options: _Options,
) -> tuple[GenerateState, Int32[Array, " batch"]]:
    """Runs the model over the newest token and the drafts, and keeps what is accepted."""
    output, request = state.output, state._request
    fed = jnp.concatenate([generation.newest(output)[:, None], draft.tokens], axis=1)
    logits, cache = extend(model, fed, state.cache)
    common: dict[str, Any] = {
        "vocab_size": request.vocab_size,
        "implementation": request.implementation,
    }
    verdict = verify_chain(
        keys,
        draft.tokens,
        draft.logits,
        logits,
        request.params,
        method=options.method,
        threshold=options.threshold,
        eos=request.eos,
        budget=jnp.where(output.done, 0, request.budget - output.lengths),
        **common,
    )
    params = request.params if request.filtered_logprobs else None
    scored = logprobs(logits, verdict.tokens, params, **common).value
    output = generation.append(
        output, verdict.tokens, scored, request.eos, request.budget, verdict.done
    )
    cache = model.drop(cache, fed.shape[1] - verdict.length)
    return dataclasses.replace(state, output=output, cache=cache), verdict.num_accepted


def _when(condition: Bool[Array, ""], update: Callable[[Tree], Tree], state: Tree) -> Tree:
    """A loop of one turn or none, since XLA would copy the cache in and out of a `cond`."""
    turns = condition.astype(jnp.int32)
    return lax.fori_loop(jnp.int32(0), turns, lambda _, old: update(old), vary_like(state, state))


def _news(output: Generation, old_lengths: Int32[Array, " batch"], width: int) -> GenerateInfo:
    places = old_lengths[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
    tokens, values = (
        jnp.take_along_axis(part, places, axis=1, mode="fill", fill_value=fill)
        for part, fill in ((output.tokens, -1), (output.logprobs, 0))
    )
    return GenerateInfo(tokens, values, output.done)
