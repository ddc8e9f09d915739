"""Rows and settings that lead down every route."""

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxdecode as jd

DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]


def _peaked(rng, vocab):
    row = rng.normal(0, 2, vocab)
    head = rng.integers(vocab, size=40)
    row[head] = 14 - 1.5 * np.log1p(np.arange(40)) + rng.normal(0, 0.3, 40)
    return row


def _masked(rng, vocab):
    row = np.full(vocab, -np.inf)
    row[rng.integers(vocab, size=7)] = rng.normal(0, 2, 7)
    return row


def _infinite(rng, vocab):
    row = rng.normal(0, 2, vocab)
    row[rng.integers(vocab, size=3)] = np.inf
    return row


KINDS = {
    "peaked": _peaked,
    "wide": lambda rng, vocab: rng.normal(0, 1, vocab),
    "far": lambda rng, vocab: rng.normal(-100, 5, vocab),
    "spread": lambda rng, vocab: rng.normal(0, 3000, vocab),
    "flat": lambda rng, vocab: np.zeros(vocab),
    "zeros": lambda rng, vocab: rng.choice([-0.0, 0.0, -1.0], vocab),
    "tied": lambda rng, vocab: rng.normal(0, 1.5, vocab).round(),
    "sorted": lambda rng, vocab: -1.2 * np.log1p(np.arange(vocab)),
    "ascending": lambda rng, vocab: np.linspace(-8, 8, vocab),
    "masked": _masked,
    "infinite": _infinite,
}


def make(kinds, vocab, dtype=jnp.float32, seed=0):
    rng = np.random.default_rng(seed)
    return jnp.asarray(np.stack([KINDS[kind](rng, vocab) for kind in kinds]).astype(dtype))


def misleading(vocab, shifts):
    """Wide rows, shifted at just the tokens that a Mosaic kernel samples to guess a threshold."""
    is_sampled = np.arange(vocab) % 32 < 4
    shifted = np.where(is_sampled, np.array(shifts)[:, None], 0)
    return jnp.asarray((np.asarray(make(["wide"] * len(shifts), vocab)) + shifted).astype("f"))


CHOICES = {
    "temperature": [1.0, 0.7, 2.0, 0.05, 1e-8, 0.0, 50.0],
    "top_k": [0, 50, 2, 0, 1, 7, 64, 200, 1000, 5000, -1],
    "top_p": [0.9, 1.0, 0.5, 0.01, 0.999, 0.0],
    "min_p": [0.0, 0.05, 0.0, 1e-4, 0.5, 1.0],
}
SETTINGS = st.fixed_dictionaries(
    {name: st.sampled_from(values) for name, values in CHOICES.items()}
    | {
        "top_p": st.sampled_from(CHOICES["top_p"])
        | st.floats(0, 1, width=32, allow_subnormal=False)
    }
)


def random_settings(count, seed=0, names=tuple(CHOICES)):
    rng = np.random.default_rng(seed)
    return [{name: rng.choice(CHOICES[name]).item() for name in names} for _ in range(count)]


def stack(settings, joint=False):
    """One `SamplingParams` from a dictionary per row."""
    return jd.SamplingParams(**{n: [row[n] for row in settings] for n in settings[0]}, joint=joint)
