"""What the files of Medusa heads and of EAGLE layers have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxdecode._core.arguments import to_device
from jaxdecode.contract.door import as_runner
from jaxdecode.models.io.checkpoint import weight_files
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.io.tensor_files import Stored, open_safetensors, open_torch
from jaxdecode.models.language_model import LanguageModel

_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # A zip archive, or the format before it.


class Target(NamedTuple):
    """What a drafter borrows from its target, and a digest of its tokenizer if that is known."""

    embedding: Float[Array, "vocab width"]
    output_matrix: Float[Array, "vocab width"]
    vocabulary: str | None

    @classmethod
    def of(cls, model: Any, **given: ArrayLike | None) -> "Target":
        """A bundled model has both matrices. For another, one that is given stands for both."""
        vocabulary, matrices = as_runner(model).vocabulary, {}
        if isinstance(model, LanguageModel):
            matrices = {"embedding": model.embedding_matrix, "output_matrix": model.output_matrix}
        for name, matrix in given.items():
            if matrix is not None:
                matrices[name] = jnp.asarray(to_device(matrix))
                if matrices[name].ndim != 2:
                    raise ValueError(f"{name} must be [vocab, width], got {matrices[name].shape}.")
        if not matrices:
            raise TypeError(
                "model must come from jd.models.load_model, or else come with its matrix "
                f"[vocab, width] as {next(iter(given))}=. Got {type(model).__name__}."
            )
        either = next(iter(matrices.values()))
        return cls(
            matrices.get("embedding", either), matrices.get("output_matrix", either), vocabulary
        )

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""
        return len(self.output_matrix)


class Format(NamedTuple):
    """One of jaxdecode's own kinds of file: safetensors, with its name and version as metadata."""

    kind: str
    version: str

    @property
    def name(self) -> str:
        """As it stands in the metadata."""
        return f"jaxdecode-{self.kind}"

    def metadata(self, target: Target | LanguageModel) -> dict[str, str]:
        """What every file of this format says."""
        return {
            "format": self.name,
            "version": self.version,
            "vocab_size": str(target.vocab_size),
            "vocabulary": target.vocabulary or "",
        }

    def is_of(self, path: Path) -> bool:
        """Whether a file has this format."""
        try:
            return path.is_file() and open_safetensors(path)[1].get("format") == self.name
        except ValueError:
            return False

    def check(self, name: Name, metadata: Mapping[str, str], target: Target) -> None:
        """Refuses a file of a later version, or for another vocabulary."""
        if metadata.get("version") != self.version:
            raise ValueError(
                f"{name} has format version {metadata.get('version')}, and this release reads up "
                f"to version {self.version}. Upgrade jaxdecode."
            )
        try:
            vocab = int(metadata["vocab_size"])
            digests = {metadata["vocabulary"], target.vocabulary} - {"", None}
        except (KeyError, ValueError) as error:
            raise ValueError(f"The metadata of {name} is damaged: {error!r}.") from error
        if vocab != target.vocab_size or len(digests) > 1:
            raise ValueError(
                f"The weights in {name} do not fit this model: they were trained for one with "
                f"another vocabulary, of {vocab:,} tokens. Run `jaxdecode train-{self.kind}` on "
                "this model."
            )


def open_tensors(
    repository: Repository, filenames: Sequence[str]
) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and metadata of a file, or of the first of these in a folder or on the Hub."""
    tensors, metadata = dict[str, Stored](), dict[str, str]()
    for path in _find(repository, filenames):
        with path.open("rb") as file:
            is_torch = file.read(4) in _TORCH_STARTS
        more, metadata = (open_torch(path), {}) if is_torch else open_safetensors(path)
        tensors |= more
    return tensors, metadata


def _find(repository: Repository, filenames: Sequence[str]) -> list[Path]:
    path = Path(repository.name).expanduser()
    if path.is_file():
        if repository.subfolder:
            raise ValueError(f"subfolder is for a folder or the Hub, and {path} is a file.")
        return [path]
    if not path.is_dir() and (path.suffix in (".pt", ".safetensors") or path.is_absolute()):
        raise FileNotFoundError(f"There is no file {repository.name}.")
    for filename in filenames:
        if found := repository.find(filename):
            return [found]
    try:
        return weight_files(repository)
    except FileNotFoundError as error:
        names = " or ".join(filenames)
        raise FileNotFoundError(f"Found no {names} in {repository}. {error}") from error
