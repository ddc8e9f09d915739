"""A model's own `generation_config.json`, as arguments of the loops."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int32

from jaxdecode._core.arguments import check_count
from jaxdecode._core.prompts import Prompts, as_prompts
from jaxdecode.beam.params import BeamParams
from jaxdecode.models import whisper_prompts
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.processors.bans import BannedWords, ForcedTokens, MinLength, NoRepeatNgram
from jaxdecode.processors.bias import LogitBias
from jaxdecode.processors.penalties import Penalties
from jaxdecode.sampling.params import SamplingParams

_NUMBER, _IDS = (int, float), (int, list)
# What is honoured, and its type.
_TYPES: dict[str, Any] = {"do_sample": bool, "early_stopping": (bool, str), "top_k": int}
_TYPES |= dict.fromkeys(["temperature", "top_p", "min_p", "typical_p"], _NUMBER)
_TYPES |= dict.fromkeys(["epsilon_cutoff", "eta_cutoff"], _NUMBER)
_TYPES |= dict.fromkeys(["length_penalty", "repetition_penalty", "diversity_penalty"], _NUMBER)
_TYPES |= dict.fromkeys(["num_beams", "num_return_sequences", "no_repeat_ngram_size"], int)
_TYPES["num_beam_groups"] = int
_TYPES |= dict.fromkeys(["max_length", "max_new_tokens", "min_length", "min_new_tokens"], int)
_TYPES |= dict.fromkeys(["eos_token_id", "forced_bos_token_id", "forced_eos_token_id"], _IDS)
_TYPES |= dict.fromkeys(["suppress_tokens", "begin_suppress_tokens"], list)
_TYPES |= dict.fromkeys(["bad_words_ids", "sequence_bias"], list)
# What Transformers takes where the file has no value.
_DEFAULTS: dict[str, Any] = dict.fromkeys(_TYPES) | {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "repetition_penalty": 1.0,
}
# What is not honoured, with the value at which it does nothing.
_OFF = {
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
} | dict.fromkeys(
    [
        *("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty"),
        *("forced_decoder_ids", "force_words_ids", "penalty_alpha", "renormalize_logits"),
    ]
)
# What changes no token: bookkeeping, speed, and how Transformers returns its results.
_INERT = (
    *("_", "output_", "cache_", "assistant_", "num_assistant_", "return_dict", "compile_"),
    *("transformers_version", "use_cache", "max_cache_len", "disable_compile", "low_memory"),
    *("prefill_chunk_size", "prompt_lookup_", "max_matching_ngram_size", "target_lookbehind"),
    *("pad_token_id", "bos_token_id", "chat_format", "max_window_size"),
)
_NEW_TOKENS = 20  # Transformers' length where none is set.


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """A model's own settings. Get them from `load_generation_config`.

    Attributes:
      settings: their values, by Transformers' names, with its defaults.
      unsupported: the names of those that would change the output and are not honoured.
    """

    settings: Mapping[str, Any]
    unsupported: tuple[str, ...]
    _model: Mapping[str, Any] = dataclasses.field(repr=False)

    @property
    def num_beams(self) -> int:
        """Above 1, `arguments` are for `beam_search`."""
        return self.settings["num_beams"]

    @property
    def num_groups(self) -> int:
        """Those of the beams."""
        return self.settings["num_beam_groups"] if self.num_beams > 1 else 1

    def arguments(self, prompts: Prompts) -> dict[str, Any]:
        """The keyword arguments of `generate`, or of `beam_search` if there are beams.

        The lengths depend on the prompts: as in Transformers, `max_length` and `min_length` count
        the decoder's prompts, with their padding.
        """
        length = as_prompts(prompts).shape[1]
        new_tokens = max_new_tokens(self, length) or _NEW_TOKENS
        returned = self.settings["num_return_sequences"]
        shared = {"max_new_tokens": new_tokens, "processors": processors(self, length, new_tokens)}
        if self.num_beams > 1:
            sizes = {"num_beams": self.num_beams, "top_n": returned}
            sizes |= {"num_groups": self.num_groups} if self.num_groups > 1 else {}
            return {"params": beam_params(self), **sizes, **shared}
        samples = {"num_samples": returned} if returned > 1 else {}
        eos = self.settings["eos_token_id"]
        return {"params": sampling_params(self), "eos": eos, **samples, **shared}

    def whisper_prompts(
        self,
        model: LanguageModel,
        features: Float[Array, "batch mel_bins frames"],
        *,
        language: str | Sequence[str] | None = None,
        task: str | None = None,
    ) -> Int32[np.ndarray, "batch length"]:
        """The tokens that tell Whisper what to do with each clip.

        Args:
          model: the Whisper model of these settings.
          features: from `audio_features`.
          language: a code or a name, such as `"nl"` or `"dutch"`, or one for each clip. Unless the
            settings name one, the model detects it, which takes a pass of its encoder.
          task: `"transcribe"`, or `"translate"` into English.
        """
        if self._model.get("model_type") != "whisper":
            raise ValueError("whisper_prompts needs the settings of a Whisper model.")
        return whisper_prompts.prompts(self.settings, model, features, language, task)


def load_generation_config(
    name: Name, *, revision: str | None = None, subfolder: str | None = None, **overrides: Any
) -> GenerationConfig:
    """Reads `generation_config.json`, or for an older model the same settings in `config.json`.

    A setting that would change the output and cannot be honoured gets a warning that names it.

    Args:
      name: a name on the Hugging Face Hub, or a folder.
      revision: a branch, tag or commit on the Hub.
      subfolder: where in the repository or folder the files lie.
      **overrides: settings to use in place of the file's, by Transformers' names, such as
        `num_beams=1`. `None` gives a setting its default.
    """
    repository = Repository(name, revision, subfolder)
    model, own = read_settings(repository)
    for unknown in overrides.keys() - _DEFAULTS.keys() - own.keys():
        raise TypeError(f"{unknown} is not a setting that can be overridden: {sorted(_DEFAULTS)}.")
    config = from_settings(model, own, overrides)
    if config.unsupported:
        warnings.warn(describe_unsupported(config, repository), stacklevel=2)
    return config


def read_settings(repository: Repository) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's config, and its generation settings."""
    model = repository.settings("config.json")
    own = repository.settings("generation_config.json")
    if not own:
        repository.require("config.json")
        known = {*_DEFAULTS, *_OFF, "decoder_start_token_id"}
        own = {name: value for name, value in model.items() if name in known}
    return model, own


def from_settings(
    model: Mapping[str, Any], own: Mapping[str, Any], overrides: Mapping[str, Any]
) -> GenerationConfig:
    """Checks the settings, so that a bad one is named before a model is loaded."""
    merged = {**own, **overrides}
    for limit in ("max", "min"):  # A length in new tokens would win over the caller's total.
        if overrides.get(f"{limit}_length") and f"{limit}_new_tokens" not in overrides:
            merged.pop(f"{limit}_new_tokens", None)
    merged |= {name: list(value) for name, value in merged.items() if isinstance(value, tuple)}
    given = {name: value for name, value in merged.items() if value is not None}
    settings = _DEFAULTS | {"eos_token_id": model.get("eos_token_id")} | given
    for name in _TYPES.keys() & given.keys():
        if not isinstance(value := given[name], _TYPES[name]):
            raise ValueError(f"The generation setting {name} has the wrong type: {value!r:.60}.")
        if name.startswith(("num_", "max_")):
            check_count(name, value, 1)
    config = GenerationConfig(settings, tuple(_unsupported(settings, model)), model)
    if config.num_beams % config.num_groups:
        raise ValueError(
            f"num_beam_groups={config.num_groups} must divide num_beams={config.num_beams}."
        )
    try:  # These check the values.
        (beam_params if config.num_beams > 1 else sampling_params)(config)
        processors(config, length=1, new_tokens=1)
    except TypeError as error:
        raise ValueError(f"The generation settings hold a malformed list: {error}") from error
    return config


def describe_unsupported(config: GenerationConfig, repository: Repository) -> str:
    """A sentence for the user."""
    listed = ", ".join(f"{name}={config.settings[name]!r:.60}" for name in config.unsupported)
    return f"jaxdecode cannot honour these settings of {repository}, and decodes without: {listed}."


def sampling_params(config: GenerationConfig) -> SamplingParams:
    """The temperature, and the filters that are on."""
    settings = config.settings
    if not settings["do_sample"]:
        return SamplingParams(temperature=0)
    return SamplingParams(
        temperature=settings["temperature"],
        top_k=settings["top_k"] or None,
        top_p=None if settings["top_p"] == 1 else settings["top_p"],
        min_p=settings["min_p"] or None,
        typical_p=None if settings["typical_p"] == 1 else settings["typical_p"],
        epsilon=settings["epsilon_cutoff"] or None,
        eta=settings["eta_cutoff"] or None,
    )


def beam_params(config: GenerationConfig, budget: Any = None) -> BeamParams:
    """How hypotheses end and rank."""
    return BeamParams(
        eos=config.settings["eos_token_id"],
        length_penalty=config.settings["length_penalty"],
        early_stopping=config.settings["early_stopping"],
        group_penalty=config.settings["diversity_penalty"],
        budget=budget,
    )


def max_new_tokens(config: GenerationConfig, length: int) -> int | None:
    """After prompts of this length, if the settings have a limit."""
    settings, start = config.settings, _decoder_length(config, length)
    if settings["max_new_tokens"] or not (total := settings["max_length"]):
        return settings["max_new_tokens"]
    if config._model.get("model_type") == "whisper":  # Its prompt counts only at the model's limit.
        total = min(total + start, config._model.get("max_target_positions", 448))
    if total <= start:
        raise ValueError(
            f"The model's max_length={total} leaves no room after a prompt of {start} tokens. "
            "Set max_new_tokens."
        )
    return total - start


def processors(config: GenerationConfig, length: Any, new_tokens: Any) -> list[Any]:
    """The penalties, bans and forced tokens. The two lengths are shared, or one for each prompt."""
    settings, start = config.settings, _decoder_length(config, length)
    eos, found = settings["eos_token_id"], list[Any]()
    if biases := settings["sequence_bias"]:
        found.append(LogitBias({tuple(tokens): bias for tokens, bias in biases}))
    if settings["repetition_penalty"] != 1:
        found.append(Penalties(repetition=settings["repetition_penalty"]))
    if size := settings["no_repeat_ngram_size"]:
        found.append(NoRepeatNgram(size))
    lone_eos = [[token] for token in np.atleast_1d(eos).tolist()]  # Transformers never bans these.
    words = [word for word in settings["bad_words_ids"] or [] if word not in lone_eos]
    if words := words + [[token] for token in settings["suppress_tokens"] or []]:
        found.append(BannedWords(words))
    least = settings["min_new_tokens"]
    least = (settings["min_length"] or 0) - start if least is None else least
    if np.any(least > 0) and eos is not None:
        found.append(MinLength(np.maximum(least, 0), eos))
    forces_first = np.equal(start, 1) & (settings["forced_bos_token_id"] is not None)
    if suppressed := settings["begin_suppress_tokens"]:  # At the first token that is not forced.
        found.append(MinLength(1 + forces_first, suppressed))
    if forces_first.any():
        found.append(ForcedTokens(settings["forced_bos_token_id"], np.where(forces_first, 0, -1)))
    if settings["forced_eos_token_id"] is not None:
        found.append(ForcedTokens(settings["forced_eos_token_id"], position=new_tokens - 1))
    return found


def _decoder_length(config: GenerationConfig, length: Any) -> Any:
    """BART and T5 give the prompt to their encoder, and decode from one token."""
    return 1 if config._model.get("model_type") in ("bart", "t5") else length


def _unsupported(settings: Mapping[str, Any], model: Mapping[str, Any]) -> list[str]:
    honoured = set(_DEFAULTS)
    if settings["num_beams"] > 1:  # Beams are searched for, and never sampled.
        honoured.remove("do_sample")
    if model.get("model_type") == "whisper":
        honoured |= whisper_prompts.HONOURED
    start = settings.get("decoder_start_token_id")
    if model.get("decoder_start_token_id", start) == start:  # The model starts from its own.
        honoured.add("decoder_start_token_id")
    return [
        name
        for name, value in settings.items()
        if value
        and value != _OFF.get(name)
        and name not in honoured
        and not name.startswith(_INERT)
    ]
