"""The wall time of one call inside a jitted loop, where each call waits for the last."""

import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, UInt32

COPIES = 4
# 15 runs in all. Sweeps of the whole table keep a busy moment from falling on one call alone.
SWEEPS, RUNS = 3, 5


class Timer(NamedTuple):
    """A compiled loop, the seconds from tracing it to its first result, and its temporary bytes."""

    loop: Any
    calls: int
    compile_seconds: float
    scratch: int

    @classmethod
    def of(cls, call: Callable[..., Any], inputs: list[Any], params: Any) -> "Timer":
        """For `call(key, input, params)` on each of `inputs` in turn."""
        turns = 1 if jax.default_backend() == "cpu" else 50

        def loop(inputs: list[Any], params: Any) -> UInt32[Array, " 2"]:
            def turn(_: int, words: UInt32[Array, " 2"]) -> UInt32[Array, " 2"]:
                for one in inputs:
                    # The barriers keep XLA from hoisting work, or computing only part of a result.
                    one, traced, words = lax.optimization_barrier((one, params, words))
                    result = call(jax.random.wrap_key_data(words), one, traced)
                    # XLA drops an array that is not used at all, even from a barrier.
                    for leaf in jax.tree.leaves(lax.optimization_barrier(result)):
                        words += leaf.ravel()[0].astype(jnp.uint32) + 1
                return words

            return lax.fori_loop(0, turns, turn, jnp.arange(2, dtype=jnp.uint32))

        started = time.perf_counter()
        compiled: Any = jax.jit(loop).lower(inputs, params).compile()
        compiled(inputs, params).block_until_ready()
        seconds = time.perf_counter() - started
        return cls(
            compiled, turns * len(inputs), seconds, compiled.memory_analysis().temp_size_in_bytes
        )

    def microseconds(self, inputs: list[Any], params: Any) -> float:
        """The best of a few runs."""
        runs = timeit.repeat(
            lambda: self.loop(inputs, params).block_until_ready(), number=1, repeat=RUNS
        )
        return min(runs) / self.calls * 1e6
