"""Following parents back to whole sequences."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int32

from jaxdecode._core.arguments import as_int32, jitted
from jaxdecode._core.stopping import as_eos, eos_per_request, is_past_eos
from jaxdecode.reductions import vary_like


def gather_tree(
    tokens: ArrayLike, parents: ArrayLike, *, eos: Any = None
) -> Int32[Array, "batch beams steps"]:
    """The full sequence of each of the last step's beams.

    Args:
      tokens: `[batch, beams, steps]`: each step's `info.tokens`, stacked on the last axis.
      parents: the same of `info.parents`. One that is out of range cuts off what came before.
      eos: tokens after a sequence's first EOS become -1.

    Example:
      >>> jd.gather_tree([[[1, 3], [2, 4]]], [[[0, 1], [0, 1]]])
      Array([[[2, 3],
              [2, 4]]], dtype=int32)
    """
    tokens, parents = as_int32("tokens", tokens), as_int32("parents", parents)
    if tokens.ndim != 3 or parents.shape != tokens.shape:
        raise ValueError(
            "tokens and parents must both have shape [batch, beams, steps], "
            f"got {tokens.shape} and {parents.shape}."
        )
    return _gather_tree(tokens, parents, as_eos(eos))


@jitted()
def _gather_tree(
    tokens: Int32[Array, "batch beams steps"],
    parents: Int32[Array, "batch beams steps"],
    eos: Int32[Array, "#batch ids"],
) -> Int32[Array, "batch beams steps"]:
    _, beams, steps = tokens.shape

    def gather(tokens: Int32[Array, "beams steps"], parents: Int32[Array, "beams steps"]) -> Array:
        path = ancestors(parents.T, jnp.arange(beams, dtype=jnp.int32), jnp.full(beams, steps - 1))
        return follow(tokens.T, path, -1)

    sequences = jax.vmap(gather)(tokens, parents)
    return jnp.where(is_past_eos(sequences, eos_per_request(eos, len(tokens))), -1, sequences)


def ancestors(
    parents: Int32[Array, "steps beams"], beam: Int32[Array, " paths"], step: Int32[Array, " paths"]
) -> Int32[Array, "steps paths"]:
    """The beam index of each path at every step, back from `beam` at `step`, and -1 after that."""

    def step_back(here: Int32[Array, " paths"], now: tuple[Array, Array]) -> tuple[Array, Array]:
        time, parents_now = now
        here = jnp.where(time == step, beam, here)
        return _look_up(parents_now, here, -1), here

    start = vary_like(jnp.full_like(beam, -1), (parents, beam, step))
    times = jnp.arange(len(parents), dtype=jnp.int32)
    return lax.scan(step_back, start, (times, parents), reverse=True)[1]


def follow(history: Array, path: Int32[Array, "steps paths"], fill: int) -> Array:
    """`history[steps, beams]` along each path, as `[paths, steps]`."""
    return jax.vmap(lambda row, here: _look_up(row, here, fill), out_axes=1)(history, path)


def _look_up(values: Array, index: Int32[Array, " paths"], fill: int) -> Array:
    return values.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
