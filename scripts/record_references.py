"""Records what Transformers gives, for the tests to compare with.

Run `python -m scripts.record_references` with `torch` and `transformers` installed.
"""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.numpy import load_file

from tests import references

PROMPTS = [
    "The capital of France is",
    "Hi",
    "In 1969, after years of work by thousands of people, the first crew to land on the Moon",
    "Écris un mot: café ☕",
]
T5_PROMPTS = [
    "translate English to German: The house by the river is wonderful, but it is too small.",
    "translate English to French: Thank you.",
    "summarize:" + " The council met on Monday. It voted to repair the old bridge by May." * 9,
]
NEW_TOKENS = 32
BEAM_TOKENS = 20
_SMALL = {"vocab_size": 40, "num_hidden_layers": 2, "max_position_embeddings": 64}
_LLAMA = _SMALL | {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
_GROUPED = _LLAMA | {"num_key_value_heads": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
TINY = {
    "gpt2": {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_inner": 40, "n_layer": 2}
    | {"vocab_size": 40, "n_positions": 64, "activation_function": "gelu"},
    "llama": _LLAMA | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": _LLAMA
    | {"model_type": "llama", "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True}
    | {
        "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "qwen2": _LLAMA | {"model_type": "qwen2", "num_key_value_heads": 1, "rope_theta": 1e6},
    "mistral": _LLAMA | {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": None},
    "mistral with a window": _GROUPED | {"model_type": "mistral", "sliding_window": 7},
    "qwen2 with a window": _GROUPED
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5}
    | {"max_window_layers": 1},
    "qwen3": _GROUPED | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "linear": _GROUPED | {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4.0}},
    "yarn": _GROUPED
    | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 100.0, "rope_scaling": _YARN},
    "yarn with all its settings": _GROUPED
    | {"model_type": "llama", "head_dim": 16, "rope_theta": 50.0}
    | {
        "rope_scaling": _YARN
        | {"beta_fast": 2.0, "beta_slow": 0.5, "truncate": False}
        | {"mscale": 2.0, "mscale_all_dim": 0.5}
    },
    "gemma3": _GROUPED
    | {"model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 24}
    | {"num_hidden_layers": 3, "sliding_window": 6, "sliding_window_pattern": 2}
    | {"rope_local_base_freq": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}


def model_class(config: Any) -> Any:
    """The class that generates with a model of this config."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def load(name: str | Path) -> Any:
    """A model in float32."""
    config = transformers.AutoConfig.from_pretrained(name)
    return model_class(config).from_pretrained(name, dtype=torch.float32)


def record_greedy(name: str) -> list[dict[str, Any]]:
    """Each prompt's tokens, and its greedy continuation when it runs alone."""
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    cases = []
    for prompt in T5_PROMPTS if model.config.is_encoder_decoder else PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        result = model.generate(
            **inputs,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = inputs["input_ids"][0].tolist()
        tokens = result.sequences[0, -len(result.logits) :].tolist()
        logprobs = torch.cat(result.logits).log_softmax(1)[range(len(tokens)), tokens]
        cases.append(
            {
                "prompt": prompt,
                "ids": ids,
                "tokens": tokens,
                "logprobs": rounded(logprobs),
                "text": tokenizer.decode(
                    tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
                ),
            }
        )
    return cases


def record_beams(name: str, prompts: list[str], eos_lists: list[list[int]]) -> list[dict[str, Any]]:
    """Beam searches of every width, mode and length penalty, each run alone."""
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    grid = itertools.product([False, True, "never"], [-1.0, 0.0, 1.0, 2.0])
    settings = list(itertools.product([2, 3, 5, 8], grid))
    cases = []
    for number, (width, (mode, penalty)) in enumerate(settings):
        inputs = tokenizer(prompts[number % len(prompts)], return_tensors="pt")
        eos = eos_lists[number // 7 % len(eos_lists) - number % 2]
        result = model.generate(
            **inputs,
            max_new_tokens=BEAM_TOKENS,
            num_beams=width,
            num_return_sequences=width,
            early_stopping=mode,
            length_penalty=penalty,
            eos_token_id=eos,
            output_scores=True,
            return_dict_in_generate=True,
        )
        new = result.sequences[:, -result.beam_indices.shape[1] :]
        cases.append(
            {"ids": inputs["input_ids"][0].tolist(), "num_beams": width, "eos": eos}
            | {"early_stopping": mode, "length_penalty": penalty}
            | {"scores": rounded(result.sequences_scores)}
            | {
                "tokens": [
                    a[b >= 0].tolist() for a, b in zip(new, result.beam_indices, strict=True)
                ]
            }
        )
    return cases


def record_tiny(config: dict[str, Any]) -> dict[str, Any]:
    """The logits of a tiny model whose weights the tests can make again from their shapes."""
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    blank = model_class(settings).from_config(settings)
    shapes = {name: list(tensor.shape) for name, tensor in blank.named_parameters()}
    tokens = [7 * i % 40 for i in range(1, 41)]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        references.write_model(Path(folder), config, references.make_tensors(shapes))
        logits = load(folder)(torch.tensor([tokens])).logits[0, -3:]
    return {
        # As it was written, and as this version of Transformers saves it.
        "configs": [config, json.loads(settings.to_json_string())],
        "shapes": shapes,
        "tokens": tokens,
        "last_logits": rounded(logits),
    }


def record_medusa() -> None:
    """Tiny random heads for the tiny Llama, as `torch.save` writes them, and their logits."""

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.linear = torch.nn.Linear(32, 32)

        def forward(self, x: Any) -> Any:
            return x + torch.nn.functional.silu(self.linear(x))

    torch.manual_seed(0)
    heads = torch.nn.ModuleList(
        torch.nn.Sequential(Block(), Block(), torch.nn.Linear(32, 40, bias=False)) for _ in range(2)
    ).bfloat16()
    tensors = heads.state_dict()
    # A parameter, and a view with strides and an offset of its own.
    tensors["0.2.weight"] = torch.nn.Parameter(tensors["0.2.weight"])
    tensors["1.2.weight"] = tensors["1.2.weight"].T.repeat(2, 1).half()[32:].T
    torch.save(tensors, references.FOLDER / "medusa_lm_head.pt")
    hidden = torch.linspace(-2, 2, 32)
    save("medusa", {"logits": rounded(torch.stack([head(hidden) for head in heads.float()]))})


def record_processors() -> dict[str, Any]:
    """What each processor and filter does to `references.processor_inputs`."""
    prompts, outputs, logits, negative = references.processor_inputs()
    t: Any = transformers
    words = [[3], [1, 2], [0, 0, 1], [2, 1, 4]]

    def guidance(_: int, row: int) -> Any:
        processor = t.UnbatchedClassifierFreeGuidanceLogitsProcessor(1.7, None)
        processor.get_unconditional_logits = lambda _: torch.tensor(negative[row])[None, None]
        return processor

    makers: dict[str, Any] = {
        "bias": lambda *_: t.SequenceBiasLogitsProcessor([[w, len(w) - 2.5] for w in words]),
        "repetition": lambda *_: t.RepetitionPenaltyLogitsProcessor(1.3),
        "min_length": lambda length, _: t.MinNewTokensLengthLogitsProcessor(length, 6, [2, 5]),
        "banned": lambda *_: t.NoBadWordsLogitsProcessor(words),
        "ngram": lambda _, row: t.NoRepeatNGramLogitsProcessor(1 + row % 4),
        "guidance": guidance,
        "typical_p": lambda *_: t.TypicalLogitsWarper(0.6),
        "epsilon": lambda *_: t.EpsilonLogitsWarper(0.05),
        "eta": lambda *_: t.EtaLogitsWarper(0.08),
        "temperature": lambda *_: t.TemperatureLogitsWarper(1.6),
        "top_k": lambda *_: t.TopKLogitsWarper(9),
        "top_p": lambda *_: t.TopPLogitsWarper(0.95),
        "min_p": lambda *_: t.MinPLogitsWarper(0.03),
    }

    def run(*names: str) -> Any:
        rows = []
        for row, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
            scores = torch.tensor(logits[row])[None]
            for name in names:
                scores = makers[name](len(prompt), row)(torch.tensor([prompt + output]), scores)
            rows.append(rounded(scores[0]))
        return rows

    chains = [[name] for name in list(makers)[:9]]
    chains += [["guidance", "bias", "repetition", "ngram", "banned", "min_length"]]
    chains += [["temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon", "eta"]]
    return {" ".join(names): run(*names) for names in chains}


def record_processed_loops(name: str, prompt: str) -> list[dict[str, Any]]:
    """Greedy decoding and a beam search, under penalties and bans."""
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    inputs, cases = tokenizer(prompt, return_tensors="pt"), []
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    for beams in (1, 3):
        limits = {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": 16}
        result = model.generate(**inputs, max_new_tokens=16, num_beams=beams, **limits)
        cases.append({"ids": inputs["input_ids"][0].tolist(), "tokens": result[0, start:].tolist()})
    return cases


def record_headless_t5() -> dict[str, Any]:
    """A T5 made with an untied config, which Transformers 5 saves with no `lm_head`."""
    sizes = {
        "vocab_size": 40,
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 2,
    }
    config = transformers.T5Config(**sizes, tie_word_embeddings=False, decoder_start_token_id=0)
    with tempfile.TemporaryDirectory() as name:
        transformers.T5ForConditionalGeneration(config).save_pretrained(folder := Path(name))
        saved = json.loads((folder / "config.json").read_text())
        shapes = {n: t.shape for n, t in load_file(folder / "model.safetensors").items()}
        model = load(references.write_model(folder, saved, references.make_tensors(shapes)))
        with torch.no_grad():
            logits = model(torch.tensor([[5, 6, 7]]), decoder_input_ids=torch.tensor([[0]])).logits
    return {"config": saved, "shapes": shapes, "logits": rounded(logits[0, 0])}


def rounded(tensor: Any) -> Any:
    """Nested lists of short floats."""
    return tensor.double().round(decimals=6).tolist()


def save(name: str, cases: dict[str, Any]) -> None:
    """Writes one file of references, a line for each entry."""
    entries = {"transformers": transformers.__version__} | cases
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (references.FOLDER / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    names = (references.GPT2, references.SMOLLM, references.T5, references.FLAN)
    save("greedy", {name: record_greedy(name) for name in names})
    save("tiny", {name: record_tiny(config) for name, config in TINY.items()})
    save("headless_t5", record_headless_t5())
    record_medusa()
    loops = {references.GPT2: PROMPTS[0], references.T5: T5_PROMPTS[2]}
    save(
        "processors",
        record_processors() | {n: record_processed_loops(n, p) for n, p in loops.items()},
    )
    # Besides its own EOS, each model stops at punctuation or a common word.
    gpt2 = record_beams(references.GPT2, PROMPTS[:3], [[50256], [13], [13, 11, 198]])
    t5 = record_beams(references.T5, T5_PROMPTS, [[1], [1, 5], [1, 6, 229]])
    save("beams", {references.GPT2: gpt2, references.T5: t5})
