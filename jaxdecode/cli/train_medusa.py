"""`jaxdecode train-medusa`."""

import argparse
import os
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

from jaxdecode import models
from jaxdecode._core.textfiles import read_text
from jaxdecode.cli import runtime
from jaxdecode.models.io.medusa_files import is_saved_medusa, save_medusa
from jaxdecode.models.io.writing import check_writable
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.training import examples, fit, prompts
from jaxdecode.trees.tree import Tree

_HELD_OUT = 0.04


def run(options: argparse.Namespace) -> None:
    """Trains heads, prints their held-out accuracy, and saves them with a fitted tree."""
    out = options.out.expanduser()
    _check_out(out, size=0)
    text = None if options.text is None else read_text(options.text.expanduser())
    if text is not None and not text.strip():
        raise ValueError(f"{options.text} holds no text to train on.")
    runtime.keep_compiled_code()
    model = models.load_model(options.model, revision=options.revision)
    width = model.output_matrix.shape[1]
    _check_out(out, size=4 * options.heads * (options.layers + 1) * (width + 1) * width)
    training, held_out = _split(_passages(model, text, options), options)

    with _bar("Training", fit.count_steps(training, options.epochs), "step") as bar:

        def report(loss: float) -> None:
            bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
            bar.update()

        output = model.output_matrix
        heads = fit.fit(options.seed, training, output, options.layers, options.epochs, report)
    accuracies = fit.measure(heads, held_out)
    tree = Tree.from_accuracies(accuracies, options.nodes)
    save_medusa(out, heads, tree, accuracies, model)
    print(f"Held-out accuracy, on {len(held_out.labels):,} tokens:")
    for head, row in enumerate(accuracies):
        print(f"  head {head}: top-1 {row[0]:.1%}, top-10 {row[:10].sum():.1%}")
    print(f"Saved {options.heads} heads and a tree of {tree.num_nodes} nodes to {out}")


def _check_out(out: Path, size: int) -> None:
    """Fails now, and not after half an hour."""
    if os.path.isdir(out):
        raise IsADirectoryError(f"--out must name a file, and {out} is a folder.")
    if os.path.exists(out) and not is_saved_medusa(out):
        raise FileExistsError(
            f"--out would replace {out}, which train-medusa did not write. Choose another path."
        )
    if not os.path.isdir(out.parent):
        raise OSError(f"--out cannot be written: {out.parent} is not a folder that you can write.")
    try:
        check_writable(out, size)
    except OSError as error:
        raise OSError(f"--out cannot be written: {error.strerror}: {out}") from error


def _passages(
    model: LanguageModel, text: str | None, options: argparse.Namespace
) -> examples.Passages:
    tokenizer = models.load_tokenizer(options.model, revision=options.revision)
    if text is not None:
        tokens = tokenizer.encode(text)[: options.tokens + 1]
        if len(tokens) < 2:
            raise ValueError(f"{options.text} is too short to train on.")
        with _bar("Reading", len(tokens) - 1, "token") as bar:
            return examples.gather(examples.from_text(model, tokens, bar.update), options.tokens)

    encode = tokenizer.encode_chat if tokenizer.chat_template else tokenizer.encode
    asked = [encode(question) for question in prompts.questions(options.seed)]
    with _bar("Writing", options.tokens, "token") as bar:

        def report(tokens: int) -> None:
            bar.update(min(tokens, bar.total - bar.n))  # The last batch runs past the total.

        key = jax.random.key(options.seed)
        written = examples.from_generations(
            key, model, asked, tokenizer.eos, options.tokens, report
        )
        return examples.gather(written, options.tokens)


def _split(
    passages: examples.Passages, options: argparse.Namespace
) -> tuple[examples.Examples, examples.Examples]:
    """Holds out whole passages, since neighbouring tokens give each other away."""
    usable = np.flatnonzero(passages.following[:, 1] >= 0)
    if len(usable) < 2:
        found = (passages.following >= 0).sum()
        raise ValueError(f"{found} tokens are too few to train on. Give at least a few thousand.")
    order = np.random.default_rng(options.seed).permutation(usable)
    held_out, training = (
        examples.Examples.of(examples.Passages(*(part[rows] for part in passages)), options.heads)
        for rows in np.split(order, [max(int(_HELD_OUT * len(order)), 1)])
    )
    return training, held_out


def _bar(label: str, total: int, unit: str) -> tqdm:
    # A log file gets a line now and then, and not one for each step.
    return tqdm(desc=label, total=total, unit=unit, mininterval=0.2 if os.isatty(2) else 30)
