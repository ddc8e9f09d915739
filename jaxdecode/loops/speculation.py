"""The state of a speculative generation, and one step of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, PRNGKeyArray

from jaxdecode.loops import generation
from jaxdecode.loops.drafters import Draft, Drafter, DraftRequest
from jaxdecode.loops.generate import GenerateState, generate_step
from jaxdecode.loops.generation import Generation
from jaxdecode.loops.model import Cache, SpeculativeModel, TreeModel, extend, extend_tree
from jaxdecode.pytrees import pytree, static
from jaxdecode.reductions import vary_like
from jaxdecode.sampling.ranking import logprobs
from jaxdecode.speculative.branches import judge_tree, keys_by_depth
from jaxdecode.speculative.chain import Method, verify_chain
from jaxdecode.speculative.paths import at_nodes
from jaxdecode.speculative.policies import AcceptanceRate, Policy
from jaxdecode.speculative.tree import Tree
from jaxdecode.speculative.verdict import Limits, Verdict, count_leading

State = TypeVar("State")
Target: TypeAlias = SpeculativeModel | TreeModel


@pytree
class Speculation(Generation):
    """A `Generation`, and how its drafts fared.

    Attributes:
      drafted: how often each row was offered a first draft, a second, and so on. A tree counts as
        one draft at each depth that it reaches.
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
    _tree: Tree | None
    _hidden: Float[Array, "batch width"] | None  # See `DraftRequest`.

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


class _Outcome(NamedTuple):
    """What a pass of the target leaves."""

    target: GenerateState
    accepted: Int32[Array, " batch"]
    hidden: Float[Array, "batch width"] | None


def advance(
    model: Target,
    drafter: Drafter,
    state: SpeculativeState,
    length: Int32[Array, ""],
    always_verify: bool = False,
) -> SpeculativeState:
    """One step with at most `length` drafts. `always_verify` verifies even if none were found."""
    output, request, tree = state._target.output, state._target._request, state._tree
    places = jnp.indices(state._drafted.shape, jnp.int32)[1]
    # The target adds a token of its own, so a draft of the last token would be wasted.
    counts = jnp.clip(jnp.minimum(length, request.budget - output.lengths - 1), 0, places.shape[1])
    counts = jnp.where(output.done, 0, counts)
    assert request.vocab_size is not None
    keys = jax.vmap(jax.random.split, out_axes=1)(request.keys_at(output.lengths))
    asked = keys[0], output.tokens, output.lengths, counts, request.params
    static = places.shape[1], request.vocab_size, request.implementation
    asking = DraftRequest(*asked, *static, tree, state._hidden)
    draft, drafter_state = drafter.propose(state._drafter, asking)
    depths = places + 1 if tree is None else tree.depths
    if draft.tokens.shape != depths.shape:
        raise ValueError(
            f"The drafter must give tokens of shape {depths.shape}, got {draft.tokens.shape}."
        )
    is_offered = (depths > 0) & (depths <= counts[:, None]) & (draft.tokens >= 0)
    draft = Draft(jnp.where(is_offered, draft.tokens, -1), draft.logits)

    def verify(before: _Outcome) -> _Outcome:
        if tree is None:
            return _verify_chain(keys[1], cast(Any, model), before.target, draft, state._options)
        return _verify_tree(keys[1], cast(Any, model), before.target, draft, tree, state._options)

    if tree is None:
        drafted = count_leading(is_offered)
        speculates = (length > 0) if always_verify else drafted.any()
    else:  # Even with no drafts, the pass gives the hidden states for the next.
        drafted, speculates = jnp.where(is_offered, depths, 0).max(1), length > 0
    unknown = jax.tree.map(jnp.zeros_like, state._hidden)
    after = _when(speculates, verify, _Outcome(state._target, jnp.zeros_like(drafted), unknown))
    return dataclasses.replace(
        state,
        _target=_when(~speculates, lambda target: generate_step(model, target)[0], after.target),
        _drafter=drafter_state,
        _drafted=state._drafted + (places < drafted[:, None]).astype(jnp.int32),
        _accepted=state._accepted + (places < after.accepted[:, None]).astype(jnp.int32),
        _rate=state._rate.after(drafted, after.accepted),
        _hidden=after.hidden,
    )


def _verify_chain(
    keys: PRNGKeyArray,
    model: SpeculativeModel,
    state: GenerateState,
    draft: Draft,
    options: Options,
) -> _Outcome:
    """Runs the model over the newest token and the drafts, and keeps what is accepted."""
    request = state._request
    fed = jnp.concatenate([generation.newest(state.output)[:, None], draft.tokens], axis=1)
    logits, cache = extend(model, fed, state.cache)
    verdict = verify_chain(
        keys,
        draft.tokens,
        draft.logits,
        logits,
        request.params,
        method=options.method,
        threshold=options.threshold,
        vocab_size=request.vocab_size,
        implementation=request.implementation,
        **_limits(state)._asdict(),
    )
    cache = model.drop(cache, fed.shape[1] - verdict.length)
    return _Outcome(_emit(state, verdict, logits, cache), verdict.num_accepted, None)


def _verify_tree(
    keys: PRNGKeyArray,
    model: TreeModel,
    state: GenerateState,
    draft: Draft,
    tree: Tree,
    options: Options,
) -> _Outcome:
    """Runs the model over the tree, and compacts the cache to the accepted path."""
    request = state._request
    assert request.vocab_size is not None
    fed = draft.tokens.at[:, 0].set(generation.newest(state.output))
    logits, hidden, cache = extend_tree(model, fed, tree, state.cache)
    if draft.logits is None:  # With the keys of `generate`, matching draws its very tokens.
        keys, draft_side = keys_by_depth(request.key, state.output.lengths, tree), None
    else:
        keys, draft_side = keys[:, None], (draft.logits, request.params)
    given = fed, draft_side, (logits, request.params), tree, options.threshold, _limits(state)
    verdict = judge_tree(keys, *given, request.vocab_size, request.implementation)
    along = at_nodes(logits, verdict.nodes, 0)
    after = _emit(state, verdict, along, model.keep_path(cache, verdict.nodes))
    hidden = None if hidden is None else at_nodes(hidden, verdict.node, 0)
    return _Outcome(after, verdict.num_accepted, hidden)


def _limits(state: GenerateState) -> Limits:
    output, request = state.output, state._request
    return Limits(request.eos, jnp.where(output.done, 0, request.budget - output.lengths))


def _emit(
    state: GenerateState, verdict: Verdict, logits: Float[Array, "batch new vocab"], cache: Cache
) -> GenerateState:
    """Scores a verdict's tokens under the logits before each, and adds them to the output."""
    request = state._request
    scored = logprobs(
        logits,
        verdict.tokens,
        request.params if request.filtered_logprobs else None,
        vocab_size=request.vocab_size,
        implementation=request.implementation,
    ).value
    output = generation.append(
        state.output, verdict.tokens, scored, request.eos, request.budget, verdict.done
    )
    return dataclasses.replace(state, output=output, cache=cache)


def _when(condition: Bool[Array, ""], update: Callable[[State], State], state: State) -> State:
    """A loop of one turn or none, since XLA may copy the cache in and out of a `cond`."""
    turns = condition.astype(jnp.int32)
    return lax.fori_loop(jnp.int32(0), turns, lambda _, old: update(old), vary_like(state, state))
