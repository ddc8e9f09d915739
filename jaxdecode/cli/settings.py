"""From flags, and perhaps the model's own settings, to what a loop takes."""

import argparse
import dataclasses
import sys
from typing import Any

import numpy as np

from jaxdecode.beam.params import BeamParams
from jaxdecode.cli import runtime
from jaxdecode.cli.options import BEAM_FLAGS, DEFAULT_NEW_TOKENS, DEFAULT_TEMPERATURE, has_drafter
from jaxdecode.models import generation_config
from jaxdecode.models.generation_config import GenerationConfig
from jaxdecode.models.io.hub import Repository
from jaxdecode.sampling.params import BASIC, SamplingParams

_OURS = {"do_sample": True, "temperature": DEFAULT_TEMPERATURE, "top_k": 0}
_EARLY_STOPPING = {"false": False, "true": True, "never": "never", None: None}


@dataclasses.dataclass(frozen=True)
class Job:
    """What to decode. `room` is the `max_new_tokens` to compile for, and `budget` the limit."""

    prompts: np.ndarray
    inputs: Any
    params: SamplingParams | BeamParams
    num_beams: int | None
    processors: list[Any]
    eos: tuple[int, ...]
    budget: int
    room: int


def read(options: argparse.Namespace, eos: tuple[int, ...]) -> GenerationConfig:
    """The flags over the model's own settings, or over ours. It warns of those not honoured."""
    repository = Repository(options.model, options.revision)
    model, own = generation_config.read_settings(repository)
    is_whisper = model.get("model_type") == "whisper"
    if is_whisper != bool(options.audio):
        fix = (
            "Give it --audio FILE" if is_whisper else "Use --model openai/whisper-tiny, or another"
        )
        raise ValueError(f"{repository} {'reads only' if is_whisper else 'reads no'} audio. {fix}.")
    flags = {name: vars(options)[name] for name in [*BASIC, "num_beams", "length_penalty"]}
    flags |= {name: vars(options)[name] for name in ("max_new_tokens", "repetition_penalty")}
    flags["no_repeat_ngram_size"] = options.no_repeat_ngram
    flags["early_stopping"] = _EARLY_STOPPING[options.early_stopping]
    flags = {name: value for name, value in flags.items() if value is not None}
    # A flag of one method overrides the model's choice of another.
    if options.temperature == 0 or (options.num_beams and options.num_beams > 1):
        flags["do_sample"] = False
    elif flags.keys() & BASIC.keys():
        flags |= {"do_sample": True, "num_beams": 1}
    if has_drafter(options):
        flags["num_beams"] = 1
    flags |= {"eos_token_id": list(eos), "num_return_sequences": 1}
    config = generation_config.from_settings(model, own if options.model_defaults else _OURS, flags)
    if config.num_beams == 1 and not options.num_beams:
        for name in (name for name in BEAM_FLAGS if name in flags):
            raise ValueError(f"--{name.replace('_', '-')} needs --num-beams.")
    if config.unsupported:
        print(generation_config.describe_unsupported(config, repository), file=sys.stderr)
    return config


def plan(
    prompts: list[list[int]],
    inputs: Any,
    config: GenerationConfig,
    options: argparse.Namespace,
    max_length: int,
    max_encoder_length: int | None,
) -> Job:
    """Checks that the prompts and their answers fit the model, and pads them.

    `max_encoder_length` is given if the prompts go to an encoder, and so take no room from answers.
    """
    for number, tokens in enumerate(prompts, 1):
        if not tokens:
            raise ValueError(f"Prompt {number} is empty.")
        if len(tokens) > (max_encoder_length or max_length):
            raise ValueError(
                f"Prompt {number} is too long: it has {len(tokens)} tokens, and there is "
                f"room for {max_encoder_length or max_length}."
            )
    longest = max(map(len, prompts))
    most = max_length if max_encoder_length else max_length - longest + 1
    own_limit = generation_config.max_new_tokens(config, longest)
    budget = options.max_new_tokens or min(own_limit or DEFAULT_NEW_TOKENS, most)
    if budget > most:
        raise ValueError(
            f"A prompt of {longest} tokens is too long for --max-new-tokens {budget}: "
            f"there is room for {most} new tokens."
        )
    room = runtime.round_up(budget, most)
    width = runtime.round_up(longest, max_encoder_length or max_length - room + 1)
    # Among a model's own settings, one beam means no search, as in Transformers.
    searches = config.num_beams > 1 or (options.num_beams and not options.model_defaults)
    return Job(
        prompts=np.array([tokens + [-1] * (width - len(tokens)) for tokens in prompts], np.int32),
        inputs=inputs,
        params=generation_config.beam_params(config, budget) if searches else _sampling(config),
        num_beams=config.num_beams if searches else None,
        processors=generation_config.processors(config, longest, budget),
        eos=tuple(config.settings["eos_token_id"]),
        budget=budget,
        room=room,
    )


def _sampling(config: GenerationConfig) -> SamplingParams:
    """All four basic settings are always compiled in, so that any flags share one program."""
    given: Any = vars(generation_config.sampling_params(config))
    missing: Any = {name: off for name, off in BASIC.items() if given[name] is None}
    return SamplingParams(**given | missing)
