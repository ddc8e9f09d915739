"""The wall time of one call inside a jitted loop, where each call waits for the last."""

import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, UInt32

from benchmarks.operations import Operation

COPIES = 4
# 15 runs in all. Sweeps of the whole table keep a busy moment from falling on one call alone.
SWEEPS, _RUNS = 3, 5


def compile_timer(operation: Operation, example: Array) -> Callable[[list[Array]], float]:
    """A function from `COPIES` batches of logits like `example` to microseconds per call."""
    turns = 1 if jax.default_backend() == "cpu" else 50

    def loop(inputs: list[Any], params: Any) -> UInt32[Array, " 2"]:
        def turn(_: int, words: UInt32[Array, " 2"]) -> UInt32[Array, " 2"]:
            for one in inputs:
                # The barriers keep XLA from hoisting work, or computing only part of a result.
                one, traced, words = lax.optimization_barrier((one, params, words))
                result = operation.call(jax.random.wrap_key_data(words), one, traced)
                # XLA drops an array that is not used at all, even from a barrier.
                for leaf in jax.tree.leaves(lax.optimization_barrier(result)):
                    words += leaf.ravel()[0].astype(jnp.uint32) + 1
            return words

        return lax.fori_loop(0, turns, turn, jnp.arange(2, dtype=jnp.uint32))

    prepare = jax.jit(operation.prepare).lower(example).compile()
    compiled = jax.jit(loop).lower([prepare.out_info] * COPIES, operation.params).compile()

    def microseconds(batches: list[Array]) -> float:
        inputs = jax.block_until_ready([prepare(batch) for batch in batches])
        runs = timeit.repeat(
            lambda: compiled(inputs, operation.params).block_until_ready(), number=1, repeat=_RUNS
        )
        return min(runs) / (turns * COPIES) * 1e6

    return microseconds
