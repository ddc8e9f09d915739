"""Using a GPU's own form of a function where the program is for a GPU, and XLA's anywhere else."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from jaxdecode.reductions import backends
from jaxdecode.reductions.sharding import vary_like

Result = TypeVar("Result")


def has_tensor_core_kernels() -> bool:
    """They multiply with `wgmma`, which GPUs after Hopper no longer have."""
    return backends.is_hopper() and backends.default_backend().name == "mosaic"


def is_on_one_device(array: jax.Array) -> bool:
    """On a mesh, the compiler would gather the operands of a call that it cannot look into."""
    mesh = jax.typeof(array).sharding.mesh
    return not set(mesh.axis_names) - set(mesh.manual_axes)


def in_one_launch(
    kernel: str,
    sizes: tuple[int, ...],
    on_gpu: Callable[..., Result],
    plain: Callable[..., Result],
    implementation: backends.Implementation | None,
    **operands: Any,
) -> Result:
    """A run of small operations, each of which would cost XLA a launch on a GPU.

    Where the reductions run on Mosaic, and the module `kernel` takes these `sizes`, the result is
    that of `on_gpu(module, **operands)`. Anywhere else it is that of its equal, `plain`.
    """
    if implementation != "mosaic" and (implementation or not has_tensor_core_kernels()):
        return plain(**operands)
    module = importlib.import_module(f"pallas_kernels.mosaic.{kernel}")
    if not module.fits(*sizes) or not all(map(is_on_one_device, jax.tree.leaves(operands))):
        return plain(**operands)
    results = jax.eval_shape(plain, **operands)  # This also checks the shapes of the operands.

    def fastest(operands: dict[str, Any]) -> Result:
        if importlib.import_module("pallas_kernels.mosaic").is_interpreted():
            return on_gpu(module, **operands)
        like = jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), results)
        return by_platform(functools.partial(on_gpu, module), plain, like, **operands)

    return differentiated_as(fastest, lambda operands: plain(**operands))(operands)


def by_platform(
    on_gpu: Callable[..., Result], plain: Callable[..., Result], like: Result, **operands: Any
) -> Result:
    """As `lax.platform_dependent`, but `jax.export` gets `plain`, since its programs run elsewhere.

    `like` has the types of the results.
    """
    leaves, tree = jax.tree.flatten((vary_like(like, operands), operands))
    # Traced here, since JAX must see cuDNN's call before lowering, to tell it the devices.
    traced = jax.make_jaxpr(_on_leaves(on_gpu, tree))(*leaves)
    results = _by_platform_p.bind(*leaves, tree=tree, on_gpu=traced, plain=plain)
    return jax.tree.unflatten(jax.tree.structure(like), results)


def differentiated_as(fast: Callable[[Any], Result], plain: Callable[[Any], Result]) -> Any:
    """`fast`, whose loops and kernels have no derivative, with that of its equal, `plain`."""
    function = jax.custom_jvp(lambda operands: fast(operands))
    function.defjvp(functools.partial(jax.jvp, plain))
    return function


def _on_leaves(route: Callable[..., Any], tree: Any) -> Callable[..., list[jax.Array]]:
    return lambda *leaves: jax.tree.leaves(route(**jax.tree.unflatten(tree, leaves)[1]))


def _lower(context: Any, *leaves: Any, tree: Any, on_gpu: Any, plain: Any) -> Any:
    module = context.module_context
    is_gpu = tuple(module.platforms) == ("cuda",) and not module.lowering_parameters.for_export
    route = jaxpr_as_fun(on_gpu) if is_gpu else _on_leaves(plain, tree)
    return mlir.lower_fun(route, multiple_results=True)(context, *leaves)


def _batched(leaves: Any, axes: Any, *, tree: Any, on_gpu: Any, plain: Any) -> Any:
    results = jax.vmap(_on_leaves(plain, tree), in_axes=tuple(axes))(*leaves)
    return results, [0] * len(results)


_by_platform_p = Primitive("jaxdecode_by_platform")
_by_platform_p.multiple_results = True
_by_platform_p.def_abstract_eval(lambda *types, on_gpu, **_: types[: len(on_gpu.out_avals)])
_by_platform_p.def_impl(lambda *leaves, tree, on_gpu, plain: _on_leaves(plain, tree)(*leaves))
batching.primitive_batchers[_by_platform_p] = _batched
mlir.register_lowering(_by_platform_p, _lower)
