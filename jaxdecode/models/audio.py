"""From audio files to the log-mel spectrograms that Whisper reads."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float32, Float64

from jaxdecode.models.io.audio_files import read_audio
from jaxdecode.models.language_model import LanguageModel

_RATE, _WINDOW, _HOP = 16_000, 400, 160  # Samples in a second, in a frame, and between frames.
_CODEC_PADDING = _RATE // 8  # MP3 and AAC fill up their last frame, which lengthens a clip.
_LOUDEST = 8  # Codecs, resampling and mixing overshoot 1, but not by this much.


def audio_features(
    model: LanguageModel, clips: Sequence[Any]
) -> Float32[Array, "batch mel_bins frames"]:
    """Whisper's `inputs=` for some clips of up to 30 seconds.

    Args:
      model: a Whisper model.
      clips: each is a file in any format that FFmpeg decodes, at any sample rate, whose channels
        are averaged. Or it is a 1-D array of samples at 16 kHz, between -1 and 1.

    Raises:
      ValueError: for a clip that is empty, is too long, is out of range, or is not audio.
    """
    if getattr(model, "feature_shape", None) is None:
        raise ValueError(
            "model does not read audio. Use a Whisper model, such as openai/whisper-tiny."
        )
    if isinstance(clips, str | os.PathLike) or not len(clips):
        raise ValueError("clips must be a list of at least one file or array. Wrap one clip in [].")
    assert model.feature_shape is not None
    bins, frames = model.feature_shape
    most = frames * _HOP
    samples = [_samples(clip, number, most) for number, clip in enumerate(clips)]
    filters = _mel_filters(bins)
    spectrograms = [_log_mel(np.pad(each, (0, most - len(each))), filters) for each in samples]
    return jax.device_put(np.array(spectrograms, np.float32))


def _samples(clip: Any, number: int, most: int) -> Float32[np.ndarray, " samples"]:
    if isinstance(clip, str | os.PathLike):
        name, allowed = os.fspath(clip), most + _CODEC_PADDING
        samples = read_audio(Path(clip).expanduser(), _RATE, allowed)
    else:
        name, allowed, samples = f"clips[{number}]", most, np.asarray(clip)
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise ValueError(
                f"{name} must be a file, or a 1-D array of floats at 16 kHz. "
                f"Got {samples.dtype} of shape {samples.shape}."
            )
    if len(samples) > allowed:
        raise ValueError(
            f"{name} is longer than {most / _RATE:g} seconds, which is the most that this model "
            "hears at once. Cut it into shorter clips."
        )
    if not len(samples) or not np.isfinite(samples).all():
        raise ValueError(f"{name} holds no audio, or samples that are not finite.")
    if (peak := np.abs(samples).max()) > _LOUDEST:
        raise ValueError(
            f"{name} has samples as large as {peak:g}, and they must lie between -1 and 1. "
            "Divide those in the range of int16 by 32768."
        )
    return samples[:most]


def _log_mel(
    samples: Float32[np.ndarray, " samples"], filters: Float64[np.ndarray, "bins frequencies"]
) -> Float64[np.ndarray, "bins frames"]:
    centred = np.pad(samples, _WINDOW // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(centred, _WINDOW)[::_HOP][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW + 1)[:-1])) ** 2
    logs = np.log10(np.maximum(filters @ power.T, 1e-10))
    # As in training: a range of 80 dB, scaled to lie about within -1 and 1.
    return (np.maximum(logs, logs.max() - 8) + 4) / 4


def _mel_filters(bins: int) -> Float64[np.ndarray, "bins frequencies"]:
    """Triangles of equal area on Slaney's mel scale: linear up to 1 kHz, and then logarithmic."""
    knee, step = 15, np.log(6.4) / 27
    mels = np.linspace(0, knee + np.log(_RATE / 2 / 1000) / step, bins + 2)
    edges = np.where(mels < knee, 1000 * mels / knee, 1000 * np.exp(step * (mels - knee)))
    frequencies = np.fft.rfftfreq(_WINDOW, 1 / _RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(frequencies, t, [0, 2 / (t[2] - t[0]), 0]) for t in triangles])
