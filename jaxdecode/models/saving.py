"""Saving a model as Transformers saves one."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from jaxdecode._core.mesh import spans_processes
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.language_model import LanguageModel

_FILE_BYTES = 4 * 10**9  # The host holds one file's tensors at a time.
_COMPANIONS = (
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
# Loading drops the prefix that Transformers gives all tensors but those of the head.
_PREFIXES = {"gpt2": "transformer.", "t5": ""}
_HEADS = ("lm_head.", "proj_out.", "final_logits_bias")
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def save_model(model: LanguageModel, folder: Name, *, like: Name | None = None) -> None:
    """Writes a folder that `load_model` and Transformers' `from_pretrained` can load.

    It holds the config, the weights in the model's dtype, and the tokenizer's files and generation
    settings. A model that was saved there before stays whole until the new one has been written.
    If the model is sharded over processes, all of them must call this, and the first one writes.

    Args:
      model: from `load_model` or `random_model`, trained or not.
      folder: it is made if need be.
      like: the Hub name or folder to copy the tokenizer and the generation settings from. By
        default it is the one that the model was loaded from.
    """
    if not isinstance(model, LanguageModel):
        raise TypeError(
            f"model must come from load_model or random_model, got {type(model).__name__}. "
            "Save your own architecture's weights with Orbax or safetensors."
        )
    folder, is_shared = Path(folder).expanduser(), spans_processes(model)
    if not is_shared or jax.process_index() == 0:
        _write(model, folder, model.origin.repository if like is None else Repository(like))
    else:
        for _ in _files(model):  # Each process must take part in gathering each array.
            pass
    if is_shared:
        multihost_utils.sync_global_devices("save_model")


def _write(model: LanguageModel, folder: Path, source: Repository | None) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"folder must name a folder, and {folder} is a file.")
    if source is not None:
        source.require("config.json")  # Else a wrong name would look like a model with no files.
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as name:
        scratch = Path(name)
        _write_weights(model, scratch)
        dtype = dict.fromkeys(["dtype", "torch_dtype"], model.output_matrix.dtype.name)
        (scratch / "config.json").write_text(json.dumps({**model.origin.config, **dtype}, indent=2))
        for companion in _COMPANIONS:
            if source is not None and (path := source.find(companion)):
                (scratch / companion).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, scratch / companion)
        written = [path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()]
        stale = {path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)}
        for relative in written:
            (folder / relative).parent.mkdir(exist_ok=True)
            (scratch / relative).replace(folder / relative)
        for path in stale - {folder / relative for relative in written}:
            path.unlink()


def _write_weights(model: LanguageModel, folder: Path) -> None:
    """One file, or several and their index."""
    contents, size = [], 0
    for number, tensors in enumerate(_files(model)):
        try:
            safetensors.numpy.save_file(tensors, folder / str(number), {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"The weights cannot be written to {folder.parent}: {error}") from error
        contents.append(list(tensors))
        size += sum(tensor.nbytes for tensor in tensors.values())
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    where: dict[str, str] = {}
    for number, names in enumerate(contents):
        filename = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / filename)
        where |= dict.fromkeys(names, filename)
    index = {"metadata": {"total_size": size}, "weight_map": where}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _files(model: LanguageModel) -> Iterator[dict[str, np.ndarray]]:
    """The tensors of each file, under Transformers' names."""
    prefix = _PREFIXES.get(model.origin.config["model_type"], "model.")
    tensors: dict[str, np.ndarray] = {}
    for tensor, array in zip(model.origin.tensors, jax.tree.leaves(model), strict=True):
        if tensors and sum(each.nbytes for each in tensors.values()) + array.nbytes > _FILE_BYTES:
            yield tensors
            tensors = {}
        if spans_processes(array):
            array = multihost_utils.process_allgather(array, tiled=True)
        for name, part in tensor.separate(jax.device_get(array)).items():
            tensors[name if name.startswith(_HEADS) else prefix + name] = part
    yield tensors
