"""What the loops ask of a model."""

from typing import Any, Protocol, TypeAlias

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxdecode._core.arguments import check_scores
from jaxdecode.processors.history import History, history_init
from jaxdecode.trees.tree import Tree

Cache: TypeAlias = Any


class Model(Protocol):
    """Tokens and cache in, logits and cache out.

    A model is a pytree, so that its weights are arguments of `jit` and not constants. Its cache
    is any pytree of arrays, and an encoder's output belongs there. Beam search reorders each leaf
    along the one axis that grows with the batch, and leaves alone a leaf that has none.

    `from_step`, `from_linen` and `from_nnx` adapt models that exist already.
    """

    def prefill(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        """Reads the prompts, which are padded on the right with -1.

        Returns the logits of each row's first new token, and a cache with room for
        `max_new_tokens - 1` calls of `decode`.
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

        A node attends to all that the cache holds, and to the nodes that its row of `mask` allows.
        Returns logits, the last hidden states, which only Medusa needs, and the cache.
        """
        ...

    def keep_path(self, cache: Cache, path: Int32[Array, "batch length"]) -> Cache:
        """Follows each `extend_tree`: keeps these nodes, padded with -1, and forgets the others."""
        ...


def check_model(model: Any, *methods: str, name: str = "model") -> None:
    """Requires a pytree with the contract's methods, and with any further ones."""
    for method in ("prefill", "decode", *methods):
        if not callable(getattr(model, method, None)):
            advice = "jd.Model, or wrap it with jd.from_step, jd.from_linen or jd.from_nnx"
            raise TypeError(
                f"{name} needs a `{method}` method, which {type(model).__name__} lacks. "
                f"See {'jd.TreeModel' if 'extend_tree' in methods else advice}."
            )
    if jax.tree_util.all_leaves([model]):
        raise TypeError(
            f"{name} must be a pytree, and {type(model).__name__} is not. Make it an nnx.Module "
            "or a NamedTuple, or use jax.tree_util.register_dataclass."
        )


def prefill(
    model: Model, prompts: Int32[Array, "batch length"], max_new_tokens: int
) -> tuple[Float[Array, "batch vocab"], Cache]:
    """`model.prefill`, checked."""
    logits, cache = model.prefill(prompts, max_new_tokens)
    _check_logits("prefill", logits, prompts.shape[:1])
    return logits, cache


def start_history(
    model: Model, prompts: Int32[Array, "batch length"], max_new_tokens: int, vocab: int | None
) -> History:
    """What processors see at first. As in Transformers, an encoder's input is no part of it."""
    seen = getattr(model, "_decoder_prompts", lambda prompts: prompts)(prompts)
    return history_init(seen, max_new_tokens, vocab_size=vocab)


def decode(
    model: Model, tokens: Int32[Array, " batch"], cache: Cache
) -> tuple[Float[Array, "batch vocab"], Cache]:
    """`model.decode`, checked. A row that has no token is fed token 0."""
    logits, new_cache = model.decode(jnp.maximum(tokens, 0), cache)
    _check_logits("decode", logits, tokens.shape)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        jax.tree.map(jnp.asarray, cache),
        jax.tree.map(jnp.asarray, new_cache),
        custom_message="model.decode must return a cache of the shapes and dtypes that it got.",
        include_default_message=True,
        exception_type=ValueError,
    )
    return logits, new_cache


def extend(
    model: SpeculativeModel, tokens: Int32[Array, "batch new"], cache: Cache
) -> tuple[Float[Array, "batch new vocab"], Cache]:
    """`model.extend`, checked. Padding is fed as token 0."""
    logits, cache = model.extend(jnp.maximum(tokens, 0), cache)
    _check_logits("extend", logits, tokens.shape)
    return logits, cache


def extend_tree(
    model: TreeModel, tokens: Int32[Array, "batch nodes"], tree: Tree, cache: Cache
) -> tuple[Float[Array, "batch nodes vocab"], Float[Array, "batch nodes width"] | None, Cache]:
    """`model.extend_tree`, checked. Padding is fed as token 0 at depth 0, and sees itself."""
    mask = tree.mask | jnp.eye(tree.num_nodes, dtype=bool)[None]
    given = jnp.maximum(tokens, 0), jnp.maximum(tree.depths, 0), mask
    logits, hidden, cache = model.extend_tree(*given, cache)
    _check_logits("extend_tree", logits, tokens.shape)
    return logits, hidden, cache


def _check_logits(method: str, logits: Float[Array, "..."], batch: tuple[int, ...]) -> None:
    check_scores(f"The logits from model.{method}", logits, None)
    if logits.shape[:-1] != batch:
        raise ValueError(
            f"model.{method} must return logits of shape [{', '.join(map(str, batch))}, vocab], "
            f"got {logits.shape}."
        )
