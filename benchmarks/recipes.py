"""What JAX users write today, to time beside jaxdecode."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

Logits = Float[Array, "batch vocab"]
Tokens = Int[Array, " batch"]


def top_p_by_sorting(key: PRNGKeyArray, logits: Logits, top_p: Array) -> Tokens:
    """Sorts the row to find the threshold."""
    logits = logits.astype(jnp.float32)
    descending = -jnp.sort(-logits)
    floor = jnp.where(_in_nucleus(descending, top_p), descending, jnp.inf).min(1, keepdims=True)
    return jax.random.categorical(key, jnp.where(logits >= floor, logits, -jnp.inf))


def top_p_by_bisection(key: PRNGKeyArray, logits: Logits, top_p: Array) -> Tokens:
    """Finds the threshold's bits one by one, with a pass for each."""
    logits = logits.astype(jnp.float32)
    probs = jax.nn.softmax(logits)
    floor = jnp.zeros_like(probs[:, :1])
    for bit in reversed(range(30)):
        higher = (floor.view(jnp.int32) + 2**bit).view(jnp.float32)
        mass = probs.sum(1, where=probs >= higher, keepdims=True)
        floor = jnp.where(mass >= top_p, higher, floor)
    return jax.random.categorical(key, jnp.where(probs >= floor, logits, -jnp.inf))


def top_k(logits: Logits, k: int, **options: Any) -> tuple[Array, Array]:
    """`lax.top_k`. On a CPU, casting to float32 first makes it 40 times faster."""
    on_cpu = jax.default_backend() == "cpu"
    values, tokens = lax.top_k(logits.astype(jnp.float32) if on_cpu else logits, k, **options)
    return values.astype(jnp.float32), tokens


def top_k_then_top_p(
    key: PRNGKeyArray, logits: Logits, k: int, top_p: Array, **options: Any
) -> Tokens:
    """Takes the nucleus of what `lax.top_k` returns."""
    values, tokens = top_k(logits, k, **options)
    place = jax.random.categorical(key, jnp.where(_in_nucleus(values, top_p), values, -jnp.inf))
    return tokens[jnp.arange(len(tokens)), place]


def beam_candidates(logits: Logits, beams: int, **options: Any) -> tuple[Array, Array]:
    """The selection in a beam step, with none of its bookkeeping."""
    logprobs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return top_k(logprobs.reshape(len(logits) // beams, -1), 2 * beams, **options)


def _in_nucleus(descending: Logits, top_p: Array) -> Array:
    probs = jax.nn.softmax(descending)
    return probs.cumsum(1) - probs < top_p
