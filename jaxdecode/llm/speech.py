"""Transcribing recordings of any length, a window at a time, as Radford et al. (2023) do."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from jaxdecode._core.stopping import FinishReason
from jaxdecode.llm.requests import Answer, Request, Segment
from jaxdecode.loops.score import score
from jaxdecode.models import audio, whisper_timestamps
from jaxdecode.models.whisper_timestamps import Stretch, TimestampRules
from jaxdecode.processors.catalogue import Catalogue
from jaxdecode.sampling.params import SamplingParams

_AT_ONCE = 16  # So many recordings are in memory.
_RETRIES_TOP_K = 50
# Those that Transformers recommends. A model's own generation settings take their place.
_THRESHOLDS = {"compression_ratio_threshold": 1.35, "logprob_threshold": -1.0}
_THRESHOLDS |= {"no_speech_threshold": 0.6}


@dataclasses.dataclass(eq=False)
class _Recording:
    """One that is under way: the frame that its window starts at, and the tries at that window."""

    index: int
    spectrogram: audio.Spectrogram
    prompt: list[int]
    start: int = 0
    tries: int = 0
    segments: list[Segment] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    target_calls: int = 0
    reason: FinishReason = FinishReason.EOS
    error: str | None = None
    score: float | None = None

    @property
    def window(self) -> np.ndarray:
        return self.spectrogram.window(self.start)[None]

    @property
    def is_done(self) -> bool:
        return self.start >= self.spectrogram.frames or self.error is not None

    def answer(self) -> Answer:
        return Answer(
            text="".join(each.text for each in self.segments),
            tokens=[token for each in self.segments for token in each.tokens],
            logprobs=self.logprobs,
            finish_reason=self.reason,
            prompt_tokens=self.prompt,
            error=self.error,
            target_calls=self.target_calls,
            score=self.score,
            segments=self.segments,
        )


class Transcriber:
    """The arguments of one call of `LLM.transcribe`."""

    def __init__(
        self,
        llm: Any,
        config: Any,
        key: PRNGKeyArray,
        timestamps: bool,
        retries: Sequence[float],
        options: dict[str, Any],
    ) -> None:
        audio.check_hears(llm.model)
        if config is None or llm.tokenizer is None:
            raise ValueError(
                "transcribe needs Whisper's tokenizer and settings. Give LLM its name."
            )
        for name in sorted(options.keys() & {"num_samples", "top_n", "inputs"}):
            raise ValueError(f"{name} does not work with transcribe. Leave it out.")
        # Recordings join and leave the batch, so a setting cannot have a row for each.
        llm._call(options | {"key": key}, count=1)
        given = options.get("processors", ())
        has_catalogue = any(isinstance(each, Catalogue) for each in given)
        on_text = sorted(options.keys() & {"stop", "grammar"}) + ["A Catalogue"] * has_catalogue
        if timestamps and on_text:
            raise ValueError(f"{on_text[0]} does not work with timestamps. Pass timestamps=False.")
        self._llm, self._config, self._key, self._settings = llm, config, key, config.settings
        self._rules = [TimestampRules.of(self._settings)] if timestamps else []
        self._options: dict[str, Any] = options | {"processors": [*given, *self._rules]}
        # A grammar or a catalogue can force unlikely text, which no temperature would mend.
        self._retries = [SamplingParams(temperature=x, top_k=_RETRIES_TOP_K) for x in retries]
        self._retries *= not ("grammar" in options or has_catalogue)
        self._limits = {name: self._settings.get(name, x) for name, x in _THRESHOLDS.items()}

    def run(
        self, clips: Sequence[Any], languages: Any, task: str | None, bar: tqdm
    ) -> list[Answer]:
        """Each round hears the next window of every recording that is under way."""
        answers, running = dict[int, Answer](), list[_Recording]()

        def opened() -> Iterator[_Recording]:
            for index, (clip, language) in enumerate(zip(clips, languages, strict=True)):
                try:
                    spectrogram = audio.Spectrogram.of(self._llm.model, clip, index)
                except (OSError, ValueError) as error:
                    answers[index] = Answer(
                        "", [], [], FinishReason.INVALID, error=str(error), segments=[]
                    )
                    continue
                bar.total += math.ceil(spectrogram.frames / audio.FRAMES_PER_SECOND)
                yield _Recording(index, spectrogram, self._prompt(spectrogram, language, task))

        waiting, heard = opened(), 0
        while running := [*running, *itertools.islice(waiting, _AT_ONCE - len(running))]:
            outputs = self._llm.generate(self._key, [*map(self._request, running)], progress=False)
            for recording, output in zip(running, outputs, strict=True):
                heard += self._take(recording, output)
                if recording.is_done:
                    answers[recording.index] = recording.answer()
            running = [each for each in running if not each.is_done]
            bar.update(heard // audio.FRAMES_PER_SECOND - bar.n)
        return [answers[index] for index in range(len(clips))]

    def _prompt(self, spectrogram: audio.Spectrogram, language: Any, task: Any) -> list[int]:
        features = spectrogram.window(0)[None]
        [prompt] = self._config.whisper_prompts(
            self._llm.model, features, language=language, task=task
        )
        return prompt[:-1].tolist() if self._rules else prompt.tolist()

    def _request(self, recording: _Recording) -> Request:
        options, key = dict(self._options), self._key
        for number in (recording.index, recording.start, recording.tries):
            key = jax.random.fold_in(key, jax.device_put(np.int32(number)))
        if recording.tries:
            options = {
                x: v for x, v in options.items() if x not in ("num_beams", "num_groups", "pool")
            }
            options["params"] = self._retries[recording.tries - 1]
        return Request(recording.prompt, key=key, inputs=recording.window, **options)

    def _take(self, recording: _Recording, output: Answer) -> int:
        """Keeps a window's output, skips it or has it tried again. It gives the frames passed."""
        frames = min(recording.spectrogram.frames - recording.start, recording.spectrogram.width)
        recording.target_calls += output.target_calls
        if output.error:
            recording.reason, recording.error = FinishReason.INVALID, output.error
            return 0
        is_unsure = self._is_unsure(recording, output)
        if not (is_unsure and self._is_silent(recording)):
            if (is_unsure or self._repeats(output.tokens)) and recording.tries < len(self._retries):
                recording.tries += 1
                return 0
            frames = self._keep(recording, output, frames)
        recording.start, recording.tries = recording.start + frames, 0
        return frames

    def _keep(self, recording: _Recording, output: Answer, frames: int) -> int:
        has_eos = output.finish_reason == FinishReason.EOS
        tokens, stretches = (
            output.tokens[: -1 if has_eos else None],
            [Stretch(0, frames, output.tokens)],
        )
        covered = frames
        if self._rules:
            stretches, covered = whisper_timestamps.split(
                tokens, int(self._rules[0].first[0]), frames
            )
        for start, end, own in stretches:
            text = output.text or ""
            if self._rules:
                text = self._llm.tokenizer.decode([x for x in own if x < self._rules[0].eos[0]])
            times = ((recording.start + each) / audio.FRAMES_PER_SECOND for each in (start, end))
            recording.segments.append(Segment(*times, text, own))  # type: ignore[call-arg,arg-type]
        recording.logprobs += output.logprobs[: sum(len(each.tokens) for each in stretches)]
        recording.score = (
            output.score
            if not recording.start and covered >= recording.spectrogram.frames
            else None
        )
        # An output that was cut short loses nothing if the next window starts where it ended.
        if not has_eos and covered >= frames:
            recording.reason = output.finish_reason
        return min(covered, frames)

    def _repeats(self, tokens: list[int]) -> bool:
        """A model that is stuck in a loop writes tokens that compress well."""
        size = int(math.log2(self._llm.model.vocab_size)) // 8 + 1
        data = b"".join(token.to_bytes(size, "little") for token in tokens)
        return len(data) / len(zlib.compress(data)) > self._limits["compression_ratio_threshold"]

    def _is_unsure(self, recording: _Recording, output: Answer) -> bool:
        """Whether the tokens were unlikely among those that the processors allowed."""
        # Ruling other tokens out only raises a token's chance, so most windows need no more passes.
        if np.mean(output.logprobs) >= (least := self._limits["logprob_threshold"]):
            return False
        length, model = len(recording.prompt), self._llm.model
        room, given = model.max_length - length + 1, self._options["processors"]
        processors = [*given, *self._llm._own_settings.processors(given, length, room)]
        tokens = np.pad(output.tokens, (0, room - len(output.tokens)), constant_values=-1)[None]
        scored = score(
            model, [recording.prompt], tokens, processors=processors, inputs=recording.window
        )
        return jax.device_get(scored.logprobs).sum() / len(output.tokens) < least

    def _is_silent(self, recording: _Recording) -> bool:
        """Whisper says so with a token of its own, in the place of the language."""
        if (no_timestamps := self._settings.get("no_timestamps_token_id")) is None:
            return False
        start, model = [recording.prompt[:1]], self._llm.model
        scored = score(model, start, [[no_timestamps - 1]], inputs=recording.window)
        return (
            math.exp(jax.device_get(scored.logprobs).item()) > self._limits["no_speech_threshold"]
        )
