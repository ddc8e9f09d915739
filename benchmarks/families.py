"""Times recurrent layers and experts against plain models: `python -m benchmarks families`.

It is for a GPU. The models are random, and in bfloat16.
"""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import report, speculative_steps
from benchmarks.timing import best
from benchmarks.whole_loop import prompts_of, random_llama
from benchmarks.workers import one_at_a_time

_SMALL = {"hidden_size": 1024, "tie_word_embeddings": True}
_QWEN3: Any = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128}
_QWEN3_SMALL = _QWEN3 | _SMALL | {"num_hidden_layers": 28, "intermediate_size": 3072}
_QWEN3_SMALL |= {"num_attention_heads": 16, "num_key_value_heads": 8}
_HYBRID: Any = _SMALL | {"model_type": "qwen3_5_text", "vocab_size": 248320}
_HYBRID |= {"num_hidden_layers": 24, "intermediate_size": 3584}
_HYBRID |= {"num_attention_heads": 8, "num_key_value_heads": 2}
_HYBRID |= {f"linear_num_{name}_heads": 16 for name in ("key", "value")}
_HYBRID |= {f"linear_{name}_head_dim": 128 for name in ("key", "value")}
# Qwen3-30B-A3B with a third of its layers, and a dense model of the size that each token uses.
_DENSE = _QWEN3 | {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8 * 768}
_DENSE |= {"num_attention_heads": 32, "num_key_value_heads": 4}
_EXPERTS = _DENSE | {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8}
_EXPERTS |= {"moe_intermediate_size": 768, "norm_topk_prob": True}


def _prompt(config: Any, length: int) -> Callable[[], float]:
    given = random_llama(config), jnp.asarray(prompts_of(1, length))
    read = jax.jit(lambda model, prompts: model.prefill(prompts, 1)).lower(*given).compile()
    return lambda: best(lambda: read(*given))


_step = speculative_steps.compiled
_TREE = functools.partial(speculative_steps.medusa, nodes=16)
# Each is followed by what it is compared with.
CASES: dict[str, Callable[[], Callable[[], float]]] = {
    "Qwen3.5-0.8B: a prompt of 8,192 tokens": lambda: _prompt(_HYBRID, 8192),
    "Qwen3-0.6B: a prompt of 8,192 tokens": lambda: _prompt(_QWEN3_SMALL, 8192),
    "Qwen3.5-0.8B: a tree of 16 nodes, with Medusa": lambda: _step(_HYBRID, _TREE, batch=1),
    "Qwen3.5-0.8B: a plain pass in the place of a tree": lambda: _step(_HYBRID, None, batch=1),
    "Experts: a pass at batch 1": lambda: _step(_EXPERTS, None, batch=1),
    "Dense: a pass at batch 1": lambda: _step(_DENSE, None, batch=1),
    "Experts: a pass at batch 64": lambda: _step(_EXPERTS, None, batch=64),
    "Dense: a pass at batch 64": lambda: _step(_DENSE, None, batch=64),
    "Experts: a prompt of 2,048 tokens": lambda: _prompt(_EXPERTS, 2048),
    "Dense: a prompt of 2,048 tokens": lambda: _prompt(_DENSE, 2048),
}


@functools.cache
def _prepared(name: str) -> Callable[[], float]:
    return CASES[name]()


def _compile(name: str) -> None:
    _prepared(name)


def _seconds(name: str) -> float:
    return _prepared(name)()


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--only", default="", help="a pattern that the first name of a pair must match")


def run(options: argparse.Namespace) -> None:
    """A pair at a time, since a model with experts takes 20 GB."""
    rows = []
    for name, other in zip(list(CASES)[::2], list(CASES)[1::2], strict=True):
        if re.search(options.only, name):
            first, second = one_at_a_time([name, other], _compile, _seconds)
            rows += [[name, f"{first * 1e6:,.0f}", f"{first / second:.2f}x"]]
            rows += [[other, f"{second * 1e6:,.0f}", ""]]
    print(report.table(f"{report.hardware()}.", ["What", "µs", "Of the next row"], rows))
