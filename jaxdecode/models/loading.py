"""Building a model from its config and its weights."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from jaxdecode.models import files
from jaxdecode.models.checkpoint import Checkpoint, Weights, random_weights
from jaxdecode.models.config import Config
from jaxdecode.models.gpt2 import GPT2
from jaxdecode.models.language_model import Decoder, LanguageModel
from jaxdecode.models.llama import Llama
from jaxdecode.models.t5 import T5
from jaxdecode.models.tokenizer import vocabulary_digest

_KINDS: dict[str, Callable[[Config, Weights], Decoder]] = {
    "gpt2": GPT2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "t5": T5,
}
# What older exports saved, and the models compute for themselves or never read.
_DERIVED = (
    ".attn.bias",
    ".attn.masked_bias",
    ".rotary_emb.inv_freq",
    ".EncDecAttention.relative_attention_bias.weight",
)


def load_model(name: files.Name, *, dtype: DTypeLike = jnp.float32) -> LanguageModel:
    """Loads a pretrained model, which is a `jd.Model` and a Flax NNX module.

    Args:
      name: a name on the Hugging Face Hub, or a folder with `config.json` and safetensors.
      dtype: float32 or bfloat16, for the weights, the cache and the logits.

    Raises:
      FileNotFoundError: if the model or one of its files cannot be found.
      ValueError: for an architecture, a setting or a tensor that is not supported.
    """
    checkpoint = Checkpoint(name, _check_dtype(dtype))
    decoder = _build(Config(files.read_settings(files.require(name, "config.json"))), checkpoint)
    checkpoint.check_all_used(lambda tensor: tensor.endswith(_DERIVED))
    return LanguageModel(decoder, vocabulary_digest(name))


def random_model(
    key: PRNGKeyArray, config: Mapping[str, Any], *, dtype: DTypeLike = jnp.float32
) -> LanguageModel:
    """A model with random weights, for tests and benchmarks. `config` is as in `config.json`."""
    return LanguageModel(_build(Config(config), random_weights(key, _check_dtype(dtype))))


def _build(config: Config, weights: Weights) -> Decoder:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(
            f"model_type={kind!r} is not supported. jaxdecode handles: {list(_KINDS)}."
        )
    config.choice("quantization_config", None)
    return _KINDS[kind](config, weights)


def _check_dtype(dtype: DTypeLike) -> jnp.dtype:
    if jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"dtype must be float32 or bfloat16, got {jnp.dtype(dtype)}.")
    return jnp.dtype(dtype)
