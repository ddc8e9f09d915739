"""The state of a speculative generation, and one step of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray

from jaxdecode.loops import generation
from jaxdecode.loops.drafters import Draft, Drafter, DraftRequest
from jaxdecode.loops.generate import GenerateState, generate_step
from jaxdecode.loops.generation import Generation
from jaxdecode.loops.model import SpeculativeModel, extend
from jaxdecode.pytrees import pytree, static
from jaxdecode.reductions import vary_like
from jaxdecode.sampling.ranking import logprobs
from jaxdecode.speculative.chain import Method, verify_chain
from jaxdecode.speculative.policies import AcceptanceRate, Policy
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
class Options:
    """How many tokens to draft, and how to judge them."""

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
    _options: Options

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


def _verify(
    keys: PRNGKeyArray,
    model: SpeculativeModel,
    state: GenerateState,
    draft: Draft,
    options: Options,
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
    """A loop of one turn or none, since XLA may copy the cache in and out of a `cond`."""
    turns = condition.astype(jnp.int32)
    return lax.fori_loop(jnp.int32(0), turns, lambda _, old: update(old), vary_like(state, state))
