"""Long recordings, against Transformers and on scripted outputs."""

import tracemalloc
import types

import jax
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.cli.subtitles import as_srt
from jaxdecode.llm import speech
from jaxdecode.llm.requests import Segment
from jaxdecode.models import audio
from jaxdecode.models.io.audio_files import read_audio
from tests import references
from tests.marks import slow

KEY, CASES = jax.random.key(0), references.load("long_speech")
TIME, EOS = 50364, 50257


@pytest.fixture(scope="module")
def llm():
    return jd.LLM(references.WHISPER)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["greedy", slow("beams")])
def test_two_minutes_give_transformers_segments_and_silence_none(llm, name, tmp_path):
    samples = references.recording([read_audio(clip, 16_000, 2**30) for clip in references.CLIPS])
    quiet = np.float32(np.random.RandomState(0).normal(0, 1e-3, 35 * 16_000))
    options = {"num_beams": 3} if name == "beams" else {}
    found, missing = llm.transcribe(KEY, [samples, tmp_path / "missing.wav"], retries=(), **options)
    assert [[round(x.start, 2), round(x.end, 2), x.tokens] for x in found.segments] == CASES[name]
    assert found.finish_reason == jd.FinishReason.EOS and "<|" not in found.text
    assert len(found.logprobs) == len(found.tokens)
    assert missing.finish_reason == jd.FinishReason.INVALID and "missing.wav" in missing.error
    [silent] = llm.transcribe(KEY, [quiet], language="en", retries=())
    assert (silent.segments, silent.text) == (CASES["quiet"], "")


@pytest.mark.hub
def test_a_window_is_tried_again_while_it_repeats_itself_or_is_unlikely(llm, monkeypatch):
    looping, unlikely, good = [TIME, *[7, 8] * 40], [TIME, 9, TIME + 5], [TIME, 10, TIME + 50]
    outputs, temperatures = iter([looping, unlikely, good, looping, looping, looping]), []

    def generate(key, requests, progress):
        params, tokens = requests[0].options.get("params"), [*next(outputs), EOS]
        temperatures.append(params and round(params.temperature.item(), 1))
        return [jd.Answer("", tokens, [0.0] * len(tokens), jd.FinishReason.EOS)]

    monkeypatch.setattr(llm, "generate", generate)
    monkeypatch.setattr(speech.Transcriber, "_is_unsure", lambda _, __, x: 9 in x.tokens)
    monkeypatch.setattr(speech.Transcriber, "_is_silent", lambda *_: False)
    [answer] = llm.transcribe(KEY, [np.zeros(40 * 16_000, "f4")], language="en", retries=(0.3, 0.9))
    assert temperatures == [None, 0.3, 0.9] * 2
    assert [(x.start, x.end, x.tokens) for x in answer.segments] == [
        (0, 1, good),
        (30, 40, looping),
    ]


@pytest.mark.hub
def test_recordings_of_several_lengths_share_rounds_and_keep_their_order(llm, monkeypatch):
    def generate(key, requests, progress):
        rounds.append(len(requests))
        return [jd.Answer("", [TIME, 10, TIME + 50, EOS], [0.0] * 4, jd.FinishReason.EOS)] * rounds[
            -1
        ]

    rounds, clips = [], [np.zeros(seconds * 16_000, "f4") for seconds in (70, 5, 40)]
    monkeypatch.setattr(llm, "generate", generate)
    monkeypatch.setattr(speech, "_AT_ONCE", 2)
    answers = llm.transcribe(KEY, clips, language="en")
    assert [[x.start for x in each.segments] for each in answers] == [[0, 30, 60], [0], [0, 30]]
    assert rounds == [2, 2, 2]


@pytest.mark.hub
def test_text_that_the_users_processors_force_is_not_tried_again(llm, monkeypatch):
    def generate(key, requests, progress):
        rounds.append(requests)
        return [jd.Answer("forced", tokens, [-9.0] * len(tokens), jd.FinishReason.EOS)]

    tokens, clips = [700, 800, EOS], [np.zeros(16_000, "f4")]
    monkeypatch.setattr(llm, "generate", generate)
    monkeypatch.setattr(speech.Transcriber, "_is_silent", lambda *_: False)
    options = {"language": "en", "timestamps": False, "retries": [0.5]}
    forced = [jd.ForcedTokens(token, place) for place, token in enumerate(tokens)]
    # Among so many items, each is unlikely.
    catalogue = jd.Catalogue([[x, y] for x in range(690, 790) for y in range(790, 890)])
    for processors, tries in [(forced[:1], 2), (forced, 1), ([catalogue], 1)]:
        rounds = []
        [answer] = llm.transcribe(KEY, clips, processors=processors, **options)
        assert (len(rounds), answer.tokens) == (tries, tokens)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": [9, 9]}, "max_new_tokens must be one value for all"),
        ({"params": jd.SamplingParams(temperature=[0, 1])}, "temperature must be one value"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"processors": [jd.Catalogue([[1]])]}, "Catalogue .* Pass timestamps=False"),
        ({"stop": "."}, "stop .* Pass timestamps=False"),
        ({"num_samples": 2}, "num_samples does not work"),
    ],
)
def test_bad_options_are_refused_before_any_audio_is_read(llm, options, message):
    with pytest.raises(ValueError, match=message):
        llm.transcribe(KEY, ["missing.wav"] * 2, **options)


def test_a_spectrogram_takes_memory_in_proportion_to_its_samples():
    def peak(minutes):
        samples = np.zeros(minutes * 60 * 16_000, "f4")
        tracemalloc.start()
        audio.Spectrogram.of(types.SimpleNamespace(feature_shape=(80, 3000)), samples, 0)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found, samples.nbytes

    more_memory, more_samples = np.subtract(peak(6), peak(2))
    assert more_memory < 1.6 * more_samples


def test_subtitles_keep_text_from_passing_for_markup():
    texts = [" One\n\n2\n00:00:09,000 --> <b>", " ", " {\\an8}Two"]
    found = as_srt([Segment(3599.98 * i, 3599.98 * i + 1.5, x, []) for i, x in enumerate(texts)])
    assert found == (
        "1\n00:00:00,000 --> 00:00:01,500\nOne 2 00:00:09,000 --\u203a \u2039b\u203a\n\n"
        "2\n01:59:59,960 --> 02:00:01,460\n(\\an8)Two\n\n"
    )
