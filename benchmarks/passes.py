"""Times a pass of several models on a GPU: `python -m benchmarks passes`.

The models are random, and the method is that of `whole_loop`. `--vllm` needs `vllm`.
"""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxdecode as jd
from benchmarks import jobs, report
from benchmarks.speculative_steps import CONFIGS
from benchmarks.whole_loop import per_pass, prompts_of, sampling
from benchmarks.workers import one_at_a_time
from jaxdecode.models.narrow import Scheme

_BATCHES, _ROOM = (1, 64), 128


class Case(NamedTuple):
    """A model, its weights' form, and who runs it."""

    model: str
    scheme: Scheme | None = None
    engine: str = "jaxdecode"

    @property
    def label(self) -> str:
        """For the table."""
        return ", ".join(filter(None, self))


_CASES = [Case("0.6B"), Case("1B"), Case("8B")]
_CASES += [Case("8B", "int8"), Case("8B", "fp8"), Case("8B", "int4")]
_PEERS = [Case("1B", None, "vLLM"), Case("8B", None, "vLLM"), Case("8B", "fp8", "vLLM")]


def _ours(case: Case) -> Callable[[int, int], Any]:
    config, key = {"model_type": "llama"} | CONFIGS[case.model], jax.random.key(0)
    model = jd.models.random_model(key, config, dtype=jnp.bfloat16, quantize=case.scheme)
    return lambda batch, budget: jd.generate(
        key, model, prompts_of(batch), sampling(), max_new_tokens=_ROOM, budget=budget
    )


def _vllm(case: Case) -> Callable[[int, int], Any]:
    run = jobs.in_vllm(case.model, cache_tokens=2**14, quantization=case.scheme)
    return lambda batch, budget: run(jobs.Job(prompts_of(batch).tolist(), [budget] * batch))


@functools.cache
def _prepared(case: Case) -> Callable[[int, int], Any]:
    run = (_vllm if case.engine == "vLLM" else _ours)(case)
    jax.block_until_ready([run(batch, 2) for batch in _BATCHES])
    return run


def _compile(case: Case) -> None:
    _prepared(case)


def _seconds(case: Case) -> list[float]:
    return [per_pass(functools.partial(_prepared(case), batch)) for batch in _BATCHES]


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--only", default="", help="a pattern that names must match")
    add("--vllm", action="store_true", help="time its passes too")


def run(options: argparse.Namespace) -> None:
    """Compiles the cases side by side, and then times each."""
    cases = [x for x in _CASES + _PEERS * options.vllm if re.search(options.only, x.label)]
    rows = []
    for case, times in zip(cases, one_at_a_time(cases, _compile, _seconds), strict=True):
        rows.append([case.label, *(f"{seconds * 1e6:,.0f}" for seconds in times)])
        print(*rows[-1], sep=" | ", flush=True)
    header = ["Model", *(f"Batch {batch}" for batch in _BATCHES)]
    print(report.table(f"Microseconds. {report.hardware()}.", header, rows))
