"""Exact, fast decoding for language models in JAX."""

import importlib
from types import ModuleType

from jaxdecode.loops.adapters import from_linen, from_nnx, from_step
from jaxdecode.loops.generate import (
    GenerateInfo,
    GenerateState,
    generate,
    generate_init,
    generate_step,
)
from jaxdecode.loops.generation import FinishReason, Generation
from jaxdecode.loops.model import Model
from jaxdecode.sampling.distribution import entropy, filter_logits, renormalize, softmax
from jaxdecode.sampling.draw import Sample, sample, sample_from_probs, sample_with_logprobs
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.sampling.ranking import Logprobs, logprobs, top_k

__all__ = [
    "FinishReason",
    "GenerateInfo",
    "GenerateState",
    "Generation",
    "Logprobs",
    "Model",
    "Sample",
    "SamplingParams",
    "entropy",
    "filter_logits",
    "from_linen",
    "from_nnx",
    "from_step",
    "generate",
    "generate_init",
    "generate_step",
    "logprobs",
    "renormalize",
    "sample",
    "sample_from_probs",
    "sample_with_logprobs",
    "softmax",
    "top_k",
]


def __getattr__(name: str) -> ModuleType:
    # `jd.models` loads Flax, so it waits until it is asked for.
    if name == "models":
        return importlib.import_module("jaxdecode.models")
    raise AttributeError(f"module 'jaxdecode' has no attribute {name!r}")
