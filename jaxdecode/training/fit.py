"""The loss, the loop of updates and the accuracies that all trainers use."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from jaxdecode._core.tuning import quickly_compiled
from jaxdecode.training.job import Job, bar
from jaxdecode.training.passages import Passages
from jaxdecode.training.scale import scale
from jaxdecode.training.texts import Texts

Parameters = TypeVar("Parameters")

RANKS = 32
# The softmax is over the commonest labels and a sample of the rest, which is many times cheaper.
_COMMON, _SAMPLED = 1536, 512
_SECONDS_BETWEEN_CHECKPOINTS = 30.0
_MUON_RATE, _TUNED_WIDTH = 3e-3, 576


class Labels(NamedTuple):
    """The target's likeliest tokens and their probabilities, which are all 0 for no example."""

    tokens: Int32[Array, "*examples labels"]
    weights: Float32[Array, "*examples labels"]


class Examples(NamedTuple):
    """How many a shard has, and what makes a batch of those with some numbers."""

    size: int
    batch_of: Callable[[np.random.Generator, np.ndarray], Any]

    @classmethod
    def whole(cls, passages: Passages, places: int) -> "Examples":
        """Each is a passage. A batch also has so many places of each answer, in a random order."""
        is_padding = ~passages.is_labelled

        def batch_of(rng: np.random.Generator, rows: np.ndarray) -> tuple[Passages, np.ndarray]:
            # Padding teaches nothing, so it is taken only where an answer has too few places.
            order = np.argsort(rng.random(is_padding[rows].shape) + is_padding[rows], axis=1)
            return passages.take(jax.device_put(rows)), order[:, :places].astype(np.int32)

        return cls(len(passages.tokens), batch_of)


class Rivals(NamedTuple):
    """The tokens of one step's softmax besides the labels, and how many each stands for."""

    tokens: Int32[Array, " rivals"]
    log_counts: Float32[Array, " rivals"]
    places: Int32[Array, " vocab"]  # Where in `tokens` each token is, or past its end.

    @classmethod
    def draw(cls, rng: np.random.Generator, ranking: Int32[np.ndarray, " vocab"]) -> "Rivals":
        """The commonest tokens, and a fresh sample of the others."""
        common, rare = np.split(ranking, [_COMMON * scale().batch])
        sampled = rng.choice(rare, min(_SAMPLED * scale().batch, len(rare)), replace=False)
        tokens = np.concatenate([common, sampled])
        counts = np.r_[
            np.ones(len(common)), np.full(len(sampled), len(rare) / max(len(sampled), 1))
        ]
        places = np.full(len(ranking), len(tokens), np.int32)
        places[tokens] = np.arange(len(tokens))
        return cls(*jax.device_put((tokens, np.log(counts, dtype=np.float32), places)))


def cross_entropy(
    features: Float32[Array, "*examples width"],
    output_matrix: Float[Array, "vocab width"],
    labels: Labels,
    rivals: Rivals,
) -> Float32[Array, ""]:
    """Summed over the examples, with a sampled softmax (Jean et al., 2015)."""
    features, (tokens, weights) = jax.tree.map(
        lambda x: x.reshape(-1, x.shape[-1]), (features, labels)
    )
    right = jnp.einsum("ni,nki->nk", features, output_matrix[tokens].astype(jnp.float32))
    wrong = features @ output_matrix[rivals.tokens].astype(jnp.float32).T
    # A label counts once, as itself, and not again as a rival.
    rows = jnp.indices(tokens.shape, jnp.int32)[0]
    log_counts = jnp.broadcast_to(rivals.log_counts, wrong.shape)
    log_counts = log_counts.at[rows, rivals.places[tokens]].set(-jnp.inf, mode="drop")
    total = jax.nn.logsumexp(jnp.concatenate([right, wrong + log_counts], axis=1), 1, keepdims=True)
    return (weights * (total - right)).sum()


def muon(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024), with which layers of attention learn in far fewer steps.

    It moves a matrix equally far along each direction of its gradient, however weak. Its steps are
    scaled to be as large as AdamW's. Vectors, such as the norms' gains, are trained by AdamW.
    """
    return optax.contrib.muon(schedule, weight_decay=weight_decay, adam_b2=0.98, consistent_rms=0.2)


def muon_rate(width: int) -> float:
    """The peak learning rate. It is lower for a wider drafter, whose sums have more terms."""
    return _MUON_RATE * min(_TUNED_WIDTH / width, 1) ** 0.5


def fit(
    job: Job,
    parameters: Parameters,
    loss: Callable[[Parameters, Any, Any, Rivals], Float32[Array, ""]],
    *,
    frozen: Any,
    examples_of: Callable[[Passages], Examples],
    count: Callable[[Texts], int],
    batch_size: int,
    learning_rate: float,
    optimizer_for: Callable[[optax.Schedule], optax.GradientTransformation],
    settings: Any,
) -> Parameters:
    """Runs the optimizer, from the last checkpoint if there is one.

    Args:
      job: the run.
      parameters: where to start.
      loss: `(parameters, frozen, batch, rivals) -> the mean loss`.
      frozen: arrays that are not trained.
      examples_of: gives those of a shard.
      count: about how many that will be, before the shard is read.
      batch_size: how many each step takes.
      learning_rate: the peak of a cosine schedule.
      optimizer_for: makes the optimizer from that schedule.
      settings: whatever else tells this run's checkpoints from another's.
    """
    plan = [-(-count(shard) // batch_size) for shard in job.shards] * job.epochs
    steps = sum(plan)
    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optimizer_for(schedule))

    @functools.partial(quickly_compiled, donate_argnums=(0, 1))
    def update(parameters: Any, state: Any, *given: Any) -> tuple[Any, Any, Array]:
        with jax.default_matmul_precision("default"):  # A gradient needs no exact products.
            value, gradient = jax.value_and_grad(loss)(parameters, *given)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its step count with floats.
            updates, state = optimizer.update(gradient, state, parameters)
        return optax.apply_updates(parameters, updates), state, value

    first, state = 0, jax.jit(optimizer.init)(parameters)
    saved = job.checkpoints.given(settings, steps, learning_rate)
    if arrays := saved.load("fit"):
        structure = jax.tree.structure((parameters, state))
        first, (parameters, state) = int(arrays[0]), jax.tree.unflatten(structure, arrays[1:])
    parameters, state = jax.device_put((parameters, state))
    last_save, unchecked = time.monotonic(), list[tuple[int, Array]]()
    with bar("Training", steps, "step", job.progress, initial=first) as shown:
        for step, given in enumerate(_batches(job, plan, first, examples_of, batch_size), first):
            parameters, state, value = update(parameters, state, frozen, *given)
            unchecked.append((step, value))
            saves = step + 1 == steps or time.monotonic() - last_save > _SECONDS_BETWEEN_CHECKPOINTS
            # A loss is read one step late, so that the host makes a batch while the device works.
            while len(unchecked) > (0 if saves else 1):
                shown.set_postfix(loss=f"{_finite(*unchecked.pop(0)):.2f}", refresh=False)
            if saves:
                saved.save("fit", (np.int32(step + 1), parameters, state))
                last_save = time.monotonic()
            shown.update()
    return parameters


def _batches(
    job: Job, plan: list[int], first: int, examples_of: Callable[[Passages], Examples], size: int
) -> Iterator[tuple[Any, Rivals]]:
    """From a step on, where `plan` has the steps of each visit to a shard.

    Each draws from a generator of its own, so that a resumed run draws the same.
    """
    for visit, end in enumerate(np.cumsum(plan).tolist()):
        if end <= first:
            continue
        examples, start = examples_of(job.read(visit % len(job.shards))), end - plan[visit]
        order = np.random.default_rng([*job.seed, visit, 1]).permutation(examples.size)
        numbers = np.resize(order, (plan[visit], size))
        for step in range(max(start, first), end):
            rng = np.random.default_rng([*job.seed, step])
            batch = jax.device_put(examples.batch_of(rng, numbers[step - start]))
            yield batch, Rivals.draw(rng, job.ranking)
        del examples  # The next shard needs its memory.


def _finite(step: int, loss: Float32[Array, ""]) -> float:
    if not math.isfinite(value := float(jax.device_get(loss))):
        raise ValueError(
            f"The loss is {value} at step {step}. Check that the model's hidden states and logits "
            "are finite on these tokens."
        )
    return value


def accuracies(
    batches: Iterable[tuple[Int32[Array, "... depths ranks"], Int32[ArrayLike, "... depths"]]],
) -> Float[np.ndarray, "depths ranks"]:
    """How often the guess of each rank is right, given guesses and the right tokens or -1."""
    hits, counts = 0, 0
    for guesses, right in jax.device_get(list(batches)):
        right = right.reshape(-1, right.shape[-1], 1)
        hits += ((right >= 0) & (guesses.reshape(*right.shape[:2], -1) == right)).sum(0)
        counts += (right >= 0).sum(0)
    return np.asarray(hits / np.maximum(counts, 1))
