"""`jaxdecode train-eagle` and `jaxdecode train-medusa`."""

import argparse
import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

import jax

from jaxdecode import models
from jaxdecode._core.textfiles import read_pieces
from jaxdecode.cli import runtime
from jaxdecode.models.io import eagle_files, medusa_files
from jaxdecode.models.io.drafter_files import Format
from jaxdecode.models.io.writing import check_writable
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.training import prompts, train_eagle, train_medusa

_SPARE_TOKENS = 64


def run(options: argparse.Namespace) -> None:
    """Trains a drafter, prints its held-out accuracy, and saves it."""
    is_medusa, out = options.command == "train-medusa", options.out.expanduser()
    file_format = medusa_files.FORMAT if is_medusa else eagle_files.FORMAT
    _check_out(out, file_format, size=0)
    if options.text is not None:  # Before any download.
        options.text.expanduser().stat()
    runtime.keep_compiled_code()
    model = models.load_model(options.model, revision=options.revision)
    width = model.output_matrix.shape[1]
    rows = 16 * width + min(options.draft_vocab, model.vocab_size)
    if is_medusa:
        rows = options.heads * (options.layers + 1) * (width + 1)
    _check_out(out, file_format, size=4 * rows * width)

    # Its name is short whatever the file's, which may already be as long as names can be.
    digest = hashlib.sha256(os.fsencode(out.name)).hexdigest()[:8]
    checkpoints = out.with_name(f"jaxdecode-training-{digest}")
    names = [
        "tokens",
        "epochs",
        "draft_vocab",
        *(["heads", "layers", "nodes"] if is_medusa else []),
    ]
    settings = {name: vars(options)[name] for name in names} | _data(model, options)
    train: Any = train_medusa if is_medusa else train_eagle
    trained = train(jax.random.key(options.seed), model, **settings, checkpoints=checkpoints)
    trained.save(out)
    shutil.rmtree(checkpoints)

    print(f"Held-out accuracy, on {trained.held_out:,} tokens:")
    for i, row in enumerate(trained.accuracies):
        label = f"head {i}" if is_medusa else f"depth {i + 1}"
        print(f"  {label}: top-1 {row[0]:.1%}, top-10 {row[:10].sum():.1%}")
    heads = f"{len(trained.accuracies)} heads and a tree of {trained.drafter.tree.num_nodes} nodes"
    print(f"Saved {heads if is_medusa else 'an EAGLE-3 layer'} to {out}")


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


def _data(model: LanguageModel, options: argparse.Namespace) -> dict[str, Any]:
    """The trainer's arguments for a text, or for the built-in questions."""
    tokenizer = models.load_tokenizer(options.model, revision=options.revision)
    if options.text is None:
        encode = tokenizer.encode_chat if tokenizer.chat_template else tokenizer.encode
        return {"prompts": [*map(encode, prompts.questions(options.seed))], "eos": tokenizer.eos}
    if model.has_encoder:
        raise ValueError("A model with an encoder cannot train on plain text. Leave out --text.")
    text, tokens = "", list[int]()
    for piece in read_pieces(options.text.expanduser(), characters=8 * options.tokens):
        text += piece
        # A piece may end inside a word, so its last tokens are not yet the text's own.
        if len(tokens := tokenizer.encode(text)) > options.tokens + _SPARE_TOKENS:
            break
    if not text.strip():
        raise ValueError(f"{options.text} holds no text to train on.")
    if len(tokens) < 2:
        raise ValueError(f"{options.text} is too short to train on.")
    return {"texts": [tokens]}
