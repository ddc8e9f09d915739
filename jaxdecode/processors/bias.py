"""Adding to the logits of chosen tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float32, Int32

from jaxdecode._core.arguments import as_float32, is_on_host, to_device
from jaxdecode._core.pytrees import checked_pytree
from jaxdecode.processors.history import History
from jaxdecode.processors.matching import as_sequences, completions
from jaxdecode.processors.settings import Logits, at_tokens


@checked_pytree
class LogitBias:
    """Adds a bias to tokens, or to the last token of a sequence once the rest has just come.

    Args:
      biases: `{token: bias}`, or a list with one such mapping for each request. A key may be a
        tuple of tokens. A bias of -inf bans its token.

    Example:
      >>> jd.process(jnp.zeros((1, 3)), [jd.LogitBias({0: -1.5, 2: 4.0})])
      Array([[-1.5,  0. ,  4. ]], dtype=float32)
    """

    sequences: Int32[Array, "#batch entries length"]
    values: Float32[Array, "#batch entries"]

    def __init__(self, biases: Mapping[Any, Any] | Sequence[Mapping[Any, Any]]) -> None:
        each = [biases] if isinstance(biases, Mapping) else biases
        if not isinstance(each, list | tuple) or not all(isinstance(one, Mapping) for one in each):
            raise TypeError(
                "biases must be a mapping {token: bias}, or a list with one per request."
            )
        keys = [[key if isinstance(key, tuple) else (key,) for key in one] for one in each]
        sequences = as_sequences("The keys of biases", keys)
        width = sequences.shape[1]
        rows: Any = [[*one.values(), *[0.0] * (width - len(one))] for one in each]
        if is_on_host(rows):
            as_float32("biases", np.where(np.equal(rows, -np.inf), 0, rows))
            rows = np.asarray(rows, np.float32)
        vars(self).update(sequences=sequences, values=as_float32("biases", to_device(rows)))

    def __call__(self, logits: Logits, history: History) -> Logits:
        """See `Processor`."""
        at = at_tokens(logits, completions(history, self.sequences), history)
        return at.add(self.values, mode="drop")
