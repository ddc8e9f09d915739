"""The command line's arguments."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from jaxdecode._core.textfiles import SMALL, read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_AUDIO_MODEL = "openai/whisper-tiny"
DEFAULT_NEW_TOKENS, DEFAULT_TEMPERATURE = 128, 0.7
_MOST_PROMPTS, _MOST_DRAFTS = 1024, 64
_SAMPLING_FLAGS = ("temperature", "top_k", "top_p", "min_p")
BEAM_FLAGS = ("length_penalty", "early_stopping")
DRAFTERS = {"dflash": "a block drafter", "eagle": "an EAGLE-3 layer", "medusa": "Medusa heads"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """The options, or a `ValueError` that names the bad one."""
    # Abbreviations would stop working as flags are added.
    parser = _Parser(prog="jaxdecode", description="Decode with JAX.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    _add_generate(commands.add_parser("generate", help="answer prompts", allow_abbrev=False))
    about = "answer the requests of an OpenAI batch file"
    _add_batch(commands.add_parser("batch", help=about, allow_abbrev=False))
    for kind, what in DRAFTERS.items():
        about = f"train {what} to draft for a model"
        _add_train(commands.add_parser(f"train-{kind}", help=about, allow_abbrev=False), kind)
    options = parser.parse_args(arguments)
    if options.command == "generate":
        _settle_prompts(options)
    return options if options.command.startswith("train") else _settle(options)


def _add_generate(generate: argparse.ArgumentParser) -> None:
    add = generate.add_argument
    add("prompts", nargs="*", metavar="PROMPT", help="several prompts run as one batch")
    add("--prompts-file", type=Path, metavar="FILE", help="more prompts, one to a line")
    add("--raw", action="store_true", help="skip the chat template")
    add("--json", action="store_true", help="print one JSON object for each prompt")
    model = f"{DEFAULT_MODEL}, or with --audio {DEFAULT_AUDIO_MODEL}"
    _add_decoding(generate, model, f"{DEFAULT_NEW_TOKENS}, or as many as the model has room for")

    add = generate.add_argument_group("speech").add_argument
    about = "transcribe this recording with Whisper (may be repeated)"
    add("--audio", type=Path, action="append", default=[], metavar="FILE", help=about)
    add("--language", metavar="CODE", help="such as de or german (default: detected)")
    add("--task", choices=["transcribe", "translate"], help="translate gives English")
    add("--subtitles", type=Path, metavar="FILE.srt", help="also write the segments there")


def _add_batch(batch: argparse.ArgumentParser) -> None:
    batch.add_argument("input", type=Path, metavar="INPUT.jsonl", help="a request on each line")
    about = "where answers go as they finish. If it has some already, the run goes on from there"
    batch.add_argument("--out", type=Path, required=True, metavar="OUTPUT.jsonl", help=about)
    batch.set_defaults(audio=[])
    model = f"the one that the requests name, or {DEFAULT_MODEL}"
    _add_decoding(batch, model, "as many as the model has room for")


def _add_decoding(parser: argparse.ArgumentParser, model: str, new_tokens: str) -> None:
    """The flags of both commands. The other arguments describe their defaults."""
    add, count = parser.add_argument, _within(int, 1, 2**31 - 2)
    add("--model", help=f"a Hub name or a folder (default: {model})")
    add("--revision", metavar="R", help="a branch, tag or commit of --model on the Hub")
    add("--max-new-tokens", type=count, metavar="N", help=f"default: {new_tokens}")
    about = "default: the checkpoint's on an accelerator that has it, and otherwise float32"
    add("--dtype", choices=["float32", "bfloat16"], help=about)
    add(
        "--quantize", choices=["int8", "fp8", "int4"], help="round the layers' weights as they load"
    )
    about = (
        "the model's own generation settings hold unless flags override them. --no-model-defaults "
        "ignores them, and --model-defaults fills in the rest as Transformers does"
    )
    add("--model-defaults", action=argparse.BooleanOptionalAction, help=about)

    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=_within(float, 0), metavar="T", help="0 is greedy (default: 0.7)")
    add("--top-k", type=_within(int, -1, 2**31 - 1), metavar="K", help="keep the K best tokens")
    add("--top-p", type=_within(float, 0, 1), metavar="P", help="keep the best tokens, to mass P")
    add("--min-p", type=_within(float, 0, 1), metavar="P", help="keep those within P of the best")
    add("--seed", type=_within(int, 0, 2**32 - 1), default=0, metavar="S", help="default: 0")

    add = parser.add_argument_group("limits on the text").add_argument
    penalty, size = _within(float, 1e-6), _within(int, 0, 2**31 - 1)
    add("--repetition-penalty", type=penalty, metavar="R", help="above 1 discourages")
    add("--no-repeat-ngram", type=size, metavar="N", help="never repeat N tokens")
    about = "end an answer before this text (may be repeated)"
    add("--stop", action="append", default=[], metavar="TEXT", help=about)

    add = parser.add_argument_group("grammar").add_mutually_exclusive_group().add_argument
    add("--json-schema", type=Path, metavar="FILE", help="answer in JSON that fits this schema")
    add("--regex", metavar="PATTERN", help="answer with text that matches this as a whole")

    add = parser.add_argument_group("method").add_mutually_exclusive_group().add_argument
    add("--draft-model", metavar="NAME", help="speculate with a model of the same tokenizer")
    add("--prompt-lookup", action="store_true", help="speculate with repeats of the text so far")
    add("--medusa", metavar="PATH", help="speculate with Medusa heads: a file, folder or Hub name")
    add("--eagle", metavar="PATH", help="speculate with EAGLE-3: a file, folder or Hub name")
    add(
        "--dflash",
        metavar="PATH",
        help="speculate with DFlash or DSpark: a file, folder or Hub name",
    )
    add("--mtp", action="store_true", help="speculate with Qwen3.5's own prediction layer")
    add("--num-beams", type=_within(int, 1, 1024), metavar="K", help="search, and do not sample")

    add = parser.add_argument_group("speculation").add_argument
    about = "drafts a pass, or a tree's depth (default: auto, or 4 if a draft model samples)"
    add("--drafts", type=_drafts, metavar="N|auto", help=about)
    add("--medusa-tree", type=Path, metavar="FILE", help="JSON choices (default: a dynamic tree)")

    add = parser.add_argument_group("beam search").add_argument
    add("--length-penalty", type=float, metavar="A", help="more favours length (default: 1)")
    add("--early-stopping", choices=["false", "true", "never"], help="default: false")


def _add_train(train: argparse.ArgumentParser, drafter: str) -> None:
    def add_number(name: str, default: int, low: int, high: int, meaning: str) -> None:
        kind, text = _within(int, low, high), f"{meaning} (default: {default})"
        train.add_argument(name, type=kind, default=default, metavar="N", help=text)

    add = train.add_argument
    add("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    add("--revision", metavar="R", help="a branch, tag or commit of --model on the Hub")
    add("--out", type=Path, required=True, metavar="PATH", help="the file to write")
    about = "tokens to train on (default: 150,000 on a CPU, and otherwise 6 million)"
    add("--tokens", type=_within(int, 256, 10**8), metavar="N", help=about)
    add = train.add_mutually_exclusive_group().add_argument
    add("--text", type=Path, metavar="FILE", help="train on this, and not on the model's answers")
    add("--conversations", type=Path, metavar="FILE", help="or on these: JSON Lines of messages")
    about = "passes over the tokens (default: 3)"
    train.add_argument("--epochs", type=_within(int, 1, 1000), metavar="N", help=about)
    about = "how many of the commonest tokens to draft (default: 8,192 on a CPU, or 16,384)"
    train.add_argument("--draft-vocab", type=_within(int, 1, 2**31 - 1), metavar="N", help=about)
    add_number("--seed", 0, 0, 2**32 - 1, "for the prompts and the training")
    if drafter == "medusa":
        add_number("--heads", 4, 1, 16, "heads, each of which looks one token further ahead")
        add_number("--layers", 1, 1, 8, "residual blocks in each head")
        add_number("--nodes", 16, 2, 1024, "size of the tree, with its root")
    if drafter == "dflash":
        add_number("--block-size", 7, 1, 64, "tokens that one pass guesses")
        add_number("--layers", 2, 1, 8, "layers of the drafter")


def _settle_prompts(options: argparse.Namespace) -> None:
    if options.prompts_file is not None:
        lines = read_text(options.prompts_file.expanduser(), SMALL).split("\n")
        if not (filled := [line for line in lines if line.strip()]):
            raise ValueError(f"{options.prompts_file} holds no prompts.")
        options.prompts += filled
    if options.audio and options.prompts:
        raise ValueError("--audio gives one answer for each file. Leave out the prompts.")
    if not options.audio and (options.language or options.task):
        raise ValueError("--language and --task need --audio.")
    if options.subtitles and len(options.audio) != 1:
        raise ValueError("--subtitles needs exactly one --audio.")
    if options.subtitles and options.subtitles.suffix.lower() != ".srt":
        raise ValueError(
            f"--subtitles must name a file that ends in .srt, got {options.subtitles}."
        )
    if options.model is None:
        options.model = DEFAULT_AUDIO_MODEL if options.audio else DEFAULT_MODEL
    if options.audio and options.model_defaults is False:
        raise ValueError("--audio needs Whisper's own settings. Leave out --no-model-defaults.")
    if options.audio:
        options.prompts, options.model_defaults = list(map(str, options.audio)), True
    if not 1 <= len(options.prompts) <= _MOST_PROMPTS:
        raise ValueError(
            f"Give from 1 to {_MOST_PROMPTS:,} prompts, as PROMPT or in --prompts-file. "
            f"Got {len(options.prompts):,}."
        )


def _settle(options: argparse.Namespace) -> argparse.Namespace:
    """Refuses flags that would be ignored. One that is not given stays `None`."""
    if "" in options.stop:
        raise ValueError("--stop needs some text to stop at.")
    if options.medusa_tree and options.medusa is None:
        raise ValueError("--medusa-tree needs --medusa.")
    if options.drafts is not None and not has_drafter(options):
        raise ValueError("--drafts needs a drafter, such as --prompt-lookup or --draft-model.")
    given = {name for name, value in vars(options).items() if value is not None}
    # Among a model's own settings, one beam means no search, as in Transformers.
    if options.num_beams and (options.num_beams > 1 or not options.model_defaults):
        refused = [name for name in _SAMPLING_FLAGS if name != "temperature" or options.temperature]
    else:
        refused = list(BEAM_FLAGS) if options.model_defaults is False else []
    for name in (name for name in refused if name in given):
        relation = "cannot be used with" if options.num_beams else "needs"
        raise ValueError(f"--{name.replace('_', '-')} {relation} --num-beams.")
    return options


def has_drafter(options: argparse.Namespace) -> bool:
    """Whether a flag of `generate` asks for speculation."""
    named = options.draft_model, options.medusa, options.eagle, options.dflash
    return options.prompt_lookup or options.mtp or any(name is not None for name in named)


def _drafts(text: str) -> int | str:
    if text != "auto" and not (text.isdecimal() and int(text) <= _MOST_DRAFTS):
        raise argparse.ArgumentTypeError(f"must be auto, or from 0 to {_MOST_DRAFTS}, got {text}")
    return text if text == "auto" else int(text)


def _within(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def convert(text: str) -> float:
        if not (low <= (value := kind(text)) <= high and math.isfinite(value)):
            bounds = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, got {text}")
        return value

    convert.__name__ = kind.__name__  # argparse puts this in its message.
    return convert
