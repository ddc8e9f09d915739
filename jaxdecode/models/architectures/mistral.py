"""Mistral (Jiang et al., 2023): Llama with a sliding window."""

from jaxdecode.models.architectures.llama import Llama, Variant
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.layout import Weights


def load(config: Config, weights: Weights) -> Llama:
    """From Transformers' config and tensors."""
    return Llama.load(config, weights, Variant(windows=config.windows(lambda layer: True)))
