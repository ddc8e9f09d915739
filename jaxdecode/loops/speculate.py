"""A whole speculative generation, at once or a step at a time."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_count, jitted
from jaxdecode._core.prompts import Prompts, as_prompts, pad_on_the_right
from jaxdecode.loops import generate
from jaxdecode.loops.drafters import Drafter, tree_of
from jaxdecode.loops.generate import GenerateInfo
from jaxdecode.loops.generation import Generation
from jaxdecode.loops.guided import guided
from jaxdecode.loops.model import check_model, extend_tree
from jaxdecode.loops.model_drafter import ModelDrafter
from jaxdecode.loops.request import Request
from jaxdecode.loops.speculation import (
    Proposal,
    Speculation,
    SpeculativeState,
    Target,
    advance,
    propose,
)
from jaxdecode.loops.verifying import Options
from jaxdecode.processors.pipeline import as_bitmask
from jaxdecode.processors.processor import Processors
from jaxdecode.reductions import Implementation, vary_like
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.speculative.chain import Method, as_threshold
from jaxdecode.speculative.policies import AcceptanceRate, FixedPolicy, Policy
from jaxdecode.trees.tree import Tree, prune, tree_per_request

DRAFTS = 4
_TREE_METHODS = ("extend_tree", "keep_path")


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
    options = max_new_tokens, filtered_logprobs, vocab_size, implementation
    request = Request.of(key, params, eos, budget, processors, *options)
    checked = check_speculation(model, drafter, drafts, method, threshold)
    return _generate(model, drafter, as_prompts(prompts), request, checked)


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
) -> tuple[SpeculativeState, GenerateInfo]:
    """Starts what `speculative_generate` would run, up to each row's first token.

    The info is as from `speculative_step`, with one column. `bitmask` limits that token.
    """
    options = max_new_tokens, filtered_logprobs, vocab_size, implementation
    request = Request.of(key, params, eos, budget, processors, *options)
    checked = check_speculation(model, drafter, drafts, method, threshold)
    return start(
        model, drafter, as_prompts(prompts), request, checked, tree_of(drafter), as_bitmask(bitmask)
    )


@jitted()
def speculative_propose(drafter: Drafter, state: SpeculativeState) -> Proposal:
    """The first half of `speculative_step`, for a caller that must see the drafts to mask them."""
    running = (~state.done).sum(dtype=jnp.int32)
    return propose(drafter, state, state._options.policy(running, state._rate.value))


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
    return _step(model, drafter, state, proposal, as_bitmask(bitmask))


@jitted()
def _step(
    model: Target,
    drafter: Drafter,
    state: SpeculativeState,
    proposal: Proposal | None,
    bitmask: Any,
) -> tuple[SpeculativeState, GenerateInfo]:
    after = advance(model, state, proposal or speculative_propose(drafter, state), bitmask)
    return after, _news(after.output, state._target.output.lengths, state._drafted.shape[1] + 1)


def check_speculation(
    model: Any,
    drafter: Drafter,
    drafts: int | Policy | None,
    method: Method,
    threshold: Any,
    always_verify: bool = False,
) -> Options:
    """Checks the models and the options of a speculative loop."""
    tree = tree_of(drafter)
    if tree is not None and method == "lossy_threshold":
        raise ValueError("method='lossy_threshold' is for chains. A tree has 'lossy_typical'.")
    check_model(model, *(("extend", "drop") if tree is None else _TREE_METHODS))
    if not all(hasattr(drafter, name) for name in ("init", "propose")):
        raise TypeError(
            "drafter must be jd.ModelDrafter(model), jd.PromptLookup() or another jd.Drafter, "
            f"got {type(drafter).__name__}."
        )
    if isinstance(drafter, ModelDrafter):
        more = () if tree is None else _TREE_METHODS
        check_model(drafter.model, "drop", *more, name="The draft model")
        digests = {getattr(each, "_vocabulary", None) for each in (model, drafter.model)}
        if len(digests - {None}) > 1:
            raise ValueError(
                "The draft model and the target have different tokenizers. "
                "Draft with a model of the same family, or with prompt lookup."
            )
    if drafts is None:
        drafts = DRAFTS if tree is None else tree.depth
    policy = drafts if callable(drafts) else FixedPolicy(check_count("drafts", drafts, 0))
    return Options(policy, as_threshold(method, threshold), method, always_verify)


@jitted()
def start(
    model: Target,
    drafter: Drafter,
    prompts: Int32[Array, "batch length"],
    request: Request,
    options: Options,
    tree: Tree | None,
    bitmask: Any = None,
) -> tuple[SpeculativeState, GenerateInfo]:
    """`speculative_init`, on checked arguments."""
    width, hidden = max(options.policy.max_length, 1), None
    if tree is not None:
        tree = prune(tree_per_request(tree, len(prompts)), width)
        width = max(tree.depth, 1)
    # A row that has ended is still fed its last token, and drafts after it.
    room = request.max_new_tokens + (width + 1 if tree is None else tree.num_nodes)
    for each in (model, getattr(drafter, "model", None)):
        if prompts.shape[1] + room - 1 > (most := getattr(each, "max_length", math.inf)):
            raise ValueError(
                f"prompts of {prompts.shape[1]} tokens, counting padding, max_new_tokens="
                f"{request.max_new_tokens} and {room - request.max_new_tokens} places for drafts "
                f"are too long for a model that reads at most {most} tokens. Shorten one."
            )
    target, _ = generate.start(model, prompts, request, room, bitmask)
    if tree is not None:
        read = jax.eval_shape(
            extend_tree, guided(model, request.processors), tree.depths, tree, target.cache
        )
        hidden = None if read[1] is None else jnp.zeros_like(read[1])[:, 0]
    zeros = jnp.zeros((len(prompts), width), jnp.int32)
    drafter_state, rate = drafter.init(pad_on_the_right(prompts), room), AcceptanceRate.initial()
    state = SpeculativeState(target, drafter_state, zeros, zeros, rate, options, tree, hidden)
    return state, _news(target.output, zeros[:, 0], 1)


@jitted()
def _generate(
    model: Target,
    drafter: Drafter,
    prompts: Int32[Array, "batch length"],
    request: Request,
    options: Options,
) -> Speculation:
    state, _ = start(model, drafter, prompts, request, options, tree_of(drafter))
    return lax.while_loop(
        lambda state: ~state.done.all(),
        lambda state: speculative_step(model, drafter, state)[0],
        vary_like(state, state),
    ).output


def _news(output: Generation, old_lengths: Int32[Array, " batch"], width: int) -> GenerateInfo:
    places = old_lengths[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
    tokens, values = (
        jnp.take_along_axis(part, places, axis=1, mode="fill", fill_value=fill)
        for part, fill in ((output.tokens, -1), (output.logprobs, 0))
    )
    return GenerateInfo(tokens, values, output.done)
