"""Records what Transformers gives, for the tests to compare with.

Run `python -m scripts.record_references` with `torch` and `transformers` installed.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from tests import references

PROMPTS = [
    "The capital of France is",
    "Hi",
    "In 1969, after years of work by thousands of people, the first crew to land on the Moon",
    "Écris un mot: café ☕",
]
NEW_TOKENS = 32
_SMALL = {"vocab_size": 40, "num_hidden_layers": 2, "max_position_embeddings": 64}
_LLAMA = _SMALL | {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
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
}


def load(name: str | Path) -> Any:
    """A model in float32."""
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def record_greedy(name: str) -> list[dict[str, Any]]:
    """Each prompt's tokens, and its greedy continuation when it runs alone."""
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    cases = []
    for prompt in PROMPTS:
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
        tokens = result.sequences[0, len(ids) :].tolist()
        logprobs = torch.cat(result.logits).log_softmax(1)[range(len(tokens)), tokens]
        cases.append(
            {
                "prompt": prompt,
                "ids": ids,
                "tokens": tokens,
                "logprobs": rounded(logprobs),
                "text": tokenizer.decode(tokens, skip_special_tokens=True),
            }
        )
    return cases


def record_tiny(config: dict[str, Any]) -> dict[str, Any]:
    """The logits of a tiny model whose weights the tests can make again from their shapes."""
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    blank = transformers.AutoModelForCausalLM.from_config(settings)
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


def rounded(tensor: Any) -> Any:
    """Nested lists of short floats."""
    return tensor.double().round(decimals=6).tolist()


def save(name: str, cases: dict[str, Any]) -> None:
    """Writes one file of references, a line for each entry."""
    entries = {"transformers": transformers.__version__} | cases
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (references.FOLDER / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    save("greedy", {name: record_greedy(name) for name in (references.GPT2, references.SMOLLM)})
    save("tiny", {name: record_tiny(config) for name, config in TINY.items()})
