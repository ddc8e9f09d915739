"""Times the products of an 8B model's layers on a GPU: `python -m benchmarks narrow_products`."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks import report
from benchmarks.timing import best
from jaxdecode.models.architectures import products
from jaxdecode.models.narrow import Narrow, Scheme, quantized

# Two layers, which are too large for the GPU's cache, are run 16 times.
_SHAPES, _TURNS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)] * 2, 16
_SCHEMES: list[Scheme] = ["int4", "int8", "fp8"]
_TOKENS = 1, 16, 64


def _in_xla(x: jax.Array, weight: Narrow) -> jax.Array:
    return lax.optimization_barrier(products._in_xla(x, weight))  # Or XLA would skip unused rows.


@functools.partial(jax.jit, static_argnums=0)
def _layers(product: Callable[..., jax.Array], weights: list[Narrow], x: jax.Array) -> jax.Array:
    def turn(_: Any, x: jax.Array) -> jax.Array:
        for weight, following in zip(weights, weights[1:] + weights[:1], strict=True):
            x = jnp.tanh(product(x, weight))[:, : following.shape[1]]
        return x

    return lax.fori_loop(0, _TURNS, turn, x)


def run(options: argparse.Namespace) -> None:
    """Each product waits for the last, as in a model."""
    rows, key = [], jax.random.key(0)
    for scheme, tokens in itertools.product(_SCHEMES, _TOKENS):
        weights = [quantized(jax.random.normal(key, x) * x[1] ** -0.5, scheme) for x in _SHAPES]
        x = jax.random.normal(key, (tokens, _SHAPES[0][1]), jnp.bfloat16)
        runs = (functools.partial(_layers, each, weights, x) for each in (products.linear, _in_xla))
        rows.append([scheme, str(tokens), *(f"{best(each, 8) * 1e6:,.0f}" for each in runs)])
    header = ["Weights", "Tokens", "The kernel", "XLA"]
    print(report.table(f"Microseconds. {report.hardware()}.", header, rows))
