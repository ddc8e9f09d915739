"""Times trained drafters on a real model on a GPU: `python -m benchmarks trained_drafters`.

`jaxdecode train-dflash`, `train-eagle` and `train-medusa` make the files. A time is that of whole
calls, with the pass over the prompt, once they are compiled.
"""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxdecode as jd
from benchmarks import prompts, report
from benchmarks.timing import best
from benchmarks.workers import one_at_a_time
from jaxdecode.loops import costs

_NEW_TOKENS, _CACHE_TOKENS = 128, 2**16
_TREES: dict[str, list[Any]] = {
    "medusa": [None, 32, 64],
    "eagle": [16, 32, 64],
    "dflash": [16, 32, 64],
}
_FOR_A_BATCH = {"medusa": 8, "eagle": 8, "dflash": 8}


class Case(NamedTuple):
    """A kind of drafter and its file, or `None` for plain decoding, and how it is run."""

    model: str
    kind: str | None = None
    path: str | None = None
    tree: int | None = None
    batch: int = 1
    drafts: Any = None
    dtype: str = "bfloat16"
    in_llm: bool = False

    @property
    def label(self) -> str:
        """For the table."""
        tree = None if self.tree is None else f"{self.tree} nodes"
        parts = self.kind or "plain", tree, self.drafts, f"batch {self.batch}", self.dtype
        return "`LLM`: " * self.in_llm + ", ".join(filter(None, parts))


class Output(NamedTuple):
    """`LLM`'s answers to a batch, as a loop gives them."""

    tokens: np.ndarray
    target_calls: np.ndarray


class Result(NamedTuple):
    """The answers to all the prompts, the target's passes after theirs, and the time."""

    tokens: np.ndarray
    passes: int
    seconds: float


@functools.cache
def answers(case: Case) -> Callable[[], list[Any]]:
    """Compiles what answers every chat prompt greedily, a batch at a time."""
    model = jd.models.load_model(case.model, dtype=case.dtype)
    encoded = [*map(jd.models.load_tokenizer(case.model).encode_chat, prompts.CHAT)]
    encoded *= max(case.batch // len(encoded), 1)
    width = max(map(len, encoded))  # One width, so that all share a program.
    batches = np.reshape([x + [-1] * (width - len(x)) for x in encoded], (-1, case.batch, width))
    given: Any = {"params": jd.SamplingParams(temperature=0), "max_new_tokens": _NEW_TOKENS}
    loop: Any = jd.generate
    if case.kind is not None:
        drafter = getattr(jd.models, f"load_{case.kind}")(case.path, model, tree=case.tree)
        loop, given = jd.speculative_generate, given | {"drafter": drafter, "drafts": case.drafts}
    if case.in_llm:
        llm = jd.LLM(model, drafter=given.pop("drafter", None), cache_tokens=_CACHE_TOKENS)
        loop = functools.partial(_in_llm, llm, **given)
    else:
        loop = functools.partial(loop, jax.random.key(0), model, **given)
    jax.block_until_ready(loop(prompts=batches[0]))
    costs._measured.clear()  # Those costs were measured while other processes used the GPU.
    return lambda: [loop(prompts=each) for each in batches]


def _in_llm(llm: jd.LLM, prompts: np.ndarray, **options: Any) -> Output:
    lists = [each[each >= 0].tolist() for each in prompts]
    found = llm.generate(jax.random.key(0), lists, progress=False, **options)
    tokens = [x.tokens + [-1] * (_NEW_TOKENS - len(x.tokens)) for x in found]
    return Output(np.array(tokens), np.array([x.target_calls for x in found]))


def _compile(case: Case) -> None:
    answers(case)


def measure(case: Case) -> Result:
    """The best of two runs."""
    outputs = jax.device_get(answers(case)())
    passes = sum(int(each.target_calls.sum()) for each in outputs)
    return Result(np.vstack([each.tokens for each in outputs]), passes, best(answers(case), 2))


def row(case: Case, found: Result, plain: Result) -> list[str]:
    """Rounding can change an answer and its length, so the speed-up is in tokens per second."""
    count, plain_count = ((each.tokens >= 0).sum() for each in (found, plain))
    per_pass = (count - len(found.tokens)) / found.passes  # Each first token is the prompt's.
    speed_up = (count / found.seconds) / (plain_count / plain.seconds)
    same = f"{(found.tokens == plain.tokens).all(1).sum()} of {len(found.tokens)}"
    return [
        case.label,
        f"{count / found.seconds:,.0f}",
        f"{per_pass:.2f}",
        f"{speed_up:.2f}x",
        same,
    ]


def _cases(options: argparse.Namespace) -> list[Case]:
    paths = {kind: path for kind in _TREES if (path := getattr(options, kind))}
    plain = Case(options.model)

    def drafted(kind: str, tree: Any, **more: Any) -> Case:
        return Case(options.model, kind, paths[kind], tree, **more)

    cases = [plain, *(drafted(kind, tree) for kind in paths for tree in _TREES[kind])]
    cases += [cases[-1]._replace(drafts="auto")] * bool(paths)
    cases += [plain._replace(batch=16)]
    cases += [drafted(kind, _FOR_A_BATCH[kind], batch=16) for kind in paths]
    for batch in (1, 16, 256):
        both = [plain, *(drafted(kind, _TREES[kind][0], drafts="auto") for kind in [*paths][:1])]
        cases += [case._replace(batch=batch, in_llm=True) for case in both]
    cases += [plain._replace(dtype="float32")]
    cases += [drafted(kind, _TREES[kind][0], dtype="float32") for kind in paths]
    return [case for case in cases if re.search(options.only, case.label)]


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    for kind in _TREES:
        add(f"--{kind}", metavar="FILE", help=f"from train-{kind}")
    add("--only", default="", help="a pattern that names must match, a plain run's too")


def run(options: argparse.Namespace) -> None:
    """Compiles the cases side by side, and then times each."""
    cases, rows, plain = _cases(options), [], list[Result]()
    for case, found in zip(cases, one_at_a_time(cases, _compile, measure), strict=True):
        plain += [] if case.kind else [found]
        rows.append(row(case, found, plain[-1]))
        print(*rows[-1], sep=" | ", flush=True)
    header = ["Run", "Tokens per second", "Tokens per pass", "Speed-up", "Same answer"]
    print(report.table(f"{options.model}, greedy. {report.hardware()}.", header, rows))
