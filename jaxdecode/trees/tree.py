"""The shape of a tree of drafts."""

import heapq
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int32

from jaxdecode._core.arguments import as_float32, as_int32, check_count, pad_to, to_device
from jaxdecode._core.pytrees import pytree, static
from jaxdecode._core.textfiles import SMALL, read_json
from jaxdecode.trees import drawing
from jaxdecode.trees.choices import MAX_NODES, Choice, check_choices

_ARRAYS = ("parents", "depths", "ranks", "paths", "mask")


@pytree
class Tree:
    """Which guesses to try. Node 0, the root, is the newest token, and the others are drafts.

    Nodes are ordered by depth, and then by their path of ranks. A tree from `stack` has a leading
    batch axis. Its smaller trees are padded with nodes of parent, depth and rank -1.

    Attributes:
      parents: each node's parent. The root has -1.
      depths: how far each node is from the root.
      ranks: which of its head's guesses a node takes, where 0 is the best. The root has -1.
      paths: the nodes from the root to each leaf, padded with -1.
      mask: `mask[i, j]` says whether node `i` attends to `j`: itself, or an ancestor.
      width: how many guesses it needs from a head, which is 1 more than its largest rank. Static.

    Example:
      >>> tree = jd.Tree.from_choices([[0], [1], [0, 0]])
      >>> print(tree.parents, tree.depths, tree.paths.tolist())
      [-1  0  0  1] [0 1 1 2] [[0, 1, 3], [0, 2, -1]]
    """

    parents: Int32[Array, "*batch nodes"]
    depths: Int32[Array, "*batch nodes"]
    ranks: Int32[Array, "*batch nodes"]
    paths: Int32[Array, "*batch paths depth+1"]
    mask: Bool[Array, "*batch nodes nodes"]
    width: int = static()
    _sizes: tuple[int, ...] = static()  # How many nodes lie within each depth.

    @classmethod
    def from_choices(cls, choices: Sequence[Sequence[int]] | str | os.PathLike[str]) -> "Tree":
        """A tree from Medusa's list of rank paths, in any order, or from a JSON file of one."""
        if not isinstance(choices, str | os.PathLike):
            return cls._build(check_choices(choices))
        path = Path(choices).expanduser()
        try:
            listed = read_json(path, SMALL)
        except ValueError as error:
            form = "A tree file is JSON with square brackets, such as [[0], [0, 0]]."
            raise ValueError(f"{error} {form}") from error
        try:
            return cls._build(check_choices(listed))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a tree: {error}") from error

    @classmethod
    def from_accuracies(cls, accuracies: ArrayLike, num_nodes: int) -> "Tree":
        """The tree that expects the most accepted drafts, if heads err independently.

        Args:
          accuracies: `[heads, ranks]`: how often each head's guess of each rank is the right one.
          num_nodes: the size of the tree with its root, or the most that the table allows.

        Example:
          >>> jd.Tree.from_accuracies([[0.6, 0.2], [0.5, 0.1]], 4).choices
          [[0], [1], [0, 0]]
        """
        table = np.asarray(jax.device_get(accuracies), np.float64)
        as_float32("accuracies", table, 0, 1)
        if table.ndim != 2:
            raise ValueError(f"accuracies must have shape [heads, ranks], got {table.shape}.")
        check_count("num_nodes", num_nodes, 1, MAX_NODES)
        # No node is likelier than its parent, so the likeliest nodes form a tree.
        frontier: list[tuple[float, int, Choice]] = [(-1.0, 0, ())]
        nodes: list[Choice] = []
        while frontier and len(nodes) < num_nodes:
            cost, depth, choice = heapq.heappop(frontier)
            nodes.append(choice)
            for rank, accuracy in enumerate(table[depth, :MAX_NODES] if depth < len(table) else ()):
                heapq.heappush(frontier, (cost * accuracy, depth + 1, (*choice, rank)))
        return cls._build(nodes[1:])

    @classmethod
    def stack(cls, trees: Sequence["Tree"]) -> "Tree":
        """One tree for each request of a batch."""
        if not trees or any(not isinstance(t, Tree) or t.parents.ndim != 1 for t in trees):
            raise ValueError("trees must be a list of one or more jd.Tree, none of them stacked.")
        depth = max(tree.depth for tree in trees)
        return cls(
            **{name: _pad_and_stack([getattr(tree, name) for tree in trees]) for name in _ARRAYS},
            width=max(tree.width for tree in trees),
            _sizes=tuple(max(t._sizes[min(d, t.depth)] for t in trees) for d in range(depth + 1)),
        )

    @property
    def num_nodes(self) -> int:
        """How many tokens one pass of the target reads."""
        return self._sizes[-1]

    @property
    def depth(self) -> int:
        """The most drafts that one pass can accept."""
        return len(self._sizes) - 1

    @property
    def choices(self) -> list[list[int]]:
        """The rank paths that `from_choices` takes. `json.dump` makes a tree file of them."""
        if self.parents.ndim != 1:
            raise ValueError("A stack of trees has no one list of choices.")
        nodes: list[list[int]] = [[]]
        for parent, rank in zip(*jax.device_get((self.parents, self.ranks)), strict=True):
            if parent >= 0:
                nodes.append([*nodes[parent], int(rank)])
        return nodes[1:]

    def _repr_svg_(self) -> str | None:
        """What a notebook shows."""
        return drawing.svg(self.choices) if self.parents.ndim == 1 else None

    @classmethod
    def _build(cls, choices: list[Choice]) -> "Tree":
        nodes = sorted([(), *choices], key=lambda choice: (len(choice), choice))
        index, depth = {choice: i for i, choice in enumerate(nodes)}, len(nodes[-1])
        lines = np.full((len(nodes), depth + 1), -1, np.int32)
        mask = np.eye(len(nodes), dtype=bool)
        parents = [-1, *(index[choice[:-1]] for choice in nodes[1:])]
        for node, parent in enumerate(parents):
            if node:
                lines[node], mask[node] = lines[parent], mask[parent] | mask[node]
            lines[node, len(nodes[node])] = node
        leaves = [index[choice] for choice in sorted(nodes) if mask[:, index[choice]].sum() == 1]
        depths, ranks = [len(choice) for choice in nodes], [-1, *(c[-1] for c in nodes[1:])]
        return cls(
            parents=as_int32("choices", parents),
            depths=as_int32("choices", depths),
            ranks=as_int32("choices", ranks),
            paths=to_device(lines[leaves]),
            mask=to_device(mask),
            width=max(ranks) + 1,
            _sizes=tuple(np.bincount(depths).cumsum().tolist()),
        )


def check_tree(tree: object) -> None:
    """Refuses what is mistaken for a tree: its choices, or the path of its file."""
    if isinstance(tree, list | tuple | str | os.PathLike):
        raise TypeError(f"tree must come from jd.Tree.from_choices, got {type(tree).__name__}.")


def with_batch_axis(tree: Tree) -> Tree:
    """A shared tree as a stack of one."""
    check_tree(tree)
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must be a jd.Tree here, got {type(tree).__name__}.")
    return tree if tree.parents.ndim > 1 else jax.tree.map(lambda leaf: leaf[None], tree)


def tree_per_request(tree: Tree, batch: int) -> Tree:
    """Checks a tree against the batch, and gives each request its own."""
    tree = with_batch_axis(tree)
    if len(tree.parents) not in (1, batch):
        raise ValueError(
            f"tree stacks {len(tree.parents)} trees, but the batch has {batch} requests."
        )
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (batch, *leaf.shape[1:])), tree)


def prune(tree: Tree, depth: int) -> Tree:
    """The nodes within a depth. Paths may then repeat, which changes no verdict."""
    sizes = tree._sizes[: depth + 1]
    size = sizes[-1]
    kept = tree.depths[..., :size] <= depth
    return Tree(
        parents=jnp.where(kept, tree.parents[..., :size], -1),
        depths=jnp.where(kept, tree.depths[..., :size], -1),
        ranks=jnp.where(kept, tree.ranks[..., :size], -1),
        paths=tree.paths[..., : depth + 1],
        mask=tree.mask[..., :size, :size] & kept[..., None],
        width=tree.width,
        _sizes=sizes,
    )


def _pad_and_stack(parts: list[Array]) -> Array:
    shape = tuple(np.max([part.shape for part in parts], 0).tolist())
    return jnp.stack([pad_to(part, shape) for part in parts])
