"""Real logit rows to time on: `python -m benchmarks logits OUT.npy` saves them.

Random normal logits mislead, because real rows are peaked and their best tokens cluster.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxdecode as jd

VOCAB = 131072
_MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct")
_PROMPTS = (
    "The history of the bicycle begins in the early nineteenth century, when",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "def merge_sorted(left, right):",
    "Explain why the sky is blue, and why sunsets are red.",
)
_STRIDE = 5


def make(models: Sequence[str] = _MODELS, steps: int = 8) -> np.ndarray:
    """Rows from some steps of the models' writing, each widened by resampling its own tail."""
    rng = np.random.default_rng(0)
    rows = [row for name in models for row in _real_rows(name, steps * _STRIDE)]
    tails = (np.sort(row)[:-2000] for row in rows)
    wide = [
        np.r_[row, rng.choice(tail, VOCAB - len(row))]
        for row, tail in zip(rows, tails, strict=True)
    ]
    return np.stack(wide).astype(np.float16)


def _real_rows(name: str, steps: int) -> list[np.ndarray]:
    model, tokenizer = jd.models.load_model(name), jd.models.load_tokenizer(name)
    encode = tokenizer.encode_chat if tokenizer.chat_template else tokenizer.encode
    prompts = [encode(prompt) for prompt in _PROMPTS]
    state, info = jd.generate_init(jax.random.key(0), model, prompts, max_new_tokens=steps + 1)
    decode = jax.jit(type(model).decode)
    rows: list[np.ndarray] = []
    for step in range(steps):
        if step % _STRIDE == 0:
            logits = np.asarray(decode(model, info.tokens, state.cache)[0])
            # GPT-2's logits lie near -100, where bfloat16 would round them into wide ties.
            rows.extend(logits - logits.mean(1, keepdims=True))
        state, info = jd.generate_step(model, state)
    return rows


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("out", help="the .npy file to write")


def run(options: argparse.Namespace) -> None:
    """Saves the rows."""
    np.save(options.out, make())
