"""Taking the steps of any loop on the device."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxdecode.reductions import vary_like


def until_done(
    step: Callable[[Any], Any], state: Any, most_steps: Int32[Array, ""] | None = None
) -> Any:
    """Steps a state until every row is `done`, or until it has taken so many steps."""
    state = vary_like(state, state)
    if most_steps is None:
        return lax.while_loop(lambda state: ~state.done.all(), step, state)
    return lax.while_loop(
        lambda carry: (carry[0] < most_steps) & ~carry[1].done.all(),
        lambda carry: (carry[0] + 1, step(carry[1])),
        (jnp.int32(0), state),
    )[1]
