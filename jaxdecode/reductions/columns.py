"""The columns of a row that one device holds, and the little that devices exchange about them."""

import dataclasses
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, Shaped

from jaxdecode._core.arguments import check_count, check_scores

AxisName: TypeAlias = str | tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class Columns:
    """A vocabulary, split into equal runs over the devices of a `shard_map` axis, if there is one.

    With no axis, every exchange is the identity.

    Attributes:
      width: how many columns this device holds.
      vocab: how many of all devices' columns are not padding.
      axis_name: the axis.
    """

    width: int
    vocab: int
    axis_name: AxisName = None

    @classmethod
    def of(cls, name: str, scores: Any, vocab_size: int | None, axis_name: AxisName) -> "Columns":
        """Checks logits or probabilities."""
        width = check_scores(name, scores, None)
        total = width * (1 if axis_name is None else lax.axis_size(axis_name))
        vocab = total if vocab_size is None else check_count("vocab_size", vocab_size, 1, total)
        return cls(width, vocab, axis_name)

    @property
    def is_split(self) -> bool:
        """Whether other devices hold some of the columns."""
        return self.axis_name is not None

    @property
    def devices(self) -> int:
        """How many devices share the row."""
        return lax.axis_size(self.axis_name) if self.axis_name else 1

    @property
    def first(self) -> Int32[Array, ""] | int:
        """The token of this device's first column."""
        return lax.axis_index(self.axis_name) * self.width if self.axis_name else 0

    def tokens(self, shape: tuple[int, ...]) -> Int32[Array, "*batch width"]:
        """The token of each element of an array of this device's columns."""
        return lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) + self.first

    def local(self, tokens: Int32[Array, "*shape"]) -> Int32[Array, "*shape"]:
        """Each token's column here, or `width` for one that is elsewhere or is -1."""
        column = tokens - self.first
        return jnp.where((column >= 0) & (column < self.width), column, self.width)

    def add(self, parts: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
        """The sum over devices."""
        return lax.psum(parts, self.axis_name) if self.axis_name else parts

    def largest(self, parts: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
        """The maximum over devices, with no gradient."""
        return lax.pmax(lax.stop_gradient(parts), self.axis_name) if self.axis_name else parts

    def sum(self, values: Shaped[Array, "*batch width"]) -> Shaped[Array, "*batch 1"]:
        """The sum over the whole row. Flags are counted."""
        dtype = jnp.int32 if values.dtype == bool else values.dtype
        return self.add(values.sum(-1, keepdims=True, dtype=dtype))

    def take(
        self, values: Shaped[Array, "*batch width"], tokens: Int32[Array, "*batch some"]
    ) -> Shaped[Array, "*batch some"]:
        """The values of some tokens, wherever they are. Those of other ids are arbitrary."""
        if not self.is_split:
            return jnp.take_along_axis(values, tokens, axis=-1, mode="clip")
        found = jnp.take_along_axis(values, self.local(tokens), axis=-1, mode="fill", fill_value=0)
        return self.add(found.astype(jnp.float32)).astype(values.dtype)

    def join(self, parts: Int32[Array, "rows some"]) -> Int32[Array, "rows devices*some"]:
        """Every device's integers, side by side in the order of their columns."""
        assert self.axis_name is not None
        is_mine = jnp.arange(self.devices, dtype=jnp.int32) == lax.axis_index(self.axis_name)
        return lax.collapse(self.add(jnp.where(is_mine[None, :, None], parts[:, None], 0)), 1)
