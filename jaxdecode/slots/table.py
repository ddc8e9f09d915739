"""Any loop's state as a table of slots: taking rows out of it, and putting rows in."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxdecode._core.pytrees import pytree, static


@pytree
class Table:
    """A state, and how many entries of each leaf's first axis belong to one slot.

    Attributes:
      state: a pytree for the whole batch.
      shares: one number for each leaf. It is 0 for a leaf that all slots share.
    """

    state: Any
    shares: tuple[int, ...] = static()

    @classmethod
    def of(cls, one: Any, two: Any, slots: int) -> "Table":
        """Copies of the state of `one` request. The shapes for `two` show what is per request."""
        shares = []
        for (path, small), large in zip(
            jax.tree.leaves_with_path(one), jax.tree.leaves(two), strict=True
        ):
            shape = jnp.shape(small)
            if shape != large.shape and (2 * shape[0], *shape[1:]) != large.shape:
                raise ValueError(
                    f"Slots need the batch as the first axis of {jax.tree_util.keystr(path)}, "
                    f"which has shape {shape} for one request and {large.shape} for two."
                )
            shares.append(0 if shape == large.shape else shape[0])
        table = cls(one, tuple(shares))
        return cls(table.take(jnp.zeros(slots, jnp.int32)), table.shares)

    def take(self, slots: Int32[Array, " some"]) -> Any:
        """The state of these slots as a batch. -1 gives a copy of any slot."""
        leaves, tree = jax.tree.flatten(self.state)
        return jax.tree.unflatten(
            tree,
            [
                leaf.at[_rows(slots, share)].get(mode="clip") if share else leaf
                for leaf, share in zip(leaves, self.shares, strict=True)
            ],
        )

    def put(self, slots: Int32[Array, " some"], state: Any, with_shared: bool) -> "Table":
        """Writes a batch into these slots, skipping -1, and perhaps its shared leaves too."""
        leaves, tree = jax.tree.flatten(self.state)

        def write(old: Array, new: Array, share: int) -> Array:
            if not share:
                return new if with_shared else old
            return old.at[_rows(slots, share)].set(new, mode="drop", wrap_negative_indices=False)

        written = map(write, leaves, jax.tree.leaves(state), self.shares)
        return Table(jax.tree.unflatten(tree, written), self.shares)


def _rows(slots: Int32[Array, " some"], share: int) -> Int32[Array, " rows"]:
    return (slots[:, None] * share + jnp.arange(share, dtype=jnp.int32)[None]).ravel()
