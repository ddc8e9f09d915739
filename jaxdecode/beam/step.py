"""One step of beam search.

Stages 1 and 2, which are reductions over the vocabulary, give each beam's best tokens. Stage 3
merges them. It is written for one request, and mapped over the batch.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32

from jaxdecode import reductions
from jaxdecode._core.arguments import as_float32, check_leading, check_scores
from jaxdecode._core.pytrees import replace
from jaxdecode._core.sharding import over_devices
from jaxdecode._core.stopping import is_eos
from jaxdecode.beam import kernel
from jaxdecode.beam.groups import in_turn
from jaxdecode.beam.params import BeamParams, Settings, beam_params_or_default
from jaxdecode.beam.ranking import are_best, join, keep_best
from jaxdecode.beam.state import BeamInfo, BeamState, Hypotheses, Links, check_state
from jaxdecode.processors.catalogue import Catalogue, with_eos
from jaxdecode.processors.history import History
from jaxdecode.processors.pipeline import Pipeline, stop_tokens, stopping
from jaxdecode.processors.processor import Processors
from jaxdecode.reductions import AxisName, Implementation, platforms
from jaxdecode.sampling.batch import VocabOptions, flatten
from jaxdecode.sampling.filtered import Filtered


class _Candidates(NamedTuple):
    totals: Float32[Array, " candidates"]
    links: Links


def beam_step(
    state: BeamState,
    logits: Float[Array, "batch beams vocab"],
    params: BeamParams | None = None,
    *,
    bias: Float[Array, "... vocab"] | None = None,
    processors: Processors = (),
    history: History | None = None,
    bitmask: ArrayLike | None = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> tuple[BeamState, BeamInfo]:
    """Extends each request's beams by a token. With the pool, this is Transformers' beam search.

    An EOS ends a hypothesis only if it ranks among the step's `num_beams` best candidates. At a
    request's last step, all of those end. Ties go to the lowest parent, then the lowest token.

    Args:
      state: from `beam_init` or the step before.
      logits: each beam's logits. Those of a dead or ended beam are ignored. A NaN in any other
        ends its request with no hypothesis.
      params: the settings.
      bias: added to the logits before the softmax: `[vocab]`, `[batch, vocab]` or like `logits`.
      processors: as in `process`, and so are `history` and `bitmask`. They act on the
        log-probabilities, which are not normalised again. A stop sequence ends a hypothesis.
      vocab_size: columns from here on are padding. Static.
      implementation: forces a back end. Static.
      axis_name: the mesh axis that the vocabulary is split over, if JAX cannot tell. Static.

    Example:
      >>> logits = jnp.log(jnp.array([[[0.5, 0.2, 0.3]] * 2]))
      >>> state, info = jd.beam_step(jd.beam_init(1, 2, 8), logits, jd.BeamParams(eos=0))
      >>> print(info.tokens, info.parents, info.done)
      [[2 1]] [[0 0]] [False]
    """
    batch, _, beams = check_state(state)
    check_scores("logits", logits, None)
    if logits.shape[:-1] != (batch, beams):
        raise ValueError(f"logits must have shape [{batch}, {beams}, vocab], got {logits.shape}.")
    bias = None if bias is None else _align_bias(bias, logits.shape)
    pipeline = Pipeline.of(processors, history, bitmask)
    return _step(state, logits, bias, params, pipeline, vocab_size, implementation, axis_name)


@over_devices(
    "logits", "vocab_size", "implementation", wide=("logits", "bias", "pipeline"), batch_rank=1
)
def _step(
    state: BeamState,
    logits: Float[Array, "batch beams vocab"],
    bias: Float32[Array, "#batch #beams vocab"] | None,
    params: BeamParams | None,
    pipeline: Pipeline,
    vocab_size: int | None,
    implementation: Implementation | None,
    axis_name: AxisName,
) -> tuple[BeamState, BeamInfo]:
    batch, max_new_tokens, beams = check_state(state)
    settings = Settings.of(params, batch, max_new_tokens)
    vocab_options = VocabOptions(vocab_size, implementation, axis_name)
    if bias is not None:
        logits = logits.astype(jnp.float32) + bias
    stop_ids = stop_tokens(pipeline.processors, pipeline.history)
    has_catalogue = any(isinstance(each, Catalogue) for each in pipeline.processors)
    if (stop_ids is not None or has_catalogue) and state._pool is None:
        raise ValueError(
            "Stop sequences and catalogues need the pool of finished hypotheses. Pass pool=True."
        )
    pipeline = replace(pipeline, processors=with_eos(pipeline.processors, settings.eos))

    # All the next beams could extend one beam, whose best tokens could all be EOS or stop tokens.
    # So each beam offers that many candidates more than the width.
    ends = (
        0
        if state._pool is None
        else settings.eos.shape[1] + (0 if stop_ids is None else stop_ids.shape[-1])
    )
    best = _best(logits, pipeline, beams + ends, vocab_options)
    logprobs, tokens = (part.reshape(batch, beams, -1) for part in best)

    def stops_at(tokens: Int32[Array, "batch beams some"]) -> Bool[Array, "batch beams some"]:
        return stopping(pipeline.processors, pipeline.history, tokens)

    stops = stops_at(tokens) if pipeline.processors else None
    merge = functools.partial(_merge_all, state, beam_params_or_default(params), implementation)
    if stops is None or not has_catalogue:
        return merge(logprobs, tokens, stops)

    # With no EOS, any number of tokens can end a catalogue's item. If they have taken places that
    # tokens of longer items needed, each beam also offers the best of those.
    def with_longer_items() -> tuple[BeamState, BeamInfo]:
        best = _best(logits, pipeline, tokens.shape[2], vocab_options, skip_stops=True)
        more, others = (part.reshape(tokens.shape) for part in best)
        more = jnp.where((others[..., None] == tokens[:, :, None]).any(3), -jnp.inf, more)
        pairs = (logprobs, more), (tokens, others), (stops, jnp.zeros_like(stops))
        return merge(*(jnp.concatenate(pair, axis=2) for pair in pairs))

    is_crowded = stops.any(2) & (logprobs > -jnp.inf).all(2)
    return lax.cond(is_crowded.any(), with_longer_items, lambda: merge(logprobs, tokens, stops))


def _merge_all(
    state: BeamState,
    params: BeamParams,
    implementation: Implementation | None,
    logprobs: Float32[Array, "batch beams count"],
    tokens: Int32[Array, "batch beams count"],
    stops: Bool[Array, "batch beams count"] | None,
) -> tuple[BeamState, BeamInfo]:
    given: Any = {"state": state, "params": params}
    given |= {"logprobs": logprobs, "tokens": tokens, "stops": stops}
    # Under `shard_map`, Pallas refuses a kernel that both returns arrays and writes one in place.
    is_on_mesh = not jax.sharding.get_abstract_mesh().empty
    if state._pool is None or state._groups > 1 or is_on_mesh:
        return _merge_in_xla(**given)
    sizes = tokens.shape[1], tokens.shape[1] * tokens.shape[2]
    return platforms.in_one_launch(
        "beams", sizes, kernel.merge, _merge_in_xla, implementation, **given
    )


def _merge_in_xla(
    state: BeamState,
    params: BeamParams,
    logprobs: Float32[Array, "batch beams count"],
    tokens: Int32[Array, "batch beams count"],
    stops: Bool[Array, "batch beams count"] | None,
) -> tuple[BeamState, BeamInfo]:
    settings = Settings.of(params, *check_state(state)[:2])
    stops = jnp.zeros_like(tokens, bool) if stops is None else stops
    return jax.vmap(_merge)(state, settings, logprobs, tokens, stops)


def _best(
    logits: Float[Array, "batch beams vocab"],
    pipeline: Pipeline,
    count: int,
    vocab_options: VocabOptions,
    skip_stops: bool = False,
) -> tuple[Float32[Array, "rows count"], Int32[Array, "rows count"]]:
    """Each beam's best processed log-probabilities, and their tokens."""
    rows, _ = flatten(logits, None, vocab_options)
    count = min(count, rows.vocab)
    if pipeline.is_empty:
        return reductions.best(rows, count, vocab_options.implementation)
    filtered = Filtered.of(rows, vocab_options.implementation)
    logprobs = filtered.logprobs(rows.scores, filtered.keeps(rows.scores, filtered.tokens))
    logprobs = jnp.where(jnp.isnan(rows.scores), jnp.nan, logprobs).reshape(logits.shape)
    logprobs = pipeline.apply(logprobs, rows.columns)
    if skip_stops:
        every = jnp.broadcast_to(filtered.tokens, rows.scores.shape).reshape(logits.shape)
        stops = stopping(pipeline.processors, pipeline.history, every)
        logprobs = jnp.where(stops, -jnp.inf, logprobs)
    rows, _ = flatten(logprobs, None, vocab_options)
    missing, tokens = reductions.best(rows, count, vocab_options.implementation)
    return jnp.where(tokens >= 0, rows.columns.take(rows.scores, tokens), missing), tokens


def _align_bias(bias: Float[Array, "..."], shape: tuple[int, ...]) -> Float32[Array, "..."]:
    bias = as_float32("bias", jnp.asarray(bias))  # As an array, it may hold -inf.
    if bias.shape[-1:] != shape[-1:]:
        raise ValueError(f"bias must end in the logits' width, {shape[-1]}, got {bias.shape}.")
    check_leading("bias, less its last axis,", bias.shape[:-1], shape[:-1])
    return jnp.expand_dims(bias, tuple(range(bias.ndim - 1, 2)))


class _Group(NamedTuple):
    """What each beam of a group offers, the tokens that they last took, and the group's pool."""

    scores: Float32[Array, " beams"]
    logprobs: Float32[Array, "beams count"]
    tokens: Int32[Array, "beams count"]
    stops: Bool[Array, "beams count"]
    last: Int32[Array, " beams"]
    pool: Hypotheses | None


def _merge(
    state: BeamState,
    settings: Settings,
    logprobs: Float32[Array, "beams count"],
    tokens: Int32[Array, "beams count"],
    stops: Bool[Array, "beams count"],
) -> tuple[BeamState, BeamInfo]:
    length = state.steps + 1
    last = jnp.where(state.steps > 0, Links.unpack(state._history[state.steps - 1]).tokens, -1)
    is_running = state.scores > -jnp.inf
    if state._pool is None:
        is_running &= ~is_eos(last, settings.eos)
    failed = (is_running[:, None] & jnp.isnan(logprobs)).any() | ~settings.is_valid

    def choose(group: _Group, first: Int32[Array, ""], taken: Any) -> tuple[Array, Any]:
        live, pool, done, new = _choose(group, settings, length, first, taken)
        if pool is not None and state._groups > 1:  # It must not go on while other groups do.
            live = live._replace(totals=jnp.where(done, -jnp.inf, live.totals))
        return new, (live, pool, jnp.broadcast_to(done, new.shape))

    offered = _Group(state.scores, logprobs, tokens, stops, last, state._pool)
    live, pool, done = in_turn(choose, state._groups, offered)
    if pool is not None:
        pool = pool._replace(scores=jnp.where(failed, -jnp.inf, pool.scores))
    done = done.all() | failed | (length >= settings.budget)
    return advance(state, jnp.where(failed, -jnp.inf, live.totals), live.links, done, _pool=pool)


def _choose(
    group: _Group,
    settings: Settings,
    length: Int32[Array, ""],
    first: Int32[Array, ""],
    taken: Int32[Array, " all_beams"] | None,
) -> tuple[_Candidates, Hypotheses | None, Bool[Array, ""], Int32[Array, " beams"]]:
    """A group's next beams, its pool, whether it is done, and the new tokens that it takes."""
    scores, logprobs, tokens, stops, last, pool = group
    beams, (parents, places), gains = len(tokens), jnp.indices(tokens.shape, jnp.int32), logprobs
    if taken is not None:
        repeats = (tokens[..., None] == taken[None, None]).sum(2, dtype=jnp.float32)
        gains -= settings.group_penalty * repeats
    ended = is_eos(last, settings.eos)
    if pool is None:  # A beam that has ended repeats its EOS, at no cost.
        free = jnp.where(places == 0, 0.0, -jnp.inf)
        logprobs, gains = (jnp.where(ended[:, None], free, each) for each in (logprobs, gains))
        tokens = jnp.where(ended[:, None], last[:, None], tokens)
    exists = (scores[:, None] > -jnp.inf) & ~jnp.isnan(gains)
    totals = jnp.where(exists, scores[:, None] + gains, -jnp.inf)
    keys = totals + settings.diversity_rate * parents.astype(jnp.float32)
    keys = jnp.where(totals > -jnp.inf, keys, -jnp.inf).ravel()
    links = Links(tokens, logprobs, first + parents)
    candidates = jax.tree.map(jnp.ravel, _Candidates(totals, links))
    if pool is None:
        live = keep_best(keys, beams, candidates)
        is_dead = live.totals == -jnp.inf
        is_new = ~is_dead & ~ended[live.links.parents - first]
        done = (is_eos(live.links.tokens, settings.eos) | is_dead).all()
        return live, None, done, jnp.where(is_new, live.links.tokens, -1)

    at_eos, is_last = is_eos(candidates.links.tokens, settings.eos), length >= settings.budget
    ends = at_eos | stops.ravel()
    going_on = candidates._replace(totals=jnp.where(ends, -jnp.inf, candidates.totals))
    live = keep_best(jnp.where(ends, -jnp.inf, keys), beams, going_on)
    finishes = are_best(keys, beams) & (ends | is_last)
    scores = jnp.where(finishes, settings.normalise(candidates.totals, length), -jnp.inf)
    lengths, reasons = jnp.full(len(scores), length), settings.reason(at_eos, ends, is_last)
    merged = join(pool, Hypotheses(scores, lengths, reasons, candidates.links))
    pool = keep_best(merged.scores, beams, merged)
    done = settings.is_settled(pool.scores[-1], live.totals.max(), length)
    return live, pool, done, jnp.where(live.totals > -jnp.inf, live.links.tokens, -1)


def advance(
    state: BeamState,
    scores: Float32[Array, " beams"],
    links: Links,
    done: Bool[Array, ""],
    **more: Any,
) -> tuple[BeamState, BeamInfo]:
    """Gives one request these beams and `more` fields, unless it was done already."""
    beams = jnp.arange(len(scores), dtype=jnp.int32)
    is_dead = state.done | (scores == -jnp.inf)
    no_link = Links.empty(beams.shape)._replace(parents=beams)
    links = jax.tree.map(lambda none, link: jnp.where(is_dead, none, link), no_link, links)
    new = {"scores": scores, "steps": state.steps + 1, **more}
    old = {name: getattr(state, name) for name in new}
    column = jnp.where(state.done, len(state._history), state.steps)
    state = replace(
        state,
        **jax.tree.map(lambda old, new: jnp.where(state.done, old, new), old, new),
        done=state.done | done,
        _history=state._history.at[column].set(links.pack(), mode="drop"),
    )
    return state, BeamInfo(links.tokens, links.parents, links.logprobs, state.done)
