"""The method that drafts several tokens, and verifies them in one pass of the target."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import jitted
from jaxdecode._core.axes import LARGE, SHARED, Axes
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.keys import fold_places
from jaxdecode._core.mesh import program
from jaxdecode._core.pytrees import pytree, replace, reveal_constants
from jaxdecode.contract.door import as_runner
from jaxdecode.contract.guidance import guided
from jaxdecode.contract.runner import Prefill, read_tree
from jaxdecode.drafters.interface import AnyTree, Drafter, DraftRequest, spec_of
from jaxdecode.loops import adaptive, costs, drafting
from jaxdecode.loops import output as outputs
from jaxdecode.loops.drafting import Proposal
from jaxdecode.loops.method import Run, take_steps
from jaxdecode.loops.options import LoopRequest
from jaxdecode.loops.output import Generation
from jaxdecode.loops.sampling import GenerateInfo, GenerateState, Sampling
from jaxdecode.loops.verification import Outcome, over_chain, over_tree
from jaxdecode.reductions import vary_like
from jaxdecode.reductions.xla import control
from jaxdecode.speculative.controller import Controller, Size
from jaxdecode.trees.dynamic import from_parents
from jaxdecode.trees.tree import Tree, prune, tree_per_request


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
class SpeculativeState(GenerateState):
    """A speculative generation under way."""

    _drafter: Any
    _hidden: Float[Array, "batch width"] | None  # See `DraftRequest`.
    _drafted: Int32[Array, "batch max_drafts"]
    _accepted: Int32[Array, "batch max_drafts"]
    _controller: Controller

    def _stated_axes(self) -> dict[str, Axes]:
        return super()._stated_axes() | {"_drafter": LARGE, "_controller": SHARED}

    @property
    def output(self) -> Speculation:
        """What has been generated so far."""
        whole = Speculation(**vars(self._output), drafted=self._drafted, accepted=self._accepted)
        return outputs.by_sample(whole, self._request.num_samples)

    @property
    def _most_per_step(self) -> int:
        return self._controller.max_drafts + 1

    def _keys(self, use: int) -> PRNGKeyArray:
        """Each row's key for this step: 0 to draft with, and 1 to verify with."""
        lengths = self._output.lengths
        return fold_places(fold_places(self._request.keys, lengths), jnp.full_like(lengths, use))

    def _draft_request(self, length: Int32[Array, ""] | int) -> DraftRequest:
        output, request, width = self._output, self._request, self._controller.max_drafts
        # The target adds a token of its own, so a draft of the last token would be wasted.
        counts = jnp.clip(jnp.minimum(length, request.budget - output.lengths - 1), 0, width)
        assert request.vocab_size is not None
        depth = width if request.tree is None else request.tree.depth
        return DraftRequest(
            key=self._keys(0),
            tokens=output.tokens,
            lengths=output.lengths,
            counts=jnp.where(output.done, 0, counts),
            params=request.params,
            max_drafts=width,
            vocab_size=request.vocab_size,
            implementation=request.implementation,
            tree=request.tree,
            hidden=self._hidden,
            is_steady=0 < depth <= (self._controller.fixed_length or 0),
        )

    def _counted(self, drafted: Array, accepted: Array, chances: Array | None) -> Self:
        places = jnp.indices(self._drafted.shape, jnp.int32)[1]
        return replace(
            self,
            _drafted=self._drafted + (places < drafted[:, None]).astype(jnp.int32),
            _accepted=self._accepted + (places < accepted[:, None]).astype(jnp.int32),
            _controller=self._controller.after(drafted, accepted, chances),
        )


@pytree
class Speculative(Sampling):
    """See `jd.speculative_generate`."""

    hidden_drafter: Any  # From `drafting.as_argument`.

    @property
    def drafter(self) -> Drafter:
        """The user's drafter."""
        return reveal_constants(self.hidden_drafter)

    @program()
    def init(self, request: LoopRequest, prefill: Prefill, bitmask: Any = None) -> tuple[Any, Any]:
        spec, (request, prefill, controller) = spec_of(self.drafter), self._plan(request, prefill)
        self.runner.check_drop(prefill)
        state, info, hidden = self._init(request, prefill, bitmask)
        last = None
        if spec.taps is not None:  # Hidden states belong to the decoder's prompts.
            prefill = replace(prefill, prompts=self.runner.decoder_prompts(prefill))
            ends = prefill.for_each_row((prefill.prompts >= 0).sum(1, dtype=jnp.int32) - 1)
            last = None if hidden is None else get_in_rows(hidden, ends, 0)
        elif request.tree is not None:
            last = self._blank_hidden(state) if hidden is None else hidden
        zeros = jnp.zeros((len(state._output.done), controller.max_drafts), jnp.int32)
        drafter = drafting.start(self.drafter, prefill, hidden)
        state = SpeculativeState(
            **vars(state),
            _drafter=drafter,
            _hidden=last,
            _drafted=zeros,
            _accepted=zeros,
            _controller=controller,
        )
        return state, GenerateInfo(info.tokens[..., None], info.logprobs[..., None], info.done)

    @program()
    def propose(self, state: SpeculativeState) -> Proposal:
        """Asks the controller for a length, and the drafter for drafts."""
        controller, output, chances = state._controller, state._output, None
        if controller.weighs_costs and spec_of(self.drafter).gives_chances:
            asked = state._draft_request(controller.max_drafts)
            draft, drafter = drafting.ask(self.drafter, state._drafter, asked)
            length = controller.length(output.lengths, ~output.done, _wanted(draft.chances, asked))
            asked = state._draft_request(length)
            chances = _wanted(draft.chances, asked)
        else:
            length = controller.length(output.lengths, ~output.done)
            asked = state._draft_request(length)
            draft, drafter = drafting.ask(self.drafter, state._drafter, asked)
        nodes = jnp.array([size.nodes for size in controller.sizes], jnp.int32)
        fields = drafting.arrange(draft, asked, nodes[controller.size(length, has_drafts=True)])
        # Even with no drafts, a pass over a tree gives the hidden states for the next.
        has_drafts = asked.tree is not None or (fields["tokens"][:, 1:] >= 0).any()
        size = controller.size(length, has_drafts)
        return Proposal(**fields, _chances=chances, _drafter=drafter, _length=length, _size=size)

    @program()
    def step(self, state: Any, bitmask: Any = None, proposal: Any = None) -> tuple[Any, Any]:
        proposal = self.propose(state) if proposal is None else _up_to_date(proposal, state)
        if bitmask is not None and bitmask.shape[:-1] != proposal.tokens.shape:
            raise ValueError(
                f"bitmask needs a row for each of the proposal's tokens, {proposal.tokens.shape}. "
                f"Got shape {bitmask.shape}."
            )
        after = self._verify(state, proposal, bitmask)
        return after, after._info(state, steps=1)

    def steps(self, state: Any, count: int) -> tuple[Any, GenerateInfo]:
        if not state._controller.weighs_costs:
            return super().steps(state, count)
        after = self.run(state, jnp.int32(count))
        return after, after._info(state, count)

    def run(self, state: Any, most_steps: Int32[Array, ""] | None = None) -> Any:
        if not state._controller.weighs_costs:
            return super().run(state, most_steps)
        steps = jnp.int32(state._request.max_new_tokens) if most_steps is None else most_steps
        return adaptive.run(self, state, steps)

    def with_costs(self, state: Any, run: Run | None = None, rows: int | None = None) -> Any:
        is_timed = state._controller.is_timed
        return costs.with_measured(self, state, run or take_steps, rows) if is_timed else state

    def _plan(
        self, request: LoopRequest, prefill: Prefill
    ) -> tuple[LoopRequest, Prefill, Controller]:
        """Chooses the sizes of pass, cuts the tree down to them, and makes room for drafts."""
        spec, tree, policy = spec_of(self.drafter), request.tree, request.drafts
        runners = [self.runner] if spec.model is None else [self.runner, as_runner(spec.model)]
        limit = min(each.max_length or 2**31 for each in runners)
        batch, length = jax.eval_shape(self.runner.decoder_prompts, prefill).shape
        assert policy is not None
        spare = limit - length - request.max_new_tokens + 1
        facts = {"catches_up": spec.model is not None, "in_slots": prefill.in_slots}
        # Only a tree or lookup goes without its narrow passes. Another drafter, such as a draft
        # model, may take longer for each further draft.
        facts["skips_narrow"] = control.on_accelerator() and (
            tree is not None or spec.gives_chances
        )
        controller = Controller.of(policy, tree, spec.lengths, spare, **facts)
        # A row that has ended is still fed its last token, and drafts after it.
        depth, extra = controller.max_drafts, max(controller.sizes[-1].nodes, 2)
        if tree is not None:
            tree = tree_per_request(tree, batch) if isinstance(tree, Tree) else tree
            tree = _cut(tree, Size(extra, depth))
            extra = tree.num_nodes
        if extra > spare:
            raise ValueError(
                f"prompts of {length} tokens, counting padding, max_new_tokens="
                f"{request.max_new_tokens} and {extra} places for drafts "
                f"are too long for a model that reads at most {limit} tokens. Shorten one."
            )
        prefill = replace(prefill.aligned(), room=request.max_new_tokens + extra, undo=extra)
        return replace(request, tree=tree, drafts=None), prefill, controller

    def _blank_hidden(self, state: GenerateState) -> Float[Array, "batch width"] | None:
        """Zeros, for a model that gives its hidden states only after a tree."""
        assert state._request.tree is not None
        blank = jnp.full((len(state._output.done), state._request.tree.num_nodes), -1, jnp.int32)
        runner, tree = guided(self.runner, state._request.processors), from_parents(blank, depth=1)
        hidden = jax.eval_shape(read_tree, runner, blank, tree, state.cache).hidden
        return None if hidden is None else jnp.zeros_like(hidden)[:, 0]

    def _verify(
        self, state: SpeculativeState, proposal: Proposal, bitmask: Any, first_size: int = 0
    ) -> SpeculativeState:
        """Runs the pass of the size that the proposal has, if it is not below `first_size`."""

        def run(size: Size, before: SpeculativeState) -> SpeculativeState:
            # Without the barrier, XLA would lift work on the drafts out of its branch, and so
            # would do it in every step.
            tokens, logits, _ = lax.optimization_barrier(
                (proposal.tokens, proposal._logits, before._output.lengths)
            )
            fed = replace(proposal, tokens=tokens, _logits=logits)
            return self._judge(size, before, fed, bitmask)

        controller, state = state._controller, replace(state, _drafter=proposal._drafter)
        is_certain = controller.in_slots or state._request.tree is not None
        if is_certain and controller.fixed_length is not None:  # A branch would make a GPU wait.
            return run(controller.sizes[controller.fixed_length > 0], state)
        # A plain step does not use the drafts, so XLA could take it while they are being made.
        # It would then copy EAGLE's cache, which drafting reads and the step writes.
        chosen, _ = lax.optimization_barrier((proposal._size, proposal._drafted))
        for size in controller.sizes_for(len(proposal.tokens))[first_size:]:
            is_chosen = chosen == controller.sizes.index(size)
            state = _when(is_chosen, functools.partial(run, size), state)
        return state

    def _step_of_size(self, size: Size, state: SpeculativeState) -> SpeculativeState:
        """A step with no branch, for which the drafter fills just this much of its tree."""
        asked, tree = state._draft_request(size.depth), state._request.tree
        assert tree is not None
        asked = replace(asked, tree=_cut(tree, size), max_drafts=size.depth, is_steady=True)
        draft, drafter = drafting.ask(self.drafter, state._drafter, asked)
        fields = drafting.arrange(draft, asked, jnp.int32(size.nodes))
        length, index = jnp.int32(size.depth), jnp.int32(state._controller.sizes.index(size))
        proposal = Proposal(**fields, _chances=None, _drafter=drafter, _length=length, _size=index)
        return self._judge(size, replace(state, _drafter=drafter), proposal, bitmask=None)

    def _judge(
        self, size: Size, before: SpeculativeState, proposal: Proposal, bitmask: Any
    ) -> SpeculativeState:
        """A pass of this size, of which the counts and the drafter then hear."""
        after, accepted, hidden = self._pass(size, before, proposal, bitmask)
        after = after._counted(proposal._drafted, accepted, proposal._chances)
        return self._inform(before, after, hidden, width=size.depth + 1)

    def _pass(self, size: Size, state: Any, proposal: Proposal, bitmask: Any) -> Outcome:
        """The target's pass over the proposal's first tokens."""
        tree, logits = state._request.tree, proposal._logits
        bitmask = None if bitmask is None else bitmask[:, : size.nodes]
        # Sampled drafts go to the verifier even in a plain step, with no drafts. A row then draws
        # the same token whether or not another row made the pass a wide one. A policy that weighs
        # costs lets the rows sway each other anyway, so it takes the quicker step.
        keeps_verifier = tree is None and logits is not None and not state._controller.weighs_costs
        if not size.depth and not keeps_verifier:
            return self._plain_pass(state, bitmask)
        key, fed = state._keys(1), proposal.tokens[:, : size.nodes]
        runner = guided(self.runner, state._request.processors)
        if tree is None:
            logits = logits[:, : size.depth] if logits is not None and size.depth else None
            return over_chain(key, runner, state, fed, logits, bitmask)
        if not isinstance(tree, Tree):
            tree = from_parents(proposal.parents[:, : size.nodes], size.depth)
        elif size.depth < tree.depth:
            tree = prune(tree, size.depth)
        logits = None if logits is None else logits[:, : size.nodes]
        return over_tree(key, runner, state, fed, logits, bitmask, tree)

    def _plain_pass(self, state: Any, bitmask: Any = None) -> Outcome:
        """A pass over each row's newest token alone."""
        if state._request.tree is None and state._request.threshold is not None:
            # A lossy rule has its own way to choose the token after no drafts.
            runner = guided(self.runner, state._request.processors)
            fed = outputs.newest(state._output)[:, None]
            return over_chain(state._keys(1), runner, state, fed, None, bitmask)
        after, _, hidden = self._step(state, None if bitmask is None else bitmask[:, 0])
        none = jnp.zeros_like(after._output.lengths)
        return Outcome(after, none, hidden=None if hidden is None else hidden[:, None])

    def _inform(
        self, before: Any, after: Any, hidden: Array | None, width: int
    ) -> SpeculativeState:
        """Tells the drafter what the target has kept: all but the newest of the tokens since."""
        old_lengths, last = before._output.lengths, before._hidden
        kept = after._output.lengths - old_lengths
        if last is None:  # The drafter has no use for hidden states.
            hidden = None
        else:
            last = jnp.zeros_like(last) if hidden is None else get_in_rows(hidden, kept - 1, 0)
        read = outputs.since(after._output, old_lengths - 1, width)["tokens"]
        read = jnp.where(jnp.indices(read.shape, jnp.int32)[1] < kept[:, None], read, -1)
        drafter = drafting.inform(self.drafter, after._drafter, read, hidden)
        return replace(after, _drafter=drafter, _hidden=last)


def _cut(tree: AnyTree, size: Size) -> AnyTree:
    if isinstance(tree, Tree):
        return prune(tree, size.depth)
    # Besides the root and a child, no level can keep more nodes than this.
    width = min(tree.width, max(size.nodes - 2, 1))
    return replace(tree, num_nodes=size.nodes, depth=size.depth, width=width)


def _wanted(chances: Any, request: DraftRequest) -> Float32[Array, "batch max_drafts"]:
    is_wanted = jnp.indices(chances.shape, jnp.int32)[1] < request.counts[:, None]
    return jnp.where(is_wanted, chances.astype(jnp.float32), 0)


def _up_to_date(proposal: Proposal, state: SpeculativeState) -> Proposal:
    """A row that has moved on since a caller's proposal was made takes a step with no drafts."""
    lengths, newest = state._output.lengths, outputs.newest(state._output)
    if len(proposal.tokens) != len(lengths):
        raise ValueError(
            f"proposal has {len(proposal.tokens)} rows, and this step has {len(lengths)}."
        )
    is_current = (proposal._lengths == lengths) & (proposal.tokens[:, 0] == newest)
    tokens = jnp.where(is_current[:, None], proposal.tokens, -1).at[:, 0].set(newest)
    return replace(proposal, tokens=tokens)


def _when(condition: Bool[Array, ""], update: Callable[[Any], Any], state: Any) -> Any:
    """A loop of one turn or none, since XLA may copy the cache in and out of a `cond`."""
    turns = condition.astype(jnp.int32)
    return lax.fori_loop(jnp.int32(0), turns, lambda _, old: update(old), vary_like(state, state))
