"""Times whole jobs of `jd.LLM` on a GPU: `python -m benchmarks jobs`.

The models are random Llamas in bfloat16. `--vllm` times the same jobs in vLLM afterwards, drawing
greedily where we draw with top-p.
"""

import argparse
import functools
import json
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


def _ours(model: str) -> Callable[[Job], Any]:
    llm = jd.LLM(random_llama(CONFIGS[model]), max_length=_MAX_LENGTH)
    options: Any = {"params": sampling(), "progress": False}
    return lambda job: llm.generate(
        jax.random.key(0),
        job.prompts,
        max_new_tokens=job.budgets,
        num_samples=job.samples,
        **options,
    )


def _vllm(model: str) -> Callable[[Job], Any]:
    import vllm

    config = CONFIGS[model] | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16"}
        llm = vllm.LLM(folder, max_model_len=_MAX_LENGTH, max_num_seqs=256, **options)

    def draws(job: Job) -> dict[str, Any]:  # It refuses several samples at a temperature of 0.
        return {"temperature": 0.01 * (job.samples > 1), "ignore_eos": True, "detokenize": False}

    return lambda job: llm.generate(
        [{"prompt_token_ids": prompt} for prompt in job.prompts],
        [vllm.SamplingParams(n=job.samples, max_tokens=each, **draws(job)) for each in job.budgets],
        use_tqdm=False,
    )


def _seconds(peer: bool, model: str, names: list[str], _: None) -> list[float]:
    """The first run of each job compiles, and is left out."""
    answer = (_vllm if peer else _ours)(model)
    times = [[timed(answer, job(name, run))[1] for run in range(1 + _RUNS)] for name in names]
    return [min(each[1:]) for each in times]


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--only", default="", help="a pattern that names must match")
    add("--model", choices=list(CONFIGS), default="1B")
    add("--vllm", action="store_true", help="time vLLM too")


def run(options: argparse.Namespace) -> None:
    """Each engine has a process of its own, and so the whole GPU."""
    names = [
        x for x in ("Ragged", "Prefix", "Rollouts", "One request") if re.search(options.only, x)
    ]
    columns: list[list[float]] = []
    for peer in (False, True)[: 1 + options.vllm]:
        measure = functools.partial(_seconds, peer, options.model, names)
        columns += one_at_a_time([None], str, measure)
    rows = [[name, *(f"{column[i]:.2f}" for column in columns)] for i, name in enumerate(names)]
    header = ["Job", "jaxdecode, s", "vLLM, s"][: 1 + len(columns)]
    print(report.table(f"{options.model}. {report.hardware()}.", header, rows))
