"""Times whole jobs of `jd.LLM` on a GPU: `python -m benchmarks jobs`.

The models are random Llamas in bfloat16. `--vllm` times the same jobs in vLLM, drawing greedily
where we draw with top-p. Both engines are on the GPU at once, with caches of the same size.
"""

import argparse
import functools
import json
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxdecode as jd
from benchmarks import report
from benchmarks.speculative_steps import CONFIGS
from benchmarks.timing import timed
from benchmarks.whole_loop import random_llama, sampling
from benchmarks.workers import one_at_a_time

_MAX_LENGTH, _RUNS = 4096, 2
_JOBS = ("Ragged", "Prefix", "Rollouts", "One request")


class Job(NamedTuple):
    """Prompts, the length of each one's answers, and how many answers each has."""

    prompts: list[list[int]]
    budgets: list[int]
    samples: int = 1


def job(name: str, run: int) -> Job:
    """Each run has the same lengths and other tokens, so that none finds the last one's cached."""
    sizes, words = np.random.default_rng(0), np.random.default_rng(run)

    def texts(lengths: Any) -> list[list[int]]:
        return [words.integers(10**4, size=length).tolist() for length in lengths]

    if name == "Ragged":
        return Job(texts(sizes.integers(100, 1025, 256)), sizes.integers(100, 1025, 256).tolist())
    if name == "Prefix":
        [shared] = texts([2000])
        return Job([shared + own for own in texts([48] * 256)], [64] * 256)
    if name == "Rollouts":
        budgets = np.clip(sizes.lognormal(5.5, 0.9, 32), 32, 2048).astype(int).tolist()
        return Job(texts([256] * 32), budgets, samples=8)
    return Job(texts([32]), [512])


def _ours(model: str, cache_tokens: int) -> Callable[[Job], Any]:
    llm = jd.LLM(random_llama(CONFIGS[model]), max_length=_MAX_LENGTH, cache_tokens=cache_tokens)
    options: Any = {"params": sampling(), "progress": False}
    return lambda job: llm.generate(
        jax.random.key(0),
        job.prompts,
        max_new_tokens=job.budgets,
        num_samples=job.samples,
        **options,
    )


def in_vllm(model: str, cache_tokens: int, quantization: str | None = None) -> Callable[[Job], Any]:
    """What runs a job in vLLM, on random weights."""
    import vllm

    config = CONFIGS[model] | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    head_size = config["hidden_size"] // config["num_attention_heads"]
    token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16"}
    options |= {"max_model_len": _MAX_LENGTH, "max_num_seqs": 256}
    # Given the cache's size, it only checks that the utilization's share of memory is free.
    options |= {"kv_cache_memory_bytes": cache_tokens * token_bytes, "gpu_memory_utilization": 0.1}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = vllm.LLM(folder, attention_backend="FLASH_ATTN", quantization=quantization, **options)

    def draws(job: Job) -> dict[str, Any]:  # It refuses several samples at a temperature of 0.
        return {"temperature": 0.01 * (job.samples > 1), "ignore_eos": True, "detokenize": False}

    return lambda job: llm.generate(
        [{"prompt_token_ids": prompt} for prompt in job.prompts],
        [vllm.SamplingParams(n=job.samples, max_tokens=each, **draws(job)) for each in job.budgets],
        use_tqdm=False,
    )


def _whole_loop(name: str, _: int) -> Callable[[Job], Any]:
    model = random_llama(CONFIGS[name])
    return lambda job: jd.generate(
        jax.random.key(0), model, job.prompts, sampling(), max_new_tokens=job.budgets[0]
    )


_ENGINES = {"LLM": _ours, "vLLM": in_vllm, "generate": _whole_loop}


class _Column(NamedTuple):
    engine: str
    model: str
    cache_tokens: int
    jobs: tuple[str, ...]


@functools.cache
def _compiled(column: _Column) -> Callable[[Job], Any]:
    answer = _ENGINES[column.engine](column.model, column.cache_tokens)
    for name in column.jobs:
        answer(job(name, run=0))
    return answer


def _compile(column: _Column) -> None:
    _compiled(column)


def _seconds(column: _Column) -> dict[str, float]:
    answer, runs = _compiled(column), range(1, 1 + _RUNS)
    found = {name: min(timed(answer, job(name, run))[1] for run in runs) for name in column.jobs}
    print(column.engine, found, flush=True)
    for child in multiprocessing.active_children():  # vLLM's would keep this process from ending.
        child.terminate()
    return found


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--only", default="", help="a pattern that names must match")
    add("--model", choices=list(CONFIGS), default="1B")
    add("--cache-tokens", type=int, default=2**18, help="for each engine")
    add("--vllm", action="store_true", help="time vLLM too")


def run(options: argparse.Namespace) -> None:
    """Compiles the engines side by side, and then times each."""
    names = tuple(name for name in _JOBS if re.search(options.only, name))
    # An `LLM` keeps the sizes of its largest job, so each job gets one of its own.
    plan = [("LLM", (name,)) for name in names] + [("vLLM", names)] * options.vllm
    plan += [("generate", _JOBS[-1:])] * (_JOBS[-1] in names)
    columns = [_Column(engine, options.model, options.cache_tokens, jobs) for engine, jobs in plan]
    found: dict[str, dict[str, float]] = {}
    for column, seconds in zip(columns, one_at_a_time(columns, _compile, _seconds), strict=True):
        found.setdefault(column.engine, {}).update(seconds)
    rows = [
        [name, *(f"{x[name]:.2f}" if name in x else "" for x in found.values())] for name in names
    ]
    header = ["Job", *(f"{engine}, s" for engine in found)]
    print(report.table(f"{options.model}. {report.hardware()}.", header, rows))
