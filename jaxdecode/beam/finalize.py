"""Reading the best sequences out of a search."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from jaxdecode._core.arguments import check_count
from jaxdecode._core.pytrees import pytree
from jaxdecode._core.sharding import over_devices
from jaxdecode._core.stopping import FinishReason, first_reason, is_eos, is_past_eos
from jaxdecode.beam.params import BeamParams, Settings
from jaxdecode.beam.ranking import join, keep_best
from jaxdecode.beam.state import BeamState, Hypotheses, Links, check_state
from jaxdecode.beam.tree import ancestors, follow


@pytree
class Beams:
    """Each request's hypotheses, best first. An empty place has score -inf and length 0.

    Attributes:
      tokens: the new tokens with their EOS, padded with -1.
      lengths: how many they are.
      scores: `sum of log-probabilities / length ** length_penalty`.
      logprobs: each token's log-probability, and 0 at padding.
      steps: how many steps each request took.
      finish_reason: each hypothesis's `FinishReason`. It is `RUNNING` for a live beam of a request
        that is not done, and `INVALID` for an empty place.
    """

    tokens: Int32[Array, "batch beams max_new_tokens"]
    lengths: Int32[Array, "batch beams"]
    scores: Float32[Array, "batch beams"]
    logprobs: Float32[Array, "batch beams max_new_tokens"]
    steps: Int32[Array, " batch"]
    finish_reason: Int32[Array, "batch beams"]


@over_devices("state", "top_n", wide=(), batch_rank=1)
def beam_finalize(
    state: BeamState, params: BeamParams | None = None, *, top_n: int | None = None
) -> Beams:
    """The best hypotheses so far. A request that is not done adds its live beams.

    It works at any step and leaves the state alone, so callers can stream.

    Args:
      state: a search.
      params: the settings of its steps.
      top_n: how many hypotheses to return, if fewer than `num_beams`. Static.

    Example:
      >>> logits, params = jnp.log(jnp.array([[[0.5, 0.2, 0.3]] * 2])), jd.BeamParams(eos=0)
      >>> state, _ = jd.beam_step(jd.beam_init(1, 2, 3), logits, params)
      >>> jd.beam_finalize(state, params).tokens
      Array([[[ 0, -1, -1],
              [ 2, -1, -1]]], dtype=int32)
    """
    batch, max_new_tokens, beams = check_state(state)
    count = beams if top_n is None else check_count("top_n", top_n, 1, beams)
    settings = Settings.of(params, batch, max_new_tokens)
    return jax.vmap(functools.partial(_finalize, count=count))(state, settings)


def _finalize(state: BeamState, settings: Settings, count: int) -> Beams:
    """For one request."""
    history, last = Links.unpack(state._history), Links.unpack(state._history[state.steps - 1])
    running = jnp.full_like(last.tokens, FinishReason.RUNNING.value)
    live = Hypotheses(state.scores, jnp.full_like(last.tokens, state.steps), running, last)
    if state._drawn is not None:  # Sampled beams are in the order drawn, which is kept.
        tokens, logprobs = (each[:count] for each in _backtrack(history, live))
        scores, reasons = state.scores[:count], state._drawn.reasons[:count]
        reasons = jnp.where((reasons == 0) & state.done, FinishReason.LENGTH.value, reasons)
    elif state._pool is None:
        tokens, logprobs = _backtrack(history, live)
        tokens = jnp.where(is_past_eos(tokens, settings.eos), -1, tokens)
        scores = settings.normalise(state.scores, (tokens >= 0).sum(1, dtype=jnp.int32))
        scores, tokens, logprobs = keep_best(scores, count, (scores, tokens, logprobs))
        at_eos = is_eos(tokens, settings.eos).any(1)
        reasons = first_reason((FinishReason.EOS, at_eos), (FinishReason.LENGTH, state.done))
    else:
        scores = jnp.where(state.done, -jnp.inf, settings.normalise(state.scores, state.steps))
        merged = join(state._pool, live._replace(scores=scores))
        best = keep_best(merged.scores, count, merged)
        scores, reasons, (tokens, logprobs) = best.scores, best.reasons, _backtrack(history, best)
    used = (scores[:, None] > -jnp.inf) & (tokens >= 0)
    return Beams(
        tokens=jnp.where(used, tokens, -1),
        lengths=used.sum(1, dtype=jnp.int32),
        scores=scores,
        logprobs=jnp.where(used, logprobs, 0.0),
        steps=state.steps,
        finish_reason=jnp.where(used.any(1), reasons, FinishReason.INVALID.value),
    )


def _backtrack(
    history: Links, hypotheses: Hypotheses
) -> tuple[Int32[Array, "beams steps"], Float32[Array, "beams steps"]]:
    last, lengths = hypotheses.last, hypotheses.lengths
    path = ancestors(history.parents, last.parents, lengths - 2)
    is_last = jnp.arange(len(path), dtype=jnp.int32)[None] == lengths[:, None] - 1
    return (
        jnp.where(is_last, last.tokens[:, None], follow(history.tokens, path, -1)),
        jnp.where(is_last, last.logprobs[:, None], follow(history.logprobs, path, 0)),
    )
