"""The layers that the architectures share. Each is a pytree of its tensors."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.attention import Heads
from jaxdecode.models.architectures.products import linear
from jaxdecode.models.io.config import ACTIVATIONS
from jaxdecode.models.io.layout import Weights, narrowable
from jaxdecode.models.narrow import Narrow
from jaxdecode.reductions import platforms

Hidden: TypeAlias = Float[Array, "batch new width"]


@pytree
class Dense:
    """A linear map. In a layer of a quantised model, its `weight` is a `Narrow`."""

    weight: Float[Array, "*out in"]
    bias: Float[Array, "*out"] | None = None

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
        bias = weights(f"{name}.bias", outputs, split=None if axis else 0) if has_bias else None
        return cls(narrowable(weight), bias)

    @classmethod
    def table(cls, weights: Weights, name: str, tokens: int, width: int) -> "Dense":
        """A matrix with a row for each token. Its rows are read one by one, so it stays wide."""
        return cls(weights(f"{name}.weight", tokens, width, split=0))

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch_and_out"]:
        y = linear(x, self.weight)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias, y.shape)

    def gated(self, x: Hidden, activation: str) -> Float[Array, "batch new half"]:
        """The activation of the first half of the outputs, times the second half."""

        def in_xla(dense: Dense, x: Hidden) -> Array:
            halves = dense(x).reshape(*x.shape[:2], 2, -1)
            return ACTIVATIONS[activation](halves[:, :, 0]) * halves[:, :, 1]

        def in_kernel(kernel: ModuleType, dense: Dense, x: Hidden) -> Array:
            halves = dense.weight.reshape(2, -1, x.shape[2])
            return kernel.multiply(lax.collapse(x, 0, 2), halves).reshape(*x.shape[:2], -1)

        is_plain = (
            activation == "silu" and self.bias is None and not isinstance(self.weight, Narrow)
        )
        if not (is_plain and x.dtype == self.weight.dtype == jnp.bfloat16):
            return in_xla(self, x)
        sizes = x.size // x.shape[2], x.shape[2], self.weight.size // x.shape[2] // 2
        return platforms.in_one_launch("swiglu", sizes, in_kernel, in_xla, None, dense=self, x=x)

    def embed(self, ids: Int32[Array, "*batch"]) -> Float[Array, "*batch in"]:
        """Rows of the matrix. An id past its end gives NaN, and so an invalid row."""
        return jnp.take(self.weight, ids, axis=0, mode="fill")


class Vocabulary(NamedTuple):
    """Where a checkpoint keeps the two matrices that have a row for each token.

    Their tokens are split among devices, as the logits are.

    Attributes:
      shape: the number of tokens, and the model's width.
      embeddings: the embedding's names. An export may keep a tied matrix under any one of them.
      head: the output matrix's name.
      is_tied: whether the config says that the embedding serves as the output matrix.
    """

    shape: tuple[int, int]
    embeddings: Sequence[str]
    head: str
    is_tied: bool

    def load_embedding(self, weights: Weights) -> Dense:
        """The embedding."""
        return Dense.table(weights, self._embedding(weights), *self.shape)

    def load_head(self, weights: Weights) -> Dense | None:
        """The output matrix, or `None` if the embedding serves as that.

        As in Transformers, a stored head that differs from the embedding wins over the config.
        """
        names = (f"{name}.weight" for name in (self.head, self._embedding(weights)))
        if self.is_tied and not weights.differs(*names):
            return None
        return Dense.table(weights, self.head, *self.shape)

    def _embedding(self, weights: Weights) -> str:
        names = [*self.embeddings, self.head] if self.is_tied else self.embeddings
        return next((name for name in names if f"{name}.weight" in weights), names[0])


@pytree
class Fused:
    """Maps of one input as one matrix, since one large product beats several small.

    The matrix is `[parts, rows, in]`, and devices share its `rows`. So each device has a share of
    every map, with no layout that depends on their number. See `Tensor`.

    Attributes:
      sizes: of each map's output.
      groups: the heads of keys and values, if queries are grouped.
    """

    dense: Dense
    sizes: tuple[int, ...] = static()
    groups: int = static()

    @classmethod
    def load(
        cls, weights: Weights, outputs: dict[str, int], inputs: int, has_bias: bool, groups: int = 1
    ) -> "Fused":
        """From the name and the size of each map."""
        sizes = tuple(outputs.values())
        matrices = [weights(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [weights(f"{name}.bias", size) for name, size in outputs.items() if has_bias]
        return cls.of(weights, matrices, biases, sizes, groups)

    @classmethod
    def of(
        cls,
        weights: Weights,
        matrices: list[Any],
        biases: list[Any],
        sizes: tuple[int, ...],
        groups: int = 1,
    ) -> "Fused":
        """From stored tensors, whose rows are those of each map in turn."""
        bias = weights.fused(biases, sizes, groups) if biases else None
        return cls(Dense(narrowable(weights.fused(matrices, sizes, groups)), bias), sizes, groups)

    def __call__(self, x: Hidden) -> list[Hidden]:
        parts = self.dense(x)
        ends = np.cumsum(self.sizes[:-1]) // parts.shape[3]
        heads = parts.reshape(*parts.shape[:3], self.groups, -1).swapaxes(2, 3)
        return [each.reshape(*x.shape[:2], -1) for each in jnp.split(heads, ends.tolist(), axis=3)]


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
        return _one_row_as_two(
            lambda x: self.with_gain(self.without_gain(x.astype(jnp.float32)), x.dtype), x
        )

    def with_gain(
        self, wide: Float32[Array, "*batch width"], dtype: DTypeLike
    ) -> Float[Array, "*batch width"]:
        """The rest of the norm, after `without_gain`."""
        if self.has_offset:
            gain = jnp.broadcast_to(1 + self.gain.astype(jnp.float32), wide.shape)
            return (wide * gain).astype(dtype)
        y = wide.astype(dtype) * jnp.broadcast_to(self.gain, wide.shape)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias, y.shape)

    def without_gain(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        """Only normalises: it leaves out the gain and the bias."""
        wide = x.astype(jnp.float32)
        if self.bias is not None:
            wide -= wide.mean(-1, keepdims=True)
        wide *= lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return wide.astype(x.dtype)


def _one_row_as_two(norm: Callable[[Array], Array], x: Array) -> Array:
    """On a GPU, XLA norms several rows in one launch, and a single row in two."""

    def twice(x: Array) -> Array:
        # The barriers keep XLA from seeing that the rows are equal, and that one is unused.
        ones = lax.optimization_barrier(jnp.ones((2, 1), x.dtype))
        return lax.optimization_barrier(norm(x.reshape(1, -1) * ones))[0].reshape(x.shape)

    return norm(x) if x.size != x.shape[-1] else lax.platform_dependent(x, cuda=twice, default=norm)


def norm_heads(
    query_norm: Norm, key_norm: Norm, query: Heads, key: Heads, value: Heads
) -> tuple[Heads, Heads]:
    """Norms each head of the queries and keys, in one launch on a GPU.

    Side by side with the values, they are the output of `Fused` as it lies in memory.
    """
    by_group = [x.reshape(*key.shape[:3], -1, key.shape[3]) for x in (query, key, value)]
    whole = jnp.concatenate(by_group, axis=3).astype(jnp.float32)
    whole = lax.optimization_barrier(query_norm.without_gain(whole))
    return (
        query_norm.with_gain(whole[:, :, :, :-2].reshape(query.shape), query.dtype),
        key_norm.with_gain(whole[:, :, :, -2], key.dtype),
    )


def split_heads(x: Hidden, size: int) -> Float[Array, "batch new heads size"]:
    """Cuts the last axis into heads of this size."""
    return x.reshape(*x.shape[:2], -1, size)


def merge_heads(x: Float[Array, "batch new heads size"]) -> Hidden:
    """The inverse of `split_heads`."""
    return x.reshape(*x.shape[:2], -1)
