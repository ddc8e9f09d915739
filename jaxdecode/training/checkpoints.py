"""What an interrupted training run goes on from."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, UInt32

from jaxdecode.contract.runner import Pass, Prefill, Runner
from jaxdecode.models.io.drafter_files import Target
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

    def for_model(self, runner: Runner, target: Target) -> "Checkpoints":
        """`given` a model's weights, and its program, which holds settings such as `rope_theta`."""
        if self.folder is None:
            return self
        one_token = Prefill(jax.ShapeDtypeStruct((1, 1), jnp.int32), room=1)  # type: ignore[arg-type]
        program = _prefill.lower(runner, one_token).as_text()
        checksums = _checksums((runner, target.embedding, target.output_matrix))
        return self.given(hashlib.sha256(program.encode()).hexdigest(), jax.device_get(checksums))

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
def _prefill(runner: Runner, prefill: Prefill) -> Pass:
    return runner.prefill(prefill)


@jax.jit
def _checksums(tree: Any) -> list[UInt32[Array, ""]]:
    """A number for each array, which changes with any one of its values, and with their order."""

    def checksum(array: Array) -> UInt32[Array, ""]:
        bits = array.astype(jnp.float32).view(jnp.uint32).ravel()
        # The low bits of a bfloat16 value are all 0, so the high ones are mixed into them.
        mixed = bits ^ (bits >> 16)
        return (mixed * (2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1)).sum(dtype=jnp.uint32)

    leaves = jax.tree.leaves(tree)
    return [checksum(x) for x in leaves if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]
