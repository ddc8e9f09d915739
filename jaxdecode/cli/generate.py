"""`jaxdecode generate`."""

import argparse
import sys
import time

import jax

from jaxdecode import models
from jaxdecode._core.stopping import FinishReason
from jaxdecode.cli.loading import load
from jaxdecode.cli.options import DEFAULT_NEW_TOKENS
from jaxdecode.cli.output import Printer
from jaxdecode.llm import Answer


def run(options: argparse.Namespace) -> None:
    """Prints an answer to each prompt, and the speed on standard error."""
    for path in options.audio:  # Before any download.
        path.expanduser().open("rb").close()
    llm, config, asked = load(options, DEFAULT_NEW_TOKENS)
    prompts = options.prompts
    if options.audio:
        asked["inputs"] = features = models.audio_features(llm.model, options.audio)
        task = {"language": options.language, "task": options.task}
        prompts = config.whisper_prompts(llm.model, features, **task)
    elif not options.raw and llm.tokenizer and llm.tokenizer.chat_template is not None:
        prompts = [[{"role": "user", "content": prompt}] for prompt in prompts]

    printer, started, first = Printer(options.prompts, options.json), None, 0
    for event in llm.stream(jax.random.key(options.seed), prompts, **asked):
        if event.answer and not event.answer.prompt_tokens:  # It was refused, and none has run.
            _check(event.index + 1, event.answer, has_grammar=False)
        printer.add(event)
        if started is None:  # The clock starts once all is compiled.
            started, first = time.perf_counter(), len(event.tokens)
    for index, answer in sorted(printer.answers.items()):
        _check(index + 1, answer, has_grammar=asked["grammar"] is not None)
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


def _check(number: int, answer: Answer, has_grammar: bool) -> None:
    """Raises for an answer that failed, and warns of one that its grammar did not finish."""
    if answer.error and answer.error.startswith("The prompt "):
        raise ValueError(f"Prompt {number} {answer.error.removeprefix('The prompt ')}")
    if answer.error:
        raise ValueError(f"Prompt {number}: {answer.error}")
    if has_grammar and answer.finish_reason == FinishReason.LENGTH:
        print(f"Answer {number} was cut off. Raise --max-new-tokens.", file=sys.stderr)
