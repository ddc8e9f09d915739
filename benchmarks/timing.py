"""The one clock of the benchmarks."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, UInt32

COPIES = 4
# 15 runs in all. Sweeps of the whole table keep a busy moment from falling on one call alone.
SWEEPS, RUNS = 3, 5


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """A call's result, and the wall time until all of it is ready."""
    started = time.perf_counter()
    return jax.block_until_ready(call(*arguments)), time.perf_counter() - started


def best(call: Callable[[], Any], repeat: int = RUNS) -> float:
    """The seconds of the quickest of a few calls."""
    return min(timed(call)[1] for _ in range(repeat))


class Timer(NamedTuple):
    """A step in a jitted loop, where each call waits for the last.

    Attributes:
      compile_seconds: from tracing the loop to its first result.
      scratch: its temporary bytes.
    """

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

        compiled, compiling = timed(lambda: jax.jit(loop).lower(inputs, params).compile())
        seconds = compiling + timed(compiled, inputs, params)[1]
        scratch = compiled.memory_analysis().temp_size_in_bytes
        return cls(compiled, turns * len(inputs), seconds, scratch)

    def microseconds(self, inputs: list[Any], params: Any) -> float:
        """The best of a few runs."""
        return best(lambda: self.loop(inputs, params)) / self.calls * 1e6
