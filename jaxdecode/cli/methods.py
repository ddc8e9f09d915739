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
from jaxdecode.loops.beam_search import beam_search
from jaxdecode.loops.drafters import Drafter
from jaxdecode.loops.generate import generate_init, generate_step
from jaxdecode.loops.generation import FinishReason, Generation
from jaxdecode.loops.model import Model, SpeculativeModel
from jaxdecode.loops.speculate import speculative_init, speculative_step
from jaxdecode.loops.speculation import SpeculativeState
from jaxdecode.sampling.params import SamplingParams


@dataclasses.dataclass(frozen=True)
class Job:
    """Padded prompts, and where answers end. `room` is the `max_new_tokens` to compile for."""

    prompts: np.ndarray
    eos: tuple[int, ...]
    budget: int
    room: int


def sample(model: Model, job: Job, options: argparse.Namespace) -> Iterator[list[Answer]]:
    """Draws a token at a time."""
    state, _ = generate_init(model=model, **_sampling(job, options))
    return _stream(runtime.compile_with(generate_step, model, state), state)


def speculate(
    model: SpeculativeModel, drafter: Drafter, job: Job, options: argparse.Namespace
) -> Iterator[list[Answer]]:
    """Draws a token, and any accepted drafts, at a time."""
    state, _ = speculative_init(model=model, drafter=drafter, **_sampling(job, options))

    def step(both: tuple[SpeculativeModel, Drafter], state: SpeculativeState) -> object:
        return speculative_step(both[0], both[1], state)

    return _stream(runtime.compile_with(step, (model, drafter), state), state)


def search(model: Model, job: Job, options: argparse.Namespace) -> Iterator[list[Answer]]:
    """Runs a beam search, whose best hypothesis is known only at its end."""
    params = BeamParams(
        eos=job.eos,
        length_penalty=options.length_penalty,
        early_stopping={"false": False, "true": True, "never": "never"}[options.early_stopping],
        budget=job.budget,
    )

    def run(model: Model, inputs: tuple[np.ndarray, BeamParams]) -> object:
        sizes = {"num_beams": options.num_beams, "max_new_tokens": job.room}
        return beam_search(model, *inputs, top_n=1, **sizes)

    compiled = runtime.compile_with(run, model, (job.prompts, params), consume=False)
    yield [Answer([], "running", 0)] * len(job.prompts)
    beams = jax.device_get(compiled((job.prompts, params)))
    answers = []
    for row, score, steps in zip(beams.tokens[:, 0], beams.scores[:, 0], beams.steps, strict=True):
        tokens = row[row >= 0].tolist()
        reason = "invalid" if not tokens else "eos" if tokens[-1] in job.eos else "length"
        answers.append(Answer(tokens, reason, int(steps) - 1, float(score) if tokens else None))
    yield answers


def _sampling(job: Job, options: argparse.Namespace) -> dict[str, Any]:
    # All four are always compiled in, so that any flags share one program.
    settings = {name: vars(options)[name] for name in ("temperature", "top_k", "top_p", "min_p")}
    return {
        "key": jax.random.key(options.seed),
        "prompts": job.prompts,
        "params": SamplingParams(**settings),
        "max_new_tokens": job.room,
        "eos": job.eos,
        "budget": job.budget,
    }


def _stream(step: Callable[[Any], Any], state: Any) -> Iterator[list[Answer]]:
    yield _answers(state.output)
    while not state.done.all():
        state, _ = step(state)
        yield _answers(state.output)


def _answers(output: Generation) -> list[Answer]:
    host = jax.device_get(output)
    rows = zip(host.tokens, host.finish_reason, host.target_calls, strict=True)
    return [
        Answer(tokens[tokens >= 0].tolist(), FinishReason(reason).name.lower(), int(calls))
        for tokens, reason, calls in rows
    ]
