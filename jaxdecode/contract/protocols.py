"""The public contracts, for a model that brings its own cache."""

from typing import Any, Protocol, TypeAlias

from jaxtyping import Array, Bool, Float, Int32

Cache: TypeAlias = Any


class Model(Protocol):
    """Tokens and cache in, logits and cache out.

    A model is a pytree, so that its weights are arguments of `jit` and not constants. Its cache
    is any pytree of arrays, and an encoder's output belongs there. Beam search reorders each leaf
    along the one axis that grows with the batch, and leaves alone a leaf that has none.

    Most models need not meet it themselves: see `from_decoder`, `from_linen`, `from_nnx` and
    `from_step`.
    """

    def prefill(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        """Reads the prompts, which are padded on the right with -1.

        Returns the logits of each row's first new token, and a cache with room for
        `max_new_tokens - 1` calls of `decode`. A loop that was given `inputs=` passes them on under
        that name.
        """
        ...

    def decode(
        self, tokens: Int32[Array, " batch"], cache: Cache
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        """Reads one more token of each row, which is never -1. The cache keeps its shapes."""
        ...


class SpeculativeModel(Model, Protocol):
    """A `Model` that can read several tokens in one pass, and then forget some.

    The room that `prefill` is asked for covers the tokens that are read and dropped again.
    """

    def extend(
        self, tokens: Int32[Array, "batch new"], cache: Cache
    ) -> tuple[Float[Array, "batch new vocab"], Cache]:
        """What `decode` would give for each token in turn. Only a target needs it."""
        ...

    def drop(self, cache: Cache, counts: Int32[Array, " batch"]) -> Cache:
        """Forgets each row's last tokens, so that rows come to differ in length."""
        ...


class TreeModel(Model, Protocol):
    """A `Model` that can read a tree of tokens in one pass, and then keep one path of it.

    The room that `prefill` is asked for covers the tree.
    """

    def extend_tree(
        self,
        tokens: Int32[Array, "batch nodes"],
        depths: Int32[Array, "batch nodes"],
        mask: Bool[Array, "batch nodes nodes"],
        cache: Cache,
    ) -> tuple[Float[Array, "batch nodes vocab"], Float[Array, "batch nodes width"] | None, Cache]:
        """Reads each node at its row's next position plus its depth.

        A node attends to all that the cache holds, and to the nodes that its row of `mask` allows,
        which are itself and its ancestors. Those come before it.
        Returns logits, the last hidden states, which only Medusa needs, and the cache.
        """
        ...

    def keep_path(self, cache: Cache, path: Int32[Array, "batch length"]) -> Cache:
        """Follows each `extend_tree`: keeps these nodes, padded with -1, and forgets the others."""
        ...
