"""Adapters for models that were not written for these loops.

Such a model takes one token at a time and keeps one position for its whole batch. So it is run on
a batch of one, under `vmap`. Each row then has a position of its own, prompts of different lengths
need no mask, and every leaf of the cache has the batch as its first axis, whatever it had before.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.loops.model import Cache, SpeculativeModel
from jaxdecode.reductions import vary_like

Weights: TypeAlias = Any
Logits: TypeAlias = Float[Array, " vocab"]
Step: TypeAlias = Callable[
    [Weights, Int32[Array, ""], Int32[Array, ""], Cache], tuple[Logits, Cache]
]
Rewind: TypeAlias = Callable[[Cache, Int32[Array, ""]], Cache]


@pytree
class _Rowwise:
    """A `Model` whose cache is each row's position, and each row's own cache."""

    weights: Weights
    step: Step = static()
    init_cache: Callable[[Weights, int], Cache] | None = static()
    rewind: Rewind | None = static()

    def prefill(
        self, prompts: Int32[Array, "batch length"], max_new_tokens: int
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        batch, length = prompts.shape
        own = self.init_cache(self.weights, length + max_new_tokens) if self.init_cache else None
        cache = jax.tree.map(lambda leaf: lax.broadcast(leaf, (batch,)), (jnp.int32(0), own))
        logits = jnp.zeros_like(jax.eval_shape(self.decode, prompts[:, 0], cache)[0])

        def read(old: Any, tokens: Int32[Array, " batch"]) -> tuple[Any, None]:
            new = self.decode(jnp.maximum(tokens, 0), old[1])
            choose = jax.vmap(jnp.where)
            return jax.tree.map(lambda a, b: choose(tokens >= 0, a, b), new, old), None

        return lax.scan(read, vary_like((logits, cache), (prompts, self.weights)), prompts.T)[0]

    def decode(
        self, tokens: Int32[Array, " batch"], cache: Cache
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        positions, own = cache
        logits, own = jax.vmap(self.step, (None, 0, 0, 0))(self.weights, tokens, positions, own)
        return logits, (positions + 1, own)

    def extend(
        self, tokens: Int32[Array, "batch new"], cache: Cache
    ) -> tuple[Float[Array, "batch new vocab"], Cache]:
        cache, logits = lax.scan(lambda old, new: self.decode(new, old)[::-1], cache, tokens.T)
        return logits.swapaxes(0, 1), cache

    def drop(self, cache: Cache, counts: Int32[Array, " batch"]) -> Cache:
        positions, own = cache
        if own is not None and self.rewind is None:
            raise ValueError(
                "Speculation must drop tokens from the cache: give from_step `rewind=`."
            )
        return positions - counts, jax.vmap(self.rewind)(own, counts) if self.rewind else own


def from_step(
    step: Step,
    weights: Weights = None,
    *,
    init_cache: Callable[[Weights, int], Cache] | None = None,
    rewind: Rewind | None = None,
) -> SpeculativeModel:
    """A `Model` from a function that advances one sequence by one token.

    Build it once and reuse it: a new function means a new compilation.

    Args:
      step: `(weights, token, position, cache) -> (logits[vocab], cache)`, with scalar `token` and
        `position`.
      weights: any pytree.
      init_cache: `(weights, max_length) -> cache`, for one sequence. By default it is `None`.
      rewind: `(cache, count) -> cache`, which forgets the last tokens. Only speculation needs it.
        A cache that is indexed by `position` can return itself.

    Example:
      >>> bigrams = 100 * jnp.eye(3)[::-1]
      >>> model = jd.from_step(lambda table, token, position, cache: (table[token], cache), bigrams)
      >>> jd.generate(jax.random.key(0), model, [[0]], max_new_tokens=3).tokens
      Array([[2, 0, 2]], dtype=int32)
    """
    return _Rowwise(weights, step, init_cache, rewind)


def from_linen(
    module: Any, variables: Any, *, positions: str | None = None, **arguments: Any
) -> SpeculativeModel:
    """A `Model` from a `flax.linen` module whose attention has `decode=True`.

    Args:
      module: maps `tokens[batch, length]` to `logits[batch, length, vocab]`, and keeps its state
        in the `"cache"` collection.
      variables: its variables, such as `{"params": ...}`. A cache among them is ignored.
      positions: the name of its argument for `positions[batch, length]`, if it has one.
      **arguments: further constant arguments for each call, such as `deterministic=True`.
    """

    def init_cache(_: Weights, max_length: int) -> Cache:
        places = jnp.arange(max_length, dtype=jnp.int32)[None]
        keywords = _keywords(arguments, positions, places)
        fresh = module.init(jax.random.key(0), jnp.zeros_like(places), **keywords)
        if "cache" not in fresh:
            raise ValueError("module keeps no cache. Build its attention with decode=True.")
        return fresh["cache"]

    def step(weights: Weights, token: Array, position: Array, cache: Cache) -> tuple[Logits, Cache]:
        keywords = _keywords(arguments, positions, position[None, None])
        inputs = {**weights, "cache": cache}
        logits, changed = module.apply(inputs, token[None, None], mutable=["cache"], **keywords)
        return logits[0, 0], changed["cache"]

    weights = {name: tree for name, tree in variables.items() if name != "cache"}
    return from_step(step, weights, init_cache=init_cache, rewind=_rewind_flax)


def from_nnx(module: Any, *, positions: str | None = None, **arguments: Any) -> SpeculativeModel:
    """A `Model` from a Flax NNX module built on `nnx.MultiHeadAttention`.

    It takes a copy of the module, in evaluation and decoding mode, and sets up its caches.

    Args:
      module: maps `tokens[batch, length]` to `logits[batch, length, vocab]`.
      positions: the name of its argument for `positions[batch, length]`, if it has one.
      **arguments: further constant arguments for each call.
    """
    from flax import nnx

    def attention_of(module: Any) -> list[Any]:
        nodes = (node for _, node in nnx.iter_graph(module))
        return [node for node in nodes if isinstance(node, nnx.MultiHeadAttention)]

    def set_up(module: Any, max_length: int) -> Any:
        for attention in attention_of(module):
            attention.decode = True
            dtype = attention.dtype or attention.param_dtype
            attention.init_cache((1, max_length, attention.in_features), dtype)
        return module

    if not attention_of(module):
        raise ValueError("module has no nnx.MultiHeadAttention. Use jd.from_step for other caches.")
    with jax.transfer_guard_host_to_device("allow"):  # Flax fills a cache from Python's zero.
        module = set_up(nnx.clone(module), 1)
    module.eval()
    graph, first_cache, weights = cast(Any, nnx.split(module, nnx.Cache, ...))

    def init_cache(weights: Weights, max_length: int) -> Cache:
        fresh = nnx.merge(graph, first_cache, weights, copy=True)
        return nnx.state(set_up(fresh, max_length), nnx.Cache)

    def step(weights: Weights, token: Array, position: Array, cache: Cache) -> tuple[Logits, Cache]:
        merged = nnx.merge(graph, cache, weights, copy=True)
        logits = merged(token[None, None], **_keywords(arguments, positions, position[None, None]))
        return logits[0, 0], nnx.state(merged, nnx.Cache)

    return from_step(step, weights, init_cache=init_cache, rewind=_rewind_flax)


def _rewind_flax(cache: Cache, count: Int32[Array, ""]) -> Cache:
    """Flax's attention masks its keys and values by an index, so moving that back is enough."""

    def rewind(path: Any, leaf: Array) -> Array:
        name = jax.tree_util.keystr(path)
        if "cache_index" in name:
            return leaf - count.astype(leaf.dtype)
        if "cached_key" in name or "cached_value" in name:
            return leaf
        raise ValueError(f"Speculation cannot drop tokens from cache{name}. Use jd.from_step.")

    return jax.tree.map_with_path(rewind, cache)


def _keywords(
    arguments: dict[str, Any], name: str | None, positions: Int32[Array, "1 length"]
) -> dict[str, Any]:
    return arguments if name is None else arguments | {name: positions}
