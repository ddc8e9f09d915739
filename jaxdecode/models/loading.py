"""Building a model from its config and its weights."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from jaxdecode.models.architectures.gpt2 import GPT2
from jaxdecode.models.architectures.llama import Llama
from jaxdecode.models.architectures.t5 import T5
from jaxdecode.models.io.checkpoint import Checkpoint, RandomWeights, Weights
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.io.tokenizer_files import vocabulary_digest
from jaxdecode.models.language_model import LanguageModel

_KINDS: dict[str, Callable[[Config, Weights], Any]] = {
    "gpt2": GPT2.load,
    "llama": Llama.load,
    "mistral": Llama.load,
    "qwen2": Llama.load,
    "t5": T5.load,
}
# What older exports saved, and the models compute for themselves or never read.
_DERIVED = (
    ".attn.bias",
    ".attn.masked_bias",
    ".rotary_emb.inv_freq",
    ".EncDecAttention.relative_attention_bias.weight",
)


def load_model(
    name: Name,
    *,
    dtype: DTypeLike = jnp.float32,
    revision: str | None = None,
    subfolder: str | None = None,
) -> LanguageModel:
    """Loads a pretrained model, which is a `jd.Model` and a Flax NNX module.

    Args:
      name: a name on the Hugging Face Hub, or a folder with `config.json` and safetensors.
      dtype: float32 or bfloat16, for the weights, the cache and the logits.
      revision: a branch, tag or commit on the Hub.
      subfolder: where in the repository or folder the files lie.

    Raises:
      FileNotFoundError: if the model or one of its files cannot be found.
      PermissionError: if the Hub denies access.
      ConnectionError: if the Hub fails or cannot be reached, and a file is not in the cache.
      ValueError: for an architecture, a setting or a tensor that is not supported.
    """
    repository = Repository(name, revision, subfolder)
    checkpoint = Checkpoint(repository, _check_dtype(dtype))
    architecture = _build(Config(repository.settings("config.json", required=True)), checkpoint)
    checkpoint.check_all_used(lambda tensor: tensor.endswith(_DERIVED))
    return LanguageModel(architecture, vocabulary_digest(repository))


def random_model(
    key: PRNGKeyArray, config: Mapping[str, Any], *, dtype: DTypeLike = jnp.float32
) -> LanguageModel:
    """A model with random weights, for tests and benchmarks. `config` is as in `config.json`."""
    return LanguageModel(_build(Config(config), RandomWeights(key, _check_dtype(dtype))))


def _build(config: Config, weights: Weights) -> Any:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(
            f"model_type={kind!r} is not supported. jaxdecode handles: {list(_KINDS)}."
        )
    config.choice("quantization_config", None)
    # Transformers' masks and caches heed these on any model, whatever its own code says.
    config.choice("is_causal", True)
    config.choice("attention_chunk_size", None)
    if kind != "qwen2":  # Qwen2's window counts only with `use_sliding_window`.
        config.choice("sliding_window", None)
    return _KINDS[kind](config, weights)


def _check_dtype(dtype: DTypeLike) -> jnp.dtype:
    if jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
        raise ValueError(f"dtype must be float32 or bfloat16, got {jnp.dtype(dtype)}.")
    return jnp.dtype(dtype)
