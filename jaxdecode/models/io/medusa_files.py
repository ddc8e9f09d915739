"""Medusa heads on disk: published checkpoints, and the files that training writes."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, ArrayLike, Float, Int32

from jaxdecode._core.arguments import as_int32, check_count
from jaxdecode.drafters.interface import AnyTree
from jaxdecode.drafters.medusa import MedusaDrafter
from jaxdecode.models.architectures.medusa import MedusaHeads
from jaxdecode.models.io.drafter_files import Format, Target, open_tensors
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.io.tensor_files import Stored
from jaxdecode.models.io.writing import write_whole
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.trees.tree import MAX_NODES, Tree

DEFAULT_NODES = 16
FORMAT = Format("medusa", version="1")
_FILENAMES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_PREFIXES = ("medusa_head.", "medusa_heads.")
_HEAD_NUMBER = re.compile(r"(?:blocks\.|lm_heads\.)?(\d+)\.")


class _Fitted(NamedTuple):
    """What training found, which only jaxdecode's own files have."""

    accuracies: np.ndarray
    tree: Tree
    token_ids: list[int] | None


def load_medusa(
    name: Name,
    model: Any,
    *,
    tree: AnyTree | int | None = None,
    draft_vocab: int | Sequence[int] | ArrayLike | None = None,
    output_matrix: ArrayLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> MedusaDrafter:
    """Loads Medusa heads for a model, as a drafter for `speculative_generate`.

    Args:
      name: a file from `jaxdecode train-medusa`, a published `.pt` or safetensors file, or a
        folder or Hub name that has one. No code in a `.pt` file is ever run.
      model: the target. The heads take its dtype.
      tree: a `Tree`, a `DynamicTree`, or a number of nodes to fit a `Tree` of. By default it is the
        file's own tree, or else one of 16 nodes.
      draft_vocab: the ids that the heads guess among, or how many: the file's commonest tokens,
        and then the lowest ids. By default they are the file's own, or else all.
      output_matrix: the target's `[vocab, width]`, unless it comes from `load_model`.
      revision: a branch, tag or commit on the Hub.
      subfolder: where in the repository or folder the files lie.

    Raises:
      FileNotFoundError: if there are no such heads.
      ValueError: if the file is damaged, or the heads do not fit the model or the tree.
    """
    target = Target.of(model, output_matrix=output_matrix)
    tensors, metadata = open_tensors(Repository(name, revision, subfolder), _FILENAMES)
    # A checkpoint with a prefix may hold the whole model beside the heads.
    prefixed = {key.partition(".")[2]: t for key, t in tensors.items() if key.startswith(_PREFIXES)}
    fitted = _read_metadata(name, metadata, target)
    token_ids = _token_ids(draft_vocab, fitted.token_ids if fitted else None, target.vocab_size)
    heads = _build(name, prefixed or tensors, target.output_matrix, token_ids, fitted is not None)
    count = len(heads.biases)
    if tree is None and fitted:
        tree = fitted.tree
    if not isinstance(tree, AnyTree):
        nodes = DEFAULT_NODES if tree is None else check_count("tree", tree, 1, MAX_NODES)
        tree = Tree.from_accuracies(
            fitted.accuracies if fitted else _usual_accuracies(count), nodes
        )
    if tree.depth > count:
        raise ValueError(f"tree is {tree.depth} deep, but {name} has only {count} heads.")
    return MedusaDrafter(heads, tree, token_ids)


def save_medusa(
    path: Path,
    heads: MedusaHeads,
    tree: Tree,
    accuracies: np.ndarray,
    model: Target | LanguageModel,
    token_ids: Int32[Array, " draft_vocab"] | None = None,
) -> None:
    """Writes heads that share the model's projection. The file appears whole or not at all."""
    assert heads.mixes is not None
    weights, biases, mixes = jax.device_get(
        [p[...] for p in (heads.weights, heads.biases, heads.mixes)]
    )
    tensors = {f"{head}.mix.weight": mix for head, mix in enumerate(mixes)}
    for head, layer in np.ndindex(biases.shape[:2]):
        tensors[f"{head}.{layer}.linear.weight"] = weights[head, layer]
        tensors[f"{head}.{layer}.linear.bias"] = biases[head, layer]
    metadata = FORMAT.metadata(model) | {
        "tree": json.dumps(tree.choices),
        "accuracies": json.dumps(accuracies.round(5).tolist()),
    }
    if token_ids is not None:
        metadata["draft_vocab"] = json.dumps(jax.device_get(token_ids).tolist())
    write_whole(path, safetensors.numpy.save(tensors, metadata))


def _read_metadata(name: Name, metadata: Mapping[str, str], target: Target) -> _Fitted | None:
    if metadata.get("format") != FORMAT.name:
        return None
    FORMAT.check(name, metadata, target)
    try:
        ids = json.loads(metadata.get("draft_vocab", "null"))
        if ids is not None:
            _check_ids(ids, target.vocab_size)
        return _Fitted(
            accuracies=np.array(json.loads(metadata["accuracies"]), np.float64),
            tree=Tree.from_choices(list(json.loads(metadata["tree"]))),
            token_ids=ids,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The metadata of {name} is damaged: {error!r}.") from error


def _token_ids(given: Any, own: list[int] | None, vocab: int) -> Int32[Array, " draft"] | None:
    if given is not None and np.ndim(given) == 0:
        if (count := check_count("draft_vocab", given, 1)) >= vocab:
            return None
        given = [*dict.fromkeys([*(own or ()), *range(count)])][:count]
    ids = own if given is None else jax.device_get(given)
    return None if ids is None else _check_ids(ids, vocab)


def _check_ids(ids: Any, vocab: int) -> Int32[Array, " draft_vocab"]:
    checked = as_int32("draft_vocab", ids, 0, vocab - 1)
    if checked.ndim != 1 or not 0 < len(checked) == len(np.unique(ids)):
        raise ValueError("draft_vocab must be a number, or a list of distinct token ids.")
    return checked


def _build(
    name: Name,
    tensors: dict[str, Stored],
    output: Float[Array, "vocab width"],
    token_ids: Int32[Array, " draft_vocab"] | None,
    is_own: bool,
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
            stacked[i] = unused.pop(key).read_weights(key).astype(output.dtype, copy=False)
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
    projection = output if projection is None else projection
    return MedusaHeads(
        weights=weights.reshape(heads, layers, width, width),
        biases=biases.reshape(heads, layers, width),
        projection=projection if token_ids is None else projection[..., token_ids, :],
        mixes=mixes,
    )


def _usual_accuracies(heads: int) -> np.ndarray:
    """A guess for heads that come with no figures: each head and each rank does worse."""
    return np.outer(0.55 * 0.65 ** np.arange(heads), np.arange(1, 33) ** -1.8)
