"""Trees whose shape is chosen at each step."""

import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxdecode._core.arguments import check_count
from jaxdecode._core.pytrees import checked_pytree, static
from jaxdecode.trees.choices import MAX_NODES
from jaxdecode.trees.tree import Tree

_MOST_DEPTH = 64


@checked_pytree
class DynamicTree:
    """At each step, the paths that the drafter is surest of (EAGLE-2: Li et al., 2024).

    A path's score is the product of the drafter's probabilities along it. Each level goes on from
    its best nodes, and the best `num_nodes` of all levels are kept. All three sizes are static.

    Attributes:
      num_nodes: how many tokens one pass of the target reads, with the root.
      depth: the most drafts that one pass can accept. By default it is `log2(num_nodes)`.
      width: how many nodes of each level get children. By default it is a quarter of `num_nodes`,
        from 2 to 10.

    Example:
      >>> jd.DynamicTree(16)
      DynamicTree(num_nodes=16, depth=4, width=4)
    """

    num_nodes: int = static()
    depth: int = static()
    width: int = static()

    def __init__(self, num_nodes: int, depth: int | None = None, width: int | None = None) -> None:
        nodes = check_count("num_nodes", num_nodes, 2, MAX_NODES)
        depth = (nodes - 1).bit_length() if depth is None else depth
        width = min(max(nodes // 4, 2), 10) if width is None else width
        vars(self).update(
            num_nodes=nodes,
            depth=check_count("depth", depth, 1, min(nodes - 1, _MOST_DEPTH)),
            width=check_count("width", width, 1, nodes),
        )


def from_parents(parents: Int32[Array, "batch nodes"], depth: int) -> Tree:
    """Each row's tree of at most this depth, where the root and padding have parent -1.

    Its nodes are in no order of depth, it has no ranks, and every node ends a path. That is all
    that the target and the matching of drafts need.
    """
    nodes = jnp.indices(parents.shape, jnp.int32)[1]
    ancestors = [nodes]
    for _ in range(depth):
        above = jnp.take_along_axis(parents, jnp.maximum(ancestors[-1], 0), axis=1, mode="clip")
        ancestors.append(jnp.where(ancestors[-1] < 0, -1, above))
    upward = jnp.stack(ancestors, axis=2)
    depths = jnp.where((upward == 0).any(2), (upward > 0).sum(2, dtype=jnp.int32), -1)
    steps_up = depths[..., None] - jnp.indices(upward.shape, jnp.int32)[2]
    paths = jnp.take_along_axis(upward, jnp.maximum(steps_up, 0), axis=2, mode="clip")
    return Tree(
        parents=parents,
        depths=depths,
        ranks=jnp.full_like(parents, -1),
        paths=jnp.where(steps_up >= 0, paths, -1),
        mask=(upward[:, :, None] == nodes[:, None, :, None]).any(3),
        width=0,
        _sizes=(1, *[parents.shape[1]] * depth),
    )
