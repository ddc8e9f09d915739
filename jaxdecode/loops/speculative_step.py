"""The state of a speculative generation, and one step of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import jitted
from jaxdecode._core.keys import fold_places
from jaxdecode._core.pytrees import pytree
from jaxdecode.contract.guidance import guided
from jaxdecode.contract.runner import Runner
from jaxdecode.drafters.interface import Drafter, DraftRequest
from jaxdecode.loops import generate
from jaxdecode.loops import output as outputs
from jaxdecode.loops.generate import GenerateState
from jaxdecode.loops.output import Generation
from jaxdecode.loops.target_pass import Options, Outcome, over_chain, over_tree
from jaxdecode.reductions import vary_like
from jaxdecode.speculative.policies import AcceptanceRate
from jaxdecode.speculative.verdict import count_leading
from jaxdecode.trees.tree import Tree

State = TypeVar("State")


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
    @jitted()
    def acceptance_rate(self) -> Float32[Array, ""]:
        """The share of all drafts that were accepted. The target's own tokens do not count."""
        drafted, accepted = (part.sum(dtype=jnp.float32) for part in (self.drafted, self.accepted))
        return accepted / jnp.maximum(drafted, 1)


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

    def _stop(self, rows: Bool[Array, " batch"]) -> "SpeculativeState":
        return dataclasses.replace(self, _target=self._target._stop(rows))


@pytree
class Proposal:
    """The drafts of a step that the target has yet to judge.

    Attributes:
      tokens: what the target will read: each row's newest token, and then its drafts or -1.
      parents: the column that each one follows. The first, and padding in a tree, have -1.
    """

    tokens: Int32[Array, "batch positions"]
    parents: Int32[Array, "batch positions"]
    _logits: Float[Array, "batch drafted vocab"] | None
    _drafter: Any
    _length: Int32[Array, ""]


def propose(drafter: Drafter, state: SpeculativeState, length: Int32[Array, ""]) -> Proposal:
    """Asks the drafter for at most `length` drafts."""
    output, request, tree = state._target.output, state._target._request, state._tree
    batch, width = state._drafted.shape
    # The target adds a token of its own, so a draft of the last token would be wasted.
    counts = jnp.clip(jnp.minimum(length, request.budget - output.lengths - 1), 0, width)
    counts = jnp.where(output.done, 0, counts)
    assert request.vocab_size is not None
    asked = DraftRequest(
        key=_keys(state._target)[0],
        tokens=output.tokens,
        lengths=output.lengths,
        counts=counts,
        params=request.params,
        max_drafts=width,
        vocab_size=request.vocab_size,
        implementation=request.implementation,
        tree=tree,
        hidden=state._hidden,
    )
    draft, after = drafter.propose(state._drafter, asked)
    if draft.tokens.shape != (wanted := (batch, width if tree is None else tree.num_nodes)):
        raise ValueError(
            f"The drafter must give tokens of shape {wanted}, got {draft.tokens.shape}."
        )
    if tree is None:
        drafts, depths = (
            jnp.pad(draft.tokens, ((0, 0), (1, 0))),
            jnp.indices((batch, width + 1), jnp.int32)[1],
        )
        counts, parents = jnp.minimum(counts, count_leading(draft.tokens >= 0)), depths - 1
    else:
        drafts, depths, parents = draft.tokens, tree.depths, tree.parents
    tokens = jnp.where((depths > 0) & (depths <= counts[:, None]), jnp.maximum(drafts, -1), -1)
    tokens = tokens.at[:, 0].set(outputs.newest(output))
    return Proposal(tokens, parents, draft.logits, after, length)


def advance(
    runner: Runner, state: SpeculativeState, proposal: Proposal, bitmask: Any
) -> SpeculativeState:
    """Runs the target once, over the proposal if it is worth a wide pass."""
    tree, options, key = state._tree, state._options, _keys(state._target)[1]
    guided_runner = guided(runner, state._target._request.processors)
    places = jnp.indices(state._drafted.shape, jnp.int32)[1]
    if bitmask is not None and bitmask.shape[:-1] != proposal.tokens.shape:
        raise ValueError(
            f"bitmask needs a row for each of the proposal's tokens, {proposal.tokens.shape}. "
            f"Got shape {bitmask.shape}."
        )

    def wide(before: Outcome) -> Outcome:
        judge = over_chain if tree is None else functools.partial(over_tree, tree=tree)
        return judge(
            key, guided_runner, before.target, proposal.tokens, proposal._logits, options, bitmask
        )

    def narrow(target: GenerateState) -> GenerateState:
        first = None if bitmask is None else bitmask[:, :1]
        if tree is not None:
            return generate.step(runner, target, None if first is None else first[:, 0])[0]
        # A chain of no drafts draws what a row with none draws in a wide pass.
        return over_chain(
            key, guided_runner, target, proposal.tokens[:, :1], None, options, first
        ).target

    depths = proposal.parents + 1 if tree is None else tree.depths
    drafted = jnp.where(proposal.tokens >= 0, depths, 0).max(1)
    # Even with no drafts, a pass over a tree gives the hidden states for the next.
    is_wide = proposal._length > 0 if options.always_verify or tree is not None else drafted.any()
    unknown = jax.tree.map(jnp.zeros_like, state._hidden)
    after = _when(is_wide, wide, Outcome(state._target, jnp.zeros_like(drafted), unknown))
    return dataclasses.replace(
        state,
        _target=_when(~is_wide, narrow, after.target),
        _drafter=proposal._drafter,
        _drafted=state._drafted + (places < drafted[:, None]).astype(jnp.int32),
        _accepted=state._accepted + (places < after.accepted[:, None]).astype(jnp.int32),
        _rate=state._rate.after(drafted, after.accepted),
        _hidden=after.hidden,
    )


def _keys(state: GenerateState) -> tuple[PRNGKeyArray, ...]:
    """Each row's key to draft with, and its key to verify with."""
    keys = state._request.keys_at(state.output.lengths)
    return tuple(fold_places(keys, jnp.full_like(state.output.lengths, use)) for use in range(2))


def _when(condition: Bool[Array, ""], update: Callable[[State], State], state: State) -> State:
    """A loop of one turn or none, since XLA may copy the cache in and out of a `cond`."""
    turns = condition.astype(jnp.int32)
    return lax.fori_loop(jnp.int32(0), turns, lambda _, old: update(old), vary_like(state, state))
