"""Where a model's weights come from: safetensors files, or a random generator."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdecode.models import files
from jaxdecode.models.tensor_files import Stored, open_safetensors


class Weights(Protocol):
    """Gives a model's tensors, by their names in Transformers."""

    def __call__(self, name: str, *shape: int) -> Float[Array, "..."]: ...


def random_weights(key: PRNGKeyArray, dtype: Any) -> Weights:
    """Matrices scaled by their fan-in, and vectors near 1 for gains and near 0 for biases."""
    numbers = itertools.count()

    def draw(name: str, *shape: int) -> Float[Array, "..."]:
        noise = jax.random.normal(jax.random.fold_in(key, next(numbers)), shape, dtype)
        if len(shape) > 1:
            return noise * shape[-1] ** -0.5
        return 0.1 * noise + (0 if name.endswith("bias") else 1)

    return draw


class Checkpoint:
    """The tensors of `model.safetensors` or of its shards, which are fetched on first use.

    Names lose a leading `model.` or `transformer.`, which only some exports have.
    """

    def __init__(self, name: files.Name, dtype: Any) -> None:
        self._name, self._dtype = name, dtype
        self._index: dict[str, Stored] = {}
        self._used: set[str] = set()

    def __call__(self, name: str, *shape: int) -> Float[Array, "..."]:
        """A tensor, which must have the shape that the config implies."""
        if name not in self._tensors():
            raise ValueError(f"The checkpoint of {self._name} lacks the tensor {name}.")
        tensor = self._read(name)
        if tensor.shape != shape:
            raise ValueError(
                f"The tensor {name} has shape {tensor.shape}, but config.json implies {shape}."
            )
        self._used.add(name)
        return jnp.asarray(tensor.astype(self._dtype, copy=False))

    def check_all_used(self, is_derived: Callable[[str], bool]) -> None:
        """Refuses tensors that the model left out, unless they are derived or copy a tied one."""
        for name in sorted(self._tensors().keys() - self._used):
            if not is_derived(name) and not self._is_tied_copy(name):
                raise ValueError(
                    f"The checkpoint of {self._name} has the tensor {name}, which the "
                    "architecture in its config.json does not use."
                )

    def _is_tied_copy(self, name: str) -> bool:
        embeddings = self._used & {"wte.weight", "embed_tokens.weight", "shared.weight"}
        return any(np.array_equal(self._read(name), self._read(other)) for other in embeddings)

    def _read(self, name: str) -> np.ndarray:
        return self._tensors()[name].read()

    def _tensors(self) -> dict[str, Stored]:
        if not self._index:
            for path in weight_files(self._name):
                for name, tensor in open_safetensors(path)[0].items():
                    self._index[name.removeprefix("model.").removeprefix("transformer.")] = tensor
        return self._index


def weight_files(name: files.Name) -> list[Path]:
    """A model's `model.safetensors`, or its shards."""
    if single := files.find(name, "model.safetensors"):
        return [single]
    index = files.read_settings(files.find(name, "model.safetensors.index.json"))
    with files.expecting(name, "weight_map in model.safetensors.index.json"):
        shards = sorted(set(map(os.fspath, index.get("weight_map", {}).values())))
    return [files.require(name, shard) for shard in shards or ["model.safetensors"]]
