"""The method that searches with beams."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdecode._core.mesh import program
from jaxdecode._core.pytrees import pytree, replace
from jaxdecode._core.stopping import FinishReason
from jaxdecode.beam.finalize import Beams, beam_finalize
from jaxdecode.beam.params import BeamParams
from jaxdecode.beam.state import BeamInfo, BeamState, beam_init
from jaxdecode.beam.step import beam_step
from jaxdecode.contract.guidance import guided, separate
from jaxdecode.contract.runner import Prefill
from jaxdecode.loops.method import Method, State
from jaxdecode.loops.options import LoopRequest
from jaxdecode.processors.history import history_init


@pytree
class BeamSearchState(State):
    """A beam search on a model, under way."""

    _beams: BeamState
    _last: BeamInfo | None = None

    @property
    def output(self) -> Beams:
        """The best hypotheses so far."""
        return _finalize(self._beams, _params(self._request), self._request.top_n or None)

    @property
    def done(self) -> Bool[Array, " batch"]:
        """Whether each request has ended."""
        return self._beams.done

    def _stop(self, requests: Bool[Array, " batch"]) -> Self:
        return replace(self, _beams=replace(self._beams, done=self.done | requests))

    def _news(self, before: Self | None, steps: int) -> dict[str, Array]:
        """A request's hypotheses come all at once, since until it ends any of them may give way."""
        beams, done = self.output, self.done[:, None]
        is_new = (done if before is None else done & ~before.done[:, None])[..., None]
        return {
            "tokens": jnp.where(is_new, beams.tokens, -1),
            "logprobs": jnp.where(is_new, beams.logprobs, 0),
            "scores": jnp.where(done, beams.scores, -jnp.inf),
            "finish_reason": jnp.where(done, beams.finish_reason, FinishReason.RUNNING.value),
            "target_calls": jnp.maximum(beams.steps - 1, 0)[:, None] + 0 * beams.lengths,
        }


@pytree
class BeamSearch(Method):
    """See `jd.beam_search`."""

    @program()
    def init(self, request: LoopRequest, prefill: Prefill, bitmask: Any = None) -> tuple[Any, Any]:
        prefill, history = replace(prefill.aligned(), reorders=True), None
        beams = self._start(request, len(prefill.prompts))
        beams = replace(beams, done=(prefill.prompts < 0).all(1))
        if request.processors:
            history = history_init(self.runner.decoder_prompts(prefill), request.max_new_tokens)
        logits, _, cache = guided(self.runner, request.processors).prefill(prefill)
        request = replace(request, key=None, inputs=None)
        return self._extend(BeamSearchState(cache, request, history, beams), logits, bitmask)

    @program()
    def step(self, state: Any, bitmask: Any = None, proposal: Any = None) -> tuple[Any, Any]:
        runner, last = guided(self.runner, state._request.processors), state._last
        done = jnp.repeat(state.done, last.tokens.shape[1])
        cache = runner.reorder(state.cache, last.parents)
        logits, _, cache = runner.decode(last.tokens.ravel(), cache, done)
        return self._extend(replace(state, cache=cache), logits, bitmask)

    def steps(self, state: Any, count: int) -> tuple[Any, BeamInfo]:
        after, infos = lax.scan(lambda old, _: self.step(old), state, length=count)
        infos = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), infos)
        return after, replace(infos, done=after.done)

    def _start(self, request: LoopRequest, batch: int) -> BeamState:
        assert request.num_beams is not None
        sizes = batch, request.num_beams, request.max_new_tokens
        return beam_init(*sizes, pool=request.pool, num_groups=request.num_groups)

    def _extend(
        self, state: BeamSearchState, logits: Float[Array, "rows vocab"], bitmask: Any
    ) -> tuple[BeamSearchState, BeamInfo]:
        logits = logits.reshape(*state._beams.scores.shape, -1)
        beams, info = self._choose(state, *separate(logits, state._request.processors), bitmask)
        history = state._history and state._history.reorder(info.parents).append(info.tokens)
        return replace(state, _beams=beams, _last=info, _history=history), info

    def _choose(
        self,
        state: BeamSearchState,
        logits: Float[Array, "batch beams vocab"],
        processors: Any,
        bitmask: Any,
    ) -> tuple[BeamState, BeamInfo]:
        return beam_step(
            state._beams,
            logits,
            _params(state._request),
            bias=state._request.bias,
            processors=processors,
            history=state._history,
            bitmask=bitmask,
            **state._request.vocab_options._asdict(),
        )


def _params(request: LoopRequest) -> BeamParams:
    return replace(request.params, eos=request.eos, budget=request.budget)


@program("top_n")
def _finalize(beams: BeamState, params: BeamParams, top_n: int | None) -> Beams:
    return beam_finalize(beams, params, top_n=top_n)
