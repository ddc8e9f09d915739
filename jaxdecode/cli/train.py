"""`jaxdecode train-dflash`, `train-eagle` and `train-medusa`."""

import argparse
import hashlib
import os
import shutil
from pathlib import Path

import jax

from jaxdecode import training
from jaxdecode.cli import loading, runtime, training_data
from jaxdecode.cli.options import DRAFTERS
from jaxdecode.models.io import dflash_files, eagle_files, medusa_files
from jaxdecode.models.io.drafter_files import Format
from jaxdecode.models.io.writing import check_writable
from jaxdecode.training.scale import scale

_FORMATS = {each.FORMAT.kind: each.FORMAT for each in (dflash_files, eagle_files, medusa_files)}
_SETTINGS = ("tokens", "epochs", "draft_vocab", "heads", "layers", "nodes", "block_size")


def run(options: argparse.Namespace) -> None:
    """Trains a drafter, prints its held-out accuracy, and saves it."""
    kind, out = options.command.removeprefix("train-"), options.out.expanduser()
    _check_out(out, _FORMATS[kind], size=0)
    if given := options.text or options.conversations:  # Before any download.
        given.expanduser().stat()
    runtime.keep_compiled_code()
    model = loading.load_model(options.model, options.revision)
    width, layers = model.output_matrix.shape[1], getattr(options, "layers", 1)
    rows = 16 * width * layers + min(options.draft_vocab or scale().draft_vocab, model.vocab_size)
    if kind == "medusa":
        rows = options.heads * (layers + 1) * (width + 1)
    _check_out(out, _FORMATS[kind], size=4 * rows * width)

    # Its name is short whatever the file's, which may already be as long as names can be.
    digest = hashlib.sha256(os.fsencode(out.name)).hexdigest()[:8]
    checkpoints = out.with_name(f"jaxdecode-training-{digest}")
    settings = {name: value for name, value in vars(options).items() if name in _SETTINGS}
    settings |= training_data.arguments(model, options)
    train = getattr(training, f"train_{kind}")
    trained = train(jax.random.key(options.seed), model, **settings, checkpoints=checkpoints)
    trained.save(out)
    shutil.rmtree(checkpoints)

    print(f"Held-out accuracy, on {trained.held_out:,} tokens:")
    for i, row in enumerate(trained.accuracies):
        label = f"head {i}" if kind == "medusa" else f"depth {i + 1}"
        print(f"  {label}: top-1 {row[0]:.1%}, top-10 {row[:10].sum():.1%}")
    heads = f"{len(trained.accuracies)} heads and a tree of {trained.drafter.tree.num_nodes} nodes"
    print(f"Saved {heads if kind == 'medusa' else DRAFTERS[kind]} to {out}")


def _check_out(out: Path, file_format: Format, size: int) -> None:
    """Fails now, and not after half an hour."""
    if os.path.isdir(out):
        raise IsADirectoryError(f"--out must name a file, and {out} is a folder.")
    if os.path.exists(out) and not file_format.is_of(out):
        raise FileExistsError(
            f"--out would replace {out}, which train-{file_format.kind} did not write. "
            "Choose another path."
        )
    if not os.path.isdir(out.parent):
        raise OSError(f"--out cannot be written: {out.parent} is not a folder that you can write.")
    try:
        check_writable(out, size)
    except OSError as error:
        raise OSError(f"--out cannot be written: {error.strerror}: {out}") from error
