"""The layers that the architectures share. Each is a pytree of its tensors."""

import math
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxdecode._core.mesh import placement
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.models.io.layout import Weights

Hidden: TypeAlias = Float[Array, "batch new width"]


def linear(
    x: Float[Array, "*batch in"], weight: Float[Array, "out in"]
) -> Float[Array, "*batch out"]:
    """`x @ weight.T` in full precision. Left alone, a GPU rounds float32 to 10-bit mantissas."""

    def plain(x: Array, weight: Array) -> Array:
        return jnp.einsum("...i,oi->...o", x, weight, precision=lax.Precision.HIGHEST)

    def weight_first(x: Array, weight: Array) -> Array:
        # On a CPU, `weight @ x.T` is twice as fast for a few rows, and best at 2, 4 or 8 of them.
        # The barriers keep XLA from undoing the transposes.
        padding = (1 << (rows - 1).bit_length()) - rows if rows < 8 else 0
        columns = lax.optimization_barrier(jnp.pad(x.reshape(rows, -1), ((0, padding), (0, 0))).T)
        product = lax.optimization_barrier(weight @ columns)
        return product.T[:rows].reshape(*x.shape[:-1], -1)

    if (rows := math.prod(x.shape[:-1])) == 1 or placement():
        return plain(x, weight)
    return lax.platform_dependent(x, weight, cpu=weight_first, default=plain)


@pytree
class Dense:
    """A linear map."""

    weight: Float[Array, "out in"]
    bias: Float[Array, " out"] | None = None

    @classmethod
    def load(
        cls,
        weights: Weights,
        name: str,
        outputs: int,
        inputs: int,
        *,
        split: Literal["outputs", "inputs"],
        has_bias: bool = False,
        is_transposed: bool = False,
    ) -> "Dense":
        """A map whose `outputs` or `inputs` are split among devices.

        One of the first kind followed by one of the second needs a single sum over devices
        (Shoeybi et al., 2019).
        """
        axis = 0 if split == "outputs" else 1
        weight = weights(f"{name}.weight", outputs, inputs, split=axis, is_transposed=is_transposed)
        if not has_bias:
            return cls(weight)
        return cls(weight, weights(f"{name}.bias", outputs, split=None if axis else 0))

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        y = linear(x, self.weight)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias, y.shape)

    def embed(self, ids: Int32[Array, "*batch"]) -> Float[Array, "*batch in"]:
        """Rows of the matrix. An id past its end gives NaN, and so an invalid row."""
        return jnp.take(self.weight, ids, axis=0, mode="fill")


def load_vocabulary(weights: Weights, name: str, vocab: int, width: int) -> Dense:
    """An embedding or an output matrix. Its tokens are split among devices, as the logits are."""
    return Dense.load(weights, name, vocab, width, split="outputs")


@pytree
class Fused:
    """Maps of one input as one matrix, since one large product beats several small.

    Attributes:
      sizes: of each map's output.
      shards: the rows lie in so many runs, each with one device's share of every map.
    """

    dense: Dense
    sizes: tuple[int, ...] = static()
    shards: int = static()

    @classmethod
    def load(
        cls, weights: Weights, outputs: dict[str, int], inputs: int, has_bias: bool
    ) -> "Fused":
        """From the name and the size of each map."""
        sizes = tuple(outputs.values())
        matrices = [weights(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [weights(f"{name}.bias", size) for name, size in outputs.items() if has_bias]
        return cls.of(weights, matrices, biases, sizes)

    @classmethod
    def of(
        cls, weights: Weights, matrices: list[Any], biases: list[Any], sizes: tuple[int, ...]
    ) -> "Fused":
        """From stored tensors, whose rows are those of each map in turn."""
        weight, bias = (
            weights.fused(matrices, sizes),
            weights.fused(biases, sizes) if biases else None,
        )
        return cls(Dense(weight, bias), sizes, weight.shards)

    def __call__(self, x: Hidden) -> list[Hidden]:
        runs = self.dense(x).reshape(*x.shape[:2], self.shards, -1)
        ends = np.cumsum(self.sizes[:-1]) // self.shards
        return [merge_heads(part) for part in jnp.split(runs, ends.tolist(), axis=3)]


@pytree
class Norm:
    """LayerNorm if it has a bias, and RMSNorm if not, rounded where Transformers rounds.

    Attributes:
      has_offset: whether the gain is stored less 1, as Gemma's is.
    """

    epsilon: float = static()
    gain: Float[Array, " width"]
    bias: Float[Array, " width"] | None = None
    has_offset: bool = static(default=False)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        wide = x.astype(jnp.float32)
        if self.bias is not None:
            wide -= wide.mean(-1, keepdims=True)
        wide *= lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        if self.has_offset:
            gain = jnp.broadcast_to(1 + self.gain.astype(jnp.float32), x.shape)
            return (wide * gain).astype(x.dtype)
        y = wide.astype(x.dtype) * jnp.broadcast_to(self.gain, x.shape)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias, y.shape)


def split_heads(x: Hidden, size: int) -> Float[Array, "batch new heads size"]:
    """Cuts the last axis into heads of this size."""
    return x.reshape(*x.shape[:2], -1, size)


def merge_heads(x: Float[Array, "batch new heads size"]) -> Hidden:
    """The inverse of `split_heads`."""
    return x.reshape(*x.shape[:2], -1)
