"""The distribution that a draw comes from. Gradients hold the kept set fixed."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from jaxdecode._core.sharding import over_devices
from jaxdecode.reductions import AxisName, Implementation, Rows
from jaxdecode.sampling.batch import VocabOptions, flatten
from jaxdecode.sampling.filtered import Filtered
from jaxdecode.sampling.params import SamplingParams


@over_devices("logits", "vocab_size", "implementation", wide_result=True)
def softmax(
    logits: Float[Array, "*batch vocab"],
    params: SamplingParams | None = None,
    *,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Float32[Array, "*batch vocab"]:
    """The probabilities that `sample` draws with. Padding has 0, and an invalid row is NaN.

    Example:
      >>> jd.softmax(jnp.array([1.0, 1.0, 0.0]), jd.SamplingParams(top_k=2))
      Array([0.5, 0.5, 0. ], dtype=float32)
    """
    batch, _ = flatten(logits, params, VocabOptions(vocab_size, implementation, axis_name))
    return _probabilities(batch, implementation).reshape(logits.shape)


@over_devices("probs", "vocab_size", "implementation", wide_result=True)
def renormalize(
    probs: Float[Array, "*batch vocab"],
    params: SamplingParams | None,
    *,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Float32[Array, "*batch vocab"]:
    """The probabilities that `sample_from_probs` draws with.

    Example:
      >>> jd.renormalize(jnp.array([0.4, 0.4, 0.2]), jd.SamplingParams(min_p=0.6))
      Array([0.5, 0.5, 0. ], dtype=float32)
    """
    batch, _ = flatten(
        probs, params, VocabOptions(vocab_size, implementation, axis_name), from_probs=True
    )
    return _probabilities(batch, implementation).reshape(probs.shape)


@over_devices("logits", "vocab_size", "implementation", wide_result=True)
def filter_logits(
    logits: Float[Array, "*batch vocab"],
    params: SamplingParams | None,
    *,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Float[Array, "*batch vocab"]:
    """Sets dropped tokens to -inf. Kept ones keep their value and dtype, whatever the temperature.

    An invalid row keeps no token. Its NaNs stay where they were.

    Example:
      >>> jd.filter_logits(jnp.array([3.0, 1.0, 2.0]), jd.SamplingParams(top_k=2))
      Array([  3., -inf,   2.], dtype=float32)
    """
    batch, _ = flatten(logits, params, VocabOptions(vocab_size, implementation, axis_name))
    filtered = Filtered.of(batch, implementation)
    flat = logits.reshape(batch.scores.shape)
    is_nan = jnp.isnan(flat) & (filtered.tokens < batch.vocab)
    kept = filtered.keeps(batch.scores, filtered.tokens)
    return jnp.where(kept | is_nan, flat, -jnp.inf).reshape(logits.shape)


@over_devices("logits", "vocab_size", "implementation")
def entropy(
    logits: Float[Array, "*batch vocab"],
    params: SamplingParams | None = None,
    *,
    vocab_size: int | None = None,
    implementation: Implementation | None = None,
    axis_name: AxisName = None,
) -> Float32[Array, "*batch"]:
    """`-sum(p * log(p))` in nats, for `p = softmax(logits, params)`. NaN for an invalid row.

    Example:
      >>> print(jd.entropy(jnp.zeros(4)) / jnp.log(2))
      2.0
    """
    batch, shape = flatten(logits, params, VocabOptions(vocab_size, implementation, axis_name))
    return Filtered.of(batch, implementation).entropy().reshape(shape)


def _probabilities(
    batch: Rows, implementation: Implementation | None
) -> Float32[Array, "rows width"]:
    filtered = Filtered.of(batch, implementation)
    return filtered.or_nan(filtered.weights() * (1 / filtered.mass()))
