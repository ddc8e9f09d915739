"""`jaxdecode generate`."""

import argparse
import sys
import time
from typing import Any

import jax

from jaxdecode._core.stopping import FinishReason
from jaxdecode.cli.loading import load
from jaxdecode.cli.options import DEFAULT_NEW_TOKENS
from jaxdecode.cli.output import Printer
from jaxdecode.cli.subtitles import as_srt
from jaxdecode.llm import LLM, Answer, Event
from jaxdecode.models.io.writing import check_writable, write_whole


def run(options: argparse.Namespace) -> None:
    """Prints an answer to each prompt, and the speed on standard error."""
    for path in options.audio:  # Before any download.
        path.expanduser().open("rb").close()
    if options.subtitles:
        check_writable(options.subtitles.expanduser(), size=0)
    llm, _, asked = load(options, DEFAULT_NEW_TOKENS, is_one_job=True)
    if options.audio:
        return _transcribe(llm, options, asked)
    prompts = options.prompts
    if not options.raw and llm.tokenizer and llm.tokenizer.chat_template is not None:
        prompts = [[{"role": "user", "content": prompt}] for prompt in prompts]

    printer, started, first = Printer(options.prompts, options.json), None, 0
    for event in llm.stream(jax.random.key(options.seed), prompts, **asked):
        if event.answer and not event.answer.prompt_tokens:  # It was refused, and none has run.
            _check(event.index + 1, event.answer, may_be_cut=True)
        printer.add(event)
        if started is None:  # The clock starts once all is compiled.
            started, first = time.perf_counter(), len(event.tokens)
    for index, answer in sorted(printer.answers.items()):
        _check(index + 1, answer, may_be_cut=asked["grammar"] is None)
    answers = printer.answers.values()
    count, passes = sum(len(x.tokens) for x in answers), sum(x.target_calls for x in answers)
    summary = f"{count} tokens"
    # A search's tokens come all at once, so they have no rate.
    if started is not None and all(each.score is None for each in answers):
        rate = (count - first) / (time.perf_counter() - started)
        summary += f", {rate:.1f} tokens/s on {jax.devices()[0].device_kind}"
    if llm.drafter and passes:  # Each first token comes from the prompt's pass.
        summary += f", {(count - len(answers)) / passes:.2f} tokens/pass"
    print(summary, file=sys.stderr)
    return None


def _transcribe(llm: LLM, options: argparse.Namespace, asked: dict[str, Any]) -> None:
    # A grammar or a stop string applies to text alone, in which timestamps have no place.
    how = {"language": options.language, "task": options.task}
    how["timestamps"] = not (asked["grammar"] or asked["stop"])
    answers = llm.transcribe(jax.random.key(options.seed), options.audio, **how, **asked)
    printer = Printer(options.prompts, options.json)
    for index, answer in enumerate(answers):
        printer.add(Event(index, None, answer.tokens, answer.text, answer=answer))
    for index, answer in enumerate(answers):
        _check(index + 1, answer, may_be_cut=False)
    if options.subtitles:
        write_whole(options.subtitles.expanduser(), as_srt(answers[0].segments or []).encode())
    print(f"{sum(len(each.tokens) for each in answers)} tokens", file=sys.stderr)


def _check(number: int, answer: Answer, may_be_cut: bool) -> None:
    """Raises for an answer that failed, and warns of one that is cut off and should not be."""
    if answer.error and answer.error.startswith("The prompt "):
        raise ValueError(f"Prompt {number} {answer.error.removeprefix('The prompt ')}")
    if answer.error:
        raise ValueError(f"Prompt {number}: {answer.error}")
    if not may_be_cut and answer.finish_reason == FinishReason.LENGTH:
        print(f"Answer {number} was cut off. Raise --max-new-tokens.", file=sys.stderr)
