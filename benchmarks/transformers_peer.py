"""Transformers at its best on a GPU: a static cache, and each pass compiled into a CUDA graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

VERSIONS = f"Transformers {transformers.__version__}, PyTorch {torch.__version__}"


def compiled_generate(
    config: dict[str, Any], prompts: np.ndarray, temperature: float, top_p: float, most: int
) -> Callable[[int], Any]:
    """Its `generate` on a random Llama, as a function of the number of new tokens."""
    with torch.device("cuda"):
        model: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).bfloat16()
    model.eval().generation_config.eos_token_id = None
    ids = torch.tensor(prompts, dtype=torch.long, device="cuda")

    def run(budget: int) -> Any:
        return model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=budget,
            do_sample=True,
            temperature=temperature,
            top_p=top_p,
            top_k=0,
            cache_implementation="static",  # With this, `generate` compiles its passes.
        ).cpu()

    run(most)  # The largest cache is kept for the smaller budgets, so nothing compiles again.
    return run
