"""Exact, fast decoding for language models in JAX."""

from jaxdecode.sampling.distribution import entropy, filter_logits, renormalize, softmax
from jaxdecode.sampling.draw import Sample, sample, sample_from_probs, sample_with_logprobs
from jaxdecode.sampling.params import SamplingParams
from jaxdecode.sampling.ranking import Logprobs, logprobs, top_k

__all__ = [
    "Logprobs",
    "Sample",
    "SamplingParams",
    "entropy",
    "filter_logits",
    "logprobs",
    "renormalize",
    "sample",
    "sample_from_probs",
    "sample_with_logprobs",
    "softmax",
    "top_k",
]
