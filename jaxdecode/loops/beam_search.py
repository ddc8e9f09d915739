"""A whole beam search."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxdecode._core.mesh import program
from jaxdecode._core.prompts import Prompts
from jaxdecode._core.pytrees import pytree, replace, static
from jaxdecode._core.stopping import as_eos
from jaxdecode.beam.finalize import Beams, beam_finalize
from jaxdecode.beam.params import BeamParams, beam_params_or_default
from jaxdecode.beam.state import BeamState, beam_init
from jaxdecode.beam.step import BeamInfo, beam_step
from jaxdecode.contract.door import as_runner, own_eos
from jaxdecode.contract.guidance import guided, separate
from jaxdecode.contract.protocols import Cache, Model
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.loops.repeat import until_done
from jaxdecode.loops.request import aligned, as_prefill
from jaxdecode.processors.history import History, history_init
from jaxdecode.processors.pipeline import as_bitmask
from jaxdecode.processors.processor import Processors, in_order
from jaxdecode.reductions import Implementation


@pytree
class Search:
    """The arguments of `beam_search` that every step needs."""

    params: BeamParams | None
    processors: tuple[Any, ...]
    bias: Float[Array, "... vocab"] | None
    num_beams: int = static()
    max_new_tokens: int = static()
    top_n: int | None = static()
    pool: bool = static()
    vocab_size: int | None = static()
    implementation: Implementation | None = static()

    def prefill(self, prompts: Prompts, inputs: Any) -> Prefill:
        """What the model is to read first."""
        return as_prefill(prompts, inputs, self.max_new_tokens, self.num_beams)


@pytree
class BeamSearchState:
    """A beam search on a model, under way."""

    _beams: BeamState
    _last: BeamInfo
    _cache: Cache
    _history: History | None
    _search: Search

    @property
    def output(self) -> Beams:
        """The best hypotheses so far."""
        return _finalize(self._beams, self._search.params, self._search.top_n)

    @property
    def done(self) -> Bool[Array, " batch"]:
        """Whether each request has ended."""
        return self._beams.done

    def _stop(self, rows: Bool[Array, " batch"]) -> "BeamSearchState":
        return dataclasses.replace(
            self, _beams=dataclasses.replace(self._beams, done=self.done | rows)
        )


def beam_search(
    model: Model,
    prompts: Prompts,
    params: BeamParams | None = None,
    *,
    num_beams: int,
    max_new_tokens: int,
    top_n: int | None = None,
    pool: bool = True,
    bias: Float[Array, "... vocab"] | None = None,
    processors: Processors = (),
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    inputs: Any = None,
) -> Beams:
    """Searches for each prompt's best continuations, in one jitted loop.

    The model reads each prompt once, however many beams there are.

    Args:
      model: see `Model`.
      prompts: a list of token lists, or an array `[batch, length]` padded with -1 on either side.
      params: EOS ids, the length penalty and the rest, shared or per request. With no EOS ids, a
        model from `load_model` stops at its own.
      num_beams: the width. Static.
      max_new_tokens: the width of the result. Static.
      top_n: how many hypotheses to return, if fewer than `num_beams`. Static.
      pool: see `beam_init`. Static.
      bias: see `beam_step`, and the same for `processors`.
      vocab_size: the model's logits from this column on are padding. Static.
      implementation: forces a back end. Static.
      inputs: see `generate`.

    Example:
      >>> bigrams = jnp.log(jnp.array([[0.0, 0.6, 0.4], [0.5, 0.25, 0.25], [1.0, 0.0, 0.0]]))
      >>> model = jd.from_step(lambda table, token, position, cache: (table[token], cache), bigrams)
      >>> jd.beam_search(model, [[0]], jd.BeamParams(eos=0), num_beams=2, max_new_tokens=2).tokens
      Array([[[2, 0],
              [1, 0]]], dtype=int32)
    """
    search = Search(
        _with_own_eos(model, params),
        processors=in_order(processors),
        bias=bias,
        num_beams=num_beams,
        max_new_tokens=max_new_tokens,
        top_n=top_n,
        pool=pool,
        vocab_size=vocab_size,
        implementation=implementation,
    )
    return _run(as_runner(model), search.prefill(prompts, inputs), search)


def beam_search_init(
    model: Model,
    prompts: Prompts,
    params: BeamParams | None = None,
    *,
    num_beams: int,
    max_new_tokens: int,
    top_n: int | None = None,
    pool: bool = True,
    bias: Float[Array, "... vocab"] | None = None,
    processors: Processors = (),
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    bitmask: ArrayLike | None = None,
    inputs: Any = None,
) -> tuple[BeamSearchState, BeamInfo]:
    """Starts what `beam_search` would run: reads the prompts and takes the first step.

    `bitmask` limits the first tokens, as in `process`.
    """
    search = Search(
        _with_own_eos(model, params),
        processors=in_order(processors),
        bias=bias,
        num_beams=num_beams,
        max_new_tokens=max_new_tokens,
        top_n=top_n,
        pool=pool,
        vocab_size=vocab_size,
        implementation=implementation,
    )
    return start(as_runner(model), search.prefill(prompts, inputs), search, as_bitmask(bitmask))


def beam_search_step(
    model: Model, state: BeamSearchState, *, bitmask: ArrayLike | None = None
) -> tuple[BeamSearchState, BeamInfo]:
    """Runs the model once and extends the beams, within `bitmask[batch, beams, words]` if given."""
    return step(as_runner(model), state, as_bitmask(bitmask))


def _with_own_eos(model: Model, params: BeamParams | None) -> BeamParams:
    params = beam_params_or_default(params)
    return replace(params, eos=as_eos(own_eos(model, params.eos)))


@program()
def start(
    runner: Runner, prefill: Prefill, search: Search, bitmask: Any = None
) -> tuple[BeamSearchState, BeamInfo]:
    """`beam_search_init`, on checked arguments."""
    prefill, batch, history = aligned(prefill), len(prefill.prompts), None
    beams = beam_init(batch, search.num_beams, search.max_new_tokens, pool=search.pool)
    beams = dataclasses.replace(beams, done=(prefill.prompts < 0).all(1))
    if search.processors:
        history = history_init(runner.decoder_prompts(prefill), search.max_new_tokens)
    prefill = dataclasses.replace(prefill, reorders=True)
    logits, _, cache = guided(runner, search.processors).prefill(prefill)
    logits = logits.reshape(batch, search.num_beams, -1)
    return _extend(beams, logits, cache, history, search, bitmask)


@program()
def step(
    runner: Runner, state: BeamSearchState, bitmask: Any = None
) -> tuple[BeamSearchState, BeamInfo]:
    """`beam_search_step`, on checked arguments."""
    runner, tokens = guided(runner, state._search.processors), state._last.tokens
    cache = runner.reorder(state._cache, state._last.parents)
    done = jnp.repeat(state.done, tokens.shape[1])
    logits, _, cache = runner.decode(tokens.ravel(), cache, done=done)
    logits = logits.reshape(*tokens.shape, -1)
    return _extend(state._beams, logits, cache, state._history, state._search, bitmask)


@program()
def _run(runner: Runner, prefill: Prefill, search: Search) -> Beams:
    state, _ = start(runner, prefill, search)
    return until_done(lambda state: step(runner, state)[0], state).output


@program("top_n")
def _finalize(beams: BeamState, params: BeamParams | None, top_n: int | None) -> Beams:
    return beam_finalize(beams, params, top_n=top_n)


def _extend(
    beams: BeamState,
    logits: Float[Array, "batch beams vocab"],
    cache: Cache,
    history: History | None,
    search: Search,
    bitmask: Any,
) -> tuple[BeamSearchState, BeamInfo]:
    logits, processors = separate(logits, search.processors)
    beams, info = beam_step(
        beams,
        logits,
        search.params,
        bias=search.bias,
        processors=processors,
        history=history,
        bitmask=bitmask,
        vocab_size=search.vocab_size,
        implementation=search.implementation,
    )
    history = history and history.reorder(info.parents).append(info.tokens)
    return BeamSearchState(beams, info, cache, history, search), info
