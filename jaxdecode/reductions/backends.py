"""The choice of back end."""

import functools
import importlib
import importlib.util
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
# The oldest GPUs that each kind of kernel runs on.
_OLDEST = {"mosaic": (9.0, "a Hopper GPU or later"), "triton": (8.0, "an Ampere GPU or later")}


def run(name: str, implementation: Implementation | None, *operands: Any, **options: int) -> Any:
    """Runs the pass called `name` on the back end that is asked for, or else the fastest."""
    if implementation not in (None, *get_args(Implementation)):
        raise ValueError(
            f"implementation must be None, 'xla', 'mosaic' or 'triton', got {implementation!r}."
        )
    # The devices that share a row all reach the same result.
    split = operands[0].axis_name
    operands = vary_like(operands, operands, ignoring=split)

    def on(backend: ModuleType) -> Callable[[], Any]:
        return lambda: vary_like(getattr(backend, name)(*operands, **options), operands, split)

    if (kind := implementation or _default()) == "xla":
        return on(xla)()
    obstacle = (
        "the kernels need whole rows, and the vocabulary is sharded" if split else _obstacle(kind)
    )
    if obstacle is None:
        kernels = importlib.import_module(f"pallas_kernels.{kind}")
        obstacle = kernels.size_obstacle(operands[0].vocab, options.get("k", 0))
    if obstacle is not None and implementation is None:
        return on(xla)()
    if obstacle is not None:
        raise ValueError(f"implementation={kind!r} cannot run: {obstacle}. Pass None or 'xla'.")
    if kernels.is_interpreted():
        return on(kernels)()
    # The platform being compiled for is known only at lowering.
    if implementation is None:
        return lax.platform_dependent(cuda=on(kernels), default=on(xla))
    operands = jax.tree.map(functools.partial(_needs_cuda_p.bind, kind=kind), operands)
    return on(kernels)()


def _gpu_generations() -> list[float]:
    """The compute capabilities of this process's NVIDIA GPUs."""
    devices = [device for device in jax.local_devices() if device.platform == "gpu"]
    cuda = [device for device in devices if "cuda" in device.client.platform_version.lower()]
    return [float(device.compute_capability) for device in cuda]


def _obstacle(kind: str) -> str | None:
    """Why these kernels cannot be built in this process, if they cannot."""
    needed, gpus = _OLDEST[kind]
    if (oldest := min(_gpu_generations(), default=needed)) < needed:
        return f"the kernels need {gpus}, and this one has capability {oldest}"
    if jax.__version_info__ < _KERNELS_NEED_JAX:
        return f"the kernels need JAX 0.11.2 or later (Python 3.12), and this is {jax.__version__}"
    if kind == "triton":
        try:
            importlib.import_module("jax_triton")
        except (ImportError, AttributeError) as error:  # The second, from a JAX that it predates.
            return f"jax-triton, which jaxdecode's `triton` extra installs, did not load ({error})"
    return None


@functools.cache
def _default() -> str:
    oldest = min(_gpu_generations(), default=0.0)
    kind = next((kind for kind, (needed, _) in _OLDEST.items() if oldest >= needed), "xla")
    if kind == "xla" or (kind == "triton" and not importlib.util.find_spec("jax_triton")):
        return "xla"
    if obstacle := _obstacle(kind):
        warnings.warn(f"jaxdecode is using its slower XLA back end: {obstacle}.", stacklevel=2)
    return "xla" if obstacle else kind


def _raise_needs_cuda(context: mlir.LoweringRuleContext, *_: Any, kind: str) -> NoReturn:
    platforms = ", ".join(context.platforms or context.module_context.platforms)
    raise ValueError(
        f"implementation={kind!r} cannot run: the kernels need {_OLDEST[kind][1]}, and this "
        f"call is being compiled for {platforms}. Pass None or 'xla'."
    )


# The identity, which lowers for CUDA alone.
_needs_cuda_p = Primitive("jaxdecode_needs_cuda")
_needs_cuda_p.def_abstract_eval(lambda operand, kind: operand)
_needs_cuda_p.def_impl(jax.jit(_needs_cuda_p.bind, static_argnames="kind"))
mlir.register_lowering(_needs_cuda_p, _raise_needs_cuda)
mlir.register_lowering(_needs_cuda_p, lambda _, operand, kind: [operand], platform="cuda")
