"""How a model's arrays are made from a checkpoint's tensors, and how they go back.

An architecture is first built with a `Tensor` in the place of each array. Loading, drawing random
weights and saving all follow from that.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxdecode.models.io.checkpoint import Checkpoint
from jaxdecode.models.narrow import Narrow


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One array of a model. Its layout is the same on every mesh.

    Attributes:
      shapes: the stored tensors that it stacks along its first axis, by name.
      split: the axis that devices share, if any.
      sections: the number of rows of each map that it fuses, such as queries, keys and values.
        The array is then `[parts, rows, ...]`, where a part is as large as the smallest section.
      groups: a section of several parts, as grouped queries are, holds so many groups. Each part
        takes one head of every group, so a device's share of the rows is whole groups.
      is_transposed: whether a matrix is stored with its inputs first.
      shape: if given, that of the array, whose values are those of the stored tensors in order.
      may_be_narrow: whether it is a layer's matrix, which can stay quantised. Embeddings, the head
        and routers cannot.
    """

    shapes: dict[str, tuple[int, ...]]
    split: int | None = None
    sections: tuple[int, ...] = ()
    groups: int = 1
    is_transposed: bool = False
    shape: tuple[int, ...] | None = None
    may_be_narrow: bool = False

    def assemble(self, stored: Sequence[Any], dtype: DTypeLike) -> Any:
        """`join`, for tensors that may be `Narrow`. They stay so if they are all of one form."""
        if self.may_be_narrow and not self.is_transposed and _are_narrow_alike(stored):
            return jax.tree.map(lambda *parts: self.join(parts), *stored)
        return self.join(
            [x if getattr(x, "dtype", None) == dtype else x.astype(dtype) for x in stored]
        )

    def join(self, stored: Sequence[Any]) -> Any:
        """The array, from NumPy or JAX arrays in the order of `shapes`."""
        xp, parts = stored[0].__array_namespace__(), [self._oriented(each) for each in stored]
        array = parts[0] if len(parts) == 1 else xp.concatenate(parts)
        if self.sections:
            return array[self._order()]
        return array.reshape(*self.shape[:-1], -1) if self.shape else array

    def separate(self, array: np.ndarray) -> dict[str, np.ndarray]:
        """The inverse of `join`."""
        if self.sections:
            array = array.reshape(-1, *array.shape[2:])[np.argsort(self._order(), axis=None)]
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        found = {}
        for (name, shape), part in zip(
            self.shapes.items(), np.split(array.ravel(), ends), strict=False
        ):
            part = part.reshape(shape[::-1] if self.is_transposed else shape)
            found[name] = np.ascontiguousarray(self._oriented(part))
        return found

    def _oriented(self, array: Any) -> Any:
        return array.T if self.is_transposed else array

    def _order(self) -> np.ndarray:
        """Which stored row goes to each place of `[parts, rows]`."""
        rows = math.gcd(*self.sections)
        sections = np.split(np.arange(sum(self.sections)), np.cumsum(self.sections)[:-1])
        heads = [each.reshape(self.groups, -1, rows // self.groups) for each in sections]
        return np.concatenate(heads, axis=1).swapaxes(0, 1).reshape(-1, rows)


def _are_narrow_alike(stored: Sequence[Any]) -> bool:
    forms = {tuple((x.dtype, x.shape[-1]) for x in jax.tree.leaves(each)) for each in stored}
    return isinstance(stored[0], Narrow) and len(forms) == 1


def narrowable(tensor: Tensor) -> Any:
    """Marks a layer's matrix."""
    return dataclasses.replace(tensor, may_be_narrow=True)


class Weights:
    """Makes the `Tensor`s of an architecture, by their names in Transformers.

    Attributes:
      names: all that were asked for, in order.
      unused: those that a checkpoint may hold, though the architecture never reads them.
    """

    def __init__(self, shards: int, stored: Checkpoint | None) -> None:
        """`shards` devices share the weights. A random model has no checkpoint."""
        self.names, self.unused = list[str](), list[str]()
        self._shards, self._stored = shards, stored

    def __call__(
        self, name: str, *shape: int, split: int | None = None, is_transposed: bool = False
    ) -> Any:
        """An array of this shape. It is split only if the devices divide that axis."""
        self.names.append(name)
        split = None if split is None or shape[split] % self._shards else split
        stored = shape[::-1] if is_transposed else shape
        return Tensor({name: stored}, split, is_transposed=is_transposed)

    def fused(self, parts: Sequence[Tensor], sections: Sequence[int], groups: int) -> Any:
        """One array of all the parts' rows."""
        return Tensor(
            shapes={name: shape for part in parts for name, shape in part.shapes.items()},
            split=None if math.gcd(*sections) % self._shards else 1,
            sections=tuple(sections),
            groups=groups,
            is_transposed=parts[0].is_transposed,
        )

    def stacked(self, shapes: dict[str, Any], shape: tuple[int, ...], split: int) -> Any:
        """One array of this shape from all these tensors, such as those of a layer's experts."""
        self.names += shapes
        return Tensor(shapes, None if shape[split] % self._shards else split, shape=shape)

    def differs(self, name: str, other: str) -> bool:
        """Whether the checkpoint holds both tensors, with different values."""
        stored = self._stored
        if stored is None or name not in stored or other not in stored:
            return False
        return not stored.are_equal(name, other)

    def __contains__(self, name: str) -> bool:
        return self._stored is None or name in self._stored
