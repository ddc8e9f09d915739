"""One pass of the target over drafts, and what it adds to a generation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.keys import fold_places
from jaxdecode._core.pytrees import pytree, static
from jaxdecode._core.stopping import is_eos
from jaxdecode.contract.guidance import separate
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.runner import Runner, read_tree
from jaxdecode.loops import output as outputs
from jaxdecode.loops.generate import GenerateState
from jaxdecode.processors.pipeline import Pipeline, run_pipeline, stop_tokens
from jaxdecode.sampling.draw import sample
from jaxdecode.sampling.ranking import logprobs
from jaxdecode.speculative.auto import AutoPolicy
from jaxdecode.speculative.chain import Method, verify_chain, verify_ids
from jaxdecode.speculative.policies import Policy
from jaxdecode.speculative.scores import Scores
from jaxdecode.speculative.tree import judge_tree, keys_by_depth
from jaxdecode.speculative.verdict import Limits, Verdict, count_leading
from jaxdecode.trees.tree import Tree

Logits = Float[Array, "batch positions vocab"]


@pytree
class Options:
    """How many tokens to draft, and how to judge them.

    Attributes:
      policy: `None` stands for `"auto"` until the loop starts, and the sizes that fit are known.
      threshold: `None` unless the method is lossy.
      method: as in `verify_chain`.
      always_verify: runs the wide pass even if no drafts were found, as slots do.
    """

    policy: Policy | AutoPolicy | None
    threshold: Float32[Array, "..."] | None
    method: Method = static()
    always_verify: bool = static()


class Outcome(NamedTuple):
    """What a pass of the target leaves. `hidden` is at each token that its cache has kept."""

    target: GenerateState
    accepted: Int32[Array, " batch"]
    hidden: Float[Array, "batch kept width"] | None


def is_matched(draft_logits: Logits | None, options: Options) -> bool:
    """Whether drafts are matched against what `generate` would draw, with its very keys.

    For drafts that were not sampled, no exact rule accepts more.
    """
    return draft_logits is None and options.threshold is None


def over_chain(
    keys: PRNGKeyArray,
    runner: Runner,
    state: GenerateState,
    fed: Int32[Array, "batch drafts+1"],
    draft_logits: Logits | None,
    options: Options,
    bitmask: Any,
) -> Outcome:
    """Runs the model over the newest token and the drafts, and keeps what is accepted."""
    request, drafts = state._request, fed[:, 1:]
    if drafts.size:
        logits, _, cache = runner.extend(fed, state.cache)
    else:
        logits, _, cache = runner.decode(fed[:, 0], state.cache)
        logits = logits[:, None]
    raw, processed = _process(state, logits, drafts, None, bitmask)
    vocab, limits = request.vocab_options._asdict(), _limits(state)._asdict()
    if drafts.size and is_matched(draft_logits, options):
        places = state.output.lengths[:, None] + jnp.indices(fed.shape, jnp.int32)[1]
        sampled = sample(fold_places(request.keys, places), processed, request.params, **vocab)
        verdict = verify_ids(drafts, sampled, **limits)
    else:
        rule: dict[str, Any] = {"method": options.method, "threshold": options.threshold}
        verdict = verify_chain(
            keys, drafts, draft_logits, processed, request.params, **rule, **vocab, **limits
        )
    cache = runner.drop(cache, fed.shape[1] - verdict.length)
    return _emit(state, verdict, raw, processed, cache, hidden=None)


def over_tree(
    keys: PRNGKeyArray,
    runner: Runner,
    state: GenerateState,
    fed: Int32[Array, "batch nodes"],
    draft_logits: Logits | None,
    options: Options,
    bitmask: Any,
    tree: Tree,
) -> Outcome:
    """Runs the model over the tree, and compacts the cache to the accepted path."""
    request = state._request
    logits, hidden, cache = read_tree(runner, fed, tree, state.cache)
    raw, processed = _process(state, logits, fed, tree, bitmask)
    if draft_logits is None:  # With the keys of `generate`, matching draws its very tokens.
        keys, draft = keys_by_depth(request.keys, state.output.lengths, tree), None
    else:
        keys, draft = keys[:, None], Scores(draft_logits, request.params)
    target = Scores(processed, request.params)
    verdict = judge_tree(
        keys, fed, draft, target, tree, options.threshold, _limits(state), *request.vocab_options
    )
    raw, processed = (get_in_rows(each, verdict.nodes, 0) for each in (raw, processed))
    hidden = None if hidden is None else get_in_rows(hidden, verdict.nodes, 0)
    return _emit(state, verdict, raw, processed, runner.keep_path(cache, verdict.nodes), hidden)


def _process(
    state: GenerateState,
    logits: Logits,
    drafts: Int32[Array, "batch n"],
    tree: Tree | None,
    bitmask: Any,
) -> tuple[Logits, Logits]:
    """The model's own logits, and those after processors that see each position's own history."""
    raw, processors = separate(logits, state._request.processors)
    pipeline = Pipeline.of(
        processors, state._history and state._history.branch(drafts, tree), bitmask
    )
    if pipeline.is_empty:
        return raw, raw
    return raw, run_pipeline(raw, pipeline, state._request.vocab_size, axis_name=None)


def _limits(state: GenerateState) -> Limits:
    output, request = state.output, state._request
    return Limits(request.eos, jnp.where(output.done, 0, request.budget - output.lengths))


def _emit(
    state: GenerateState,
    verdict: Verdict,
    raw: Logits,
    processed: Logits,
    cache: Cache,
    hidden: Float[Array, "batch kept width"] | None,
) -> Outcome:
    """Adds a verdict's tokens, up to any stop sequence, and counts the drafts among them."""
    request, history, tokens = state._request, state._history, verdict.tokens
    stop_ids = stop_tokens(request.processors, history and history.branch(tokens[:, :-1]))
    stops = jnp.zeros(tokens.shape, bool) if stop_ids is None else is_eos(tokens, stop_ids)
    length = count_leading(~stops) + 1
    tokens = jnp.where(jnp.indices(tokens.shape, jnp.int32)[1] < length[:, None], tokens, -1)
    logits, params = (processed, request.params) if request.filtered_logprobs else (raw, None)
    scored = logprobs(logits, tokens, params, **request.vocab_options._asdict()).value
    output = outputs.append(
        state.output,
        tokens,
        scored,
        request.details_of(raw, processed),
        eos=request.eos,
        budget=request.budget,
        ends=verdict.done,
        stops=stops.any(1),
    )
    after = GenerateState(output, cache, request, history and history.append(tokens))
    return Outcome(after, accepted=jnp.minimum(verdict.num_accepted, length), hidden=hidden)
