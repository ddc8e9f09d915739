"""Saving a model as Transformers saves one."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from jaxdecode._core.mesh import spans_processes
from jaxdecode.models.io.checkpoint import weight_files
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.io.origin import COMPANIONS, DTYPE_KEYS, read_companions
from jaxdecode.models.io.writing import finish_replacing, replacing
from jaxdecode.models.language_model import LanguageModel
from jaxdecode.models.loading import check_loads_whole
from jaxdecode.models.narrow import is_narrow

_FILE_BYTES = 4 * 10**9  # The host holds one file's tensors at a time.
# Loading drops the prefix that Transformers gives all tensors but those of the head.
_PREFIXES = {"gpt2": "transformer.", "t5": ""}
_HEADS = ("lm_head.", "proj_out.", "final_logits_bias")
_CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
# The files that we would overwrite, or that Transformers would read as a part of the model.
_MODEL_FILES = [_CONFIG, _INDEX, "model.safetensors", "model-*-of-*.safetensors", *COMPANIONS]
_MODEL_FILES += ["additional_chat_templates/*.jinja", "chat_template.json", "adapter_config.json"]


def save_model(model: LanguageModel, folder: Name, *, like: Name | None = None) -> None:
    """Writes a folder that `load_model` and Transformers' `from_pretrained` can load.

    It holds the config, the weights in the model's dtype, and the tokenizer's files and generation
    settings as they were when the model was loaded. A model that was there before is replaced as a
    whole or not at all. If the model is sharded over processes, all of them must call this, and
    the first one writes. Quantised matrices are written wide, with the values that they stand for.

    Args:
      model: from `load_model` or `random_model`, trained or not.
      folder: it is made if need be. Files in it that are no part of a model stay.
      like: a Hub name or folder to take the tokenizer and the generation settings from instead.

    Raises:
      FileExistsError: if that would destroy anything but a model that `load_model` reads whole.
    """
    if not isinstance(model, LanguageModel):
        raise TypeError(
            f"model must come from load_model or random_model, got {type(model).__name__}. "
            "Save your own architecture's weights with Orbax or safetensors."
        )
    folder, files = Path(folder).expanduser(), _files(model)
    if not spans_processes(model):
        _write(model, files, folder, like)
        return
    is_saved = False
    try:
        if jax.process_index() == 0:
            _write(model, files, folder, like)
            is_saved = True
    finally:
        for _ in files:  # Each process must take part in gathering each array, or the rest hang.
            pass
        is_saved = multihost_utils.broadcast_one_to_all(np.int32(is_saved))
    if not is_saved:
        raise OSError(f"The model was not saved to {folder}. Process 0 has the error.")


def _write(
    model: LanguageModel, files: Iterator[dict[str, np.ndarray]], folder: Path, like: Name | None
) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"folder must name a folder, and {folder} is a file.")
    companions = model.origin.companions if like is None else read_companions(Repository(like))
    if like is not None and not companions:
        raise FileNotFoundError(f"like={like} has no tokenizer and no generation settings.")
    finish_replacing(folder, last=_CONFIG)  # An earlier save may have been killed.
    with replacing(folder, _files_to_replace(folder, companions), last=_CONFIG) as scratch:
        dtype = dict.fromkeys(DTYPE_KEYS, model.output_matrix.dtype.name)
        (scratch / _CONFIG).write_text(json.dumps(model.origin.config | dtype, indent=2))
        for name, data in companions.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_bytes(data)
        _write_weights(files, scratch)


def _files_to_replace(folder: Path, companions: Mapping[str, bytes]) -> set[str]:
    """The files of the model in a folder. It refuses any that saving could not write back."""

    def refuse(why: str) -> FileExistsError:
        return FileExistsError(f"Nothing was saved to {folder}. {why} Choose another folder.")

    paths = [path for pattern in _MODEL_FILES for path in folder.glob(pattern)]
    found = {path.relative_to(folder).as_posix() for path in paths}
    if _CONFIG in found:
        try:
            check_loads_whole(repository := Repository(folder))
        except (OSError, ValueError) as error:
            raise refuse(
                f"Saving could not restore what its {_CONFIG} describes: {error}"
            ) from error
        shards = {path.relative_to(folder).as_posix() for path in weight_files(repository)}
        old = shards | found & {_CONFIG, _INDEX, *COMPANIONS}
    else:  # The very files that we write may be there, as when the tokenizer was saved first.
        old = {n for n in found & companions.keys() if (folder / n).read_bytes() == companions[n]}
    if others := found - old:
        raise refuse(f"Its {min(others)} would be overwritten, or be read as a part of the model.")
    return old


def _write_weights(files: Iterator[dict[str, np.ndarray]], folder: Path) -> None:
    """One file, or several and their index."""
    contents, size = [], 0
    for number, tensors in enumerate(files):
        try:
            safetensors.numpy.save_file(tensors, folder / str(number), {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"The weights cannot be written to {folder.parent}: {error}") from error
        # safetensors lets only the owner read its files, whatever the umask.
        shutil.copymode(folder / _CONFIG, folder / str(number))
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
    (folder / _INDEX).write_text(json.dumps(index, indent=2))


def _files(model: LanguageModel) -> Iterator[dict[str, np.ndarray]]:
    """The tensors of each file, under Transformers' names."""
    prefix = _PREFIXES.get(model.origin.config["model_type"], "model.")
    tensors: dict[str, np.ndarray] = {}
    arrays = jax.tree.leaves(model._architecture, is_leaf=is_narrow)
    for tensor, array in zip(model.origin.tensors, arrays, strict=True):
        array = array.astype(model.output_matrix.dtype) if is_narrow(array) else array
        if tensors and sum(each.nbytes for each in tensors.values()) + array.nbytes > _FILE_BYTES:
            yield tensors
            tensors = {}
        if spans_processes(array):
            array = multihost_utils.process_allgather(array, tiled=True)
        for name, part in tensor.separate(jax.device_get(array)).items():
            tensors[name if name.startswith(_HEADS) else prefix + name] = part
    yield tensors
