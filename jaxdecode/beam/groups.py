"""Diverse beam search (Vijayakumar et al., 2016): groups that avoid each other's tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32


def in_turn(choose: Callable[..., Any], groups: int, per_beam: Any) -> Any:
    """Maps `choose(part, first, taken) -> (tokens, results)` over one request's groups.

    `part` is a group's share of `per_beam`, `first` is the index of its first beam, and `taken` has
    the tokens that the earlier groups chose, padded with -1. Each array leads with the beams.
    """
    if groups == 1:
        return choose(per_beam, jnp.int32(0), None)[1]
    parts = jax.tree.map(lambda x: x.reshape(groups, -1, *x.shape[1:]), per_beam)
    leaf = jax.tree.leaves(per_beam)[0]

    def one(taken: Int32[Array, " beams"], given: Any) -> tuple[Array, Any]:
        tokens, results = choose(*given, taken)
        return lax.dynamic_update_slice(taken, tokens, given[1:]), results

    firsts = jnp.arange(0, len(leaf), len(leaf) // groups, dtype=jnp.int32)
    results = lax.scan(one, jnp.full_like(leaf, -1, jnp.int32, len(leaf)), (parts, firsts))[1]
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), results)
