"""The method that draws one token for each pass of the model."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxdecode._core.arguments import check_scores
from jaxdecode._core.keys import check_keys_differ, fold_places
from jaxdecode._core.mesh import program
from jaxdecode._core.pytrees import pytree, replace
from jaxdecode._core.stopping import budget_per_request, eos_per_request
from jaxdecode.contract.guidance import guided, separate
from jaxdecode.contract.runner import Prefill
from jaxdecode.loops import output as outputs
from jaxdecode.loops.method import Method, State
from jaxdecode.loops.options import LoopRequest
from jaxdecode.loops.output import Generation
from jaxdecode.processors.catalogue import with_eos
from jaxdecode.processors.history import history_init
from jaxdecode.processors.pipeline import Pipeline, run_pipeline, stopping
from jaxdecode.processors.processor import reads_counts
from jaxdecode.sampling import ranking
from jaxdecode.sampling.batch import flatten_keys, key_per_row
from jaxdecode.sampling.draw import sample, sample_with_logprobs

Hidden = Float[Array, "rows *length width"] | None


@pytree
class GenerateInfo:
    """What one step added. A speculative step has a further axis, of tokens and their values.

    Attributes:
      tokens: each row's new token, or -1 if it had stopped.
      logprobs: its log-probability, or 0.
      done: whether the row has now stopped.
    """

    tokens: Int32[Array, "batch *new"]
    logprobs: Float32[Array, "batch *new"]
    done: Bool[Array, " batch"]


@pytree
class GenerateState(State):
    """A generation under way.

    Attributes:
      cache: the model's cache, which lacks each row's newest token.
    """

    _output: Generation  # With a row for each sample.

    @property
    def output(self) -> Generation:
        """What has been generated so far."""
        return outputs.by_sample(self._output, self._request.num_samples)

    @property
    def done(self) -> Bool[Array, "batch *samples"]:
        """Whether each row has stopped."""
        return outputs.by_sample(self._output.done, self._request.num_samples)

    @property
    def _most_per_step(self) -> int:
        return 1

    def _stop(self, requests: Bool[Array, " batch"]) -> Self:
        rows = jnp.repeat(requests, self._request.num_samples or 1)
        return replace(self, _output=outputs.stop(self._output, rows))

    def _news(self, before: Self | None, steps: int) -> dict[str, Array]:
        output = self._output
        lengths = jnp.zeros_like(output.lengths) if before is None else before._output.lengths
        news = outputs.since(output, lengths, steps * self._most_per_step)
        news |= {"finish_reason": output.finish_reason, "target_calls": output.target_calls}
        return outputs.by_sample(news, self._request.num_samples)

    def _info(self, before: Self, steps: int) -> GenerateInfo:
        news = self._news(before, steps)
        return GenerateInfo(news["tokens"], news["logprobs"], self.done)


@pytree
class Sampling(Method):
    """See `jd.generate`."""

    @program()
    def init(self, request: LoopRequest, prefill: Prefill, bitmask: Any = None) -> tuple[Any, Any]:
        return self._init(request, prefill.aligned(), bitmask)[:2]

    @program()
    def step(self, state: Any, bitmask: Any = None, proposal: Any = None) -> tuple[Any, Any]:
        return self._step(state, bitmask)[:2]

    def steps(self, state: Any, count: int) -> tuple[Any, GenerateInfo]:
        after = lax.fori_loop(0, count, lambda _, old: self.step(old)[0], state)
        return after, after._info(state, count)

    def _init(
        self, request: LoopRequest, prefill: Prefill, bitmask: Any
    ) -> tuple[GenerateState, GenerateInfo, Hidden]:
        """`init`, and the hidden states of its pass, for a drafter."""
        logits, hidden, cache = guided(self.runner, request.processors).prefill(prefill)
        check_keys_differ(request.key, logits, axis_name=None)
        own = separate(logits, request.processors)[0]
        request = _per_row(request, prefill, check_scores("logits", own, request.vocab_size))
        history = None
        if request.processors:
            # Only a draw of one token at a time can use the counts.
            counts = reads_counts(request.processors) and prefill.room == request.max_new_tokens
            seen = prefill.for_each_row(self.runner.decoder_prompts(prefill))
            history = history_init(
                seen, request.max_new_tokens, vocab_size=own.shape[1] if counts else None
            )
        output = outputs.start(prefill.for_each_row(prefill.prompts), request)
        return *_draw(GenerateState(cache, request, history, output), logits, bitmask), hidden

    def _step(self, state: GenerateState, bitmask: Any) -> tuple[Any, GenerateInfo, Hidden]:
        """`step`, and the hidden states of its pass, for a drafter."""
        runner, output = guided(self.runner, state._request.processors), state._output
        logits, hidden, cache = runner.decode(outputs.newest(output), state.cache, output.done)
        return *_draw(replace(state, cache=cache), logits, bitmask), hidden


def _per_row(request: LoopRequest, prefill: Prefill, vocab_size: int) -> LoopRequest:
    """A key, EOS ids and a budget for each row. A prompt's samples share all but the key."""
    batch, samples = len(prefill.prompts), [prefill.copies] if prefill.copies else []
    keys = key_per_row(request.key, batch, *samples).ravel()  # type: ignore[arg-type]
    shared = dataclasses.replace(
        request,
        key=None,
        inputs=None,
        vocab_size=vocab_size,
        processors=with_eos(request.processors, eos_per_request(request.eos, batch)),
        eos=eos_per_request(request.eos, batch),
        budget=budget_per_request(request.budget, batch, request.max_new_tokens),
    )
    rows = replace(prefill.for_each_row(shared), key=flatten_keys(keys, keys.shape).words)
    # Slots have one threshold for all, whatever the number of requests that are admitted.
    return replace(rows, threshold=request.threshold) if prefill.in_slots else rows


def _draw(
    state: GenerateState, logits: Float[Array, "rows vocab"], bitmask: Any
) -> tuple[GenerateState, GenerateInfo]:
    output, request, history = state._output, state._request, state._history
    logits, processors = separate(logits, request.processors)
    if request.num_samples and bitmask is not None and bitmask.ndim > 1:
        # It has a row for each sample, or before the first token perhaps one for each prompt.
        bitmask = lax.collapse(bitmask, 0, -1)
        bitmask = jnp.repeat(bitmask, 1 if len(bitmask) == len(logits) else request.num_samples, 0)
    given = fold_places(request.keys, output.lengths), logits, request.params
    options: Any = {"processors": processors, "history": history, "bitmask": bitmask}
    options |= (vocab_options := request.vocab_options._asdict())
    if request.filtered_logprobs:
        drawn = sample_with_logprobs(*given, **options)
        tokens, logprobs = drawn.token, drawn.logprob
    else:
        tokens = sample(*given, **options)
        logprobs = ranking.logprobs(logits, tokens, **vocab_options).value
    tokens, logprobs = jnp.where(output.done, -1, tokens), jnp.where(output.done, 0.0, logprobs)
    stops = stopping(processors, history, tokens[:, None])[:, 0]
    processed, pipeline = logits, Pipeline.of(processors, history, bitmask)
    if (request.top_n or request.max_kept or request.kept_bitmask) and not pipeline.is_empty:
        processed = run_pipeline(logits, pipeline, request.vocab_size, axis_name=None)
    values = outputs.details(request, logits[:, None], processed[:, None])
    values["logprobs"] = logprobs[:, None]
    output = outputs.append(output, tokens[:, None], values, request, tokens < 0, stops)
    state = replace(state, _output=output, _history=history and history.append(tokens))
    info = GenerateInfo(tokens, logprobs, output.done)
    return state, outputs.by_sample(info, request.num_samples)
