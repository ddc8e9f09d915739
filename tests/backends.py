"""One suite runs over every back end."""

import dataclasses
import functools
import importlib.util

import jax

import jaxdecode as jd

HAS_KERNELS = jax.__version_info__ >= (0, 11, 2)
HAS_TRITON = HAS_KERNELS and importlib.util.find_spec("jax_triton") is not None
ON_HOPPER = (
    HAS_KERNELS
    and jax.default_backend() == "gpu"
    and float(jax.devices()[0].compute_capability) >= 9
)


@dataclasses.dataclass(frozen=True)
class Backend:
    """`jaxdecode`, with `implementation=` filled in."""

    name: str
    interpreted: bool

    def __getattr__(self, function):
        return functools.partial(getattr(jd, function), implementation=self.name)
