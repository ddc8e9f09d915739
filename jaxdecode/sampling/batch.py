"""From a caller's arrays to the flat batch that the passes take."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdecode.arguments import as_keys, check_leading, check_scores
from jaxdecode.reductions import Keys, Rows
from jaxdecode.sampling.params import SamplingParams, params_or_default


def flatten(
    scores: Float[Array, "*batch width"],
    params: SamplingParams | None,
    vocab_size: int | None,
    *,
    from_probs: bool = False,
    rows: Int32[Array, "..."] | None = None,
) -> tuple[Rows, tuple[int, ...]]:
    """Checks the arguments. Returns the flat batch, and the shape of a result with one per row."""
    vocab = check_scores("probs" if from_probs else "logits", scores, vocab_size)
    params = params_or_default(params)
    shape, source = scores.shape[:-1], None
    if rows is not None:
        if not shape or not shape[0]:
            raise ValueError(f"rows needs scores with rows to name, got shape {scores.shape}.")
        inner = math.prod(shape[1:])
        first = rows.reshape(-1, 1)
        source = first * inner + jnp.arange(inner, dtype=jnp.int32)[None]
        if inner > 1:  # The product could wrap round into range.
            source = jnp.where((first >= 0) & (first < shape[0]), source, -1)
        shape, source = rows.shape + shape[1:], source.ravel()

    settings = {}
    for name in ("temperature", "top_k", "top_p", "min_p"):
        if (value := getattr(params, name)) is not None:
            check_leading(name, jnp.shape(value), shape)
            settings[name] = jnp.ravel(value).astype(jnp.int32 if name == "top_k" else jnp.float32)
    batch = Rows(
        scores=scores.reshape(-1, scores.shape[-1]),
        source=source,
        settings=settings,
        count=math.prod(shape),
        vocab=vocab,
        joint=params.joint,
        from_probs=from_probs,
    )
    return batch, shape


def key_per_row(key: PRNGKeyArray, batch: int) -> PRNGKeyArray:
    """Checks a key, or keys, and gives each row its own."""
    key = as_keys(key, (batch,))
    if key.ndim:
        return key
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(batch, dtype=jnp.int32))


def flatten_keys(key: PRNGKeyArray, shape: tuple[int, ...]) -> Keys:
    """Checks the keys of a batch of this shape, and takes out their data."""
    keys = as_keys(key, shape)
    words = jax.random.key_data(keys.ravel())
    if words.shape[1:] != (2,):  # Another generator, such as RBG, seeds ours.
        words = jax.lax.map(lambda key: jax.random.bits(key, (2,), jnp.uint32), keys.ravel())
    return Keys(words, shared=keys.shape != shape)
