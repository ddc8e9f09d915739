"""The method that draws whole sequences without replacement."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdecode._core.keys import check_keys_differ, fold_places
from jaxdecode._core.pytrees import pytree, replace
from jaxdecode._core.stopping import (
    FinishReason,
    budget_per_request,
    eos_per_request,
    first_reason,
    is_eos,
)
from jaxdecode.beam import stochastic
from jaxdecode.beam.state import BeamInfo, BeamState, Drawn, Links, beam_init
from jaxdecode.loops.beams import BeamSearch, BeamSearchState
from jaxdecode.loops.options import LoopRequest
from jaxdecode.processors.catalogue import with_eos
from jaxdecode.processors.pipeline import process, stopping
from jaxdecode.sampling.batch import key_per_row
from jaxdecode.sampling.distribution import softmax
from jaxdecode.sampling.params import SamplingParams


@pytree
class BeamSampling(BeamSearch):
    """See `jd.sample_beams`."""

    key: Any
    params: SamplingParams

    def _start(self, request: LoopRequest, batch: int) -> BeamState:
        assert request.num_beams is not None
        beams = beam_init(batch, request.num_beams, request.max_new_tokens, pool=False)
        # The order of the sequences is the same in distribution whatever the root's score is.
        return replace(beams, _drawn=Drawn(beams.scores, jnp.zeros(beams.scores.shape, jnp.int32)))

    def _choose(
        self,
        state: BeamSearchState,
        logits: Float[Array, "batch beams vocab"],
        processors: Any,
        bitmask: Any,
    ) -> tuple[BeamState, BeamInfo]:
        request, beams, history, batch = state._request, state._beams, state._history, len(logits)
        check_keys_differ(self.key, logits, axis_name=None)
        eos = eos_per_request(request.eos, batch)
        processors, size = with_eos(processors, eos), request.vocab_size
        logits = process(logits, processors, history, bitmask=bitmask, vocab_size=size)
        logprobs = jnp.log(softmax(logits, self.params, **request.vocab_options._asdict()))
        keys = fold_places(key_per_row(jax.random.clone(self.key), batch), beams.steps)
        noisy, tokens = stochastic.best_children(keys, logprobs, request.implementation)
        parents = jnp.indices(tokens.shape, jnp.int32)[1]
        children = Links(tokens, jnp.take_along_axis(logprobs, tokens, 2, mode="clip"), parents)
        endings = first_reason(
            (FinishReason.EOS, is_eos(tokens, eos)),
            (FinishReason.STOP, stopping(processors, history, tokens)),
        )
        budget = budget_per_request(request.budget, batch, request.max_new_tokens)
        return jax.vmap(stochastic.choose)(beams, noisy, children, endings, budget)
