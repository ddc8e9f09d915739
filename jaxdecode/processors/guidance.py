"""Classifier-free guidance (Sanchez et al., 2023)."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from jaxdecode._core.arguments import as_float32, check_scores
from jaxdecode._core.pytrees import checked_pytree
from jaxdecode._core.stopping import as_ids
from jaxdecode.processors.matching import pad_lists
from jaxdecode.processors.settings import per_request
from jaxdecode.reductions import Columns


@checked_pytree
class Guidance:
    """Steers away from what the model would say after another prompt.

    With log-probabilities `p` after the prompt and `n` after the negative prompt, the logits become
    `n + scale * (p - n)`. A loop runs the model on both, so it takes twice as long. A token that
    either rules out stays out.

    Attributes:
      scale: shared or per request. Off at 1.
      negative_prompts: for a loop: one list of tokens, or one for each request. By default, and
        where one is empty, it is the prompt's last token alone.
      negative_logits: for a step: the logits after the negative prompt, shaped like the others.
    """

    scale: Float32[Array, " #batch"]
    negative_prompts: Int32[Array, "#batch length"]
    negative_logits: Float[Array, "*batch vocab"] | None

    def __init__(
        self,
        scale: Any,
        *,
        negative_prompts: Any = None,
        negative_logits: Float[Array, "*batch vocab"] | None = None,
    ) -> None:
        if negative_logits is not None:
            check_scores("negative_logits", negative_logits, None)
        vars(self).update(
            scale=per_request("scale", as_float32("scale", scale)),
            negative_prompts=as_ids(
                "negative_prompts", pad_lists("negative_prompts", negative_prompts, -1)
            ),
            negative_logits=negative_logits,
        )


def guide(
    logits: Float32[Array, "*batch width"],
    negative: Float32[Array, "*batch width"],
    scale: Float32[Array, " #batch"],
    columns: Columns,
) -> Float32[Array, "*batch width"]:
    """The guided logits."""

    def log_softmax(scores: Array) -> Array:
        scores = jnp.where(columns.tokens(scores.shape) < columns.vocab, scores, -jnp.inf)
        gaps = scores - columns.largest(scores.max(-1, keepdims=True))
        return gaps - jnp.log(columns.sum(jnp.exp(gaps)))

    p, n, scale = (
        log_softmax(logits),
        log_softmax(negative),
        scale.reshape(-1, *[1] * (logits.ndim - 1)),
    )
    guided = jnp.where((p == -jnp.inf) | (n == -jnp.inf), -jnp.inf, n + scale * (p - n))
    return jnp.where(scale == 1, p, guided)
