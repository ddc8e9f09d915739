"""Medusa heads on disk: published checkpoints, and the files that training writes."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, Float

from jaxdecode.arguments import check_count
from jaxdecode.loops.drafters import MedusaDrafter
from jaxdecode.models import files
from jaxdecode.models.checkpoint import weight_files
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.models.medusa import MedusaHeads
from jaxdecode.models.tensor_files import Stored, open_safetensors, open_torch
from jaxdecode.trees.tree import MAX_NODES, Tree

DEFAULT_NODES = 16
_FORMAT, _VERSION = "jaxdecode-medusa", "1"
_PREFIX = "medusa_head."
_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # A zip archive, or the format before it.


def load_medusa(
    name: files.Name, model: LanguageModel, *, tree: Tree | int | None = None
) -> MedusaDrafter:
    """Loads Medusa heads for a model from `load_model`, as a drafter for `speculative_generate`.

    Args:
      name: a file from `jaxdecode train-medusa`, a published `.pt` or safetensors file, or a
        folder or Hub name that has one. No code in a `.pt` file is ever run.
      model: the target. The heads take its dtype.
      tree: a `Tree`, or a number of nodes to fit one of. By default it is the file's own tree, or
        else one of 16 nodes.

    Raises:
      FileNotFoundError: if there are no such heads.
      ValueError: if the file is damaged, or the heads do not fit the model or the tree.
    """
    if not isinstance(model, LanguageModel):
        raise TypeError(f"model must come from jd.models.load_model, got {type(model).__name__}.")
    tensors, metadata = _open(name)
    accuracies, choices = _read_metadata(name, metadata, model)
    heads = _build(name, tensors, model._output.weight[...], is_own=choices is not None)
    count = len(heads.biases)
    if tree is None and choices is not None:
        tree = choices
    if not isinstance(tree, Tree):
        nodes = DEFAULT_NODES if tree is None else check_count("tree", tree, 1, MAX_NODES)
        tree = Tree.from_accuracies(
            _usual_accuracies(count) if accuracies is None else accuracies, nodes
        )
    if tree.depth > count:
        raise ValueError(f"tree is {tree.depth} deep, but {name} has only {count} heads.")
    return MedusaDrafter(heads, tree)


def save_medusa(
    path: Path, heads: MedusaHeads, tree: Tree, accuracies: np.ndarray, model: LanguageModel
) -> None:
    """Writes heads that share the model's projection. The file appears whole or not at all."""
    assert heads.mixes is not None
    tensors = {f"{head}.mix.weight": mix for head, mix in enumerate(np.asarray(heads.mixes[...]))}
    for head, layer in np.ndindex(heads.biases.shape[:2]):
        tensors[f"{head}.{layer}.linear.weight"] = np.asarray(heads.weights[head, layer])
        tensors[f"{head}.{layer}.linear.bias"] = np.asarray(heads.biases[head, layer])
    metadata = {
        "format": _FORMAT,
        "version": _VERSION,
        "tree": json.dumps(tree.choices),
        "accuracies": json.dumps(accuracies.round(5).tolist()),
        "vocab_size": str(model.vocab_size),
        "vocabulary": model._vocabulary or "",
    }
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(safetensors.numpy.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _open(name: files.Name) -> tuple[dict[str, Stored], dict[str, str]]:
    path = Path(name).expanduser()
    if path.is_file():
        paths = [path]
    elif not path.is_dir() and (path.suffix in (".pt", ".safetensors") or path.is_absolute()):
        raise FileNotFoundError(f"There is no file {name}.")
    else:
        found = files.find(name, "medusa_lm_head.safetensors") or files.find(
            name, "medusa_lm_head.pt"
        )
        try:
            paths = [found] if found else weight_files(name)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"Found no medusa_lm_head.safetensors, medusa_lm_head.pt or model.safetensors "
                f"in {name}."
            ) from error
    tensors, metadata = dict[str, Stored](), dict[str, str]()
    for path in paths:
        with path.open("rb") as file:
            is_torch = file.read(4) in _TORCH_STARTS
        more, metadata = (open_torch(path), {}) if is_torch else open_safetensors(path)
        tensors |= more
    # A checkpoint with the prefix may hold the whole model beside the heads.
    prefixed = {
        key.removeprefix(_PREFIX): t for key, t in tensors.items() if key.startswith(_PREFIX)
    }
    return prefixed or tensors, metadata


def _read_metadata(
    name: files.Name, metadata: Mapping[str, str], model: LanguageModel
) -> tuple[np.ndarray | None, Tree | None]:
    """The accuracies and the tree, which only jaxdecode's own files have."""
    if metadata.get("format") != _FORMAT:
        return None, None
    if metadata.get("version") != _VERSION:
        raise ValueError(
            f"{name} has format version {metadata.get('version')}, and this release reads up to "
            f"version {_VERSION}. Upgrade jaxdecode."
        )
    try:
        accuracies = np.array(json.loads(metadata["accuracies"]), np.float64)
        tree, vocab = (
            Tree.from_choices(list(json.loads(metadata["tree"]))),
            int(metadata["vocab_size"]),
        )
        digests = {metadata["vocabulary"], model._vocabulary} - {"", None}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The metadata of {name} is damaged: {error!r}.") from error
    if vocab != model.vocab_size or len(digests) > 1:
        raise ValueError(
            f"The heads in {name} do not fit this model: they were trained for one with another "
            f"vocabulary, of {vocab:,} tokens. Run `jaxdecode train-medusa` on this model."
        )
    return accuracies, tree


def _build(
    name: files.Name, tensors: dict[str, Stored], output: Float[Array, "vocab width"], is_own: bool
) -> MedusaHeads:
    """Counts heads and layers from the keys, since published configs get them wrong."""
    matches = [found for key in tensors if (found := re.match(r"(\d+)\.(\d+\.linear\.)?", key))]
    heads = len({found[1] for found in matches})
    layers = len({found[2] for found in matches if found[2]})
    if not heads:
        raise ValueError(f"{name} holds no Medusa heads: it has no tensor like 0.0.linear.weight.")
    unused, (vocab, width) = dict(tensors), output.shape

    def stack(keys: list[str], *shape: int) -> Array:
        stacked = np.empty((len(keys), *shape), output.dtype)
        for i, key in enumerate(keys):
            if key not in tensors:
                raise ValueError(f"{name} lacks the tensor {key}.")
            if tensors[key].shape != shape:
                raise ValueError(
                    f"The heads in {name} do not fit this model, which has width {width} and "
                    f"{vocab:,} tokens: {key} has shape {tensors[key].shape}, not {shape}."
                )
            stacked[i] = unused.pop(key).read().astype(output.dtype, copy=False)
        return jnp.asarray(stacked)

    blocks = [f"{head}.{layer}.linear" for head, layer in np.ndindex(heads, layers)]
    weights = stack([f"{b}.weight" for b in blocks], width, width).reshape(
        heads, layers, width, width
    )
    biases = stack([f"{b}.bias" for b in blocks], width).reshape(heads, layers, width)
    last, rows = ("mix", width) if is_own else (layers, vocab)
    maps = stack([f"{head}.{last}.weight" for head in range(heads)], rows, width)
    if unused:
        raise ValueError(f"{name} has the tensor {min(unused)}, which Medusa heads do not use.")
    return MedusaHeads(weights, biases, *((output, maps) if is_own else (maps,)))


def _usual_accuracies(heads: int) -> np.ndarray:
    """A guess for heads that come with no figures: each head and each rank does worse."""
    return np.outer(0.55 * 0.65 ** np.arange(heads), np.arange(1, 33) ** -1.8)
