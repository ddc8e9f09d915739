"""Log-probabilities straight from hidden states and an output matrix.

The forward pass goes by chunks of tokens, since a filter needs a whole row. The backward pass goes
by blocks of the vocabulary, so that each block of the matrix's gradient is written once, and no
second copy of it is needed to add to.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, Int32

from jaxdecode._core.arguments import as_int32
from jaxdecode._core.mesh import placement, program
from jaxdecode._core.pytrees import pytree, replace
from jaxdecode.reductions import Edits, Implementation, vary_like
from jaxdecode.sampling.chunks import (
    FEWEST_CHUNKS,
    MOST_LOGITS,
    RowScores,
    Targets,
    score_in_chunks,
)
from jaxdecode.sampling.params import SamplingParams


@pytree
class LinearLogprobs:
    """How likely given tokens are. Both fields are 0 for token -1, and NaN on an invalid row.

    Attributes:
      value: the token's log-probability, as in `Logprobs`.
      entropy: that of the distribution which it was scored under, in nats.
    """

    value: Float32[Array, "*batch"]
    entropy: Float32[Array, "*batch"]


def linear_logprobs(
    hidden: Float[Array, "*batch width"],
    weight: Float[Array, "vocab width"],
    tokens: ArrayLike,
    params: SamplingParams | None = None,
    *,
    kept: ArrayLike | None = None,
    kept_bitmask: ArrayLike | None = None,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
) -> LinearLogprobs:
    """`logprobs` and `entropy` of `hidden @ weight.T`, without ever holding all those logits.

    It has reverse-mode gradients for `hidden`, `weight` and the temperature, which hold the kept
    set fixed. The logits are float32, whatever the dtype of the two.

    Args:
      hidden: the last hidden states.
      weight: the output matrix.
      tokens: one for each hidden state. Token -1 has no gradient, whatever its state holds.
      params: as in `score`, and so are the other arguments.

    Example:
      >>> scored = jd.linear_logprobs(jnp.zeros((2, 3)), jnp.ones((4, 3)), [1, -1])
      >>> print(jnp.exp(scored.value), jnp.exp(scored.entropy))
      [0.25 1.  ] [4. 1.]
    """
    for name, array in {"hidden": hidden, "weight": weight}.items():
        if getattr(array, "dtype", None) not in (jnp.float32, jnp.bfloat16, jnp.float16):
            found = getattr(array, "dtype", type(array).__name__)
            raise TypeError(f"{name} must be a float32, bfloat16 or float16 array, got {found}.")
    if weight.ndim != 2 or 0 in weight.shape or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"weight must be [vocab, width] and hidden [..., width], got {weight.shape} and "
            f"{hidden.shape}. Transpose a Flax kernel."
        )
    if (ids := as_int32("tokens", tokens)).shape != hidden.shape[:-1]:
        raise ValueError(f"tokens must have shape {hidden.shape[:-1]}, got {ids.shape}.")
    targets = Targets.of(ids, params, kept, kept_bitmask, vocab_size, implementation)
    return score_linear(hidden, weight, targets)


@program()
def score_linear(
    hidden: Float[Array, "*batch width"], weight: Float[Array, "vocab width"], targets: Targets
) -> LinearLogprobs:
    """`linear_logprobs`, on checked arguments."""
    given = hidden.reshape(-1, hidden.shape[-1]), weight, targets.flat()
    given = vary_like(given, given)
    # The blocks of the backward pass would cut across devices, and cannot express XTC's mixture.
    is_split = (on := placement()) and on.model(len(weight))
    is_plain = not is_split and targets.params.xtc_probability is None
    results = _with_blockwise_gradient(*given) if is_plain else _forward(*given)[:2]
    return LinearLogprobs(*(each.reshape(targets.tokens.shape) for each in results))


def _product(formula: str, a: Array, b: Array) -> Float32[Array, "..."]:
    """In full precision: left alone, a GPU multiplies float32 with 10-bit mantissas."""
    if a.dtype != b.dtype:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.einsum(
        formula, a, b, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32
    )


def _forward(hidden: Array, weight: Array, targets: Targets) -> RowScores:
    return score_in_chunks(lambda chunk: _product("rw,vw->rv", chunk, weight), hidden, targets)


@jax.custom_vjp
def _with_blockwise_gradient(hidden: Array, weight: Array, targets: Targets) -> tuple[Array, Array]:
    return _forward(hidden, weight, targets)[:2]


def _forward_and_residuals(hidden: Array, weight: Array, targets: Targets) -> Any:
    scores = _forward(hidden, weight, targets)
    return scores[:2], (hidden, weight, targets, scores)


def _backward(residuals: Any, cotangents: tuple[Array, Array]) -> tuple[Array, Array, Targets]:
    hidden, weight, targets, scores = residuals
    counts = (targets.tokens != -1) & jnp.isfinite(scores.best_logit) & ~jnp.isnan(scores.entropy)
    hidden = jnp.where(counts[:, None], hidden, 0)
    for_value = jnp.where(jnp.isfinite(scores.value), cotangents[0], 0)
    logit_gradient = functools.partial(_logit_gradient, targets, scores, for_value, cotangents[1])
    size = min(MOST_LOGITS // max(len(hidden), 1), len(weight) // FEWEST_CHUNKS)
    size = min(max(size // 128, 1) * 128, len(weight))

    def add_block(block: Int32[Array, ""], gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(block * size, len(weight) - size)
        ids = start + jnp.arange(size, dtype=jnp.int32)
        rows = lax.dynamic_slice_in_dim(weight, start, size)
        gradient = logit_gradient(_product("rw,vw->rv", hidden, rows), ids)
        gradient = jnp.where(counts[:, None], gradient, 0).astype(weight.dtype)
        for_rows = _product("rv,rw->vw", gradient, hidden).astype(weight.dtype)
        # The last block may overlap the one before. It writes those rows again, and adds nothing.
        is_new = (ids >= block * size) & (ids < (targets.vocab_size or len(weight)))
        for_hidden = _product("rv,vw->rw", gradient, jnp.where(is_new[:, None], rows, 0))
        return gradients[0] + for_hidden, lax.dynamic_update_slice_in_dim(
            gradients[1], for_rows, start, 0
        )

    zeros = jnp.zeros_like(hidden, jnp.float32), jnp.zeros_like(weight)
    blocks = jnp.int32(-(-len(weight) // size))
    for_hidden, for_weight = lax.fori_loop(jnp.int32(0), blocks, add_block, zeros)
    for_targets = jax.tree.map(lambda _: None, targets)
    if (temperature := targets.params.temperature) is not None:
        # Dividing the logits by the temperature is dividing the hidden states by it.
        slope = -(for_hidden * hidden.astype(jnp.float32)).sum(1)
        slope = jnp.where(temperature > 0, slope / temperature, 0)
        for_targets = replace(for_targets, params=replace(for_targets.params, temperature=slope))
    return for_hidden.astype(hidden.dtype), for_weight, for_targets


def _logit_gradient(
    targets: Targets,
    scores: RowScores,
    for_value: Float32[Array, " rows"],
    for_entropy: Float32[Array, " rows"],
    logits: Float32[Array, "rows block"],
    ids: Int32[Array, " block"],
) -> Float32[Array, "rows block"]:
    """For `z = logits / temperature`: `d value = onehot - p`, and `d entropy = -p (log p + H)`."""
    temperature, scale = targets.params.temperature, jnp.ones_like(logits[:, :1])
    if temperature is not None:  # A greedy row has no gradient.
        scale = jnp.where(temperature > 0, 1 / temperature, 0)[:, None]
    is_kept = ids[None] < (targets.vocab_size or 2**31 - 1)
    if scores.kept_bitmask is not None:
        # From the forward pass, since a logit that is computed again may round across a threshold.
        is_kept &= Edits.allows(
            jnp.take(scores.kept_bitmask, ids // 32, axis=1, mode="clip"), ids[None]
        )
    gaps = jnp.minimum(logits - scores.best_logit[:, None], 0)
    # Below the clip a probability is 0 anyway, and 0 * -inf is NaN.
    logprobs = jnp.maximum(gaps * scale + scores.best_logprob[:, None], -200)
    shared = for_value[:, None] + for_entropy[:, None] * (logprobs + scores.entropy[:, None])
    own = jnp.where(ids[None] == targets.tokens[:, None], for_value[:, None], 0)
    return jnp.where(is_kept, scale * (own - jnp.exp(logprobs) * shared), 0)


_with_blockwise_gradient.defvjp(_forward_and_residuals, _backward)
