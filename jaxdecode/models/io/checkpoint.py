"""The tensors in a model's safetensors files."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxdecode.models.io.hub import Repository
from jaxdecode.models.io.quantized import with_narrow_weights
from jaxdecode.models.io.tensor_files import Stored, open_safetensors
from jaxdecode.models.narrow import Narrow

# What only some exports put before a tensor's name.
PREFIXES = re.compile(r"^(model\.|transformer\.|language_model\.)+")
_EMBEDDINGS = ("wte.weight", "embed_tokens.weight", "shared.weight")


class Checkpoint:
    """The tensors of `model.safetensors` or of its shards, which are fetched on first use."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._index: dict[str, Stored] = {}

    def read(self, name: str, shape: tuple[int, ...]) -> Float[np.ndarray, "..."] | Narrow:
        """A tensor, which must have the shape that the config implies."""
        tensor = self._read(name)
        self.check(name, shape)
        return tensor

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuses a tensor that is missing or of another shape, without reading it."""
        if (stored := self._stored(name).shape) != shape:
            raise ValueError(
                f"The tensor {name} has shape {stored}, but config.json implies {shape}."
            )

    def __contains__(self, name: object) -> bool:
        return name in self._tensors()

    def are_equal(self, name: str, other: str) -> bool:
        """Whether two tensors have the same values."""
        if name == other:
            return True
        first, second = (jax.tree.leaves(self._read(each)) for each in (name, other))
        return len(first) == len(second) and all(map(np.array_equal, first, second))

    def check_all_used(self, used: Collection[str], is_derived: Callable[[str], bool]) -> None:
        """Refuses tensors that the model leaves out, unless they are derived or copy a tied one."""
        embeddings = [name for name in used if name.endswith(_EMBEDDINGS)]
        for name in sorted(self._tensors().keys() - used):
            if not is_derived(name) and not any(self.are_equal(name, e) for e in embeddings):
                raise ValueError(
                    f"The checkpoint of {self._repository} has the tensor {name}, which the "
                    "architecture in its config.json does not use."
                )

    def _read(self, name: str) -> Any:
        return self._stored(name).read_weights(name)

    def _stored(self, name: str) -> Stored:
        if name not in self._tensors():
            raise ValueError(f"The checkpoint of {self._repository} lacks the tensor {name}.")
        return self._tensors()[name]

    def _tensors(self) -> dict[str, Stored]:
        self._index = self._index or self._open()
        return self._index

    def _open(self) -> dict[str, Stored]:
        files = (open_safetensors(path)[0] for path in weight_files(self._repository))
        tensors = {PREFIXES.sub("", name): x for file in files for name, x in file.items()}
        return with_narrow_weights(tensors, quantization(self._repository.settings("config.json")))


def quantization(config: Mapping[str, Any]) -> Any:
    """The `quantization_config` of a `config.json`, if it has one."""
    inner = config.get("text_config")
    usual = inner.get("quantization_config") if isinstance(inner, dict) else None
    return config.get("quantization_config", usual)


def weight_files(repository: Repository) -> list[Path]:
    """A model's `model.safetensors`, or its shards."""
    if single := repository.find("model.safetensors"):
        return [single]
    index = repository.settings("model.safetensors.index.json")
    with repository.expecting("weight_map in model.safetensors.index.json"):
        shards = sorted(set(map(os.fspath, index.get("weight_map", {}).values())))
    if not shards:
        repository.require("config.json")  # A wrong name has an error of its own.
        raise FileNotFoundError(
            f"{repository} has no model.safetensors. If it has only PyTorch's pytorch_model.bin, "
            "convert it with Transformers' `save_pretrained`, or name a revision with safetensors."
        )
    return [repository.require(shard) for shard in shards]
