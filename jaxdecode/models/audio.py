"""From audio files to the log-mel spectrograms that Whisper reads."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float32, Float64

from jaxdecode.models.io.audio_files import read_audio
from jaxdecode.models.language_model import LanguageModel

_RATE, _WINDOW, _HOP = 16_000, 400, 160  # Samples in a second, in a frame, and between frames.
_CODEC_PADDING = _RATE // 8  # MP3 and AAC fill up their last frame, which lengthens a clip.
FRAMES_PER_SECOND = _RATE // _HOP
_FRAMES_AT_ONCE, _MOST_HOURS = 3000, 24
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
    bins, frames = check_hears(model)
    if isinstance(clips, str | os.PathLike) or not len(clips):
        raise ValueError("clips must be a list of at least one file or array. Wrap one clip in [].")
    most = frames * _HOP
    limit = f"{most / _RATE:g} seconds, which is the most that this model hears at once"
    limit += ". LLM.transcribe takes any length"
    samples = [_samples(clip, number, most, limit) for number, clip in enumerate(clips)]
    return jax.device_put(np.array([_log_mel(each, bins, frames) for each in samples]))


def check_hears(model: Any) -> tuple[int, int]:
    """The mel bins and the frames that a model reads."""
    if getattr(model, "feature_shape", None) is None:
        raise ValueError(
            "model does not read audio. Use a Whisper model, such as openai/whisper-tiny."
        )
    return model.feature_shape


class Spectrogram(NamedTuple):
    """That of a whole recording, which takes half the memory of its samples.

    Attributes:
      frames: how many the recording has. A short one's `features` go on with silence.
      width: how many the model hears at once.
    """

    features: Float32[np.ndarray, "mel_bins padded_frames"]
    frames: int
    width: int

    @classmethod
    def of(cls, model: LanguageModel, clip: Any, number: int) -> "Spectrogram":
        """From a clip as in `audio_features`, but of any length."""
        bins, width = check_hears(model)
        samples = _samples(
            clip, number, _MOST_HOURS * 3600 * _RATE, f"{_MOST_HOURS} hours. Cut it up"
        )
        return cls(_log_mel(samples, bins, width), max(len(samples) // _HOP, 1), width)

    def window(self, start: int) -> Float32[np.ndarray, "mel_bins width"]:
        """What the model hears from this frame on."""
        some = self.features[:, start : start + self.width]
        return np.pad(some, ((0, 0), (0, self.width - some.shape[1])))


def _samples(clip: Any, number: int, most: int, limit: str) -> Float32[np.ndarray, " samples"]:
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
        raise ValueError(f"{name} is longer than {limit}.")
    if not len(samples) or not np.isfinite(peak := np.maximum(samples.max(), -samples.min())):
        raise ValueError(f"{name} holds no audio, or samples that are not finite.")
    if peak > _LOUDEST:
        raise ValueError(
            f"{name} has samples as large as {peak:g}, and they must lie between -1 and 1. "
            "Divide those in the range of int16 by 32768."
        )
    return samples[:most]


def _log_mel(
    samples: Float32[np.ndarray, " samples"], bins: int, least_frames: int
) -> Float32[np.ndarray, "bins frames"]:
    if (silence := least_frames * _HOP - len(samples)) > 0:
        samples = np.pad(samples, (0, silence))
    centred, filters = np.pad(samples, _WINDOW // 2, mode="reflect"), _mel_filters(bins)
    frames = np.lib.stride_tricks.sliding_window_view(centred, _WINDOW)[::_HOP][:-1]
    logs = np.empty((bins, len(frames)), np.float32)
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        some = slice(start, start + _FRAMES_AT_ONCE)
        power = np.abs(np.fft.rfft(frames[some] * np.hanning(_WINDOW + 1)[:-1])) ** 2
        # As in training, they are scaled to lie about within -1 and 1.
        logs[:, some] = (np.log10(np.maximum(filters @ power.T, 1e-10)) + 4) / 4
    return np.maximum(logs, logs.max() - 2, out=logs)  # That is a range of 80 dB.


def _mel_filters(bins: int) -> Float64[np.ndarray, "bins frequencies"]:
    """Triangles of equal area on Slaney's mel scale: linear up to 1 kHz, and then logarithmic."""
    knee, step = 15, np.log(6.4) / 27
    mels = np.linspace(0, knee + np.log(_RATE / 2 / 1000) / step, bins + 2)
    edges = np.where(mels < knee, 1000 * mels / knee, 1000 * np.exp(step * (mels - knee)))
    frequencies = np.fft.rfftfreq(_WINDOW, 1 / _RATE)
    triangles = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(frequencies, t, [0, 2 / (t[2] - t[0]), 0]) for t in triangles])
