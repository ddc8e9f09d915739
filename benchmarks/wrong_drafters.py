"""What `drafts="auto"` loses on a GPU with wrong drafts: `python -m benchmarks wrong_drafters`.

The target is the random Llama of `whole_loop`, and the drafters are random too.
"""

import argparse
import functools
import os
import re
import tempfile
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

import jaxdecode as jd
from benchmarks import random_drafters, report
from benchmarks.timing import best
from benchmarks.whole_loop import CONFIG, random_llama
from benchmarks.workers import one_at_a_time
from jaxdecode.loops import costs

# Whole jobs, by their number of requests.
Jobs: TypeAlias = dict[int, Callable[[], Any]]

_PROMPT, _NEW_TOKENS, _DRAFT_VOCAB, _SLOTS, _STEPS = 128, 256, 32_000, 16, 8
_RUNS = {1: 10, 16: 5, 256: 5}  # By the number of requests. A short job is noisier.
_SMALL = CONFIG | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
_SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2}
_DRAFTERS: dict[str, Callable[[Any], Any]] = {
    "None": lambda _: None,
    "Lookup": lambda _: jd.PromptLookup(),
    "Medusa": lambda model: random_drafters.medusa(model, jd.DynamicTree(16, 4), _DRAFT_VOCAB),
    "EAGLE-3": lambda model: random_drafters.eagle(model, CONFIG, 16, _DRAFT_VOCAB),
    "A block drafter": lambda model: random_drafters.block(
        model, CONFIG, jd.DynamicTree(16, 7), _DRAFT_VOCAB, layers=2, depth=7, markov_rank=256
    ),
    "A model of 80M": lambda _: jd.ModelDrafter(random_llama(_SMALL)),
}
_words = np.random.default_rng(0)


def _prompts(count: int) -> np.ndarray:
    """New ones each time, so that none is cached."""
    return _words.integers(10**4, size=(count, _PROMPT), dtype=np.int32)


def _generate(model: Any, drafter: Any, options: dict[str, Any]) -> Jobs:
    loop: Any = jd.generate
    if drafter is not None:
        loop = functools.partial(jd.speculative_generate, drafter=drafter)
    return {1: lambda: loop(jax.random.key(0), model, prompts=_prompts(1), **options)}


def _llm(model: Any, drafter: Any, options: dict[str, Any]) -> Jobs:
    llm = jd.LLM(model, drafter=drafter, cache_tokens=256 * (_PROMPT + _NEW_TOKENS))

    def job(count: int) -> Any:
        return llm.generate(jax.random.key(0), _prompts(count).tolist(), progress=False, **options)

    # The largest comes first, so that its programs serve the others.
    return {count: functools.partial(job, count) for count in (256, 16, 1)}


def _slots(model: Any, drafter: Any, options: dict[str, Any]) -> Jobs:
    def job() -> None:
        sizes: Any = {"num_slots": _SLOTS, "max_prompt_length": _PROMPT, "drafter": drafter}
        slots = jd.slots_init(model, **sizes, **options)
        for slot, prompt in enumerate(_prompts(_SLOTS).tolist()):
            slots, info = jd.slots_admit(
                jax.random.key(slot), model, slots, slot, prompt, drafter=drafter
            )
        while not np.asarray(info.done).all():
            slots, info = jd.slots_step(model, slots, drafter=drafter, steps=_STEPS)

    return {_SLOTS: job}


_DRIVERS = {"`generate`": _generate, "`LLM`": _llm, "Slots": _slots}


@functools.cache
def _jobs(driver: str, name: str) -> Jobs:
    drafter = _DRAFTERS[name](model := random_llama())
    # At this temperature a random model does not repeat itself, so lookup is wrong too.
    options = {"params": jd.SamplingParams(top_k=50), "max_new_tokens": _NEW_TOKENS}
    return _DRIVERS[driver](model, drafter, options | ({"drafts": "auto"} if drafter else {}))


def _compile(case: tuple[str, str]) -> None:
    for job in _jobs(*case).values():
        jax.block_until_ready(job())
    costs._measured.clear()  # Those costs were measured while other processes used the GPU.


def _measure(case: tuple[str, str]) -> dict[int, float]:
    return {count: best(job, _RUNS[count]) for count, job in _jobs(*case).items()}


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--only", default="", help="a pattern that `driver: drafter` must match, None's too")


def run(options: argparse.Namespace) -> None:
    """Compiles the cases side by side, and then times each."""
    cases = [(driver, name) for driver in _DRIVERS for name in _DRAFTERS]
    cases = [case for case in cases if re.search(options.only, ": ".join(case))]
    # Tuning is noisy. So the plain cases are tuned first, and through this cache the others get the
    # same kernels for the same work, as they would in one process.
    cache = tempfile.TemporaryDirectory()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache.name)
    list(one_at_a_time([case for case in cases if case[1] == "None"], _compile, str))
    rows, plain = [], dict[int, float]()
    for (driver, name), times in zip(cases, one_at_a_time(cases, _compile, _measure), strict=True):
        plain = times if name == "None" else plain
        for count, seconds in times.items():
            figures = [f"{seconds * 1e3:.1f}", f"{plain[count] / seconds:.2f}x"]
            rows.append([driver, name, str(count), *figures])
            print(*rows[-1], sep=" | ", flush=True)
    header = ["Driver", "Drafter", "Requests", "ms", "Speed-up"]
    print(report.table(f"{_NEW_TOKENS} tokens each. {report.hardware()}.", header, rows))
