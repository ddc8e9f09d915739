"""The state of a speculative generation, and one step of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import jitted
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.keys import fold_places
from jaxdecode._core.mesh import program
from jaxdecode._core.pytrees import pytree
from jaxdecode.contract.guidance import guided
from jaxdecode.contract.runner import Runner
from jaxdecode.drafters import eagle
from jaxdecode.drafters.interface import AnyTree, Draft, Drafter, DraftRequest
from jaxdecode.drafters.lookup import PromptLookup, look_up
from jaxdecode.loops import generate
from jaxdecode.loops import output as outputs
from jaxdecode.loops.generate import GenerateState
from jaxdecode.loops.output import Generation
from jaxdecode.loops.repeat import until_done
from jaxdecode.loops.target_pass import Options, Outcome, is_matched, over_chain, over_tree
from jaxdecode.reductions import vary_like
from jaxdecode.speculative.auto import AutoPolicy, Evidence, Size
from jaxdecode.speculative.policies import AcceptanceRate, FixedPolicy
from jaxdecode.speculative.verdict import count_leading
from jaxdecode.trees.dynamic import DynamicTree, from_parents
from jaxdecode.trees.tree import Tree, prune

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
    _rate: AcceptanceRate | Evidence
    _options: Options
    _tree: AnyTree | None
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
    _lengths: Int32[Array, " batch"]  # Of the outputs that it was drafted after.
    _depths: Int32[Array, "batch positions"]
    _logits: Float[Array, "batch drafted vocab"] | None
    _chances: Float32[Array, "batch drafted"] | None
    _drafter: Any
    _size: Int32[Array, ""]  # An index into `_sizes`.


class _Progress(NamedTuple):
    """What a pass of any size changes."""

    target: GenerateState
    drafter: Any
    accepted: Int32[Array, " batch"]
    hidden: Float[Array, "batch width"] | None


class _PlainRun(NamedTuple):
    """Plain steps under way, and the hidden state of each."""

    target: GenerateState
    rate: Evidence
    hidden: Float[Array, "batch steps width"] | None
    taken: Int32[Array, ""]

    @property
    def done(self) -> Bool[Array, " batch"]:
        return self.target.done


@program()
def next_drafts(drafter: Drafter, state: SpeculativeState) -> Proposal:
    """Asks the policy, and then the drafter."""
    policy, rate, output = state._options.policy, state._rate, state._target.output
    if not isinstance(policy, AutoPolicy):
        assert policy is not None and isinstance(rate, AcceptanceRate)
        return propose(drafter, state, policy((~state.done).sum(dtype=jnp.int32), rate.value))
    assert isinstance(rate, Evidence)
    chances = None
    if type(drafter) is PromptLookup:  # It costs next to nothing, so it drafts before the choice.
        asked = _request(state, policy.depths[-1])
        tokens, chances = look_up(drafter, state._drafter, asked)
        places = jnp.indices(tokens.shape, jnp.int32)[1]
        chances = jnp.where(places < asked.counts[:, None], chances, 0)
        size = policy.by_chances(rate, chances, output.lengths, ~state.done)
        asked, draft, after = _request(state, policy.depths[size]), Draft(tokens), state._drafter
        chances = jnp.where(places < asked.counts[:, None], chances, 0)
    else:
        size = next_size(drafter, state)
        asked = _request(state, policy.depths[size])
        draft, after = drafter.propose(state._drafter, asked)
    proposal = _as_proposal(state, asked, draft, after, size)
    return dataclasses.replace(proposal, _chances=chances)


def next_size(drafter: Drafter, state: SpeculativeState) -> Int32[Array, ""]:
    """The index of the size that `"auto"` takes next. It makes no drafts but lookup's."""
    if type(drafter) is PromptLookup:
        return next_drafts(drafter, state)._size
    policy, rate = state._options.policy, state._rate
    assert isinstance(policy, AutoPolicy) and isinstance(rate, Evidence)
    return policy.by_rate(rate, state._target.output.lengths, ~state.done)


def propose(drafter: Drafter, state: SpeculativeState, length: Int32[Array, ""]) -> Proposal:
    """Asks the drafter for at most `length` drafts, for the one size of pass that a policy has."""
    asked = _request(state, length)
    draft, after = drafter.propose(state._drafter, asked)
    proposal = _as_proposal(state, asked, draft, after, size=(length > 0).astype(jnp.int32))
    # Even with no drafts, a pass over a tree gives the hidden states for the next.
    if state._options.always_verify or state._tree is not None:
        return proposal
    return dataclasses.replace(proposal, _size=(proposal.tokens[:, 1] >= 0).any().astype(jnp.int32))


def up_to_date(proposal: Proposal, state: SpeculativeState) -> Proposal:
    """A row that has moved on since a caller's proposal was made takes a step with no drafts."""
    output = state._target.output
    if len(proposal.tokens) != len(output.lengths):
        raise ValueError(
            f"proposal has {len(proposal.tokens)} rows, and this step has {len(output.lengths)}."
        )
    newest = outputs.newest(output)
    is_current = (proposal._lengths == output.lengths) & (proposal.tokens[:, 0] == newest)
    tokens = jnp.where(is_current[:, None], proposal.tokens, -1).at[:, 0].set(newest)
    return dataclasses.replace(proposal, tokens=tokens)


def advance(
    runner: Runner,
    drafter: Drafter,
    state: SpeculativeState,
    proposal: Proposal,
    bitmask: Any,
    skips_plain: bool = False,
) -> SpeculativeState:
    """Runs the target once, over as much of the proposal as was chosen.

    With `skips_plain` it leaves a plain step to `advance_plainly`, so that it is compiled once.
    """
    if bitmask is not None and bitmask.shape[:-1] != proposal.tokens.shape:
        raise ValueError(
            f"bitmask needs a row for each of the proposal's tokens, {proposal.tokens.shape}. "
            f"Got shape {bitmask.shape}."
        )

    def run(size: Size, before: _Progress) -> _Progress:
        # Else XLA lifts what depends on the drafts alone out of each branch, and always runs it.
        tokens, logits, _ = lax.optimization_barrier(
            (proposal.tokens, proposal._logits, before.target.output.lengths)
        )
        fed = dataclasses.replace(proposal, tokens=tokens, _logits=logits)
        outcome = _pass(size, runner, before.target, state, fed, bitmask)
        return _progress(drafter, before, outcome)

    policy, drafted = state._options.policy, _depth_drafted(proposal)
    after = _Progress(state._target, proposal._drafter, jnp.zeros_like(drafted), state._hidden)
    is_unconditional = state._options.always_verify or state._tree is not None
    if isinstance(policy, FixedPolicy) and is_unconditional:  # A branch makes a GPU wait.
        after = run(_sizes(state)[policy.max_length > 0], after)
    else:
        # A plain step does not use the drafts, so XLA could take it while they are being made.
        # It would then copy EAGLE's cache, which drafting reads and the step writes.
        chosen, _ = lax.optimization_barrier((proposal._size, drafted))
        for index, size in list(enumerate(_sizes(state)))[skips_plain:]:
            after = _when(chosen == index, functools.partial(run, size), after)
    places, rate = jnp.indices(state._drafted.shape, jnp.int32)[1], state._rate
    return dataclasses.replace(
        state,
        _target=after.target,
        _drafter=after.drafter,
        _drafted=state._drafted + (places < drafted[:, None]).astype(jnp.int32),
        _accepted=state._accepted + (places < after.accepted[:, None]).astype(jnp.int32),
        _rate=rate.after(drafted, after.accepted, proposal._chances)
        if isinstance(rate, Evidence)
        else rate.after(drafted, after.accepted),
        _hidden=after.hidden,
    )


def advance_plainly(
    runner: Runner,
    drafter: Drafter,
    state: SpeculativeState,
    like: Proposal,
    steps: Int32[Array, ""],
    most_steps: int,
) -> SpeculativeState:
    """Plain steps of `"auto"`, whose hidden states the drafter gets all at once.

    `like` is any proposal of this drafter's, and `most_steps` is a static bound on `steps`.
    """
    none = jnp.zeros_like(state._target.output.lengths)

    @jax.jit  # So that the model is traced only once.
    def plain_pass(target: GenerateState) -> Outcome:
        fed = dataclasses.replace(like, tokens=outputs.newest(target.output)[:, None])
        return _pass(_sizes(state)[0], runner, target, state, fed, bitmask=None)

    def step(run: _PlainRun) -> _PlainRun:
        target, _, new = plain_pass(run.target)
        hidden = jax.tree.map(lambda old, new: old.at[:, run.taken].set(new[:, 0]), run.hidden, new)
        rate = run.rate.after(drafted=none, accepted=none, chances=None)
        return _PlainRun(target, rate, hidden, run.taken + 1)

    blank = jax.tree.map(
        lambda one: jnp.zeros_like(one).repeat(most_steps, axis=1),
        jax.eval_shape(plain_pass, state._target).hidden,
    )
    assert isinstance(state._rate, Evidence)
    run = until_done(step, _PlainRun(state._target, state._rate, blank, jnp.int32(0)), steps)
    before = _Progress(state._target, state._drafter, none, state._hidden)
    after = _progress(drafter, before, Outcome(run.target, none, run.hidden))
    return dataclasses.replace(
        state, _target=after.target, _drafter=after.drafter, _rate=run.rate, _hidden=after.hidden
    )


def _sizes(state: SpeculativeState) -> tuple[Size, ...]:
    """The passes that are compiled. The first is a plain step."""
    if isinstance(state._options.policy, AutoPolicy):
        return state._options.policy.sizes
    tree, depth = state._tree, state._drafted.shape[1]
    return Size(1, 0), Size(depth + 1, depth) if tree is None else Size(tree.num_nodes, tree.depth)


def _request(state: SpeculativeState, length: Int32[Array, ""]) -> DraftRequest:
    output, request, width = state._target.output, state._target._request, state._drafted.shape[1]
    # The target adds a token of its own, so a draft of the last token would be wasted.
    counts = jnp.clip(jnp.minimum(length, request.budget - output.lengths - 1), 0, width)
    assert request.vocab_size is not None
    policy, depth = state._options.policy, 0 if state._tree is None else state._tree.depth
    return DraftRequest(
        key=_keys(state._target)[0],
        tokens=output.tokens,
        lengths=output.lengths,
        counts=jnp.where(output.done, 0, counts),
        params=request.params,
        max_drafts=width,
        vocab_size=request.vocab_size,
        implementation=request.implementation,
        tree=state._tree,
        hidden=state._hidden,
        is_steady=isinstance(policy, FixedPolicy) and 0 < depth <= policy.max_length,
    )


def _as_proposal(
    state: SpeculativeState, asked: DraftRequest, draft: Draft, after: Any, size: Int32[Array, ""]
) -> Proposal:
    """Checks a draft, and blanks what was not asked for."""
    tree, counts, (batch, width) = state._tree, asked.counts, state._drafted.shape
    if draft.tokens.shape != (wanted := (batch, width if tree is None else tree.num_nodes)):
        raise ValueError(
            f"The drafter must give tokens of shape {wanted}, got {draft.tokens.shape}."
        )
    tokens = draft.tokens if tree is not None else jnp.pad(draft.tokens, ((0, 0), (1, 0)))
    columns = jnp.indices(tokens.shape, jnp.int32)[1]
    if tree is None:
        counts = jnp.minimum(counts, count_leading(draft.tokens >= 0))
        depths, parents = columns, columns - 1
    elif isinstance(tree, Tree):
        depths, parents = tree.depths, tree.parents
    elif draft.parents is None or draft.parents.shape != wanted or draft.logits is not None:
        raise ValueError(
            f"The drafter of a DynamicTree must give parents of shape {wanted}, and no logits."
        )
    else:
        parents = jnp.where(draft.parents < columns, draft.parents, -1)
        depths = from_parents(parents, tree.depth).depths
    nodes = jnp.array([each.nodes for each in _sizes(state)], jnp.int32)[size]
    is_wanted = (depths > 0) & (depths <= counts[:, None]) & (columns < nodes)
    tokens = jnp.where(is_wanted, jnp.maximum(tokens, -1), -1)
    return Proposal(
        tokens=tokens.at[:, 0].set(outputs.newest(state._target.output)),
        parents=parents,
        _lengths=asked.lengths,
        _depths=depths,
        _logits=draft.logits,
        _chances=None,
        _drafter=after,
        _size=size,
    )


def _depth_drafted(proposal: Proposal) -> Int32[Array, " batch"]:
    return jnp.where(proposal.tokens >= 0, proposal._depths, 0).max(1)


def _pass(
    size: Size,
    runner: Runner,
    target: GenerateState,
    state: SpeculativeState,
    proposal: Proposal,
    bitmask: Any,
) -> Outcome:
    """The target's pass over the proposal's first tokens."""
    tree, options, logits = state._tree, state._options, proposal._logits
    bitmask = None if bitmask is None else bitmask[:, : size.nodes]
    if not size.depth and (tree is not None or is_matched(logits, options)):
        first = None if bitmask is None else bitmask[:, 0]
        after, _, hidden = generate.step_with_hidden(runner, target, first)
        accepted = jnp.zeros_like(after.output.lengths)
        return Outcome(after, accepted, hidden=None if hidden is None else hidden[:, None])
    key, fed = _keys(target)[1], proposal.tokens[:, : size.nodes]
    runner = guided(runner, target._request.processors)
    if tree is None:
        # A chain of no drafts draws what a row with none draws in a wide pass.
        logits = logits[:, : size.depth] if logits is not None and size.depth else None
        return over_chain(key, runner, target, fed, logits, options, bitmask)
    if isinstance(tree, DynamicTree):
        tree = from_parents(proposal.parents[:, : size.nodes], size.depth)
    elif size.depth < tree.depth:
        tree = prune(tree, size.depth)
    logits = None if logits is None else logits[:, : size.nodes]
    return over_tree(key, runner, target, fed, logits, options, bitmask, tree)


def _progress(drafter: Drafter, before: _Progress, outcome: Outcome) -> _Progress:
    """Hands the hidden states of a pass to a drafter that reads them."""
    (target, accepted, hidden), drafter_state = outcome, before.drafter
    old_lengths = before.target.output.lengths
    kept = target.output.lengths - old_lengths
    last = jax.tree.map(jnp.zeros_like, before.hidden)
    if hidden is not None and last is not None:
        last = get_in_rows(hidden, kept - 1, 0)
    if hidden is not None and isinstance(drafter, eagle.EagleDrafter):
        # The target has read the token that was newest, and all but the last of those after it.
        read, _ = outputs.since(target.output, old_lengths - 1, hidden.shape[1])
        read = jnp.where(jnp.indices(read.shape, jnp.int32)[1] < kept[:, None], read, -1)
        drafter_state = eagle.observe(drafter, drafter_state, read, hidden)
    return _Progress(target, drafter_state, accepted, last)


def _keys(state: GenerateState) -> tuple[PRNGKeyArray, ...]:
    """Each row's key to draft with, and its key to verify with."""
    keys = state._request.keys_at(state.output.lengths)
    return tuple(fold_places(keys, jnp.full_like(state.output.lengths, use)) for use in range(2))


def _when(condition: Bool[Array, ""], update: Callable[[State], State], state: State) -> State:
    """A loop of one turn or none, since XLA may copy the cache in and out of a `cond`."""
    turns = condition.astype(jnp.int32)
    return lax.fori_loop(jnp.int32(0), turns, lambda _, old: update(old), vary_like(state, state))
