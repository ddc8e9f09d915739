"""What Transformers gave, as recorded by `scripts/record_references.py`."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FOLDER = Path(__file__).parent
GPT2, SMOLLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
T5, FLAN = "google-t5/t5-small", "google/flan-t5-small"
BART, WHISPER = "facebook/bart-large-cnn", "openai/whisper-tiny"
CLIPS = [FOLDER / "english.flac", FOLDER / "german.flac"]


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def make_tensors(shapes):
    rng = np.random.RandomState(0)  # The old generator, whose stream is frozen.
    return {
        name: rng.normal(float(len(shape) == 1 and "bias" not in name), 0.3, shape).astype("f4")
        for name, shape in shapes.items()
    }


def write_model(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def tiny_source(config):
    """What a tiny model's encoder reads: tokens, or a spectrogram."""
    if config["model_type"] == "whisper":
        return np.random.RandomState(0).normal(0, 1, (6, 20)).astype("f4")
    return np.arange(3, 40, 2)


def recording(clips):
    """Two minutes of the clips' samples at several volumes, with pauses of which one is long."""
    rng, (english, german) = np.random.RandomState(0), clips
    parts = [
        english,
        3,
        german,
        2,
        english[:40_000],
        9,
        0.5 * english,
        4,
        german,
        1,
        english,
        62,
        english,
        30,
    ]
    samples = np.concatenate([np.zeros(16_000 * x) if np.isscalar(x) else x for x in parts])
    return np.float32(samples[: 120 * 16_000] + rng.normal(0, 1e-4, 120 * 16_000))


def processor_inputs():
    """Prompts and outputs full of repeats, logits, and the logits after a negative prompt."""
    rng = np.random.RandomState(0)
    prompts, outputs = (
        [rng.randint(3, size=n).tolist() for n in rng.randint(*span, size=12)]
        for span in [(3, 12), (0, 12)]
    )
    return prompts, outputs, *rng.normal(0, 1.5, (2, 12, 14)).astype("f4")
