"""The ways to decode. Each yields the answers as they grow, the first time once it has compiled."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdecode._core.memory import compile_if_it_fits
from jaxdecode._core.stopping import FinishReason
from jaxdecode.beam.params import BeamParams
from jaxdecode.cli.output import Answer
from jaxdecode.cli.settings import Job
from jaxdecode.contract.protocols import Model
from jaxdecode.drafters.interface import Drafter
from jaxdecode.loops.beam_search import beam_search_init, beam_search_step
from jaxdecode.loops.speculative_generate import Drafts
from jaxdecode.loops.stream import stream
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.text import GrammarMatcher


def sample(
    model: Model,
    drafter: Drafter | None,
    drafts: Drafts,
    job: Job,
    grammar: GrammarMatcher | None,
    options: argparse.Namespace,
) -> Iterator[list[Answer]]:
    """Draws tokens, with or without drafts."""
    assert isinstance(job.params, SamplingParams)
    infos = stream(
        jax.random.key(options.seed),
        model,
        job.prompts,
        job.params,
        max_new_tokens=job.room,
        eos=job.eos,
        budget=job.budget,
        processors=job.processors,
        inputs=job.inputs,
        drafter=drafter,
        drafts=drafts,
        matcher=grammar,
        # A stop string is found on the host, and the passes that are reported end with it.
        steps=1 if options.stop and options.json else None,
    )
    rows: list[list[int]] = [[] for _ in job.prompts]
    for info in infos:
        rows = [row + new[new >= 0].tolist() for row, new in zip(rows, info.tokens, strict=True)]
        yield [
            Answer(row, FinishReason(reason).name.lower(), int(calls))
            for row, reason, calls in zip(rows, info.finish_reason, info.target_calls, strict=True)
        ]


def search(model: Model, job: Job, grammar: GrammarMatcher | None) -> Iterator[list[Answer]]:
    """Runs a beam search, whose best hypothesis is known only at its end."""
    sizes: Any = {"num_beams": job.num_beams, "max_new_tokens": job.room, "top_n": 1}
    first = {"model": model, "prompts": job.prompts, "params": job.params, "inputs": job.inputs}
    first |= {"processors": job.processors, "bitmask": grammar and grammar.bitmask()}
    init = jax.jit(functools.partial(beam_search_init, **sizes))
    state, info = compile_if_it_fits(init, **first)(**first)
    bitmask, step = _next_mask(grammar, info), jax.jit(beam_search_step, donate_argnames="state")
    step = compile_if_it_fits(step, model, state, bitmask=bitmask)
    jax.block_until_ready(state.output)
    yield [Answer([], "running", 0)] * len(job.prompts)
    while not state.done.all():
        state, info = step(model, state, bitmask=bitmask)
        bitmask = _next_mask(grammar, info)
    assert isinstance(job.params, BeamParams)
    (beams, penalty), answers = jax.device_get((state.output, job.params.length_penalty)), []
    for row, length in enumerate(beams.lengths[:, 0]):
        scores = beams.logprobs[row, 0, :length].cumsum() / np.arange(1, length + 1) ** penalty
        tokens, reason = beams.tokens[row, 0, :length], FinishReason(beams.finish_reason[row, 0])
        calls = int(beams.steps[row]) - 1
        answers.append(Answer(tokens.tolist(), reason.name.lower(), calls, scores.tolist()))
    yield answers


def _next_mask(grammar: GrammarMatcher | None, info: Any) -> np.ndarray | None:
    if grammar is None:
        return None
    grammar.advance(info)
    return grammar.bitmask()
