"""Whisper's prompt: a start token, the language, the task, and a request for no timestamps."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxdecode._core.mesh import program
from jaxdecode.contract.runner import Prefill, Runner
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.models.whisper_languages import language_token

_READ = {"decoder_start_token_id", "forced_decoder_ids", "lang_to_id", "task", "task_to_id"}
_READ |= {"is_multilingual", "language", "no_timestamps_token_id"}
# `LLM.transcribe` reads these, or they matter only for what we do not offer.
_OTHERS = {"max_initial_timestamp_index", "compression_ratio_threshold", "logprob_threshold"}
_OTHERS |= {"no_speech_threshold", "alignment_heads", "prev_sot_token_id"}
HONOURED = _READ | _OTHERS


def prompts(
    settings: Mapping[str, Any],
    model: LanguageModel,
    features: Float[Array, "batch mel_bins frames"],
    language: str | Sequence[str] | None,
    task: str | None,
) -> Int32[np.ndarray, "batch length"]:
    """See `GenerationConfig.whisper_prompts`."""
    if (start := settings.get("decoder_start_token_id")) is None:
        raise ValueError("Whisper's generation settings need a decoder_start_token_id.")
    if language is None and "lang_to_id" in settings:
        language = settings.get("language")
    task = task or settings.get("task") or (None if language is None else "transcribe")
    # Older settings list the prompt's tokens by place. A language of `None` is to be detected.
    forced = dict(settings.get("forced_decoder_ids") or []) if task is None else {}
    if language is not None:
        forced[1] = _chosen(settings, language, len(features))
    elif forced.get(1) is None and "lang_to_id" in settings:
        forced[1] = _detected(model, features, start, list(settings["lang_to_id"].values()))
    if task is not None:
        if task not in (tasks := settings.get("task_to_id", {})):
            raise ValueError(f"task must be one of {list(tasks)} for this model, got {task!r}.")
        forced[2] = tasks[task]
    columns = [start, *(forced[place] for place in sorted(forced) if forced[place] is not None)]
    if (last := settings.get("no_timestamps_token_id")) is not None and np.any(columns[-1] != last):
        columns.append(last)
    return np.stack([np.broadcast_to(each, len(features)) for each in columns], 1).astype(np.int32)


def _chosen(settings: Mapping[str, Any], language: str | Sequence[str], clips: int) -> list[Any]:
    codes = [language] * clips if isinstance(language, str) else language
    if len(codes) != clips:
        raise ValueError(f"language has {len(codes)} codes, but there are {clips} clips.")
    ids = [settings.get("lang_to_id", {}).get(language_token(str(code))) for code in codes]
    if None in ids:
        known = " ".join(sorted(token.strip("<|>") for token in settings.get("lang_to_id", {})))
        fix = f"Give one of: {known}" if known else "This model knows only one, so leave it out"
        raise ValueError(f"language {codes[ids.index(None)]!r} is not known. {fix}.")
    return ids


def _detected(
    model: LanguageModel, features: Array, start: int, languages: list[int]
) -> Int32[np.ndarray, " batch"]:
    """The language that the model finds likeliest after the start token."""
    first, ids = np.full((len(features), 1), start, np.int32), np.array(languages, np.int32)
    return ids[jax.device_get(_likeliest(model.decoder, first, features, ids))]


@program()
def _likeliest(
    runner: Runner, prompts: Any, features: Array, tokens: Any
) -> Int32[Array, " batch"]:
    return runner.prefill(Prefill(prompts, room=1, inputs=features)).logits[:, tokens].argmax(1)
