import json
import wave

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
        ([32767 * chord(16000, 1)], "between -1 and 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            jd.models.audio_features(model, clips)


def seconds_heard(model, path):
    loudest = np.asarray(jd.models.audio_features(model, [path]))[0].max(0)
    return (loudest > loudest.max() - 0.5).sum() / 100


def test_files_as_people_have_them_give_all_of_their_audio(model, tmp_path):
    def encoded(name, *settings):
        return write(tmp_path / name, *settings, seconds=1).read_bytes()

    def tag(body):
        return b"ID3\4\0\0" + bytes(len(body) >> shift & 127 for shift in (21, 14, 7, 0)) + body

    stereo, mono = encoded("a.mp3", "mp3", 44100, "stereo"), encoded("b.mp3", "mp3", 22050, "mono")
    cover = tag(np.random.default_rng(0).bytes(30_000))
    with wave.open(str(tmp_path / "eight.wav"), "wb") as file:
        file.setparams((8, 2, 16000, 0, "NONE", ""))
        file.writeframes((32767 * chord(16000, 1)).astype("<i2").repeat(8).tobytes())
    for name, (data, seconds) in {
        "joined.mp3": (stereo + stereo, 2),
        "changing.mp3": (stereo + mono + stereo, 3),
        "changing.aac": (
            encoded("a.aac", "aac", 44100, "mono") + encoded("b.aac", "aac", 22050, "stereo"),
            2,
        ),
        "with covers.mp3": (cover + stereo + cover + stereo, 2),
        "zeros.mp3": (stereo + bytes(5000), 1),
        "latin.mp3": (tag(b"TIT2\0\0\0\5\0\0\3caf\xe9") + stereo, 1),
        "eight.wav": ((tmp_path / "eight.wav").read_bytes(), 1),
    }.items():
        (tmp_path / name).write_bytes(data)
        assert seconds_heard(model, tmp_path / name) == pytest.approx(seconds, abs=0.1), name
    (tmp_path / "hole.mp3").write_bytes(stereo[:4000] + bytes(3000) + stereo[7000:])
    with pytest.raises(ValueError, match="damaged"):
        jd.models.audio_features(model, [tmp_path / "hole.mp3"])


def test_a_language_has_a_code_and_a_name(model, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    settings = {"decoder_start_token_id": 1, "task_to_id": {"transcribe": 2}, "language": "dutch"}
    settings["lang_to_id"] = {"<|nl|>": 3, "<|de|>": 4, "<|ht|>": 5}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    config, clips = jd.models.load_generation_config(tmp_path), np.zeros((3, 80, 3000), "f4")
    assert config.whisper_prompts(model, clips).tolist() == [[1, 3, 2]] * 3
    named = config.whisper_prompts(model, clips, language=["German", "de", "haitian creole"])
    assert named[:, 1].tolist() == [4, 4, 5]
    with pytest.raises(ValueError, match="'elvish' is not known"):
        jd.models.load_generation_config(tmp_path, language="elvish").whisper_prompts(model, clips)
