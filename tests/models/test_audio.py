import av
import jax
import numpy as np
import pytest

import jaxdecode as jd
from tests import references


@pytest.fixture(scope="module")
def model():
    config = references.load("seq2seq")["whisper"]["config"]
    sizes = {"num_mel_bins": 80, "max_source_positions": 1500}
    return jd.models.random_model(jax.random.key(0), config | sizes)


def chord(rate, seconds):
    time = np.arange(int(rate * seconds)) / rate
    return sum(0.2 * np.sin(2 * np.pi * pitch * time) for pitch in (300, 1100, 2500)).astype("f4")


def write(path, codec, rate, layout, seconds):
    samples = np.tile(chord(rate, seconds), (len(av.AudioLayout(layout).channels), 1))
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=layout)
    frame.sample_rate = rate
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_s16le", 8000, "mono"),
        ("a.wav", "pcm_s24le", 96000, "stereo"),
        ("café: 1.flac", "flac", 22050, "stereo"),
        ("a.mp3", "mp3", 44100, "stereo"),
        ("a.m4a", "aac", 44100, "mono"),
        ("a.ogg", "libopus", 48000, "stereo"),
        ("a.webm", "libopus", 48000, "mono"),
    ],
)
def test_every_format_and_rate_gives_the_same_spectrogram(
    model, tmp_path, name, codec, rate, layout
):
    path = write(tmp_path / name, codec, rate, layout, seconds=1)
    found, expected = np.asarray(jd.models.audio_features(model, [path, chord(16000, 1)]))[
        ..., 10:90
    ]
    is_loud = expected > expected.max() - 0.4
    # A tenth of a unit is 4 dB, and so a wrong gain for stereo would show.
    assert np.abs(found - expected)[is_loud].mean() < 0.02


def test_thirty_seconds_fit_whatever_a_codec_pads_and_more_do_not(model, tmp_path):
    whole = write(tmp_path / "whole.aac", "aac", 22050, "mono", seconds=30)
    assert jd.models.audio_features(model, [whole]).shape == (1, 80, 3000)
    for clip in (
        write(tmp_path / "long.wav", "pcm_s16le", 8000, "mono", 30.5),
        chord(16000, 30.01),
    ):
        with pytest.raises(ValueError, match="longer than 30 seconds"):
            jd.models.audio_features(model, [clip])


def test_what_is_not_a_clip_is_named(model, tmp_path):
    (tmp_path / "notes.wav").write_text("These are notes.")
    (tmp_path / "empty.mp3").touch()
    write(tmp_path / "other.wav", "pcm_s16le", 8000, "mono", seconds=1)
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile other.wav\n")
    for name in ("notes.wav", "empty.mp3", "list.ffconcat"):
        with pytest.raises(ValueError, match=f"{name} is damaged or is not an audio file"):
            jd.models.audio_features(model, [tmp_path / name])
    with pytest.raises(FileNotFoundError, match="absent"):
        jd.models.audio_features(model, [tmp_path / "absent.wav"])
    for clips, message in [
        ("a.wav", "must be a list"),
        ([np.zeros((2, 9))], r"clips\[0\] must be a file"),
        ([np.zeros(9), np.zeros(0)], r"clips\[1\] holds no audio"),
        ([np.full(9, np.nan)], "not finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            jd.models.audio_features(model, clips)
