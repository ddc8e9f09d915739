"""From flags, and perhaps the model's own settings, to what a loop takes."""

import argparse
import dataclasses
import operator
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
    """What to decode.

    Attributes:
      options: for `stream`. Each prompt's budget is what it would get alone.
      padding: how many places the padded prompts and `max_new_tokens` take that no row will use.
    """

    prompts: np.ndarray
    params: SamplingParams | BeamParams
    options: dict[str, Any]
    padding: int


def read(options: argparse.Namespace, eos: tuple[int, ...]) -> GenerationConfig:
    """The flags over the model's own settings, over ours. It warns of those not honoured."""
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
    stated = {name: value for name, value in own.items() if value is not None}
    if options.model_defaults is False:
        stated = _OURS
    elif options.model_defaults is None:
        stated = _OURS | {"do_sample": stated.get("num_beams", 1) == 1} | stated
    config = generation_config.from_settings(model, stated, flags)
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
    lengths = [len(tokens) for tokens in prompts]
    starts = [1] * len(prompts) if max_encoder_length else lengths
    budget = [
        _budget(config, options, length, most=max_length - start + 1)
        for length, start in zip(lengths, starts, strict=True)
    ]
    room = runtime.round_up(max(budget), max_length)
    width = runtime.round_up(max(lengths), max_encoder_length or max_length)
    used = max(map(operator.add, starts, budget))
    # Among a model's own settings, one beam means no search, as in Transformers.
    searches = config.num_beams > 1 or (options.num_beams and not options.model_defaults)
    return Job(
        prompts=np.array([tokens + [-1] * (width - len(tokens)) for tokens in prompts], np.int32),
        params=generation_config.beam_params(config, budget) if searches else _sampling(config),
        options={
            "max_new_tokens": room,
            "budget": budget,
            "eos": config.settings["eos_token_id"],
            "processors": generation_config.processors(config, np.array(lengths), np.array(budget)),
            "inputs": inputs,
            **({"num_beams": config.num_beams, "top_n": 1} if searches else {}),
        },
        padding=(1 if max_encoder_length else width) + room - used,
    )


def _budget(config: GenerationConfig, options: argparse.Namespace, length: int, most: int) -> int:
    """For a prompt of this length, after which the model has room for at `most` new tokens."""
    if options.max_new_tokens is None:
        return min(generation_config.max_new_tokens(config, length) or DEFAULT_NEW_TOKENS, most)
    if options.max_new_tokens > most:
        raise ValueError(
            f"A prompt of {length} tokens is too long for --max-new-tokens "
            f"{options.max_new_tokens}: there is room for {most} new tokens."
        )
    return options.max_new_tokens


def _sampling(config: GenerationConfig) -> SamplingParams:
    """All four basic settings are always compiled in, so that any flags share one program."""
    given: Any = vars(generation_config.sampling_params(config))
    missing: Any = {name: off for name, off in BASIC.items() if given[name] is None}
    return SamplingParams(**given | missing)
