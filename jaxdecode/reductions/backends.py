"""The choice of back end."""

import dataclasses
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeAlias, cast, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxdecode.reductions import xla
from jaxdecode.reductions.interface import Kernels, Reductions
from jaxdecode.reductions.rows import Rows
from jaxdecode.reductions.sharding import vary_like

Implementation: TypeAlias = Literal["xla", "mosaic", "triton"]
# Picks one of a back end's reductions.
Select: TypeAlias = Callable[[Reductions], Callable[..., Any]]

_KERNELS_NEED_JAX = (0, 11, 2)
# The oldest GPUs that each kind of kernel runs on.
_OLDEST = {"mosaic": (9.0, "a Hopper GPU or later"), "triton": (7.5, "a Turing GPU or later")}


def run(
    select: Select, implementation: Implementation | None, operands: tuple[Any, ...], **options: int
) -> Any:
    """Runs a reduction on the back end that is asked for, or else the fastest.

    The first of `operands` is the batch of rows.
    """
    if implementation not in (None, *get_args(Implementation)):
        raise ValueError(
            f"implementation must be None, 'xla', 'mosaic' or 'triton', got {implementation!r}."
        )
    # The devices that share a row all reach the same result.
    split = operands[0].axis_name
    operands = vary_like(operands, operands, ignoring=split)

    def on(backend: Reductions, operands: Any = operands) -> Any:
        return vary_like(select(backend)(*operands, **options), operands, split)

    if (kind := implementation or _default()) == "xla":
        return on(xla)
    obstacle = (
        "the kernels need whole rows, and the vocabulary is sharded" if split else _obstacle(kind)
    )
    if obstacle is None:
        kernels = cast(Kernels, importlib.import_module(f"pallas_kernels.{kind}"))
        obstacle = kernels.size_obstacle(operands[0].vocab, options.get("k", 0))
    if obstacle is not None and implementation is None:
        return on(xla)
    if obstacle is not None:
        raise ValueError(f"implementation={kind!r} cannot run: {obstacle}. Pass None or 'xla'.")
    if kernels.is_interpreted():
        return on(kernels)

    def on_cuda() -> Any:
        checked = jax.tree.map(functools.partial(_needs_cuda_p.bind, kind=kind), operands)
        return on(kernels, checked)

    # The platform being compiled for is known only at lowering.
    if implementation is None:
        return lax.platform_dependent(cuda=on_cuda, default=lambda: on(xla))
    return on_cuda()


def gpu_generations() -> list[float]:
    """The compute capabilities of this process's NVIDIA GPUs."""
    devices = [device for device in jax.local_devices() if device.platform == "gpu"]
    cuda = [device for device in devices if "cuda" in device.client.platform_version.lower()]
    return [float(device.compute_capability) for device in cuda]


def is_hopper() -> bool:
    """Whether this process's GPUs are all of the one generation that the kernels have run on."""
    return set(gpu_generations()) == {9.0}


def _obstacle(kind: str) -> str | None:
    """Why these kernels cannot be built in this process, if they cannot."""
    needed, gpus = _OLDEST[kind]
    if (oldest := min(gpu_generations(), default=needed)) < needed:
        return f"the kernels need {gpus}, and this one has capability {oldest}"
    if jax.__version_info__ < _KERNELS_NEED_JAX:
        return f"the kernels need JAX 0.11.2 or later (Python 3.12), and this is {jax.__version__}"
    if kind == "triton":
        try:
            importlib.import_module("jax_triton")
        except (ImportError, AttributeError) as error:  # The second, if JAX is too new for it.
            return f"jax-triton, which jaxdecode's `triton` extra installs, did not load ({error})"
    return None


@functools.cache
def _trial_failure(kind: Implementation) -> str | None:
    """What goes wrong with a small reduction on this GPU, if anything does."""

    def best_token() -> int:
        scores = jnp.eye(1, 256, 77, dtype=jnp.bfloat16)
        batch = Rows(scores, None, {}, count=1, vocab=256, joint=False, from_probs=False)
        best = jax.jit(lambda batch: run(lambda backend: backend.best, kind, (batch,), k=1))
        return int(jax.device_get(best(batch)[1])[0, 0])

    try:
        # The caller may be under `jit`, where nothing runs. Another thread is not under it.
        with ThreadPoolExecutor(1) as worker:
            token = worker.submit(jax.transfer_guard("allow")(best_token)).result()
    except Exception as error:  # Triton, ptxas, XLA and the driver each raise their own kinds.
        cause = str(error).strip().partition("\n")[0]
        return f"the {kind} kernels failed on this GPU ({type(error).__name__}: {cause})"
    return None if token == 77 else f"the {kind} kernels gave a wrong result on this GPU"


@dataclasses.dataclass(frozen=True)
class Backend:
    """The code that the steps run on.

    Attributes:
      name: `"mosaic"` or `"triton"` for GPU kernels, or `"xla"`.
      reason: why, in words, and what would change it.
    """

    name: Implementation
    reason: str

    def __str__(self) -> str:
        return f"jaxdecode uses its {self.name} back end: {self.reason}."


def default_backend() -> Backend:
    """The back end that steps use in this process unless `implementation=` names one, and why.

    A step that the kernels do not cover, such as one on a sharded vocabulary, still runs on XLA.
    On a GPU other than Hopper, the kernels must first compile and pass a small trial.

    Example:
      >>> jd.default_backend().name in ("xla", "mosaic", "triton")
      True
    """
    if not (generations := gpu_generations()):
        return Backend("xla", f"JAX sees no NVIDIA GPU, and runs on {jax.default_backend()}")
    kind: Implementation = "mosaic" if min(generations) >= _OLDEST["mosaic"][0] else "triton"
    if obstacle := _obstacle(kind) or (None if is_hopper() else _trial_failure(kind)):
        return Backend("xla", obstacle)
    return Backend(kind, f"the GPU has capability {min(generations)}, and JAX is {jax.__version__}")


@functools.cache
def _default() -> str:
    backend, oldest = default_backend(), min(gpu_generations(), default=0.0)
    # Triton is optional, so only a user who has installed it expects its kernels.
    wants_triton = oldest >= _OLDEST["triton"][0] and importlib.util.find_spec("jax_triton")
    if backend.name == "xla" and (oldest >= _OLDEST["mosaic"][0] or wants_triton):
        warnings.warn(
            f"jaxdecode is using its slower XLA back end: {backend.reason}.", stacklevel=2
        )
    return backend.name


def _lower_for_cuda_alone(context: mlir.LoweringRuleContext, operand: Any, kind: str) -> list[Any]:
    platforms = context.module_context.platforms
    if len(platforms) > 1:
        raise ValueError(
            f"The {kind} kernels cannot be exported for several platforms at once. "
            "Pass implementation='xla', or export for each platform apart."
        )
    if platforms[0] != "cuda":
        raise ValueError(
            f"implementation={kind!r} cannot run: the kernels need {_OLDEST[kind][1]}, and this "
            f"call is being compiled for {platforms[0]}. Pass None or 'xla'."
        )
    return [operand]


# The identity, which lowers for CUDA alone.
_needs_cuda_p = Primitive("jaxdecode_needs_cuda")
_needs_cuda_p.def_abstract_eval(lambda operand, kind: operand)
_needs_cuda_p.def_impl(jax.jit(_needs_cuda_p.bind, static_argnames="kind"))
mlir.register_lowering(_needs_cuda_p, _lower_for_cuda_alone)
