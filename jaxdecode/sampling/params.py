"""The settings of a draw."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from jaxtyping import Array, ArrayLike, Float32, Int32

from jaxdecode.arguments import as_float32, as_int32
from jaxdecode.pytrees import checked_pytree, static

Setting: TypeAlias = ArrayLike | Sequence[Any] | None


@checked_pytree
class SamplingParams:
    """A temperature and filters. Each is `None`, a scalar, or an array over the leading axes.

    With `z = logits / temperature` and `p = softmax(z)`, each filter is a threshold on `z`, so tied
    tokens stay or go together. Changing a value never recompiles. `None` compiles a setting out.

    A bad Python or NumPy value raises here. A bad value in a JAX array makes its row invalid.

    Attributes:
      temperature: at least 0. At 0 the row is greedy: it keeps the lowest index among the maxima.
      top_k: keeps a token if fewer than `top_k` have a larger `z`. At 1 the row is greedy. Off at
        0 or below.
      top_p: keeps a token if those with a larger `z` hold less than `top_p` of the mass that
        `top_k` kept, or if there are none (Holtzman et al., 2020). Off at 1.
      min_p: keeps a token if `p >= min_p * max(p)` (Nguyen et al., 2025). Off at 0.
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
    joint: bool = static()

    def __init__(
        self,
        *,
        temperature: Setting = None,
        top_k: Setting = None,
        top_p: Setting = None,
        min_p: Setting = None,
        joint: bool = False,
    ) -> None:
        if not isinstance(joint, bool):
            raise TypeError(f"joint is static, so it must be True or False, got {joint!r}.")
        vars(self).update(
            temperature=None if temperature is None else as_float32("temperature", temperature, 0),
            top_k=None if top_k is None else as_int32("top_k", top_k),
            top_p=None if top_p is None else as_float32("top_p", top_p, 0, 1),
            min_p=None if min_p is None else as_float32("min_p", min_p, 0, 1),
            joint=joint,
        )


def params_or_default(params: SamplingParams | None, name: str = "params") -> SamplingParams:
    """`params`, with `None` standing for no filter at all."""
    if params is not None and not isinstance(params, SamplingParams):
        raise TypeError(f"{name} must be a jd.SamplingParams or None, got {type(params).__name__}.")
    return params or SamplingParams()
