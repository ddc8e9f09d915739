"""A named model, and the generation settings that it brings."""

import functools
import importlib
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxdecode.reductions import backends
from jaxdecode.sampling.params import SamplingParams


class OwnSettings:
    """What holds for a request that does not say. Without a `GenerationConfig`, nothing does."""

    def __init__(self, config: Any = None) -> None:
        self._config, self._read = config, config and _models().generation_config
        self._processors = functools.lru_cache(maxsize=1024)(self._read_processors)

    def options(self, given: Mapping[str, Any], has_drafter: bool) -> dict[str, Any]:
        """A caller who asks for one method overrides the model's choice of another."""
        if self._config is None:
            return {}
        samples = has_drafter or isinstance(given.get("params"), SamplingParams)
        beams = given.get("num_beams", None if samples else self._config.num_beams)
        if "num_beams" in given or (beams and beams > 1):
            groups = 1 if "num_beams" in given else self._config.num_groups
            return {"num_beams": beams, "num_groups": groups, "params": self._params[1]}
        return {"params": self._params[0]}

    def max_new_tokens(self, length: int) -> int | None:
        """After a prompt of this length, if the settings have a limit."""
        return self._config and self._read.max_new_tokens(self._config, length)

    def processors(self, given: Sequence[Any], length: int, budget: int) -> list[Any]:
        """Those to add to the given ones, each of which replaces the model's own of its kind."""
        kinds = set(map(type, given))
        return [each for each in self._processors(length, budget) if type(each) not in kinds]

    def _read_processors(self, length: int, budget: int) -> list[Any]:
        if self._config is None:
            return []
        return jax.device_get(self._read.processors(self._config, length, budget))

    @functools.cached_property
    def _params(self) -> tuple[Any, Any]:
        return self._read.sampling_params(self._config), self._read.beam_params(self._config)


def load(name: str | Path, options: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """The model, its tokenizer if it has one, and its settings."""
    models, place = _models(), {each: options.get(each) for each in ("revision", "subfolder")}
    repository = models.io.hub.Repository(name, **place)
    config, stated = models.generation_config.read_settings(repository)
    stated = {name: value for name, value in stated.items() if value is not None}
    if not config.get("is_encoder_decoder"):  # As in the loops, the default is a plain draw.
        stated = {"do_sample": stated.get("num_beams", 1) == 1, "top_k": 0} | stated
    settings = models.generation_config.from_settings(config, stated, {})
    if settings.unsupported:
        message = models.generation_config.describe_unsupported(settings, repository)
        warnings.warn(message, stacklevel=3)
    model = models.load_model(name, **{"dtype": usual_dtype(config), **options})
    tokenizer = models.load_tokenizer(name, **place) if model.vocabulary else None
    return model, tokenizer, settings


def _models() -> Any:
    """It loads Flax, which a user's own model may not need."""
    return importlib.import_module("jaxdecode.models")


def usual_dtype(config: Mapping[str, Any]) -> Any:
    """The checkpoint's, if the device has it. Models do not run in float16, so that is widened."""
    config = {**(config.get("text_config") or {}), **config}
    stored = config.get("dtype") or config.get("torch_dtype")
    has_it = jax.default_backend() == "tpu" or min(backends.gpu_generations(), default=0) >= 8
    return jnp.bfloat16 if stored == "bfloat16" and has_it else jnp.float32
