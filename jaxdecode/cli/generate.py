"""`jaxdecode generate`."""

import argparse
import sys
import time

import jax
import numpy as np

from jaxdecode import models
from jaxdecode.cli import runtime
from jaxdecode.cli.options import DEFAULT_NEW_TOKENS
from jaxdecode.cli.output import Answer, Printer
from jaxdecode.loops.generate import generate_init, generate_step
from jaxdecode.loops.generation import FinishReason, Generation
from jaxdecode.sampling.params import SamplingParams


def run(options: argparse.Namespace) -> None:
    """Prints an answer to each prompt, and the speed on standard error."""
    runtime.keep_compiled_code()
    model = models.load_model(options.model, dtype=options.dtype)
    tokenizer = models.load_tokenizer(options.model)
    is_plain = options.raw or tokenizer.chat_template is None
    encode = tokenizer.encode if is_plain else tokenizer.encode_chat
    prompts, budget, room = _fit([encode(p) for p in options.prompts], options, model.max_length)

    # All four are always compiled in, so that any flags share one program.
    params = SamplingParams(
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
    )
    state, _ = generate_init(
        jax.random.key(options.seed),
        model,
        prompts,
        params,
        max_new_tokens=room,
        eos=tokenizer.eos,
        budget=budget,
    )
    step = runtime.compile_step(generate_step, model, state)
    printer = Printer(options.prompts, tokenizer.decode, options.json)
    printer.update(answers := _answers(state.output))
    started, first = time.perf_counter(), _count(answers)
    while any(answer.finish_reason == "running" for answer in answers):
        state, _ = step(state)
        printer.update(answers := _answers(state.output))
    rate = (_count(answers) - first) / (time.perf_counter() - started)
    for number, answer in enumerate(answers, 1):
        if answer.finish_reason == "invalid":
            raise ValueError(f"The model's logits for prompt {number} held a NaN, or only -inf.")
    device = jax.devices()[0].device_kind
    print(f"{_count(answers)} tokens, {rate:.1f} tokens/s on {device}", file=sys.stderr)


def _fit(
    prompts: list[list[int]], options: argparse.Namespace, max_length: int
) -> tuple[np.ndarray, int, int]:
    """The padded prompts, the budget of new tokens, and the room to compile for."""
    for number, tokens in enumerate(prompts, 1):
        if not tokens:
            raise ValueError(f"Prompt {number} is empty.")
        if len(tokens) > max_length:
            raise ValueError(
                f"Prompt {number} is too long: it has {len(tokens)} tokens, and {options.model} "
                f"reads at most {max_length}."
            )
    longest = max(map(len, prompts))
    most = max_length - longest + 1
    budget = options.max_new_tokens or min(DEFAULT_NEW_TOKENS, most)
    if budget > most:
        raise ValueError(
            f"A prompt of {longest} tokens is too long for --max-new-tokens {budget}: "
            f"{options.model} reads at most {max_length}, which leaves room for {most}."
        )
    room = runtime.round_up(budget, most)
    width = runtime.round_up(longest, max_length - room + 1)
    return np.array([tokens + [-1] * (width - len(tokens)) for tokens in prompts]), budget, room


def _answers(output: Generation) -> list[Answer]:
    host = jax.device_get(output)
    rows = zip(host.tokens, host.finish_reason, host.target_calls, strict=True)
    return [
        Answer(tokens[tokens >= 0].tolist(), FinishReason(reason).name.lower(), int(calls))
        for tokens, reason, calls in rows
    ]


def _count(answers: list[Answer]) -> int:
    return sum(len(answer.tokens) for answer in answers)
