"""Making repeats less likely."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from jaxdecode._core.arguments import as_float32, as_int32
from jaxdecode._core.pytrees import checked_pytree
from jaxdecode._core.stopping import as_ids
from jaxdecode.processors.history import History, count_tokens
from jaxdecode.processors.matching import pad_lists, repeat_lengths
from jaxdecode.processors.settings import Logits, at_tokens, or_invalid, per_request
from jaxdecode.reductions import Strengths

_LONGEST_REPEAT = 50


@checked_pytree
class Penalties:
    """Penalties on tokens that have come up. Each is shared, or has a value for each request.

    Attributes:
      repetition: divides a positive logit and multiplies a negative one, for tokens of the prompt
        or the output (Keskar et al., 2019). Above 0, and off at 1.
      presence: is then subtracted for tokens of the output.
      frequency: is also subtracted for each time that they are in the output.

    Example:
      >>> history = jd.history_init([[0]], 2).append([[1, 1]])
      >>> jd.process(jnp.ones((1, 3)), [jd.Penalties(repetition=2, frequency=0.5)], history)
      Array([[ 0.5, -0.5,  1. ]], dtype=float32)
    """

    repetition: Float32[Array, " #batch"]
    presence: Float32[Array, " #batch"]
    frequency: Float32[Array, " #batch"]

    def __init__(self, *, repetition: Any = 1.0, presence: Any = 0.0, frequency: Any = 0.0) -> None:
        vars(self).update(
            repetition=per_request("repetition", as_float32("repetition", repetition, 1e-30)),
            presence=per_request("presence", as_float32("presence", presence)),
            frequency=per_request("frequency", as_float32("frequency", frequency)),
        )

    def __call__(self, logits: Logits, history: History) -> Logits:
        """See `Processor`."""
        strengths = Strengths(
            repetition=self.repetition[:, None],
            presence=self.presence[:, None],
            frequency=self.frequency[:, None],
        )
        return strengths.apply(logits, count_tokens(history, logits.shape[1]))


@checked_pytree
class DRY:
    """Don't repeat yourself: penalises a token that would go on with a repeat of earlier text.

    If the last `n` tokens came before and a token followed them, its logit loses
    `multiplier * base ** (n - allowed_length)`, for its largest `n` up to 50.

    Attributes:
      multiplier: at least 0, and off at 0.
      base: at least 1.
      allowed_length: shorter repeats cost nothing. At least 1.
      breakers: ids that no repeat includes, such as that of a newline: a list, or one per request.

    Example:
      >>> history = jd.history_init([[0, 1, 2, 0, 1]], 0)
      >>> jd.process(jnp.zeros((1, 3)), [jd.DRY(0.5)], history)
      Array([[ 0. ,  0. , -0.5]], dtype=float32)
    """

    multiplier: Float32[Array, " #batch"]
    base: Float32[Array, " #batch"]
    allowed_length: Int32[Array, " #batch"]
    breakers: Int32[Array, "#batch ids"]

    def __init__(
        self, multiplier: Any, *, base: Any = 1.75, allowed_length: Any = 2, breakers: Any = ()
    ) -> None:
        vars(self).update(
            multiplier=per_request("multiplier", as_float32("multiplier", multiplier, 0)),
            base=per_request("base", as_float32("base", base, 1)),
            allowed_length=per_request(
                "allowed_length", as_int32("allowed_length", allowed_length, 1)
            ),
            breakers=as_ids("breakers", pad_lists("breakers", breakers, -1)),
        )

    def __call__(self, logits: Logits, history: History) -> Logits:
        """See `Processor`."""
        usable = (history.tokens[..., None] != self.breakers[:, None]).all(2)
        most = jnp.where(self.multiplier > 0, _LONGEST_REPEAT, 0).astype(jnp.int32)
        excess = repeat_lengths(history, most, usable) - self.allowed_length[:, None]
        costs = self.multiplier[:, None] * self.base[:, None] ** excess.astype(jnp.float32)
        tokens = jnp.where(usable & (excess >= 0), history.tokens, -1)
        old = at_tokens(logits, tokens, history).get(mode="clip")
        lowered = old - jnp.minimum(costs, np.finfo(np.float32).max / 4)
        is_valid = (self.multiplier >= 0) & (self.base >= 1) & (self.allowed_length >= 1)
        return or_invalid(at_tokens(logits, tokens, history).min(lowered, mode="drop"), is_valid)
