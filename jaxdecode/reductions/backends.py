"""The choice of back end."""

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NoReturn, TypeAlias, get_args

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxdecode.reductions import xla
from jaxdecode.reductions.sharding import vary_like

Implementation: TypeAlias = Literal["xla", "mosaic", "triton"]

_KERNELS_NEED_JAX = (0, 11, 2)


def run(name: str, implementation: Implementation | None, *operands: Any, **options: int) -> Any:
    """Runs the pass called `name` on the back end that is asked for, or else the fastest."""
    if implementation not in (None, *get_args(Implementation)):
        raise ValueError(
            f"implementation must be None, 'xla', 'mosaic' or 'triton', got {implementation!r}."
        )
    if implementation == "triton":
        raise ValueError(
            "implementation='triton' cannot run: this release has no Triton kernels. "
            "Pass None, which uses XLA on Ampere and Ada GPUs."
        )
    # The devices that share a row all reach the same result.
    split = operands[0].axis_name
    operands = vary_like(operands, operands, ignoring=split)

    def on(backend: ModuleType) -> Callable[[], Any]:
        return lambda: vary_like(getattr(backend, name)(*operands, **options), operands, split)

    if implementation == "xla" or (implementation is None and not _kernels_are_default()):
        return on(xla)()

    obstacle = (
        "the kernels need whole rows, and the vocabulary is sharded"
        if split
        else _kernel_obstacle()
    )
    if obstacle is None:
        mosaic = importlib.import_module("pallas_kernels.mosaic")
        obstacle = mosaic.size_obstacle(operands[0].vocab, options.get("k", 0))
    if obstacle is not None and implementation is None:
        return on(xla)()
    if obstacle is not None:
        raise ValueError(f"implementation='mosaic' cannot run: {obstacle}. Pass None or 'xla'.")
    if mosaic.is_interpreted():
        return on(mosaic)()
    # The platform being compiled for is known only at lowering.
    if implementation is None:
        return lax.platform_dependent(cuda=on(mosaic), default=on(xla))
    operands = jax.tree.map(_needs_cuda_p.bind, operands)
    return on(mosaic)()


def _gpu_generations() -> list[float]:
    """The compute capabilities of this process's NVIDIA GPUs."""
    devices = [device for device in jax.local_devices() if device.platform == "gpu"]
    cuda = [device for device in devices if "cuda" in device.client.platform_version.lower()]
    return [float(device.compute_capability) for device in cuda]


def _kernel_obstacle() -> str | None:
    """Why the Mosaic kernels cannot be built in this process, if they cannot."""
    if (oldest := min(_gpu_generations(), default=9.0)) < 9:
        return f"the kernels need a Hopper GPU or later, and this one has capability {oldest}"
    if jax.__version_info__ < _KERNELS_NEED_JAX:
        return f"the kernels need JAX 0.11.2 or later (Python 3.12), and this is {jax.__version__}"
    return None


@functools.cache
def _kernels_are_default() -> bool:
    if min(_gpu_generations(), default=0.0) < 9:
        return False
    if obstacle := _kernel_obstacle():
        warnings.warn(f"jaxdecode is using its slower XLA back end: {obstacle}.", stacklevel=2)
    return obstacle is None


def _raise_needs_cuda(context: mlir.LoweringRuleContext, *_: Any) -> NoReturn:
    platforms = ", ".join(context.platforms or context.module_context.platforms)
    raise ValueError(
        "implementation='mosaic' cannot run: the kernels need a Hopper GPU or later, and this "
        f"call is being compiled for {platforms}. Pass None or 'xla'."
    )


# The identity, which lowers for CUDA alone.
_needs_cuda_p = Primitive("jaxdecode_needs_cuda")
_needs_cuda_p.def_abstract_eval(lambda operand: operand)
_needs_cuda_p.def_impl(jax.jit(_needs_cuda_p.bind))
mlir.register_lowering(_needs_cuda_p, _raise_needs_cuda)
mlir.register_lowering(_needs_cuda_p, lambda _, operand: [operand], platform="cuda")
