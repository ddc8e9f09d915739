"""Running a model for a moment, to check what its traced program alone cannot show.

A trial runs at once, even while a caller's `jit` is tracing. It uses random weights, since the real
ones may be tracers, or may start at zero and so hide a layer.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.mesh import mesh_of
from jaxdecode.contract.tracing import equations

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

_MOST_REMEMBERED = 64
_IDS = 32  # A model's logits may be wider than its embedding, so trials keep to the first tokens.


def once_per_shapes(function: Function) -> Function:
    """Remembers a result by the structure and the types of its arguments, as `jit` does."""
    results: dict[Any, Any] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        types = (jax.typeof(leaf) if hasattr(leaf, "shape") else leaf for leaf in leaves)
        key = structure, tuple(types), jax.sharding.get_abstract_mesh()
        if key not in results:
            if len(results) >= _MOST_REMEMBERED:
                del results[next(iter(results))]
            results[key] = function(*arguments)
        return results[key]

    return cast(Function, call)


def outside_jit(function: Callable[[], Result], mesh: AbstractMesh | None) -> Result:
    """Calls a function in a thread, which no `jit` is tracing, with every mesh axis automatic."""

    def call() -> Result:
        with contextlib.ExitStack() as settings:
            if mesh is not None:
                devices = np.reshape(jax.devices()[: mesh.size], mesh.axis_sizes)  # type: ignore[arg-type]
                automatic = (AxisType.Auto,) * devices.ndim
                settings.enter_context(jax.set_mesh(Mesh(devices, mesh.axis_names, automatic)))
            # The caller's own contexts do not reach this thread, so it takes the most lenient.
            settings.enter_context(jax.numpy_dtype_promotion("standard"))
            settings.enter_context(jax.numpy_rank_promotion("allow"))
            settings.enter_context(jax.transfer_guard("allow"))
            settings.enter_context(jax.debug_key_reuse(False))
            settings.enter_context(jax.default_matmul_precision("highest"))
            return function()

    with ThreadPoolExecutor(1) as worker:
        return worker.submit(call).result()


def agree_in_trial(trial: Callable[[Any], tuple[Array, Array]], arrays: Any) -> bool:
    """Whether a trial's two sets of logits agree, given random arrays in the place of these."""

    def run() -> bool:
        closed = jax.make_jaxpr(lambda: trial(_random_like(arrays)))()
        # The model may close over weights too. Its other constants, such as masks, must stay.
        kept = [None if _may_hide_a_layer(each) else each for each in closed.consts]

        def agree(kept: list[Any]) -> Bool[Array, ""]:
            pairs = zip(kept, _random_like(list(closed.consts)), strict=True)
            constants = [drawn if real is None else real for real, drawn in pairs]
            found, expected = jax.core.eval_jaxpr(closed.jaxpr, constants)
            return are_close(found, expected, closed.jaxpr)

        return bool(jax.jit(agree)(kept))

    return outside_jit(run, mesh_of(arrays))


def are_close(
    found: Float[Array, "... vocab"], expected: Float[Array, "... vocab"], jaxpr: Any
) -> Bool[Array, ""]:
    """Whether two sets of logits differ by no more than the rounding of the program behind them."""
    is_same = (found == expected) | (jnp.isnan(found) & jnp.isnan(expected))
    found, expected = (
        jnp.where(is_same & ~jnp.isfinite(x), 0, x).astype(jnp.float32) for x in (found, expected)
    )
    errors = jnp.sqrt(jnp.square(found - expected).mean(-1))
    return (
        errors <= tolerance(jaxpr) * (expected.std(-1) + 1e-3 * jnp.abs(expected).max(-1))
    ).all()


def tolerance(jaxpr: Any) -> float:
    """How far rounding may move a program's logits, as a share of their standard deviation."""
    results = (var.aval for eqn in equations(jaxpr) for var in eqn.outvars)
    floats = (each for each in results if hasattr(each, "dtype") and _is_float(each))
    return 0.1 if any(each.dtype.itemsize < 4 for each in floats) else 1e-3


def random_tokens(vocab: int, *shape: int) -> Int32[Array, "..."]:
    """Seeded tokens. Token 0 is left out where there are others, since it often means padding."""
    drawn = np.random.default_rng(0).integers(vocab > 2, min(vocab, _IDS), shape, np.int32)
    # A model may ask its tokens for their sharding. Zeros are on the mesh, as no constant is.
    return jnp.zeros(shape, jnp.int32) + drawn


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _may_hide_a_layer(constant: Any) -> bool:
    is_array = isinstance(constant, jax.Array)
    return isinstance(constant, jax.core.Tracer) or (
        is_array and _is_float(constant) and not constant.any()
    )


def _random_like(tree: Any) -> Any:
    """Weights under which every layer counts. They are made in the trial, one as it is needed."""
    leaves, structure = jax.tree.flatten(tree)

    def draw(number: int, leaf: Any) -> Any:
        if not hasattr(leaf, "shape"):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jnp.broadcast_to(jax.random.key(0, dtype=leaf.dtype), leaf.shape)
        # A multiplicative hash, which compiles far faster than a random generator for each weight.
        bits = jnp.arange(leaf.size, dtype=jnp.uint32).reshape(leaf.shape) + number * 7919
        for _ in range(2):
            bits *= np.uint32(0x9E3779B1)
            bits ^= bits >> 15
        uniform = (bits >> 8).astype(jnp.float32) / 2**24
        if not _is_float(leaf):
            return (uniform > 0.5).astype(leaf.dtype)
        if leaf.ndim < 2:  # A gain, a bias or a variance, which must be positive.
            return (0.5 + uniform).astype(leaf.dtype)
        fan_in = math.sqrt(leaf.size)  # No one axis is the input's in every library.
        return ((2 * uniform - 1) * math.sqrt(3 / fan_in)).astype(leaf.dtype)

    return jax.tree.unflatten(structure, [draw(*each) for each in enumerate(leaves)])
