"""Training Medusa heads (Cai et al., 2024)."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_count, jitted
from jaxdecode._core.prompts import Prompts
from jaxdecode._core.tuning import quickly_compiled
from jaxdecode.drafters.medusa import MedusaDrafter
from jaxdecode.models.architectures.medusa import MedusaHeads
from jaxdecode.models.io.drafter_files import Target
from jaxdecode.models.io.medusa_files import save_medusa
from jaxdecode.speculative.candidates import head_top_k
from jaxdecode.training import fit
from jaxdecode.training.fit import Labels, Rivals
from jaxdecode.training.job import Job, Trained
from jaxdecode.training.passages import Passages
from jaxdecode.training.scale import scale
from jaxdecode.trees.choices import MAX_NODES
from jaxdecode.trees.tree import Tree

_BATCH, _LEARNING_RATE, _WEIGHT_DECAY, _DROPOUT = 256, 1e-3, 0.1, 0.1


def train_medusa(
    key: PRNGKeyArray,
    model: Any,
    *,
    prompts: Prompts | None = None,
    texts: Sequence[Sequence[int]] | None = None,
    eos: Any = None,
    tokens: int | None = None,
    epochs: int | None = None,
    heads: int = 4,
    layers: int = 1,
    nodes: int = 16,
    draft_vocab: int | None = None,
    output_matrix: ArrayLike | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Trained:
    """Trains Medusa heads on a frozen model, and fits a `Tree` to their accuracies.

    Args:
      key: as in `train_eagle`, and so are all the arguments that are not listed here.
      texts: the heads learn the texts' own next tokens, and not the model's predictions.
      heads: each looks one token further ahead.
      layers: residual blocks in each head.
    """
    target = Target.of(model, output_matrix=output_matrix)
    for name, count in {"heads": heads, "layers": layers}.items():
        check_count(name, count, 1)
    check_count("nodes", nodes, 2, MAX_NODES)
    data: dict[str, Any] = {"prompts": prompts, "texts": texts, "eos": eos, "tokens": tokens}
    data |= {"epochs": epochs, "draft_vocab": draft_vocab}
    data["labels_are_text"] = texts is not None
    job = Job.start(key, model, target, taps=(), **data, checkpoints=checkpoints, progress=progress)
    changes, scales = _fit(job, target.output_matrix, heads, layers)
    token_ids = jnp.asarray(job.draft_tokens) if len(job.draft_tokens) < target.vocab_size else None
    projection = target.output_matrix if token_ids is None else target.output_matrix[token_ids]
    trained = jax.tree.map(
        lambda leaf: leaf.astype(projection.dtype), changes.heads(scales, projection)
    )
    held_out = _Examples.of(job.held_out, heads)
    accuracies = fit.accuracies(
        (_guess(trained, token_ids, hidden), labels.tokens[..., 0])
        for hidden, labels in map(held_out.take, held_out.in_batches())
    )
    tree = Tree.from_accuracies(accuracies, nodes)
    return Trained(
        drafter=MedusaDrafter(trained, tree, token_ids),
        accuracies=accuracies,
        held_out=len(held_out.places),
        _save=lambda path: save_medusa(path, trained, tree, accuracies, target, token_ids),
    )


class _Examples(NamedTuple):
    """The model itself gives the next token, so the first head guesses the one after that."""

    passages: Passages
    places: Int32[np.ndarray, "examples 2"]  # A passage, and a token of its answer.
    heads: int

    @classmethod
    def of(cls, passages: Passages, heads: int) -> "_Examples":
        return cls(passages, np.argwhere(passages.is_labelled[:, 1:]).astype(np.int32), heads)

    def in_batches(self) -> list[np.ndarray]:
        numbers = np.arange(len(self.places))
        return list(
            np.pad(numbers, (0, -len(numbers) % _BATCH), constant_values=-1).reshape(-1, _BATCH)
        )

    def spread(self, count: int) -> Float32[np.ndarray, "count width"]:
        """The hidden states of so many, from all over."""
        numbers = np.linspace(0, len(self.places) - 1, count, dtype=int)
        return jax.device_get(self.take(numbers)[0])

    def with_seed(self, rng: np.random.Generator, numbers: np.ndarray) -> tuple[Any, ...]:
        """A batch, and the seed of its dropout."""
        return *self.take(numbers), np.int32(rng.integers(2**31))

    def take(self, numbers: np.ndarray) -> tuple[Float32[Array, "batch width"], Labels]:
        """These examples. -1 gives one with no labels."""
        rows, places, exists = jax.device_put((*self.places[numbers].T, numbers >= 0))
        return _take(self.passages, rows, places, exists, self.heads)


@jitted("heads")
def _take(
    passages: Passages,
    rows: Int32[Array, " batch"],
    places: Int32[Array, " batch"],
    exists: Bool[Array, " batch"],
    heads: int,
) -> tuple[Float32[Array, "batch width"], Labels]:
    ahead = places[:, None] + jnp.arange(1, heads + 1, dtype=jnp.int32)[None]
    at = rows[:, None], jnp.where(exists[:, None], ahead, passages.labels.shape[1])
    labels = Labels(
        passages.labels.at[at].get(mode="fill", fill_value=-1),
        passages.weights.at[at].get(mode="fill", fill_value=0),
    )
    return passages.hidden[rows, passages.prompt_length + places].astype(jnp.float32), labels


class _Changes(NamedTuple):
    """What is trained. At zero, every head repeats the model's own prediction."""

    weights: Float32[Array, "heads layers width width"]
    biases: Float32[Array, "heads layers width"]
    mixes: Float32[Array, "heads width width"]

    def heads(self, scales: Float32[Array, " width"], output: Array) -> MedusaHeads:
        """Inputs are scaled to size 1 and outputs back, so one learning rate suits any model."""
        size = jnp.median(scales)
        weights = self.weights * (size / scales)[None, None, None]
        identity = jnp.eye(len(scales), dtype=jnp.float32)[None]
        mixes = identity + self.mixes * (size / scales)[None, None]
        return MedusaHeads(weights, self.biases * size, output, mixes)


def _fit(
    job: Job, output: Float[Array, "vocab width"], heads: int, layers: int
) -> tuple[_Changes, Float32[Array, " width"]]:
    some, width = _Examples.of(job.read(0), heads).spread(4096), output.shape[1]
    if some.shape[1] != width:
        raise ValueError(
            f"output_matrix must have shape [vocab, {some.shape[1]}], got {output.shape}."
        )
    scales = jnp.asarray(np.sqrt(np.square(some).mean(0)) + 1e-6)

    def examples_of(passages: Passages) -> fit.Examples:
        examples = _Examples.of(passages, heads)
        return fit.Examples(len(examples.places), examples.with_seed)

    shapes = (heads, layers, width, width), (heads, layers, width), (heads, width, width)
    changes = fit.fit(
        job,
        _Changes(*(jnp.zeros(shape, jnp.float32) for shape in shapes)),
        _loss,
        frozen=(scales, output),
        examples_of=examples_of,
        count=lambda shard: shard.size - len(shard.answers),
        batch_size=_BATCH * scale().batch,
        learning_rate=_LEARNING_RATE * scale().batch ** 0.5,
        optimizer_for=functools.partial(optax.adamw, b2=0.98, weight_decay=_WEIGHT_DECAY),
        settings=("medusa", heads, layers),
    )
    return changes, scales


def _loss(changes: _Changes, frozen: Any, batch: Any, rivals: Rivals) -> Float32[Array, ""]:
    (scales, output), (hidden, labels, seed) = frozen, batch
    share = 1 - _DROPOUT / scale().batch  # With more text there is less to guard against.
    kept = jax.random.bernoulli(jax.random.key(seed), share, hidden.shape)
    hidden = jnp.where(kept, hidden / share, 0)
    features = changes.heads(scales, output)._features(hidden)
    return fit.cross_entropy(features, output, labels, rivals) / labels.weights.sum()


@quickly_compiled
def _guess(
    heads: MedusaHeads, token_ids: Int32[Array, " draft_vocab"] | None, hidden: Array
) -> Int32[Array, "batch heads ranks"]:
    best = head_top_k(heads(hidden), fit.RANKS)
    return best if token_ids is None else jnp.where(best >= 0, token_ids[best], -1)
