"""What an interrupted training run goes on from."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxdecode.models.io.tensor_files import open_safetensors
from jaxdecode.models.io.writing import write_whole


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Files named by a digest of all that led to them, so that no other run mistakes them."""

    folder: Path | None
    digest: str = ""

    def given(self, *facts: Any) -> "Checkpoints":
        """The checkpoints of work that also depends on these numbers and NumPy arrays."""
        if self.folder is None:
            return self
        flat = [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(facts)]
        digest = hashlib.sha256(repr((self.digest, flat)).encode()).hexdigest()
        return Checkpoints(self.folder, digest)

    def for_model(self, model: Any) -> "Checkpoints":
        """`given` some numbers from each of a model's weights."""
        return self if self.folder is None else self.given(jax.device_get(_excerpts(model)))

    def load(self, name: str) -> list[np.ndarray] | None:
        """The arrays that were saved under a name, if any."""
        if self.folder is None or not (path := self._path(name)).exists():
            return None
        tensors = open_safetensors(path)[0]
        return [tensors[str(i)].read() for i in range(len(tensors))]

    def save(self, name: str, tree: Any) -> None:
        """Saves a pytree's arrays, whole or not at all."""
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            leaves = enumerate(jax.device_get(jax.tree.leaves(tree)))
            tensors = {str(i): np.asarray(leaf, order="C") for i, leaf in leaves}
            write_whole(self._path(name), safetensors.numpy.save(tensors))

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{self.digest[:16]}-{name}.safetensors"


@jax.jit
def _excerpts(model: Any) -> list[jax.Array]:
    weights = (w for w in jax.tree.leaves(model) if jnp.issubdtype(w.dtype, jnp.floating))
    return [each.ravel()[:: each.size // 16 + 1].astype(jnp.float32) for each in weights]
