"""Fitting heads to examples, and measuring them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float32, Int32

from jaxdecode.models.architectures.medusa import MedusaHeads
from jaxdecode.speculative.candidates import head_top_k
from jaxdecode.training.examples import Examples

RANKS = 32
_BATCH = 256
_LEARNING_RATE, _WEIGHT_DECAY, _DROPOUT = 1e-3, 0.1, 0.1
# The softmax is over the commonest labels and a sample of the rest, which is many times cheaper.
_COMMON, _SAMPLED = 2048, 1024


class _Changes(NamedTuple):
    """What is trained. At zero, every head repeats the model's own prediction."""

    weights: Float32[Array, "heads layers width width"]
    biases: Float32[Array, "heads layers width"]
    mixes: Float32[Array, "heads width width"]

    def heads(self, scales: Float32[Array, " width"], output: Array) -> MedusaHeads:
        """Inputs are scaled to size 1 and outputs back, so one learning rate suits any model."""
        size = jnp.median(scales)
        weights = self.weights * (size / scales)[None, None, None]
        mixes = (
            jnp.eye(len(scales), dtype=jnp.float32)[None] + self.mixes * (size / scales)[None, None]
        )
        return MedusaHeads(weights, self.biases * size, output, mixes)


def count_steps(examples: Examples, epochs: int) -> int:
    """How many updates `fit` makes."""
    return epochs * -(-len(examples.labels) // _BATCH)


def fit(
    seed: int,
    examples: Examples,
    output: Float32[Array, "vocab width"],
    layers: int,
    epochs: int,
    report: Callable[[float], Any],
) -> MedusaHeads:
    """Trains heads that share the frozen matrix `output`, and reports each step's loss."""
    (count, width), heads = examples.hidden.shape, examples.labels.shape[1]
    rng, steps = np.random.default_rng(seed), count_steps(examples, epochs)
    by_count = np.argsort(-np.bincount(examples.labels[:, 0], minlength=len(output)), kind="stable")
    common, rare = np.split(by_count.astype(np.int32), [_COMMON])
    sampled = min(_SAMPLED, len(rare))
    stands_for = np.r_[np.ones(len(common)), np.full(sampled, len(rare) / max(sampled, 1))]
    scales = jnp.asarray(
        np.sqrt(np.einsum("ni,ni->i", examples.hidden, examples.hidden) / count) + 1e-6
    )
    schedule = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, steps // 20, steps)
    optimizer = optax.adamw(schedule, weight_decay=_WEIGHT_DECAY)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(changes: _Changes, state: Any, output: Array, *batch: Array) -> tuple[Any, ...]:
        def loss(changes: _Changes) -> Array:
            return _loss(changes.heads(scales, output), *batch)

        value, gradient = jax.value_and_grad(loss)(changes)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes its step count with floats.
            updates, state = optimizer.update(gradient, state, changes)
        return optax.apply_updates(changes, updates), state, value

    shapes = (heads, layers, width, width), (heads, layers, width), (heads, width, width)
    changes = _Changes(*(jnp.zeros(shape, jnp.float32) for shape in shapes))
    state = optimizer.init(changes)
    order = np.concatenate([rng.permutation(count) for _ in range(epochs)])
    for rows in np.resize(order, (steps, _BATCH)):
        kept = rng.random((_BATCH, width), np.float32) >= _DROPOUT
        hidden = examples.hidden[rows] * kept / np.float32(1 - _DROPOUT)
        rivals = (
            np.r_[common, rng.choice(rare, sampled, replace=False)],
            np.log(stands_for, dtype="f4"),
        )
        changes, state, loss = update(
            changes, state, output, hidden, examples.labels[rows], *rivals
        )
        report(float(loss))
    return changes.heads(scales, output)


def measure(heads: MedusaHeads, examples: Examples) -> Float32[np.ndarray, "heads ranks"]:
    """How often each head's guess of each rank is right."""
    guess = jax.jit(lambda heads, hidden: head_top_k(heads(hidden), RANKS))
    count = len(examples.labels)
    padded = np.resize(examples.hidden, (-(-count // _BATCH), _BATCH, examples.hidden.shape[1]))
    guesses = np.concatenate([guess(heads, hidden) for hidden in padded])[:count]
    known = examples.labels[..., None] >= 0
    return (known & (guesses == examples.labels[..., None])).sum(0) / np.maximum(known.sum(0), 1)


def _loss(
    heads: MedusaHeads,
    hidden: Float32[Array, "batch width"],
    labels: Int32[Array, "batch heads"],
    rivals: Int32[Array, " rivals"],
    log_counts: Float32[Array, " rivals"],
) -> Float32[Array, ""]:
    """Cross-entropy, where each rival token stands for so many."""
    features, output = heads._features(hidden), heads.projection[...]
    right = jnp.einsum("bhi,bhi->bh", features, output[labels])
    wrong = jnp.einsum("bhi,vi->bhv", features, output[rivals]) + log_counts[None, None]
    wrong = jnp.where(labels[..., None] == rivals[None, None], jnp.finfo(jnp.float32).min, wrong)
    return (jnp.logaddexp(right, jax.nn.logsumexp(wrong, 2)) - right).mean(where=labels >= 0)
