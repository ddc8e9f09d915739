"""From a caller's arrays to the flat batch that the reductions take."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_leading
from jaxdecode._core.keys import as_keys, fold_places, places_under
from jaxdecode.reductions import AxisName, Columns, Edits, Implementation, Keys, Rows
from jaxdecode.sampling import extra_filters
from jaxdecode.sampling.params import BASIC, SamplingParams, params_or_default


class VocabOptions(NamedTuple):
    """The static options of every call that reads a vocabulary."""

    vocab_size: int | None
    implementation: Implementation | None
    axis_name: AxisName

    def columns(self, scores: Float[Array, "*batch width"], name: str = "logits") -> Columns:
        """Checks logits or probabilities, and says which tokens they hold."""
        return Columns.of(name, scores, self.vocab_size, self.axis_name)


def flatten(
    scores: Float[Array, "*batch width"],
    params: SamplingParams | None,
    vocab_options: VocabOptions,
    *,
    from_probs: bool = False,
    rows: Int32[Array, "..."] | None = None,
) -> tuple[Rows, tuple[int, ...]]:
    """Checks the arguments. Returns the flat batch, and the shape of a result with one per row."""
    batch, shape = flatten_to_draw(
        scores, params, vocab_options, from_probs=from_probs, rows=rows, edits=None
    )
    return batch.edited(), shape


def flatten_to_draw(
    scores: Float[Array, "*batch width"],
    params: SamplingParams | None,
    vocab_options: VocabOptions,
    *,
    from_probs: bool,
    rows: Int32[Array, "..."] | None,
    edits: Edits | None,
) -> tuple[Rows, tuple[int, ...]]:
    """As `flatten`, but the batch may have edits left to make, which only a draw takes."""
    columns = vocab_options.columns(scores, "probs" if from_probs else "logits")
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
    for name, value in vars(params).items():
        if name != "joint" and value is not None:
            check_leading(name, jnp.shape(value), shape)
            settings[name] = jnp.ravel(value).astype(jnp.int32 if name == "top_k" else jnp.float32)
    flat, extra = scores.reshape(-1, columns.width), sorted(settings.keys() - BASIC.keys())
    if edits is not None and rows is not None:
        flat, edits = edits.apply(flat, columns), None
    batch = Rows(
        scores=flat,
        source=source,
        settings={name: settings[name] for name in BASIC if name in settings},
        count=math.prod(shape),
        vocab=columns.vocab,
        joint=params.joint,
        from_probs=from_probs,
        axis_name=vocab_options.axis_name,
        edits=edits,
    )
    if extra and batch.count:
        batch = extra_filters.apply(
            batch, {name: settings[name] for name in extra}, vocab_options.implementation
        )
    return batch, shape


def key_per_row(key: PRNGKeyArray, *shape: int) -> PRNGKeyArray:
    """Checks a key, or keys, and gives each row its own, as the reductions do."""
    keys = as_keys(key, shape)
    places = places_under(keys, shape)
    return keys if places is None else fold_places(keys, places)


def flatten_keys(key: PRNGKeyArray, shape: tuple[int, ...]) -> Keys:
    """Checks the keys of a batch of this shape, and takes out their data."""
    keys = as_keys(key, shape)
    words = jax.random.key_data(keys.ravel())
    if words.shape[1:] != (2,):  # Another generator, such as RBG, seeds ours.
        seeds = jax.random.clone(keys.ravel())  # No call uses up its key.
        words = jax.lax.map(lambda key: jax.random.bits(key, (2,), jnp.uint32), seeds)
    return Keys(words, shared=keys.shape != shape)
