"""What each operation reads, made from bfloat16 logits outside the timing."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import jaxdecode as jd

BEAMS, DRAFTS, NODES, HEADS = 4, 4, 64, 4
Rows = Float[Array, "batch vocab"]


def wide(logits: Rows) -> Rows:
    """In float32."""
    return logits.astype(jnp.float32)


def probs(logits: Rows) -> Rows:
    """Their softmax."""
    return jax.nn.softmax(wide(logits))


def beams(logits: Rows) -> tuple[jd.BeamState, Float[Array, "batch beams vocab"]]:
    """A search of 128 steps that is under way, so that every beam is live."""
    logits = logits.reshape(-1, BEAMS, logits.shape[-1])
    return jd.beam_step(jd.beam_init(len(logits), BEAMS, 128), logits[:, ::-1])[0], logits


def chains(logits: Rows) -> tuple[Array, Array, Array]:
    """A request for each row: drafts, their logits, which are the target's with noise, and its."""
    keys = jax.random.split(jax.random.key(0))
    target = jnp.stack([jnp.roll(logits, shift, 0) for shift in range(DRAFTS + 1)], 1)
    draft = target[:, :-1] + 0.7 * jax.random.normal(keys[0], target[:, :-1].shape, logits.dtype)
    return jax.random.categorical(keys[1], wide(draft)), draft, target


def limited(logits: Rows) -> tuple[Rows, jd.History, Array]:
    """1,024 tokens of history, half of them output, and a bitmask that allows half of the ids."""
    (batch, vocab), rng = logits.shape, np.random.default_rng(0)
    prompts, output = jnp.split(
        jnp.asarray(rng.zipf(1.2, (batch, 1024)) % vocab, jnp.int32), 2, axis=1
    )
    prompts, output = jax.lax.optimization_barrier((prompts, output))  # Too large to fold.
    history = jd.history_init(prompts, 1024, vocab_size=vocab).append(output)
    return (
        logits,
        history,
        jnp.asarray(rng.integers(-(2**31), 2**31, (batch, vocab // 32), np.int32)),
    )


def medusa_tree() -> jd.Tree:
    """A tree of the usual shape."""
    accuracies = np.outer(0.6 * 0.7 ** np.arange(HEADS), np.arange(1, 11) ** -1.5)
    return jd.Tree.from_accuracies(accuracies, NODES)


def trees(logits: Rows) -> tuple[Array, Array, Array]:
    """A request for each row: drafts, the logits after each node, and the heads' logits."""
    rows = (np.arange(len(logits))[:, None] + np.arange(NODES + HEADS)) % len(logits)
    target, heads = jnp.split(logits[rows], [NODES], axis=1)
    return target.argmax(2)[:, medusa_tree().parents], target, heads


def flat(logits: Rows) -> Rows:
    """Standard normal rows, whose 0.9 nucleus is most of the vocabulary."""
    return jax.random.normal(jax.random.key(0), logits.shape).astype(logits.dtype)


def tied(logits: Rows) -> Rows:
    """Rounded to even numbers, so that hundreds of tokens tie at a threshold."""
    return 2 * jnp.round(logits / 2)


def of_width(vocab: int) -> Callable[[Rows], Rows]:
    """Cuts rows short, or repeats their second half, which is all tail."""

    def resize(logits: Rows) -> Rows:
        return jnp.concatenate([logits, *[logits[:, logits.shape[1] // 2 :]] * 2], 1)[:, :vocab]

    return resize
