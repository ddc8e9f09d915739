"""Times speculation beside plain decoding on real models: `python -m benchmarks speculation`.

`jaxdecode train-eagle` and `train-medusa` make the files for `--eagle` and `--medusa`.
"""

import argparse
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

import jaxdecode as jd
from benchmarks import prompts, random_drafters, report
from benchmarks.timing import timed
from jaxdecode.loops.generate import choose_method
from jaxdecode.loops.method import take_steps

_SMALL, _LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_SIZES = {"hidden_size": 576, "intermediate_size": 1536}  # Those of the small model.
_SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3}
_DRAFT_VOCAB = 8192
_STEPS_PER_TURN = 8


class _Case(NamedTuple):
    name: str
    drafter: Any
    drafts: Any = None


class _Run(NamedTuple):
    tokens: np.ndarray
    passes: int
    seconds: float


# Times `None`, which is plain decoding, and some cases on one batch, less the target's prompt.
_Timing = Callable[[list[_Case | None], dict[str, Any]], list[_Run]]


def _whole_runs(cases: list[_Case | None], given: dict[str, Any], repeat: int) -> list[_Run]:
    """The fastest of a few whole generations, taken in turn so that they share any drift."""

    def once(case: _Case | None, budget: int) -> _Run:
        loop: Any = jd.generate
        if case is not None:
            loop = functools.partial(
                jd.speculative_generate, drafter=case.drafter, drafts=case.drafts
            )
        output, seconds = timed(lambda: loop(**given, budget=budget))
        return _Run(np.asarray(output.tokens), int(output.target_calls.sum()), seconds)

    for case in cases:  # Compiles, and lets "auto" measure its costs.
        once(case, budget=1)
    # The same is taken off every loop, so a drafter's own reading of the prompt counts against it.
    prompt = min(once(None, budget=1).seconds for _ in range(2))
    rounds = [[once(case, given["max_new_tokens"]) for case in cases] for _ in range(repeat)]
    fastest = (min(each, key=lambda run: run.seconds) for each in zip(*rounds, strict=True))
    return [run._replace(seconds=run.seconds - prompt) for run in fastest]


_read_prompts = jax.jit(jd.ModelDrafter.init, static_argnames="max_new_tokens")


def _steps_in_turn(cases: list[_Case | None], given: dict[str, Any]) -> list[_Run]:
    """For draft models, whose runs are so long that a shared machine drifts by a fifth in one.

    The generations go on side by side, and the one that is furthest behind takes a few steps,
    in the loop that `generate` or `speculative_generate` runs.
    """
    model, states, steps, seconds = given["model"], [], [], []
    count = jnp.int32(_STEPS_PER_TURN)
    for case in cases:
        state: Any
        if case is None:
            state, spent = jd.generate_init(**given)[0], 0.0
        else:
            state, _ = jd.speculative_init(drafter=case.drafter, drafts=case.drafts, **given)
            read = _read_prompts, case.drafter, given["prompts"], given["max_new_tokens"]
            spent = min(timed(*read)[1] for _ in range(3))
        step = take_steps, choose_method(model, case and case.drafter)
        timed(*step, jax.tree.map(jnp.copy, state), jnp.int32(1))  # Compiles.
        states.append(jax.tree.map(jnp.copy, state))  # It may hold the caller's own arrays.
        steps.append(step)
        seconds.append(spent)
    while running := [i for i, state in enumerate(states) if not state.done.all()]:
        i = min(running, key=lambda i: int(states[i].output.lengths.sum()))
        states[i], spent = timed(*steps[i], states[i], count)
        seconds[i] += spent
    return [
        _Run(np.asarray(state.output.tokens), int(state.output.target_calls.sum()), spent)
        for state, spent in zip(states, seconds, strict=True)
    ]


def _compare(
    model: Any, cases: list[_Case], texts: list[str], batch: int, new_tokens: int, timing: _Timing
) -> Iterator[list[str]]:
    """A row of the table for each case."""
    tokenizer = jd.models.load_tokenizer(_SMALL)
    encoded = [tokenizer.encode_chat(text) for text in texts]
    width = max(map(len, encoded))  # One width, so that all share a program.
    batches = np.reshape([ids + [-1] * (width - len(ids)) for ids in encoded], (-1, batch, width))
    given = {"key": jax.random.key(0), "model": model, "params": jd.SamplingParams(temperature=0)}
    given |= {"max_new_tokens": new_tokens, "eos": tokenizer.eos}
    runs = zip(*(timing([None, *cases], given | {"prompts": ids}) for ids in batches), strict=True)
    plain, *others = (
        _Run(np.concatenate(tokens), sum(passes), sum(seconds))
        for tokens, passes, seconds in (zip(*each, strict=True) for each in runs)
    )
    for case, run in zip(cases, others, strict=True):
        count = (run.tokens >= 0).sum() - len(texts)  # Each first token is from the prompt's pass.
        speed_up = (count / run.seconds) / (plain.passes / plain.seconds)
        same = f"{(run.tokens == plain.tokens).all(1).sum()} of {len(texts)}"
        row = [case.name, str(batch), f"{count / run.passes:.2f}", f"{speed_up:.2f}x", same]
        print(*row, sep=" | ", flush=True)
        yield row


def _small_target(options: argparse.Namespace) -> Iterator[list[str]]:
    model = jd.models.load_model(_SMALL)
    auto, fixed = [_Case('Lookup, `"auto"`', jd.PromptLookup(), "auto")], []
    wrong = {
        "EAGLE-3": random_drafters.eagle(model, _SIZES, 16, _DRAFT_VOCAB),
        "Medusa": random_drafters.medusa(model, jd.DynamicTree(16, 4), _DRAFT_VOCAB),
    }
    auto += [_Case(f'Untrained {name}, `"auto"`', each, "auto") for name, each in wrong.items()]
    if options.eagle:
        eagle = jd.models.load_eagle(options.eagle, model)
        auto.append(_Case('EAGLE-3, `"auto"`', eagle, "auto"))
        for nodes in (4, 16):
            sized = dataclasses.replace(eagle, tree=jd.DynamicTree(nodes))
            fixed.append(_Case(f"EAGLE-3, {nodes} dynamic nodes", sized))
        rates = json.loads(safetensors.safe_open(options.eagle, "numpy").metadata()["accuracies"])
        fitted = dataclasses.replace(eagle, tree=jd.Tree.from_accuracies(rates, 16))
        fixed.append(_Case("EAGLE-3, 16 fixed nodes", fitted))
    if options.medusa:
        load = functools.partial(jd.models.load_medusa, options.medusa, model)
        auto.append(_Case('Medusa, `"auto"`', load(tree=jd.DynamicTree(16)), "auto"))
        fixed.append(_Case("Medusa, 4 dynamic nodes", load(tree=jd.DynamicTree(4))))

    def chosen(cases: list[_Case]) -> list[_Case]:
        return [case for case in cases if re.search(options.only, case.name)]

    for cases, texts, batch in [
        (chosen(fixed + auto), prompts.CHAT[: options.prompts], 1),
        (chosen(auto), prompts.CHAT[:8], 8),
        (chosen([auto[0]._replace(name='Lookup, `"auto"`, on edits')]), prompts.EDIT, 1),
    ]:
        if cases:
            timing = functools.partial(_whole_runs, repeat=options.repeat)
            yield from _compare(model, cases, texts, batch, options.new_tokens, timing)


def _large_target(options: argparse.Namespace) -> Iterator[list[str]]:
    names = [f'{each} for the 1.7B, `"auto"`' for each in ("The 135M model", "A wrong 135M model")]
    if not any(re.search(options.only, name) for name in names):
        return
    small, model = jd.models.load_model(_SMALL), jd.models.load_model(_LARGE)
    # With its matrices upside down, a model costs the same and is next to never right.
    wrong = jax.tree.map(lambda leaf: leaf[::-1] if leaf.ndim == 2 else leaf, small)
    cases = [
        _Case(name, jd.ModelDrafter(each), "auto")
        for name, each in zip(names, (small, wrong), strict=True)
        if re.search(options.only, name)
    ]
    for texts, batch in [(prompts.CHAT[: options.prompts], 1), (prompts.CHAT[:8], 8)]:
        yield from _compare(model, cases, texts, batch, options.new_tokens, _steps_in_turn)


def add_arguments(add: Any) -> None:
    """Its own flags."""
    add("--eagle", type=Path, help="a layer for SmolLM2-135M-Instruct")
    add("--medusa", type=Path, help="heads for it")
    add("--only", default="", help="a pattern that names must match")
    add("--prompts", type=int, default=8, help="chat prompts at batch 1 (default: %(default)s)")
    add("--new-tokens", type=int, default=96, help="for each prompt (default: %(default)s)")
    add("--repeat", type=int, default=2, help="runs of the 135M model (default: %(default)s)")


def run(options: argparse.Namespace) -> None:
    """Prints each row as it is measured, and then the table."""
    rows = [*_small_target(options), *_large_target(options)]
    caption = f"SmolLM2-135M-Instruct unless stated, float32, greedy. {report.hardware()}."
    header = ["Drafter", "Batch", "Tokens per pass", "Speed-up", "Same answer"]
    table = report.table(caption, header, rows)
    print(table)
