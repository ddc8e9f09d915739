"""Records Transformers' long-form transcripts: `python -m scripts.record_long_speech`."""

from typing import Any

import numpy as np
import soundfile
import transformers

from scripts.record_references import save
from tests import references

THRESHOLDS = {"no_speech_threshold": 0.6, "logprob_threshold": -1.0}


def record(samples: np.ndarray, **options: Any) -> list[Any]:
    """Each segment's start, end and tokens, with no tries at other temperatures."""
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(references.WHISPER)
    inputs = transformers.AutoProcessor.from_pretrained(references.WHISPER)(
        samples,
        sampling_rate=16_000,
        truncation=False,
        padding="longest",
        return_attention_mask=True,
        return_tensors="pt",
    )
    options |= {"return_timestamps": True, "return_segments": True, "temperature": 0.0}
    [segments] = model.generate(**inputs, **THRESHOLDS, **options)["segments"]
    return [
        [round(float(x["start"]), 2), round(float(x["end"]), 2), x["tokens"].tolist()]
        for x in segments
    ]


if __name__ == "__main__":
    speech = references.recording([soundfile.read(clip)[0] for clip in references.CLIPS])
    quiet = np.float32(np.random.RandomState(0).normal(0, 1e-3, 35 * 16_000))
    cases = {"greedy": record(speech), "beams": record(speech, num_beams=3)}
    save("long_speech", cases | {"quiet": record(quiet, language="en")})
