"""Times whole speculative steps against a plain pass: `python -m benchmarks speculative_steps`.

It is for a GPU. The models are random Llamas in bfloat16, and so are the drafters, which are
therefore never right.
"""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from benchmarks import random_drafters, report
from benchmarks.whole_loop import (
    CONFIG,
    FEW,
    MANY,
    per_pass,
    prompts_of,
    random_llama,
    sampling,
)
from benchmarks.workers import one_at_a_time

_DRAFT_VOCAB = 32_000
_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
CONFIGS = {"1B": CONFIG, "8B": CONFIG | _8B | {"tie_word_embeddings": False}}
CONFIGS["0.6B"] = CONFIG | {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024}
CONFIGS["0.6B"] |= {"intermediate_size": 3072, "num_hidden_layers": 28}
CONFIGS["0.6B"] |= {"num_attention_heads": 16, "head_dim": 128}


def medusa(model: Any, config: Any, nodes: int, is_dynamic: bool = False) -> Any:
    """Random heads, on a tree that suits usual ones."""
    accuracies = np.outer(0.7 ** np.arange(4), 0.5 / np.arange(1, 11) ** 1.5)
    tree = jd.DynamicTree(nodes, 4) if is_dynamic else jd.Tree.from_accuracies(accuracies, nodes)
    return random_drafters.medusa(model, tree, _DRAFT_VOCAB)


_eagle = functools.partial(random_drafters.eagle, draft_vocab=_DRAFT_VOCAB)


def _block(model: Any, config: Any) -> Any:
    """As z-lab's are: five layers, blocks of 16, and the target's whole vocabulary."""
    tree = jd.DynamicTree(17, 8)
    return random_drafters.block(model, config, tree, model.vocab_size, layers=5, depth=15)


class _Case(NamedTuple):
    model: str
    name: str
    drafter: Callable[[Any, Any], Any] | None
    batch: int = 1

    @property
    def label(self) -> str:
        return f"{self.model}, batch {self.batch}: {self.name}"


_PLAIN = "A plain pass"
_CASES = [
    _Case("1B", _PLAIN, None),
    _Case("1B", "Medusa, 16 nodes", functools.partial(medusa, nodes=16)),
    _Case("1B", "Medusa, 64 nodes", functools.partial(medusa, nodes=64)),
    _Case("1B", "Medusa, 16 dynamic nodes", functools.partial(medusa, nodes=16, is_dynamic=True)),
    _Case("1B", "EAGLE-3, 16 nodes, depth 4", functools.partial(_eagle, nodes=16)),
    _Case("1B", _PLAIN, None, batch=16),
    _Case("1B", "Medusa, 16 nodes", functools.partial(medusa, nodes=16), batch=16),
    _Case("8B", _PLAIN, None),
    _Case("8B", "Medusa, 64 nodes", functools.partial(medusa, nodes=64)),
    _Case("8B", "EAGLE-3, 32 nodes, depth 5", functools.partial(_eagle, nodes=32)),
    _Case("8B", "DFlash of 5 layers, 16 drafts", _block),
]


def compiled(config: Any, make_drafter: Any, batch: int) -> Callable[[], float]:
    """Compiles a loop on a random model, and gives what times one of its steps."""
    model = random_llama(config)

    def loop(model: Any, drafter: Any, prompts: Any, params: Any, budget: Any) -> Any:
        given: dict[str, Any] = {"prompts": prompts, "params": params, "budget": budget}
        given |= {"key": jax.random.key(0), "model": model, "max_new_tokens": 128}
        if drafter is None:
            return jd.generate(**given)
        return jd.speculative_generate(drafter=drafter, **given)

    drafter = make_drafter and make_drafter(model, config)
    fixed = model, drafter, jnp.asarray(prompts_of(batch)), sampling()
    program = jax.jit(loop).lower(*fixed, np.int32(1)).compile()

    def run(budget: int) -> Any:
        return program(*fixed, np.int32(budget))

    def seconds() -> float:
        passes = int(run(MANY).target_calls.max() - run(FEW).target_calls.max())
        return per_pass(run) * (MANY - FEW) / passes

    return seconds


@functools.cache
def _prepared(index: int) -> Callable[[], float]:
    case = _CASES[index]
    return compiled(CONFIGS[case.model], case.drafter, case.batch)


def _compile(index: int) -> None:
    _prepared(index)


def _seconds(index: int) -> float:
    return _prepared(index)()


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--only", default="", help="a pattern that names must match, a plain pass's too")


def run(options: argparse.Namespace) -> None:
    """Compiles the cases side by side, and then times each."""
    chosen = [i for i, case in enumerate(_CASES) if re.search(options.only, case.label)]
    rows, plain = [], 1.0
    for index, seconds in zip(chosen, one_at_a_time(chosen, _compile, _seconds), strict=True):
        case = _CASES[index]
        plain = seconds if case.drafter is None else plain
        rows.append([case.label, f"{seconds * 1e6:,.0f}", f"{seconds / plain:.2f}x"])
        print(*rows[-1], sep=" | ", flush=True)
    table = report.table(f"{report.hardware()}.", ["Step", "µs", "Of a plain pass"], rows)
    print(table)
