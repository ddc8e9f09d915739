"""Qwen2 and Qwen2.5, which add biases to Llama, and Qwen3, which norms queries and keys."""

from jaxdecode.models.architectures.llama import Llama, Variant
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.layout import Weights


def load_qwen2(config: Config, weights: Weights) -> Llama:
    """From Transformers' config and tensors."""
    return Llama.load(config, weights, Variant(_windows(config), has_qkv_bias=True))


def load_qwen3(config: Config, weights: Weights) -> Llama:
    """From Transformers' config and tensors."""
    config = config.with_defaults(head_dim=128, max_position_embeddings=32768)
    return Llama.load(config, weights, Variant(_windows(config), has_qk_norm=True))


def _windows(config: Config) -> list[int | None]:
    if not config.get("use_sliding_window", False):
        config = Config({**config.values, "sliding_window": None})
    return config.windows(lambda layer: layer >= config.get("max_window_layers", 28))
