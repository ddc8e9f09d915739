"""Records what Transformers gives for BART and Whisper, and under generation settings.

Run `python -m scripts.record_seq2seq` with `torch`, `transformers` and `soundfile` installed. The
two clips are synthetic speech from eSpeak NG.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers

from scripts.record_references import TINY, load, rounded, save
from tests import references

ARTICLES = [
    "The city council voted on Monday to repair the old stone bridge over the river, which has "
    "been closed since floods in January weakened two of its arches. The work will cost four "
    "million pounds and should be finished by the end of May. Until then, drivers face a detour of "
    "nine miles, and shops on the east bank say that their takings have halved. A free ferry will "
    "carry people on foot from seven in the morning until ten at night. Engineers had warned of "
    "cracks three years ago, but the repairs were put off to pay for a new school.",
    "Astronomers have found a small, rocky planet that circles a red dwarf star forty light years "
    "away. Its year lasts thirteen days, and it may be cool enough to hold water. The team hopes "
    "to learn next spring whether it has any air.",
]
_SIZES = {"vocab_size": 40, "d_model": 32, "decoder_start_token_id": 2, "pad_token_id": 1}
for _side, _layers in {"encoder": 1, "decoder": 2}.items():
    _SIZES |= {f"{_side}_layers": _layers, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 48}
TINY_MODELS = {
    "bart": _SIZES | {"model_type": "bart", "max_position_embeddings": 24, "scale_embedding": True},
    "whisper": _SIZES
    | {"model_type": "whisper", "num_mel_bins": 6, "max_source_positions": 10}
    | {"max_target_positions": 24, "bos_token_id": 3, "eos_token_id": 3},
}
# For the tiny Llama. Each is a `generation_config.json`.
SETTINGS: list[dict[str, Any]] = [
    {},
    {"max_length": 14, "min_length": 12, "forced_eos_token_id": 5, "repetition_penalty": 1.5},
    {"max_new_tokens": 12, "min_new_tokens": 9, "no_repeat_ngram_size": 2}
    | {"suppress_tokens": list(range(10, 30)), "begin_suppress_tokens": list(range(36))},
    {"max_new_tokens": 10, "bad_words_ids": [[token] for token in range(0, 40, 2)]}
    | {"sequence_bias": [[[7], 3.0], [[7, 9], 20.0]]},
    {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0, "early_stopping": True}
    | {"max_length": 12, "min_length": 8, "forced_eos_token_id": 6},
]


def record_tiny(config: dict[str, Any]) -> dict[str, Any]:
    """The logits before each of some tokens."""
    settings = transformers.AutoConfig.for_model(**config)
    blank = _class_of(config).from_config(settings)
    shapes = {name: list(tensor.shape) for name, tensor in blank.named_parameters()}
    tokens, source = [2, 9, 30, 17, 4], torch.tensor(references.tiny_source(config))[None]
    if config["model_type"] == "bart":
        shapes["final_logits_bias"] = [1, 40]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        references.write_model(Path(folder), config, references.make_tensors(shapes))
        model = _class_of(config).from_pretrained(folder)
        logits = model(source, decoder_input_ids=torch.tensor([tokens])).logits[0]
    return {"config": config, "shapes": shapes, "tokens": tokens, "logits": rounded(logits)}


def _class_of(config: dict[str, Any]) -> Any:
    if config["model_type"] == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq
    return transformers.AutoModelForSeq2SeqLM


def record_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """What the tiny Llama writes under these settings."""
    settings, prompt = settings | {"eos_token_id": [5, 6, 33]}, [3, 1, 4, 1]
    tensors = references.make_tensors(references.load("tiny")["llama"]["shapes"])
    with tempfile.TemporaryDirectory() as name:
        folder = references.write_model(Path(name), TINY["llama"], tensors)
        (folder / "generation_config.json").write_text(json.dumps(settings | {"pad_token_id": 39}))
        rows = load(folder).generate(torch.tensor([prompt]))[:, len(prompt) :].tolist()
    return {
        "settings": settings,
        "prompt": prompt,
        "tokens": [_to_eos(r, [5, 6, 33]) for r in rows],
    }


def _to_eos(tokens: list[int], eos: list[int]) -> list[int]:
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in eos), None)]


def record_bart() -> list[dict[str, Any]]:
    """Each article's summary under the model's own settings, and with one beam."""
    model, cases = load(references.BART), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(references.BART)
    for article in ARTICLES:
        inputs = tokenizer(article, return_tensors="pt")
        greedy, beams = (model.generate(**inputs, num_beams=n)[0, 1:].tolist() for n in (1, 4))
        text = tokenizer.decode(beams, skip_special_tokens=True)
        ids = inputs["input_ids"][0].tolist()
        cases.append(
            {"article": article, "ids": ids, "greedy": greedy, "beams": beams, "text": text}
        )
    return cases


def record_whisper() -> list[dict[str, Any]]:
    """Each clip's prompt and tokens, and a little of its spectrogram."""
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(references.WHISPER)
    processor, cases = transformers.AutoProcessor.from_pretrained(references.WHISPER), []
    for clip in references.CLIPS:
        samples, rate = soundfile.read(clip)
        features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features
        case = {"features": rounded(features[0, ::9, :300:29])}
        runs: dict[str, Any] = {"greedy": {}, "beams": {"num_beams": 3}}
        runs["translated"] = {"language": "de", "task": "translate"}
        for name, options in runs.items():
            result = model.generate(features, return_dict_in_generate=True, **options)
            case[name] = result.sequences[0].tolist()
        cases.append(case | {"text": processor.decode(case["greedy"], skip_special_tokens=True)})
    return cases


if __name__ == "__main__":
    tiny = {name: record_tiny(config) for name, config in TINY_MODELS.items()}
    real = {references.BART: record_bart(), references.WHISPER: record_whisper()}
    save("seq2seq", tiny | real | {"settings": list(map(record_settings, SETTINGS))})
