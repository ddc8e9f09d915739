"""The settings of a draw."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from jaxtyping import Array, ArrayLike, Float32, Int32

from jaxdecode._core.arguments import as_float32, as_int32
from jaxdecode._core.pytrees import checked_pytree, static

Setting: TypeAlias = ArrayLike | Sequence[Any] | None

# What the reductions apply themselves, and the value at which each does nothing.
BASIC = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@checked_pytree
class SamplingParams:
    """A temperature and filters. Each is `None`, a scalar, or an array over the leading axes.

    Below, `z = logits / temperature`, and `p` is its softmax over what the filters listed earlier
    kept. Tied tokens stay or go together. Changing a value never recompiles. `None` compiles a
    setting out.

    A bad Python or NumPy value raises here. A bad value in a JAX array makes its row invalid.

    Attributes:
      temperature: at least 0. At 0 the row is greedy: it keeps the lowest index among the maxima.
      top_k: keeps a token if fewer than `top_k` have a larger `z`. At 1 the row is greedy. Off at
        0 or below.
      top_p: keeps a token if those with a larger `z` hold less than `top_p` of the mass that
        `top_k` kept, or if there are none (Holtzman et al., 2020). Off at 1.
      min_p: keeps a token if `p >= min_p * max(p)` (Nguyen et al., 2025). Off at 0.
      top_n_sigma: keeps a token within so many standard deviations of the best, measured over the
        row's finite logits (Tang et al., 2024). Off at 0.
      typical_p: keeps a token if those whose `-log(p)` is nearer the entropy hold less than
        `typical_p` of the mass (Meister et al., 2023). Off at 1.
      epsilon: keeps a token if `p >= epsilon`, and the best (Hewitt et al., 2022). Off at 0.
      eta: the same, with `min(eta, sqrt(eta) * exp(-entropy))`. Off at 0.
      xtc_probability: the chance of dropping the tokens with `p >= xtc_threshold`, all but the
        least likely. The distribution is the mixture of both outcomes. Off at 0.
      xtc_threshold: by default 0.1.
      joint: makes `top_p` measure the whole row's mass. Static.

    Example:
      >>> params = jd.SamplingParams(temperature=[0.0, 0.7], top_p=0.9)
      >>> params.temperature
      Array([0. , 0.7], dtype=float32)
    """

    temperature: Float32[Array, "..."] | None
    top_k: Int32[Array, "..."] | None
    top_p: Float32[Array, "..."] | None
    min_p: Float32[Array, "..."] | None
    top_n_sigma: Float32[Array, "..."] | None
    typical_p: Float32[Array, "..."] | None
    epsilon: Float32[Array, "..."] | None
    eta: Float32[Array, "..."] | None
    xtc_probability: Float32[Array, "..."] | None
    xtc_threshold: Float32[Array, "..."] | None
    joint: bool = static()

    def __init__(
        self,
        *,
        temperature: Setting = None,
        top_k: Setting = None,
        top_p: Setting = None,
        min_p: Setting = None,
        top_n_sigma: Setting = None,
        typical_p: Setting = None,
        epsilon: Setting = None,
        eta: Setting = None,
        xtc_probability: Setting = None,
        xtc_threshold: Setting = None,
        joint: bool = False,
    ) -> None:
        if not isinstance(joint, bool):
            raise TypeError(f"joint is static, so it must be True or False, got {joint!r}.")
        if xtc_probability is None and xtc_threshold is not None:
            raise ValueError("xtc_threshold does nothing without xtc_probability. Pass both.")
        if xtc_probability is not None and xtc_threshold is None:
            xtc_threshold = 0.1

        def cast(name: str, value: Setting, high: float = 1) -> Float32[Array, "..."] | None:
            return None if value is None else as_float32(name, value, 0, high)

        vars(self).update(
            temperature=cast("temperature", temperature, math.inf),
            top_k=None if top_k is None else as_int32("top_k", top_k),
            top_p=cast("top_p", top_p),
            min_p=cast("min_p", min_p),
            top_n_sigma=cast("top_n_sigma", top_n_sigma, math.inf),
            typical_p=cast("typical_p", typical_p),
            epsilon=cast("epsilon", epsilon),
            eta=cast("eta", eta),
            xtc_probability=cast("xtc_probability", xtc_probability),
            xtc_threshold=cast("xtc_threshold", xtc_threshold),
            joint=joint,
        )


def params_or_default(params: SamplingParams | None, name: str = "params") -> SamplingParams:
    """`params`, with `None` standing for no filter at all."""
    if params is not None and not isinstance(params, SamplingParams):
        raise TypeError(f"{name} must be a jd.SamplingParams or None, got {type(params).__name__}.")
    return params or SamplingParams()


def has_filters(params: SamplingParams) -> bool:
    """Whether anything but a temperature is compiled in."""
    others = (each for name, each in vars(params).items() if name not in ("temperature", "joint"))
    return any(each is not None for each in others)
