"""`jaxdecode generate`."""

import argparse
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxdecode import models
from jaxdecode._core.stopping import FinishReason
from jaxdecode._core.textfiles import SMALL, read_json
from jaxdecode.beam.params import BeamParams
from jaxdecode.cli import runtime, settings
from jaxdecode.cli.output import Answer, Printer
from jaxdecode.drafters.draft_model import ModelDrafter
from jaxdecode.drafters.interface import Drafter
from jaxdecode.drafters.lookup import PromptLookup
from jaxdecode.loops.options import DRAFTS
from jaxdecode.loops.stream import stream
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.text import Grammar, GrammarMatcher
from jaxdecode.trees.dynamic import DynamicTree
from jaxdecode.trees.tree import Tree

Drafts: TypeAlias = int | Literal["auto"] | None
_CPU_NODES, _ACCELERATOR_NODES = 16, 32  # The widest pass of EAGLE.


def run(options: argparse.Namespace) -> None:
    """Prints an answer to each prompt, and the speed on standard error."""
    grammar = _grammar(options)
    runtime.keep_compiled_code()
    for path in options.audio:  # Before any download.
        path.expanduser().open("rb").close()
    model = models.load_model(options.model, dtype=options.dtype, revision=options.revision)
    tokenizer = models.load_tokenizer(options.model, revision=options.revision)
    config = settings.read(options, tokenizer.eos)
    is_plain, features = options.raw or tokenizer.chat_template is None, None
    if options.audio:
        features = models.audio_features(model, options.audio)
        asked = {"language": options.language, "task": options.task}
        prompts = config.whisper_prompts(model, features, **asked).tolist()
    else:
        prompts = list(
            map(tokenizer.encode if is_plain else tokenizer.encode_chat, options.prompts)
        )
    drafts = _drafts(options, config)
    drafter, max_length = _drafter(model, options, drafts)
    for_encoder = model.max_length if model.has_encoder and not options.audio else None
    job = settings.plan(prompts, features, config, options, max_length, for_encoder)

    # A chat's answer, or an encoder-decoder's, is a text of its own.
    continues = is_plain and not model.has_encoder
    matcher = None
    if grammar:
        matcher = GrammarMatcher(tokenizer, [grammar] * len(prompts), continues_prompt=continues)
    streams = [
        tokenizer.stream(after=each if continues else None, stop=options.stop, clean_up=not grammar)
        for each in prompts
    ]
    # An EOS that is not a special token has text, which would not fit the grammar.
    printer = Printer(options.prompts, streams, tokenizer.eos if grammar else (), options.json)

    runner = _with_padding(model, job.padding)
    if isinstance(drafter, ModelDrafter):
        drafter = ModelDrafter(_with_padding(drafter.model, job.padding))
    progress = _answers(runner, drafter, drafts if drafter else None, job, matcher, options)
    printer.update(next(progress))
    started, first = time.perf_counter(), _count(printer.answers)
    while not printer.done:
        printer.update(next(progress))
    rate = (_count(printer.answers) - first) / (time.perf_counter() - started)
    _check(printer.answers, matcher)
    device = jax.devices()[0].device_kind
    summary = f"{_count(printer.answers)} tokens, {rate:.1f} tokens/s on {device}"
    if drafter and (passes := sum(answer.target_calls for answer in printer.answers)):
        # Each first token comes from the prompt's pass.
        summary += f", {(_count(printer.answers) - len(prompts)) / passes:.2f} tokens/pass"
    print(summary, file=sys.stderr)


def _answers(
    model: Any,
    drafter: Drafter | None,
    drafts: Drafts,
    job: settings.Job,
    matcher: GrammarMatcher | None,
    options: argparse.Namespace,
) -> Iterator[list[Answer]]:
    """The answers as they grow, the first time once all is compiled."""
    infos = stream(
        jax.random.key(options.seed),
        model,
        job.prompts,
        job.params,
        drafter=drafter,
        drafts=drafts,
        matcher=matcher,
        # A stop string is found on the host, and the passes that are reported end with it.
        steps=1 if options.stop and options.json else None,
        **job.options,
    )
    answers = [Answer([], "running", 0)] * len(job.prompts)
    for info in infos:
        for row, old in enumerate(answers):
            at = row if info.scores is None else (row, 0)  # A search's best hypothesis.
            is_new, scores = info.tokens[at] >= 0, old.scores
            if isinstance(job.params, BeamParams) and is_new.any():
                sums = info.logprobs[at][is_new].cumsum()
                penalty = jax.device_get(job.params.length_penalty)
                scores = (sums / np.arange(1, len(sums) + 1) ** penalty).tolist()
            tokens, reason = info.tokens[at][is_new].tolist(), FinishReason(info.finish_reason[at])
            calls = int(info.target_calls[at])
            answers[row] = Answer(old.tokens + tokens, reason.name.lower(), calls, scores)
        yield answers


def _grammar(options: argparse.Namespace) -> Grammar | None:
    if options.regex is not None:
        return Grammar.from_regex(options.regex)
    if (path := options.json_schema) is None:
        return None
    if not isinstance(schema := read_json(path.expanduser(), SMALL), dict | bool):
        raise ValueError(f"{path} must hold a JSON schema, got {type(schema).__name__}.")
    try:
        return Grammar.from_json_schema(schema)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _check(answers: list[Answer], matcher: GrammarMatcher | None) -> None:
    """Raises for an answer that failed, and warns of one that its grammar did not finish."""
    errors = matcher.errors if matcher else [None] * len(answers)
    for number, (answer, error) in enumerate(zip(answers, errors, strict=True), 1):
        if answer.finish_reason == "invalid" and error:
            raise ValueError(f"The grammar failed on answer {number}: {error}")
        if answer.finish_reason == "invalid":
            raise ValueError(
                f"The model's logits for prompt {number} held a NaN, or left no token to choose."
            )
        if matcher and answer.finish_reason == "length":
            print(f"Answer {number} was cut off. Raise --max-new-tokens.", file=sys.stderr)


def _drafts(options: argparse.Namespace, config: models.GenerationConfig) -> Drafts:
    """By default `"auto"`, unless a seed's tokens would then depend on the clock.

    Only sampled drafts do that. All others are matched against the tokens of plain decoding. A
    tree file says how much to draft, so it is used whole.
    """
    if options.drafts is not None or options.medusa_tree:
        return options.drafts
    is_sampling = config.settings["do_sample"] and config.settings["temperature"] > 0
    return DRAFTS if options.draft_model and is_sampling else "auto"


def _drafter(
    model: LanguageModel, options: argparse.Namespace, drafts: Drafts
) -> tuple[Drafter | None, int]:
    """The drafter, if any, and how many tokens fit in the models beside its drafts."""
    # "auto" keeps to the passes that fit, so it needs no more room than this.
    places = 1 + (max(drafts, 1) if isinstance(drafts, int) else DRAFTS)
    if options.eagle is not None:
        nodes = _CPU_NODES if jax.default_backend() == "cpu" else _ACCELERATOR_NODES
        depth = min(max(drafts, 1), nodes - 1) if isinstance(drafts, int) else None
        drafter = models.load_eagle(options.eagle, model, tree=DynamicTree(nodes, depth))
        return drafter, model.max_length - nodes
    if options.medusa is not None:
        tree = options.medusa_tree and Tree.from_choices(options.medusa_tree)
        medusa = models.load_medusa(options.medusa, model, tree=tree)
        if not tree and (nodes := medusa.tree.num_nodes) > 1:
            depth = min(len(medusa.heads.biases), nodes - 1)
            medusa = dataclasses.replace(medusa, tree=DynamicTree(nodes, depth))
        return medusa, model.max_length - medusa.tree.num_nodes
    if options.draft_model:
        small = models.load_model(options.draft_model, dtype=options.dtype)
        return ModelDrafter(small), min(model.max_length, small.max_length) - places
    if options.prompt_lookup:
        return PromptLookup(), model.max_length - places
    return None, model.max_length


def _with_padding(model: Any, padding: int) -> Any:
    """The loops count padding against a model's limit. Here each row's budget keeps it within."""
    return dataclasses.replace(model.decoder, max_length=model.max_length + padding)


def _count(answers: list[Answer]) -> int:
    return sum(len(answer.tokens) for answer in answers)
