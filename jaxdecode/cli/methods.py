"""The ways to decode. Each yields the answers as they grow, the first time once it has compiled."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdecode.beam.params import BeamParams
from jaxdecode.cli import runtime
from jaxdecode.cli.output import Answer
from jaxdecode.loops.beam_search import beam_search_init, beam_search_step
from jaxdecode.loops.drafters import Drafter
from jaxdecode.loops.generate import generate_init, generate_step
from jaxdecode.loops.generation import FinishReason, Generation
from jaxdecode.loops.model import Model, SpeculativeModel
from jaxdecode.loops.speculate import speculative_init, speculative_propose, speculative_step
from jaxdecode.processors.bans import NoRepeatNgram
from jaxdecode.processors.penalties import Penalties
from jaxdecode.sampling.params import BASIC, SamplingParams
from jaxdecode.text import GrammarMatcher


@dataclasses.dataclass(frozen=True)
class Job:
    """Padded prompts, and where answers end. `room` is the `max_new_tokens` to compile for."""

    prompts: np.ndarray
    eos: tuple[int, ...]
    budget: int
    room: int


def sample(
    model: Model, job: Job, grammar: GrammarMatcher | None, options: argparse.Namespace
) -> Iterator[list[Answer]]:
    """Draws a token at a time."""
    state, info = _start_sampling(generate_init, job, grammar, options, model=model)
    bitmask = _next_mask(grammar, info)
    step = runtime.compile_with(generate_step, (model,), state, bitmask=bitmask)
    yield _answers(state.output)
    while not state.done.all():
        state, info = step(state, bitmask=bitmask)
        bitmask = _next_mask(grammar, info)
        yield _answers(state.output)


def speculate(
    model: SpeculativeModel,
    drafter: Drafter,
    job: Job,
    grammar: GrammarMatcher | None,
    options: argparse.Namespace,
) -> Iterator[list[Answer]]:
    """Draws a token, and any accepted drafts, at a time."""
    models = {"model": model, "drafter": drafter}
    state, info = _start_sampling(speculative_init, job, grammar, options, **models)
    propose: Any = grammar and runtime.compile_with(
        speculative_propose, (drafter,), state, consume=False
    )

    def masked_drafts() -> dict[str, Any]:
        if grammar is None:
            return {}
        grammar.advance(info)
        proposal = propose(state)
        return {"proposal": proposal, "bitmask": grammar.bitmask(proposal)}

    drafts = masked_drafts()
    step = runtime.compile_with(
        speculative_step, (model, drafter), state, consume=not grammar, **drafts
    )
    yield _answers(state.output)
    while not state.done.all():
        state, info = step(state, **drafts)
        drafts = masked_drafts()
        yield _answers(state.output)


def search(
    model: Model, job: Job, grammar: GrammarMatcher | None, options: argparse.Namespace
) -> Iterator[list[Answer]]:
    """Runs a beam search, whose best hypothesis is known only at its end."""
    params = BeamParams(
        eos=job.eos,
        length_penalty=options.length_penalty,
        early_stopping={"false": False, "true": True, "never": "never"}[options.early_stopping],
        budget=job.budget,
    )
    sizes = {"num_beams": options.num_beams, "max_new_tokens": job.room, "top_n": 1}
    given = {"model": model, "params": params} | _common(job, grammar, options)
    state, info = runtime.run_once(beam_search_init, sizes, **given)
    bitmask = _next_mask(grammar, info)
    step = runtime.compile_with(beam_search_step, (model,), state, bitmask=bitmask)
    jax.block_until_ready(state.output)
    yield [Answer([], "running", 0)] * len(job.prompts)
    while not state.done.all():
        state, info = step(state, bitmask=bitmask)
        bitmask = _next_mask(grammar, info)
    beams, answers = jax.device_get(state.output), []
    for row, score, steps in zip(beams.tokens[:, 0], beams.scores[:, 0], beams.steps, strict=True):
        tokens = row[row >= 0].tolist()
        reason = "invalid" if not tokens else "eos" if tokens[-1] in job.eos else "length"
        answers.append(Answer(tokens, reason, int(steps) - 1, float(score) if tokens else None))
    yield answers


def _start_sampling(
    init: Callable[..., Any],
    job: Job,
    grammar: GrammarMatcher | None,
    options: argparse.Namespace,
    **models: Any,
) -> Any:
    return runtime.run_once(
        init,
        {"max_new_tokens": job.room},
        key=jax.random.key(options.seed),
        # All four are always compiled in, so that any flags share one program.
        params=SamplingParams(**{name: vars(options)[name] for name in BASIC}),
        eos=job.eos,
        budget=job.budget,
        **_common(job, grammar, options),
        **models,
    )


def _common(
    job: Job, grammar: GrammarMatcher | None, options: argparse.Namespace
) -> dict[str, Any]:
    repetition, size = options.repetition_penalty, options.no_repeat_ngram
    processors: list[Any] = [] if repetition == 1 else [Penalties(repetition=repetition)]
    processors += [NoRepeatNgram(size)] if size else []
    bitmask = grammar and grammar.bitmask()
    return {"prompts": job.prompts, "processors": processors, "bitmask": bitmask}


def _next_mask(grammar: GrammarMatcher | None, info: Any) -> np.ndarray | None:
    if grammar is None:
        return None
    grammar.advance(info)
    return grammar.bitmask()


def _answers(output: Generation) -> list[Answer]:
    host = jax.device_get(output)
    rows = zip(host.tokens, host.finish_reason, host.target_calls, strict=True)
    return [
        Answer(tokens[tokens >= 0].tolist(), FinishReason(reason).name.lower(), int(calls))
        for tokens, reason, calls in rows
    ]
