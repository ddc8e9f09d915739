"""How far `quantize=` moves a real model's distribution: `python -m benchmarks quantization`."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from benchmarks import prompts, report

_MODEL, _PROMPTS, _NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 48


@jax.jit
def _logprobs(model: Any, prompts: jax.Array, answers: jax.Array) -> jax.Array:
    """The distribution after each token of the answers."""
    _, cache = model.prefill(prompts, _NEW_TOKENS + 1)
    return jax.nn.log_softmax(model.extend(jnp.maximum(answers, 0), cache)[0])


def run(options: argparse.Namespace) -> None:
    """Along the wide model's own sampled answers, in float32."""
    model, tokenizer = jd.models.load_model(_MODEL), jd.models.load_tokenizer(_MODEL)
    encoded = [tokenizer.encode_chat(each) for each in prompts.CHAT[:_PROMPTS]]
    asked = np.array([each + [-1] * (max(map(len, encoded)) - len(each)) for each in encoded])
    answers = jd.generate(jax.random.key(0), model, asked, max_new_tokens=_NEW_TOKENS).tokens
    is_used = np.asarray(answers[:, 1:] >= 0)  # Nothing follows an EOS.
    wide, rows = np.asarray(_logprobs(model, asked, answers))[:, :-1][is_used], []
    for scheme in ("int8", "fp8", "int4"):
        narrow = jd.models.load_model(_MODEL, quantize=scheme)
        found = np.asarray(_logprobs(narrow, asked, answers))[:, :-1][is_used]
        divergence = (np.exp(wide) * (wide - found)).sum(1).mean()
        same = (wide.argmax(1) == found.argmax(1)).mean()
        rows.append([scheme, f"{divergence:.4f}", f"{same:.1%}"])
    header = ["`quantize=`", "KL divergence, nats", "Same best token"]
    print(report.table(f"{_MODEL}, {len(wide)} tokens.", header, rows))
