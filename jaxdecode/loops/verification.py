"""One pass of the target over drafts, and what it adds to a generation."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.keys import fold_places
from jaxdecode.contract.guidance import separate
from jaxdecode.contract.runner import Pass, Runner, read_tree
from jaxdecode.loops import output as outputs
from jaxdecode.loops.sampling import GenerateState
from jaxdecode.processors.pipeline import Pipeline, run_pipeline, stopping
from jaxdecode.sampling.draw import sample
from jaxdecode.sampling.ranking import logprobs
from jaxdecode.speculative.chain import verify_chain, verify_ids
from jaxdecode.speculative.scores import Scores
from jaxdecode.speculative.tree import judge_tree, keys_by_depth
from jaxdecode.speculative.verdict import Limits, Verdict, count_leading
from jaxdecode.trees.tree import Tree

Logits = Float[Array, "batch positions vocab"]


class Outcome(NamedTuple):
    """What a pass of the target leaves. `hidden` is at each token that its cache has kept."""

    state: Any
    accepted: Int32[Array, " batch"]
    hidden: Float[Array, "batch kept width"] | None


def is_matched(state: GenerateState, draft_logits: Logits | None) -> bool:
    """Whether drafts are matched against what `generate` would draw, with its very keys.

    For drafts that were not sampled, no exact rule accepts more.
    """
    return draft_logits is None and state._request.threshold is None


def over_chain(
    keys: PRNGKeyArray,
    runner: Runner,
    state: GenerateState,
    fed: Int32[Array, "batch drafts+1"],
    draft_logits: Logits | None,
    bitmask: Any,
) -> Outcome:
    """Runs the model over the newest token and the drafts, and keeps what is accepted."""
    request, drafts = state._request, fed[:, 1:]
    logits, hidden, cache = runner.extend(fed, state.cache)
    raw, processed = _process(state, logits, drafts, None, bitmask)
    vocab, limits = request.vocab_options._asdict(), _limits(state)._asdict()
    if drafts.size and is_matched(state, draft_logits):
        places = state._output.lengths[:, None] + jnp.indices(fed.shape, jnp.int32)[1]
        sampled = sample(fold_places(request.keys, places), processed, request.params, **vocab)
        verdict = verify_ids(drafts, sampled, **limits)
    else:
        rule: dict[str, Any] = {"method": request.method, "threshold": request.threshold}
        verdict = verify_chain(
            keys, drafts, draft_logits, processed, request.params, **rule, **vocab, **limits
        )
    cache = runner.drop(cache, fed.shape[1] - verdict.length)
    return _emit(state, verdict, Pass(raw, hidden, cache), processed)


def over_tree(
    keys: PRNGKeyArray,
    runner: Runner,
    state: GenerateState,
    fed: Int32[Array, "batch nodes"],
    draft_logits: Logits | None,
    bitmask: Any,
    tree: Tree,
) -> Outcome:
    """Runs the model over the tree, and compacts the cache to the accepted path."""
    request = state._request
    logits, hidden, cache = read_tree(runner, fed, tree, state.cache)
    raw, processed = _process(state, logits, fed, tree, bitmask)
    if draft_logits is None:  # With the keys of `generate`, matching draws its very tokens.
        keys, draft = keys_by_depth(request.keys, state._output.lengths, tree), None
    else:
        keys, draft = keys[:, None], Scores(draft_logits, request.params)
    target = Scores(processed, request.params)
    verdict = judge_tree(
        keys, fed, draft, target, tree, request.threshold, _limits(state), *request.vocab_options
    )
    raw, processed, hidden = jax.tree.map(
        lambda array: get_in_rows(array, verdict.nodes, 0), (raw, processed, hidden)
    )
    cache = runner.keep_path(cache, verdict.nodes)
    return _emit(state, verdict, Pass(raw, hidden, cache), processed)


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
    output, request = state._output, state._request
    return Limits(request.eos, jnp.where(output.done, 0, request.budget - output.lengths))


def _emit(state: GenerateState, verdict: Verdict, kept: Pass, processed: Logits) -> Outcome:
    """Adds a verdict's tokens, up to any stop sequence, and counts the drafts among them."""
    request, history, tokens = state._request, state._history, verdict.tokens
    raw, hidden, cache = kept
    before_each = history and history.branch(tokens[:, :-1])
    stops = stopping(request.processors, before_each, tokens[..., None])[..., 0]
    length = count_leading(~stops) + 1
    tokens = jnp.where(jnp.indices(tokens.shape, jnp.int32)[1] < length[:, None], tokens, -1)
    logits, params = (processed, request.params) if request.filtered_logprobs else (raw, None)
    scored = logprobs(logits, tokens, params, **request.vocab_options._asdict()).value
    values = {"logprobs": scored, **outputs.details(request, raw, processed)}
    output = outputs.append(state._output, tokens, values, request, verdict.done, stops.any(1))
    history = history and history.append(tokens)
    after = dataclasses.replace(state, cache=cache, _output=output, _history=history)
    return Outcome(after, accepted=jnp.minimum(verdict.num_accepted, length), hidden=hidden)
