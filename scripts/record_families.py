"""Records what Transformers and PEFT give with recurrent layers, experts and adapters.

Run `python -m scripts.record_families` with `torch`, `transformers` and `peft` installed. It also
checks that Transformers reads what `save_model` writes.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jaxdecode as jd
from scripts.record_references import TINY, load, rounded, save
from tests import references

TOKENS, NEW, BEAMS = [(7 * i + i * i // 5) % 40 for i in range(1, 71)], 8, 3
_SMALL = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_DELTA = _SMALL | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6, "full_attention_interval": 2}
_GEMMA: Any = _SMALL | {"model_type": "gemma4_text", "global_head_dim": 32, "sliding_window": 6}
_GEMMA |= {"vocab_size_per_layer_input": 40, "final_logit_softcapping": 5.0}
FAMILIES = {
    "qwen3_5": _DELTA | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": _DELTA
    | _EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 20},
    "qwen3_moe": _SMALL
    | _EXPERTS
    | {"model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [1]}
    | {"use_sliding_window": True, "sliding_window": 9},
    "gemma4": _GEMMA
    | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"layer_types": [f"{x}_attention" for x in ("sliding", "sliding", "full", "sliding", "full")]}
    | {"hidden_size_per_layer_input": 4},
    "gemma4_moe": _GEMMA
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 12}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
}
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "patterns": (
        "qwen2",
        {"target_modules": "all-linear", "rank_pattern": {"v_proj": 3}, "bias": "all"}
        | {"alpha_pattern": {"layers.1.mlp.down_proj": 1}, "modules_to_save": ["input_layernorm"]},
    ),
    "DoRA": (
        "llama",
        {"target_modules": ["q_proj", "up_proj"], "use_dora": True, "use_rslora": True},
    ),
    "a tied head": ("qwen3", {"target_modules": ["lm_head", "k_proj"]}),
    "a tied embedding": ("qwen3", {"target_modules": ["embed_tokens"]}),
    "GPT-2": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
}


def _logits(model: Any, tokens: list[int]) -> Any:
    return model(torch.tensor([tokens])).logits[0, -3:]


def _assert_saves(model: Any, tokens: list[int], logits: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        jd.models.save_model(model, folder)
        torch.testing.assert_close(_logits(load(folder), tokens), logits, atol=2e-4, rtol=0)


def record_family(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Logits, greedy tokens and beams. The shapes are those of Transformers' own files."""
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    shapes = {name: x.shape for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "generation_config.json").unlink()
    model = load(references.write_model(folder, config, references.make_tensors(shapes)))
    model.generation_config.eos_token_id = model.generation_config.pad_token_id = None
    _assert_saves(jd.models.load_model(folder), TOKENS, logits := _logits(model, TOKENS))
    given = {"input_ids": torch.tensor([TOKENS]), "max_new_tokens": NEW, "do_sample": False}
    beams = model.generate(**given, num_beams=BEAMS, num_return_sequences=BEAMS)
    return {
        "configs": [config, json.loads(settings.to_json_string())],
        "shapes": shapes,
        "tokens": TOKENS,
        "last_logits": rounded(logits),
        "greedy": model.generate(**given)[0, -NEW:].tolist(),
        "beams": beams[:, -NEW:].tolist(),
    }


def record_adapter(base: str, options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The logits of a tiny model under an adapter that PEFT has not merged."""
    case, adapter = references.load("tiny")[base], folder / "adapter"
    references.write_model(folder, TINY[base], references.make_tensors(case["shapes"]))
    peft.get_peft_model(load(folder), peft.LoraConfig(r=2, **options)).save_pretrained(adapter)
    shapes = {name: x.shape for name, x in load_file(adapter / "adapter_model.safetensors").items()}
    shapes = {name: shape for name, shape in shapes.items() if ".base_layer.weight" not in name}
    save_file(references.make_tensors(shapes), adapter / "adapter_model.safetensors")
    logits = _logits(peft.PeftModel.from_pretrained(load(folder), adapter).eval(), case["tokens"])
    _assert_saves(jd.models.load_model(folder, adapter=adapter), case["tokens"], logits)
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = base
    return {"base": base, "config": config, "shapes": shapes, "last_logits": rounded(logits)}


def _in_a_folder(record: Any, *arguments: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        return record(*arguments, Path(folder))


if __name__ == "__main__":
    save("families", {name: _in_a_folder(record_family, x) for name, x in FAMILIES.items()})
    save("adapters", {name: _in_a_folder(record_adapter, *x) for name, x in ADAPTERS.items()})
