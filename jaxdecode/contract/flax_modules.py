"""Models from Flax modules that are built on Flax's own attention.

Such a module is run as a decoder, with our attention in the place of Flax's. One that keeps other
state, or changes how attention works, is run a token at a time on Flax's own cache.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxdecode._core.pytrees import hide_constants, reveal_constants
from jaxdecode.attention import Heads
from jaxdecode.contract.decoder_model import DecoderModel, from_decoder
from jaxdecode.contract.protocols import Cache
from jaxdecode.contract.stepwise import Stepwise
from jaxdecode.contract.tracing import Attention, count_calls

Keywords: TypeAlias = dict[str, Any]
Logits: TypeAlias = Float[Array, "batch new vocab"]


def from_linen(
    module: Any,
    variables: Any,
    *,
    positions: str | None = None,
    example_inputs: Keywords | None = None,
    **arguments: Any,
) -> DecoderModel | Stepwise:
    """A model from a `flax.linen` module whose self-attention has `decode=True`.

    Its `route` is `"decoder"` if it gets all that `from_decoder` gives. Otherwise it is `"step"`,
    as from `from_step`, and its `reason` says why.

    Args:
      module: maps `tokens[batch, length]` to `logits[batch, length, vocab]`, and keeps its state
        in the `"cache"` collection.
      variables: its variables, such as `{"params": ...}`. A cache among them is ignored.
      positions: the name of its argument for `positions[batch, length]`, if it has one.
      example_inputs: if loops will be given `inputs=`, a dictionary like theirs. Its entries are
        passed to the module by name.
      **arguments: further constant arguments for each call, such as `deterministic=True`.
    """
    from flax import linen

    keywords = functools.partial(_keywords, arguments, positions)

    def intercept(call: Callable[..., Any], args: Any, kwargs: Keywords, context: Any) -> Any:
        layer = context.module
        is_attention = isinstance(layer, linen.MultiHeadDotProductAttention)
        if not (is_attention and context.method_name == "__call__" and layer.decode):
            return call(*args, **kwargs)
        einsums = (getattr(layer, f"{name}_einsum_cls", None) for name in _LINEN_EINSUMS)
        if layer.attention_fn is not linen.dot_product_attention or any(einsums):
            raise ValueError("it has an attention function of its own")
        vars(layer).update(decode=False, attention_fn=_attention_fn)  # The module is frozen.
        try:
            return call(*args, **kwargs)
        finally:
            vars(layer).update(decode=True, attention_fn=linen.dot_product_attention)

    def apply(
        weights: Any, tokens: Array, places: Array, _: Attention, inputs: Any = None
    ) -> Logits:
        with linen.intercept_methods(intercept):
            logits, state = module.apply(
                weights, tokens, mutable=["cache"], **keywords(places, inputs)
            )
        if jax.tree.leaves(state):
            raise ValueError("its cache holds more than attention's keys and values")
        return logits

    def init_cache(_: Any, max_length: int, inputs: Any) -> Cache:
        places = jnp.arange(max_length, dtype=jnp.int32)[None]
        fresh = module.init(jax.random.key(0), jnp.zeros_like(places), **keywords(places, inputs))
        if "cache" not in fresh:
            raise ValueError("module keeps no cache. Build its attention with decode=True.")
        return fresh["cache"]

    def step(weights: Any, token: Array, place: Array, cache: Cache, inputs: Any) -> Any:
        variables = {**weights, "cache": cache}
        logits, state = module.apply(variables, token, mutable=["cache"], **keywords(place, inputs))
        return logits, state["cache"]

    weights = {name: tree for name, tree in variables.items() if name != "cache"}
    if (reason := _obstacle(apply, weights, example_inputs)) is None:
        return from_decoder(apply, weights)
    return _stepwise(step, weights, init_cache, reason)


_LINEN_EINSUMS = ("qk_attn_weights", "attn_weights_value")


def from_nnx(
    module: Any,
    *,
    positions: str | None = None,
    example_inputs: Keywords | None = None,
    **arguments: Any,
) -> DecoderModel | Stepwise:
    """A model from a Flax NNX module built on `nnx.MultiHeadAttention`.

    It takes a copy of the module, in evaluation mode. The result is as from `from_linen`.

    Args:
      module: maps `tokens[batch, length]` to `logits[batch, length, vocab]`.
      positions: the name of its argument for `positions[batch, length]`, if it has one.
      example_inputs: see `from_linen`. Attention whose keys come from another array than its
        queries is then taken as cross-attention.
      **arguments: further constant arguments for each call.
    """
    from flax import nnx

    keywords = functools.partial(_keywords, arguments, positions)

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

    def apply(
        weights: Any, tokens: Array, places: Array, _: Attention, inputs: Any = None
    ) -> Logits:
        merged = nnx.merge(graph, first_cache, weights, copy=True)
        layers = attention_of(merged)
        if len(jax.tree.leaves(first_cache)) != 3 * len(layers):  # Keys, values and an index.
            raise ValueError("its cache holds more than attention's keys and values")
        for layer in layers:
            is_stock = type(layer).__call__ is nnx.MultiHeadAttention.__call__
            if not is_stock or layer.attention_fn is not nnx.dot_product_attention:
                raise ValueError("it has an attention function of its own")
            layer.__class__ = _on_our_attention(type(layer), has_inputs=inputs is not None)  # type: ignore[arg-type]
            layer.cached_key = layer.cached_value = layer.cache_index = None
        return merged(tokens, **keywords(places, inputs))

    def init_cache(weights: Any, max_length: int, inputs: Any) -> Cache:
        fresh = nnx.merge(graph, first_cache, weights, copy=True)
        return nnx.state(set_up(fresh, max_length), nnx.Cache)

    def step(weights: Any, token: Array, place: Array, cache: Cache, inputs: Any) -> Any:
        merged = nnx.merge(graph, cache, weights, copy=True)
        return merged(token, **keywords(place, inputs)), nnx.state(merged, nnx.Cache)

    if (reason := _obstacle(apply, weights, example_inputs)) is None:
        return from_decoder(apply, weights)
    return _stepwise(step, weights, init_cache, reason)


@functools.cache
def _on_our_attention(stock: Any, has_inputs: bool) -> type:
    """A subclass of NNX's attention layer that keeps no cache, whatever its caller asks for."""

    def call(
        self: Any, inputs_q: Array, inputs_k: Any = None, *args: Any, **keywords: Any
    ) -> Array:
        is_cross = has_inputs and inputs_k is not None and inputs_k is not inputs_q
        flax_attention = self.attention_fn
        if not is_cross:
            self.attention_fn = _attention_fn
        try:
            return stock.__call__(self, inputs_q, inputs_k, *args, **keywords | {"decode": False})
        finally:
            self.attention_fn = flax_attention

    return type(stock.__name__, (stock,), {"__call__": call})


def _attention_fn(
    query: Heads, key: Heads, value: Heads, mask: Any = None, deterministic: bool = True, **_: Any
) -> Heads:
    """Flax's `attention_fn`. Our causal mask takes the place of the module's own."""
    if mask is not None and mask.shape[-1] not in (1, key.shape[1]):
        raise ValueError("it masks the slots of Flax's cache")
    if not deterministic:
        raise ValueError("its attention has dropout on")
    return Attention()(query, key, value)


def _obstacle(apply: Callable[..., Logits], weights: Any, inputs: Keywords | None) -> str | None:
    """Why a module cannot run as a decoder, if it cannot. This traces it, and computes nothing."""
    tokens = jax.ShapeDtypeStruct((2, 3), jnp.int32)
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype), inputs)

    def read(weights: Any, tokens: Array, inputs: Any) -> Logits:
        return apply(reveal_constants(weights), tokens, tokens, Attention(), inputs)

    try:
        traced = jax.make_jaxpr(read)(hide_constants(weights), tokens, inputs)
    except Exception as error:  # A module that is written for one token can fail in any way.
        return str(error).partition("\n")[0].rstrip(".") or repr(error)
    if [each.shape[:-1] for each in traced.out_avals] != [tokens.shape]:
        return "it does not give logits for each of several tokens"
    return None if count_calls(traced.jaxpr) else "it has no self-attention with decode=True"


def _stepwise(
    step: Callable[..., Any], weights: Any, init_cache: Callable[..., Cache], reason: str
) -> Stepwise:
    """A model on Flax's own cache, beside which a row keeps its inputs."""

    def init_row(weights: Any, max_length: int, inputs: Any = None) -> Cache:
        inputs = jax.tree.map(lambda leaf: leaf[None], inputs)
        return init_cache(weights, max_length, inputs), inputs

    def step_row(weights: Any, token: Array, position: Array, cache: Cache) -> tuple[Array, Cache]:
        state, inputs = cache
        logits, state = step(weights, token[None, None], position[None, None], state, inputs)
        return logits[0, 0], (state, inputs)

    return Stepwise(weights, step_row, init_row, _rewind, reason)


def _rewind(cache: Cache, count: Int32[Array, ""]) -> Cache:
    """Flax's attention masks its keys and values by an index, so moving that back is enough."""

    def rewind(path: Any, leaf: Array) -> Array:
        name = jax.tree_util.keystr(path)
        if "cache_index" in name:
            return leaf - count.astype(leaf.dtype)
        if "cached_key" in name or "cached_value" in name:
            return leaf
        raise ValueError(f"Speculation cannot drop tokens from cache{name}. Use jd.from_step.")

    state, inputs = cache
    return jax.tree.map_with_path(rewind, state), inputs


def _keywords(
    arguments: Keywords, name: str | None, positions: Int32[Array, "batch new"], inputs: Any
) -> Keywords:
    if not isinstance(inputs, dict | None):
        raise TypeError("For a Flax module, inputs must be a dictionary of its arguments, by name.")
    return arguments | (inputs or {}) | ({} if name is None else {name: positions})
