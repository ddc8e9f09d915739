"""What the files of all drafters have in common."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array, ArrayLike, Float, Int32

from jaxdecode._core.arguments import to_device
from jaxdecode.contract.door import as_runner
from jaxdecode.models.architectures.layers import Dense
from jaxdecode.models.io.checkpoint import weight_files
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.hub import Name, Repository
from jaxdecode.models.io.tensor_files import Stored, open_safetensors, open_torch
from jaxdecode.models.io.writing import write_whole
from jaxdecode.models.language_model import LanguageModel

_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # A zip archive, or the format before it.


class Target(NamedTuple):
    """What a drafter borrows from its target, and a digest of its tokenizer if that is known."""

    embedding: Float[Array, "vocab width"]
    output_matrix: Float[Array, "vocab width"]
    vocabulary: str | None
    embedding_scale: float = 1.0

    @classmethod
    def of(cls, model: Any, **given: ArrayLike | None) -> "Target":
        """A bundled model has both matrices. For another, one that is given stands for both."""
        vocabulary, matrices, scale = as_runner(model).vocabulary, {}, 1.0
        if isinstance(model, LanguageModel):
            matrices = {"embedding": model.embedding_matrix, "output_matrix": model.output_matrix}
            scale = model.embedding_scale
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
            matrices.get("embedding", either),
            matrices.get("output_matrix", either),
            vocabulary,
            scale,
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

    def save(
        self,
        path: Path,
        weights: Mapping[str, Any],
        token_ids: Any,
        config: Mapping[str, Any],
        accuracies: np.ndarray,
        target: Target,
    ) -> None:
        """Writes a drafter in a published layout, with its config, whole or not at all."""
        tensors = {f"{name}.weight": np.ascontiguousarray(each) for name, each in weights.items()}
        ids = np.asarray(token_ids, np.int64)
        tensors["d2t"] = ids - np.arange(len(ids))
        tensors["t2d"] = np.isin(np.arange(target.vocab_size), ids)
        metadata = self.metadata(target) | {"config": json.dumps(config)}
        metadata["accuracies"] = json.dumps(accuracies.round(5).tolist())
        write_whole(path, safetensors.numpy.save(tensors, metadata))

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


class Tensors:
    """A drafter's tensors, each of which must be taken once. Weights get the target's dtype."""

    def __init__(
        self, repository: Repository, stored: Mapping[str, Stored], kind: str, target: Target
    ) -> None:
        self.repository, self.unused = repository, dict(stored)
        self._kind, self._dtype = kind, target.embedding.dtype

    def __contains__(self, name: str) -> bool:
        return name in self.unused

    def inputs(self, name: str) -> int:
        """How many a stored matrix has, or 0."""
        return (0, *getattr(self.unused.get(f"{name}.weight"), "shape", ()))[-1]

    def weight(self, name: str, *shape: int, suffix: str = "weight") -> Array:
        """One that must have this shape."""
        found = self._take(f"{name}.{suffix}", *shape).read_weights(name)
        return jnp.asarray(found.astype(self._dtype))

    def dense(self, outputs: int, inputs: int, *names: str, has_bias: bool = False) -> Dense:
        """Maps of one shape, as one."""
        weight = jnp.concatenate([self.weight(name, outputs, inputs) for name in names])
        biases = [self.weight(name, outputs, suffix="bias") for name in names if has_bias]
        return Dense(weight, jnp.concatenate(biases) if has_bias else None)

    def vocabulary(
        self, config: Config, target: Target
    ) -> tuple[Dense, Dense, Int32[Array, " draft_vocab"] | None]:
        """Its embedding and head, or the target's, and the tokens of a short draft vocabulary."""
        width, vocab = config.size("hidden_size"), config.size("vocab_size", target.vocab_size)
        draft_vocab, embedding, ids = config.size("draft_vocab_size", vocab), target.embedding, None
        if "embed_tokens.weight" in self:
            embedding = self.weight("embed_tokens", vocab, width)
        if embedding.shape != (len(target.embedding), width) or vocab != target.vocab_size:
            raise ValueError(
                f"The drafter in {self.repository} does not fit this model, which has width "
                f"{target.embedding.shape[1]} and {target.vocab_size:,} tokens: it is for {width} "
                f"and {vocab:,}."
            )
        if "d2t" in self or draft_vocab != vocab:
            ids = self._token_ids(draft_vocab, vocab)
        if "lm_head.weight" in self:
            return Dense(embedding), self.dense(draft_vocab, width, "lm_head"), ids
        head = embedding if config.get("tie_word_embeddings") else target.output_matrix
        if head.shape[1] != width:
            raise ValueError(
                f"{self.repository} has no lm_head, and the model's is not {width} wide."
            )
        return Dense(embedding), Dense(head if ids is None else head[ids]), ids

    def check_all_used(self, *unread: str) -> None:
        """But for names that start so, and `t2d`, which is the inverse of `d2t`."""
        for name in sorted(name for name in self.unused if not name.startswith(("t2d", *unread))):
            raise ValueError(
                f"{self.repository} has the tensor {name}, which {self._kind} does not use."
            )

    def _take(self, name: str, *shape: int) -> Stored:
        if name not in self:
            raise ValueError(
                f"{self.repository} lacks the tensor {name}, which {self._kind} needs."
            )
        if (found := self.unused[name].shape) != shape:
            raise ValueError(
                f"The tensor {name} of {self.repository} has shape {found}, not {shape}. "
                f"It must be of {self._kind}, trained for this model."
            )
        return self.unused.pop(name)

    def _token_ids(self, draft_vocab: int, vocab: int) -> Int32[Array, " draft_vocab"]:
        ids = np.arange(draft_vocab) + self._take("d2t", draft_vocab).read()
        if ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= vocab:
            raise ValueError(
                f"The tensor d2t of {self.repository} must hold whole offsets, which lead from "
                f"each draft token to one of the model's {vocab:,}."
            )
        return jnp.asarray(ids.astype(np.int32))


def open_drafter(
    repository: Repository, own_format: Format, target: Target, kind: str
) -> tuple[dict[str, Any], Tensors]:
    """The config and the tensors of a published checkpoint, or of a file in our own format."""
    stored, metadata = open_tensors(repository, ("model.safetensors", "pytorch_model.bin"))
    if "fc.weight" not in stored:
        raise ValueError(f"{repository} holds no {kind} layer: it has no tensor fc.weight.")
    if (found := metadata.get("format", "")) == own_format.name:
        own_format.check(repository.name, metadata, target)
        with repository.expecting("config in its metadata"):
            settings = dict(json.loads(metadata["config"]))
    elif found.startswith("jaxdecode-"):
        raise ValueError(f"{repository} holds no {kind} layer: its format is {found}.")
    else:
        path = Path(repository.name).expanduser()
        beside = Repository(path.parent) if path.is_file() else repository
        settings = beside.settings("config.json", required=True)
    return settings, Tensors(repository, stored, kind, target)


def layer_numbers(
    settings: Mapping[str, Any], name: str, shift: int, lowest: int = 0
) -> tuple[int, ...] | None:
    """The layers whose inputs a drafter reads. `shift` is 1 if the setting names their outputs."""
    if (layers := settings.get(name)) is None:
        return None
    is_list = isinstance(layers, list) and all(type(i) is int and i >= lowest for i in layers)
    if not (is_list and layers):
        raise ValueError(f"{name} must be a list of layers' numbers, got {layers!r}")
    return tuple(layer + shift for layer in layers)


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
