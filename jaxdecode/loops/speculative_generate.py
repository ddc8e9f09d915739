"""A whole speculative generation, at once or a step at a time."""

import dataclasses
import inspect
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxdecode._core.arguments import check_count, jitted
from jaxdecode._core.prompts import Prompts
from jaxdecode._core.pytrees import replace
from jaxdecode.contract.door import CHAIN_METHODS, TREE_METHODS, as_runner
from jaxdecode.contract.guidance import guided
from jaxdecode.contract.protocols import SpeculativeModel, TreeModel
from jaxdecode.contract.runner import Prefill, Runner, read_tree
from jaxdecode.drafters.draft_model import ModelDrafter, start_drafting
from jaxdecode.drafters.interface import Drafter, tree_of
from jaxdecode.loops import generate
from jaxdecode.loops import output as outputs
from jaxdecode.loops.generate import GenerateInfo
from jaxdecode.loops.request import Request, aligned
from jaxdecode.loops.speculative_step import (
    Proposal,
    Speculation,
    SpeculativeState,
    advance,
    propose,
)
from jaxdecode.loops.target_pass import Options
from jaxdecode.processors.pipeline import as_bitmask
from jaxdecode.processors.processor import Processors
from jaxdecode.reductions import Implementation, vary_like
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.speculative.chain import Method, as_threshold
from jaxdecode.speculative.policies import AcceptanceRate, FixedPolicy, Policy
from jaxdecode.trees.tree import Tree, prune, tree_per_request

DRAFTS = 4
Target: TypeAlias = SpeculativeModel | TreeModel


def speculative_generate(
    key: PRNGKeyArray,
    model: Target,
    drafter: Drafter,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    drafts: int | Policy | None = None,
    method: Method = "block",
    threshold: Any = None,
    eos: Any = None,
    budget: Any = None,
    processors: Processors = (),
    filtered_logprobs: bool = False,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    inputs: Any = None,
) -> Speculation:
    """As `generate`, with the same distribution, but several tokens from each pass of the model.

    Args:
      key: one key, or one per prompt.
      model: the target. See `SpeculativeModel`, or for a drafter of trees `TreeModel`.
      drafter: a `ModelDrafter`, a `PromptLookup`, a `MedusaDrafter`, or your own `Drafter`.
      prompts: as in `generate`, and so are all the arguments that are not listed here.
      drafts: how many tokens to draft at each step, which is static, or a policy such as
        `TablePolicy` or `ThroughputPolicy`. A step with no drafts is a plain decoding step. For
        a tree it is the depth to cut it down to. By default it is 4, or the whole tree.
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
        eos=eos,
        budget=budget,
        processors=processors,
        max_new_tokens=max_new_tokens,
        filtered_logprobs=filtered_logprobs,
        vocab_size=vocab_size,
        implementation=implementation,
    )
    runner, drafter = as_models(model, drafter)
    options = as_options(drafter, drafts, method, threshold)
    return _generate(runner, drafter, request.prefill(prompts, inputs), request, options)


def speculative_init(
    key: PRNGKeyArray,
    model: Target,
    drafter: Drafter,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: int,
    drafts: int | Policy | None = None,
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
        eos=eos,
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
    return start(runner, drafter, prefill, request, options, tree_of(drafter), as_bitmask(bitmask))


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
    return runner, drafter


def as_options(
    drafter: Drafter,
    drafts: int | Policy | None,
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
    policy = drafts if callable(drafts) else FixedPolicy(check_count("drafts", drafts, 0))
    return Options(policy, as_threshold(method, threshold), method, always_verify)


@jitted()
def start(
    runner: Runner,
    drafter: Drafter,
    prefill: Prefill,
    request: Request,
    options: Options,
    tree: Tree | None,
    bitmask: Any = None,
) -> tuple[SpeculativeState, GenerateInfo]:
    """`speculative_init`, on checked arguments."""
    (batch, length), width, hidden = prefill.prompts.shape, max(options.policy.max_length, 1), None
    if tree is not None:
        tree = prune(tree_per_request(tree, batch), width)
        width = max(tree.depth, 1)
    # A row that has ended is still fed its last token, and drafts after it.
    extra = width + 1 if tree is None else tree.num_nodes
    prefill = dataclasses.replace(prefill, room=request.max_new_tokens + extra)
    for most in (each.max_length for each in _runners(runner, drafter)):
        if most is not None and length + prefill.room - 1 > most:
            raise ValueError(
                f"prompts of {length} tokens, counting padding, max_new_tokens="
                f"{request.max_new_tokens} and {extra} places for drafts "
                f"are too long for a model that reads at most {most} tokens. Shorten one."
            )
    target, first = generate.start(runner, prefill, request, bitmask)
    if tree is not None:
        reader = guided(runner, request.processors)
        read = jax.eval_shape(read_tree, reader, tree.depths, tree, target.cache)
        hidden = None if read.hidden is None else jnp.zeros_like(read.hidden)[:, 0]
    zeros = jnp.zeros((batch, width), jnp.int32)
    state = SpeculativeState(
        _target=target,
        _drafter=_start_drafter(drafter, aligned(prefill)),
        _drafted=zeros,
        _accepted=zeros,
        _rate=AcceptanceRate.initial(),
        _options=options,
        _tree=tree,
        _hidden=hidden,
    )
    return state, GenerateInfo(first.tokens[:, None], first.logprobs[:, None], first.done)


@jitted()
def next_drafts(drafter: Drafter, state: SpeculativeState) -> Proposal:
    """`speculative_propose`, on checked arguments."""
    running = (~state.done).sum(dtype=jnp.int32)
    return propose(drafter, state, state._options.policy(running, state._rate.value))


@jitted()
def step(
    runner: Runner,
    drafter: Drafter,
    state: SpeculativeState,
    proposal: Proposal | None = None,
    bitmask: Any = None,
) -> tuple[SpeculativeState, GenerateInfo]:
    """`speculative_step`, on checked arguments."""
    after = advance(runner, state, proposal or next_drafts(drafter, state), bitmask)
    tokens, logprobs = outputs.since(
        after.output, state.output.lengths, state._drafted.shape[1] + 1
    )
    return after, GenerateInfo(tokens, logprobs, after.done)


@jitted()
def _generate(
    runner: Runner, drafter: Drafter, prefill: Prefill, request: Request, options: Options
) -> Speculation:
    state, _ = start(runner, drafter, prefill, request, options, tree_of(drafter))
    return lax.while_loop(
        lambda state: ~state.done.all(),
        lambda state: step(runner, drafter, state)[0],
        vary_like(state, state),
    ).output


def _runners(target: Runner, drafter: Drafter) -> list[Runner]:
    return [target, as_runner(drafter.model)] if isinstance(drafter, ModelDrafter) else [target]


def _start_drafter(drafter: Drafter, prefill: Prefill) -> Any:
    if type(drafter) is ModelDrafter:
        return start_drafting(drafter, prefill)
    takes_inputs = "inputs" in inspect.signature(drafter.init).parameters
    inputs = {"inputs": prefill.inputs} if takes_inputs else {}
    return drafter.init(prefill.prompts, prefill.room, **inputs)
