"""How a model's arrays are made from a checkpoint's tensors, and how they go back.

An architecture is first built with a `Tensor` in the place of each array. Loading, drawing random
weights and saving all follow from that.
"""

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One array of a model.

    Attributes:
      shapes: the stored tensors that it stacks along its first axis, by name.
      split: the axis that devices share, if any.
      sections: the sizes along the first axis of what it fuses, such as queries, keys and values.
      shards: each of so many devices gets a run of every section, so the runs are interleaved.
      is_transposed: whether a matrix is stored with its inputs first.
    """

    shapes: dict[str, tuple[int, ...]]
    split: int | None = None
    sections: tuple[int, ...] = ()
    shards: int = 1
    is_transposed: bool = False

    def join(self, stored: Sequence[Any]) -> Any:
        """The array, from NumPy or JAX arrays in the order of `shapes`."""
        xp, parts = stored[0].__array_namespace__(), [self._oriented(each) for each in stored]
        array = parts[0] if len(parts) == 1 else xp.concatenate(parts)
        return array if self.shards == 1 else array[self._order()]

    def separate(self, array: np.ndarray) -> dict[str, np.ndarray]:
        """The inverse of `join`."""
        array = array if self.shards == 1 else array[np.argsort(self._order())]
        parts = [array] if len(self.shapes) == 1 else np.split(array, np.cumsum(self.sections)[:-1])
        pairs = zip(self.shapes, parts, strict=True)
        return {name: np.ascontiguousarray(self._oriented(part)) for name, part in pairs}

    def _oriented(self, array: Any) -> Any:
        return array.T if self.is_transposed else array

    def _order(self) -> np.ndarray:
        sections = np.split(np.arange(sum(self.sections)), np.cumsum(self.sections)[:-1])
        return np.hstack([rows.reshape(self.shards, -1) for rows in sections]).ravel()


class Weights:
    """Makes the `Tensor`s of an architecture, by their names in Transformers.

    Attributes:
      names: all that were asked for, in order.
    """

    def __init__(self, shards: int, stored: Container[str] | None) -> None:
        """`shards` devices share the weights. `stored` is the checkpoint, if there is one."""
        self.names: list[str] = []
        self._shards, self._stored = shards, stored

    def __call__(
        self, name: str, *shape: int, split: int | None = None, is_transposed: bool = False
    ) -> Any:
        """An array of this shape. It is split only if the devices divide that axis."""
        self.names.append(name)
        split = None if split is None or shape[split] % self._shards else split
        stored = shape[::-1] if is_transposed else shape
        return Tensor({name: stored}, split, is_transposed=is_transposed)

    def fused(self, parts: Sequence[Tensor], sections: Sequence[int]) -> Any:
        """One array of all the parts' rows, split by sections."""
        is_split = not any(size % self._shards for size in sections)
        return Tensor(
            shapes={name: shape for part in parts for name, shape in part.shapes.items()},
            split=0 if is_split else None,
            sections=tuple(sections),
            shards=self._shards if is_split else 1,
            is_transposed=parts[0].is_transposed,
        )

    def __contains__(self, name: str) -> bool:
        return self._stored is None or name in self._stored
