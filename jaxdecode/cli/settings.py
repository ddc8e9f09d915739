"""From flags, and the model's own settings, to a `GenerationConfig`."""

import argparse
import sys

from jaxdecode.cli.options import BEAM_FLAGS, DEFAULT_TEMPERATURE, has_drafter
from jaxdecode.models import generation_config
from jaxdecode.models.generation_config import GenerationConfig
from jaxdecode.models.io.hub import Repository
from jaxdecode.sampling.params import BASIC

_OURS = {"do_sample": True, "temperature": DEFAULT_TEMPERATURE, "top_k": 0}
_EARLY_STOPPING = {"false": False, "true": True, "never": "never", None: None}


def read(
    options: argparse.Namespace, eos: tuple[int, ...], new_tokens: int | None
) -> GenerationConfig:
    """The flags over the model's own settings, over ours. It warns of those not honoured.

    `new_tokens` is the limit on an answer if neither has one.
    """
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
    if not stated.keys() & {"max_length", "max_new_tokens"}:
        stated = stated | {"max_new_tokens": new_tokens}
    config = generation_config.from_settings(model, stated, flags)
    if config.num_beams == 1 and not options.num_beams:
        for name in (name for name in BEAM_FLAGS if name in flags):
            raise ValueError(f"--{name.replace('_', '-')} needs --num-beams.")
    if config.unsupported:
        print(generation_config.describe_unsupported(config, repository), file=sys.stderr)
    return config
