"""Medusa heads on disk: published checkpoints, and the files that training writes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, Float

from jaxdecode._core.arguments import check_count
from jaxdecode.drafters.medusa import MedusaDrafter
from jaxdecode.models.architectures.medusa import MedusaHeads
from jaxdecode.models.io.checkpoint import weight_files
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.io.tensor_files import Stored, open_safetensors, open_torch
from jaxdecode.models.io.writing import write_whole
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.trees.tree import MAX_NODES, Tree

DEFAULT_NODES = 16
_FORMAT, _VERSION = "jaxdecode-medusa", "1"
_PREFIXES = ("medusa_head.", "medusa_heads.")
_HEAD_NUMBER = re.compile(r"(?:blocks\.|lm_heads\.)?(\d+)\.")
_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # A zip archive, or the format before it.


def load_medusa(
    name: Name,
    model: LanguageModel,
    *,
    tree: Tree | int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> MedusaDrafter:
    """Loads Medusa heads for a model from `load_model`, as a drafter for `speculative_generate`.

    Args:
      name: a file from `jaxdecode train-medusa`, a published `.pt` or safetensors file, or a
        folder or Hub name that has one. No code in a `.pt` file is ever run.
      model: the target. The heads take its dtype.
      tree: a `Tree`, or a number of nodes to fit one of. By default it is the file's own tree, or
        else one of 16 nodes.
      revision: a branch, tag or commit on the Hub.
      subfolder: where in the repository or folder the files lie.

    Raises:
      FileNotFoundError: if there are no such heads.
      ValueError: if the file is damaged, or the heads do not fit the model or the tree.
    """
    if not isinstance(model, LanguageModel):
        raise TypeError(f"model must come from jd.models.load_model, got {type(model).__name__}.")
    tensors, metadata = _open(Repository(name, revision, subfolder))
    accuracies, choices = _read_metadata(name, metadata, model)
    heads = _build(name, tensors, model.output_matrix, is_own=choices is not None)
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
        "vocabulary": model.vocabulary or "",
    }
    write_whole(path, safetensors.numpy.save(tensors, metadata))


def is_saved_medusa(path: Path) -> bool:
    """Whether `save_medusa` wrote this file."""
    try:
        return path.is_file() and open_safetensors(path)[1].get("format") == _FORMAT
    except ValueError:
        return False


def _open(repository: Repository) -> tuple[dict[str, Stored], dict[str, str]]:
    tensors, metadata = dict[str, Stored](), dict[str, str]()
    for path in _find(repository):
        with path.open("rb") as file:
            is_torch = file.read(4) in _TORCH_STARTS
        more, metadata = (open_torch(path), {}) if is_torch else open_safetensors(path)
        tensors |= more
    # A checkpoint with a prefix may hold the whole model beside the heads.
    prefixed = {key.partition(".")[2]: t for key, t in tensors.items() if key.startswith(_PREFIXES)}
    return prefixed or tensors, metadata


def _find(repository: Repository) -> list[Path]:
    path = Path(repository.name).expanduser()
    if path.is_file():
        if repository.subfolder:
            raise ValueError(f"subfolder is for a folder or the Hub, and {path} is a file.")
        return [path]
    if not path.is_dir() and (path.suffix in (".pt", ".safetensors") or path.is_absolute()):
        raise FileNotFoundError(f"There is no file {repository.name}.")
    for filename in ("medusa_lm_head.safetensors", "medusa_lm_head.pt"):
        if found := repository.find(filename):
            return [found]
    try:
        return weight_files(repository)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"Found no medusa_lm_head.safetensors or medusa_lm_head.pt in {repository}. {error}"
        ) from error


def _read_metadata(
    name: Name, metadata: Mapping[str, str], model: LanguageModel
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
        digests = {metadata["vocabulary"], model.vocabulary} - {"", None}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The metadata of {name} is damaged: {error!r}.") from error
    if vocab != model.vocab_size or len(digests) > 1:
        raise ValueError(
            f"The heads in {name} do not fit this model: they were trained for one with another "
            f"vocabulary, of {vocab:,} tokens. Run `jaxdecode train-medusa` on this model."
        )
    return accuracies, tree


def _build(
    name: Name, tensors: dict[str, Stored], output: Float[Array, "vocab width"], is_own: bool
) -> MedusaHeads:
    """Counts heads and layers from the keys, since published configs get them wrong."""
    is_vllm = any(key.startswith("blocks.") for key in tensors)
    block = "blocks.{}.layers.{}" if is_vllm else "{}.{}.linear"
    pattern = block.replace(".", r"\.").format(r"(\d+)", r"(\d+)") + r"\."
    layers = len({found[2] for key in tensors if (found := re.match(pattern, key))})
    heads = len({found[1] for key in tensors if (found := _HEAD_NUMBER.match(key))})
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

    def stack_if_any(keys: list[str], *shape: int) -> Array | None:
        return stack(keys, *shape) if tensors.keys() & keys else None

    blocks = [block.format(head, layer) for head, layer in np.ndindex(heads, layers)]
    weights = stack([f"{each}.weight" for each in blocks], width, width)
    biases = stack_if_any([f"{each}.bias" for each in blocks], width)
    if biases is None:
        biases = jnp.zeros((len(blocks), width), output.dtype)
    own_projection = "lm_heads.{}.weight" if is_vllm else f"{{}}.{layers}.weight"
    projection = stack_if_any([own_projection.format(h) for h in range(heads)], vocab, width)
    if projection is None and is_vllm and "lm_head.weight" in tensors:  # One for all heads.
        projection = stack(["lm_head.weight"], vocab, width)[0]
    mixes = stack([f"{h}.mix.weight" for h in range(heads)], width, width) if is_own else None
    if unused:
        raise ValueError(f"{name} has the tensor {min(unused)}, which Medusa heads do not use.")
    return MedusaHeads(
        weights=weights.reshape(heads, layers, width, width),
        biases=biases.reshape(heads, layers, width),
        projection=output if projection is None else projection,
        mixes=mixes,
    )


def _usual_accuracies(heads: int) -> np.ndarray:
    """A guess for heads that come with no figures: each head and each rank does worse."""
    return np.outer(0.55 * 0.65 ** np.arange(heads), np.arange(1, 33) ** -1.8)
