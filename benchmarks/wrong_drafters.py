"""What `drafts="auto"` loses on a GPU with wrong drafts: `python -m benchmarks wrong_drafters`.

The target is the random Llama of `whole_loop`, and the drafters are random too.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax

import jaxdecode as jd
from benchmarks import random_drafters, report
from benchmarks.timing import best
from benchmarks.whole_loop import CONFIG, prompts_of, random_llama
from benchmarks.workers import one_at_a_time
from jaxdecode.loops import costs

_NEW_TOKENS, _DRAFT_VOCAB, _BATCHES = 256, 32_000, (1, 8)
_SMALL = CONFIG | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
_SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2}
_DRAFTERS: dict[str, Callable[[Any], Any]] = {
    "Lookup": lambda _: jd.PromptLookup(),
    "Medusa": lambda model: random_drafters.medusa(model, jd.DynamicTree(16, 4), _DRAFT_VOCAB),
    "EAGLE-3": lambda model: random_drafters.eagle(model, CONFIG, 16, _DRAFT_VOCAB),
    "A model of 80M": lambda _: jd.ModelDrafter(random_llama(_SMALL)),
}


@functools.cache
def _loop(name: str | None, batch: int) -> Callable[[], Any]:
    """A whole generation with that drafter, or with none."""
    model = random_llama()
    # At this temperature a random model does not repeat itself, so lookup is wrong too.
    given = {"model": model, "prompts": prompts_of(batch), "params": jd.SamplingParams(top_k=50)}
    given |= {"key": jax.random.key(0), "max_new_tokens": _NEW_TOKENS}
    if name is None:
        return functools.partial(jd.generate, **given)
    drafter = _DRAFTERS[name](model)
    return functools.partial(jd.speculative_generate, drafter=drafter, drafts="auto", **given)


def _compile(case: tuple[str | None, int]) -> None:
    jax.block_until_ready(_loop(*case)())
    costs._measured.clear()  # Those costs were measured while other processes used the GPU.


def _measure(case: tuple[str | None, int]) -> tuple[float, float]:
    """The seconds of a generation, and its tokens for each pass."""
    passes = float(_loop(*case)().target_calls.mean())
    return best(_loop(*case)), (_NEW_TOKENS - 1) / passes


def run(options: argparse.Namespace) -> None:
    """Compiles the cases side by side, and then times each."""
    cases = [(name, batch) for batch in _BATCHES for name in (None, *_DRAFTERS)]
    rows, plain, results = [], 1.0, one_at_a_time(cases, _compile, _measure)
    for (name, batch), (seconds, tokens) in zip(cases, results, strict=True):
        plain = seconds if name is None else plain
        figures = [f"{seconds * 1e3:.1f}", f"{tokens:.2f}", f"{plain / seconds:.2f}x"]
        rows.append([name or "None", str(batch), *figures])
        print(*rows[-1], sep=" | ", flush=True)
    header = ["Drafter", "Batch", "ms", "Tokens per pass", "Speed-up"]
    table = report.table(f"{_NEW_TOKENS} tokens. {report.hardware()}.", header, rows)
    print(table)
