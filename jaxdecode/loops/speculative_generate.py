"""A whole speculative generation, at once or a step at a time."""

import dataclasses
import functools
import inspect
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxdecode._core.arguments import as_int32, check_count
from jaxdecode._core.mesh import program
from jaxdecode._core.prompts import Prompts
from jaxdecode._core.pytrees import replace
from jaxdecode.contract.door import CHAIN_METHODS, TREE_METHODS, as_runner, own_eos
from jaxdecode.contract.guidance import guided
from jaxdecode.contract.protocols import SpeculativeModel, TreeModel
from jaxdecode.contract.runner import Prefill, Runner, read_tree
from jaxdecode.drafters.draft_model import ModelDrafter, start_drafting
from jaxdecode.drafters.eagle import EagleDrafter
from jaxdecode.drafters.interface import AnyTree, Drafter, tree_of
from jaxdecode.loops import auto_drafts, generate
from jaxdecode.loops import output as outputs
from jaxdecode.loops.details import Details
from jaxdecode.loops.generate import GenerateInfo, GenerateState
from jaxdecode.loops.repeat import until_done
from jaxdecode.loops.request import Request, aligned, for_each_sample
from jaxdecode.loops.speculative_step import (
    Proposal,
    Speculation,
    SpeculativeState,
    advance,
    next_drafts,
    up_to_date,
)
from jaxdecode.loops.target_pass import Options
from jaxdecode.processors.pipeline import as_bitmask
from jaxdecode.processors.processor import Processors
from jaxdecode.reductions import Implementation
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.speculative.auto import AutoPolicy, Evidence
from jaxdecode.speculative.chain import Method, as_threshold
from jaxdecode.speculative.policies import AcceptanceRate, FixedPolicy, Policy
from jaxdecode.trees.dynamic import DynamicTree, from_parents
from jaxdecode.trees.tree import prune, tree_per_request

DRAFTS = 4
Target: TypeAlias = SpeculativeModel | TreeModel
Drafts: TypeAlias = int | Literal["auto"] | Policy | None


def speculative_generate(
    key: PRNGKeyArray,
    model: Target,
    drafter: Drafter,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    drafts: Drafts = None,
    method: Method = "block",
    threshold: Any = None,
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
) -> Speculation:
    """As `generate`, with the same distribution, but several tokens from each pass of the model.

    Args:
      key: one key, or one per prompt.
      model: the target. See `SpeculativeModel`, or for a drafter of trees `TreeModel`.
      drafter: a `ModelDrafter`, `PromptLookup`, `EagleDrafter` or `MedusaDrafter`, or your own.
      prompts: as in `generate`, and so are all the arguments that are not listed here.
      drafts: how many tokens to draft at each step, which is static, or a policy such as
        `TablePolicy` or `ThroughputPolicy`. A step with no drafts is a plain decoding step. For
        a tree it is the depth to cut it down to. By default it is 4, or the whole tree.
        `"auto"` times a few widths of pass on this machine, once for each set of shapes, and at
        each step takes the one that should be fastest.
      method: see `verify_chain`. For a tree, `"block"` and `"token"` both mean the exact rules of
        `verify_tree`. Static.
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
    runner, drafter = as_models(model, drafter)
    options = as_options(drafter, drafts, method, threshold)
    prefill = request.prefill(prompts, inputs, num_samples)
    if options.policy is not None:
        return _generate(runner, drafter, prefill, request, options)
    # The loop is a program of its own, so that the one that is timed is the one that runs.
    state = auto_drafts.with_costs(
        runner, drafter, _start_apart(runner, drafter, prefill, request, options)
    )
    state = auto_drafts.take_steps(runner, drafter, state, as_int32("steps", max_new_tokens))
    return _by_sample(state.output, prefill.copies)


def speculative_init(
    key: PRNGKeyArray,
    model: Target,
    drafter: Drafter,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    drafts: Drafts = None,
    method: Method = "block",
    threshold: Any = None,
    eos: Any = None,
    budget: Any = None,
    processors: Processors = (),
    filtered_logprobs: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    bitmask: ArrayLike | None = None,
    inputs: Any = None,
) -> tuple[SpeculativeState, GenerateInfo]:
    """Starts what `speculative_generate` would run, up to each row's first token.

    The info is as from `speculative_step`, with one column. `bitmask` limits that token.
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
    runner, drafter = as_models(model, drafter)
    options, prefill = (
        as_options(drafter, drafts, method, threshold),
        request.prefill(prompts, inputs),
    )
    tree, bitmask = tree_of(drafter), as_bitmask(bitmask)
    state, info = start(runner, drafter, prefill, request, options, tree, bitmask)
    return auto_drafts.with_costs(runner, drafter, state), info


def speculative_propose(drafter: Drafter, state: SpeculativeState) -> Proposal:
    """The first half of `speculative_step`, for a caller that must see the drafts to mask them."""
    return next_drafts(as_drafter(drafter), state)


def speculative_step(
    model: Target,
    drafter: Drafter,
    state: SpeculativeState,
    *,
    proposal: Proposal | None = None,
    bitmask: ArrayLike | None = None,
) -> tuple[SpeculativeState, GenerateInfo]:
    """Asks the policy, drafts, and runs the model once.

    Args:
      model: the target.
      drafter: the drafter.
      state: from `speculative_init` or the step before.
      proposal: from `speculative_propose` on this state, in place of drafting again.
      bitmask: `[batch, positions, words]`: what may follow each of the proposal's tokens.

    Returns:
      The state, and an info whose `tokens` and `logprobs` are `[batch, max_drafts + 1]`, padded
      with -1 and 0.
    """
    runner, drafter = as_models(model, drafter)
    return step(runner, drafter, state, proposal, as_bitmask(bitmask))


def as_drafter(drafter: Any) -> Drafter:
    """Checks a drafter. A draft model becomes a `Runner`."""
    if not all(hasattr(drafter, name) for name in ("init", "propose")):
        raise TypeError(
            "drafter must be jd.ModelDrafter(model), jd.PromptLookup() or another jd.Drafter, "
            f"got {type(drafter).__name__}."
        )
    if not isinstance(drafter, ModelDrafter):
        return drafter
    methods = ("drop",) if tree_of(drafter) is None else ("drop", *TREE_METHODS)
    return replace(drafter, model=as_runner(drafter.model, *methods, name="The draft model"))


def as_models(model: Any, drafter: Any) -> tuple[Runner, Drafter]:
    """Checks a target and its drafter against each other."""
    runner = as_runner(model, *(CHAIN_METHODS if tree_of(drafter) is None else TREE_METHODS))
    drafter = as_drafter(drafter)
    if len({each.vocabulary for each in _runners(runner, drafter)} - {None}) > 1:
        raise ValueError(
            "The draft model and the target have different tokenizers. "
            "Draft with a model of the same family, or with prompt lookup."
        )
    if isinstance(drafter, EagleDrafter):
        runner = runner.with_taps(drafter.layer.taps)
    return runner, drafter


def as_options(
    drafter: Drafter,
    drafts: Drafts,
    method: Method,
    threshold: Any,
    always_verify: bool = False,
) -> Options:
    """Checks the options of a speculative loop."""
    tree = tree_of(drafter)
    if tree is not None and method == "lossy_threshold":
        raise ValueError("method='lossy_threshold' is for chains. A tree has 'lossy_typical'.")
    if drafts is None:
        drafts = DRAFTS if tree is None else tree.depth
    policy: Policy | None = None
    if not isinstance(drafts, str):
        policy = drafts if callable(drafts) else FixedPolicy(check_count("drafts", drafts, 0))
    elif drafts != "auto":
        raise ValueError(f"drafts must be a number, 'auto' or a policy, got {drafts!r}.")
    return Options(policy, as_threshold(method, threshold), method, always_verify)


@program()
def start(
    runner: Runner,
    drafter: Drafter,
    prefill: Prefill,
    request: Request,
    options: Options,
    tree: AnyTree | None,
    bitmask: Any = None,
) -> tuple[SpeculativeState, GenerateInfo]:
    """`speculative_init`, on checked arguments."""
    batch, length = jax.eval_shape(runner.decoder_prompts, prefill).shape
    each_sample = functools.partial(for_each_sample, batch=batch, samples=prefill.copies or 1)
    limits = [each.max_length for each in _runners(runner, drafter) if each.max_length is not None]
    if options.policy is None:
        spare = min(limits, default=2**31) - length - request.max_new_tokens + 1
        policy = auto_drafts.policy_for(drafter, tree, spare, rows_leave=options.always_verify)
        options = dataclasses.replace(options, policy=policy)
    tree, width = _cut_down(tree, options.policy, batch)
    tree, options = each_sample(tree), replace(options, threshold=each_sample(options.threshold))
    # A row that has ended is still fed its last token, and drafts after it.
    extra = width + 1 if tree is None else tree.num_nodes
    prefill = dataclasses.replace(prefill, room=request.max_new_tokens + extra)
    if limits and length + prefill.room - 1 > min(limits):
        raise ValueError(
            f"prompts of {length} tokens, counting padding, max_new_tokens="
            f"{request.max_new_tokens} and {extra} places for drafts "
            f"are too long for a model that reads at most {min(limits)} tokens. Shorten one."
        )
    runner.check_drop(prefill)
    target, first, hidden = generate.start_with_hidden(runner, prefill, request, bitmask)
    if isinstance(drafter, EagleDrafter):
        prompts = each_sample(runner.decoder_prompts(aligned(prefill)))
        drafter_state, hidden = drafter.init(prompts, prefill.room, hidden), None
    else:
        drafter_state = _start_drafter(drafter, aligned(prefill))
        hidden = None if tree is None else _or_zeros(hidden, runner, target, tree.num_nodes)
    zeros = jnp.zeros((len(target.done), width), jnp.int32)
    state = SpeculativeState(
        _target=target,
        _drafter=drafter_state,
        _drafted=zeros,
        _accepted=zeros,
        _rate=(Evidence if isinstance(options.policy, AutoPolicy) else AcceptanceRate).initial(),
        _options=options,
        _tree=tree,
        _hidden=hidden,
    )
    return state, GenerateInfo(first.tokens[:, None], first.logprobs[:, None], first.done)


@program()
def step(
    runner: Runner,
    drafter: Drafter,
    state: SpeculativeState,
    proposal: Proposal | None = None,
    bitmask: Any = None,
) -> tuple[SpeculativeState, GenerateInfo]:
    """`speculative_step`, on checked arguments."""
    proposal = next_drafts(drafter, state) if proposal is None else up_to_date(proposal, state)
    after = advance(runner, drafter, state, proposal, bitmask)
    tokens, logprobs = outputs.since(
        after.output, state.output.lengths, state._drafted.shape[1] + 1
    )
    return after, GenerateInfo(tokens, logprobs, after.done)


@program()
def _generate(
    runner: Runner, drafter: Drafter, prefill: Prefill, request: Request, options: Options
) -> Speculation:
    state, _ = start(runner, drafter, prefill, request, options, tree_of(drafter))
    output = until_done(lambda state: step(runner, drafter, state)[0], state).output
    return outputs.by_sample(output, prefill.copies)


_by_sample = program("copies")(outputs.by_sample)


@program()
def _start_apart(
    runner: Runner, drafter: Drafter, prefill: Prefill, request: Request, options: Options
) -> SpeculativeState:
    """A state that can be donated. Without the copies it could hold the caller's own arrays."""
    state, _ = start(runner, drafter, prefill, request, options, tree_of(drafter))
    return jax.tree.map(jnp.copy, state)


def _cut_down(tree: AnyTree | None, policy: Any, batch: int) -> tuple[AnyTree | None, int]:
    """The tree within the policy's longest draft, and that length."""
    depth = max(policy.sizes[-1].depth if isinstance(policy, AutoPolicy) else policy.max_length, 1)
    if tree is None:
        return None, depth
    if isinstance(tree, DynamicTree):
        nodes = policy.sizes[-1].nodes if isinstance(policy, AutoPolicy) else tree.num_nodes
        tree = replace(tree, num_nodes=max(nodes, 2), depth=min(depth, tree.depth))
    else:
        tree = prune(tree_per_request(tree, batch), depth)
    return tree, max(tree.depth, 1)


def _or_zeros(
    hidden: Float[Array, "batch width"] | None, runner: Runner, target: GenerateState, nodes: int
) -> Float[Array, "batch width"] | None:
    """Zeros for a model that gives its hidden states only after a tree."""
    if hidden is not None:
        return hidden
    blank = jnp.full((len(target.done), nodes), -1, jnp.int32)
    reader, tree = guided(runner, target._request.processors), from_parents(blank, depth=1)
    read = jax.eval_shape(read_tree, reader, blank, tree, target.cache)
    return None if read.hidden is None else jnp.zeros_like(read.hidden)[:, 0]


def _runners(target: Runner, drafter: Drafter) -> list[Runner]:
    return [target, as_runner(drafter.model)] if isinstance(drafter, ModelDrafter) else [target]


def _start_drafter(drafter: Drafter, prefill: Prefill) -> Any:
    if type(drafter) is ModelDrafter:
        return start_drafting(drafter, prefill)
    takes_inputs = "inputs" in inspect.signature(drafter.init).parameters
    given = prefill.prompts, prefill.inputs
    prompts, inputs = for_each_sample(given, len(prefill.prompts), prefill.copies or 1)
    return drafter.init(prompts, prefill.room, **({"inputs": inputs} if takes_inputs else {}))
