"""A Flax NNX module as a `Module`."""

import functools
from typing import Any, cast

import jax
from flax import nnx
from jaxtyping import Array

from jaxdecode.attention import Heads
from jaxdecode.contract.flax.module import (
    AttentionCall,
    Keywords,
    Logits,
    Module,
    hooks_in_use,
    obstacle,
)
from jaxdecode.contract.protocols import Cache


def split(module: Any) -> tuple[Any, tuple[Any, Any]]:
    """The graph and the weights of a copy of a module, in evaluation mode and with no KV cache."""
    module = nnx.clone(module)
    module.eval()
    for _, layer in _layers(module, nnx.MultiHeadAttention):
        layer.cached_key = layer.cached_value = layer.cache_index = nnx.data(None)
    graph, state, parameters = cast(Any, nnx.split(module, nnx.Cache, ...))
    return graph, (parameters, state)


class NNXModule(Module):
    """Its state is its `nnx.Cache` variables."""

    def init_cache(self, weights: Any, max_length: int, inputs: Any) -> Cache:
        return nnx.state(self._decoding(weights, max_length), nnx.Cache)

    def step(
        self, weights: Any, token: Array, keywords: Keywords, cache: Cache
    ) -> tuple[Logits, Cache]:
        nnx.update(module := self._decoding(weights, max_length=1), cache)
        return module(token, **keywords), nnx.state(module, nnx.Cache)

    def _decoding(self, weights: Any, max_length: int) -> Any:
        module = nnx.merge(self.structure, *weights, copy=True)
        for _, layer in _layers(module, nnx.MultiHeadAttention):
            layer.decode = True
            layer.init_cache((1, max_length, layer.in_features), layer.dtype or layer.param_dtype)
        return module

    def _read(self, weights: Any, tokens: Array, keywords: Keywords) -> tuple[Logits, bool]:
        module = nnx.merge(self.structure, *weights, copy=True)
        for _, layer in _layers(module, nnx.Module) if self.as_trained else ():
            if getattr(layer, "decode", None) is True:
                layer.decode = False
        for hooked in (_HookedAttention, _HookedEmbed):
            for path, layer in _layers(module, hooked.__base__):
                layer.__class__, layer.hooked_path = _with_hook(layer.__class__, hooked), path
        before = jax.tree.leaves(nnx.state(module, nnx.Cache))
        logits = module(tokens, **keywords)
        after = jax.tree.leaves(nnx.state(module, nnx.Cache))
        return logits, list(map(id, before)) != list(map(id, after))


class _HookedAttention(nnx.MultiHeadAttention):
    """It keeps no cache, whatever its caller asks for."""

    hooked_path: str

    def __call__(self, *args: Any, decode: bool | None = None, **keywords: Any) -> Array:  # type: ignore[override]
        own, is_decoding = self.attention_fn, bool(self.decode if decode is None else decode)

        def attention_fn(
            query: Heads, key: Heads, value: Heads, mask: Any, **options: Any
        ) -> Heads:
            def run(query: Heads, key: Heads, value: Heads, mask: Any) -> Heads:
                return own(query, key, value, mask=mask, **options)

            is_causal = is_decoding or options.get("is_causal", False)
            if options.get("is_causal"):  # `run` gets it as a part of the mask.
                options["is_causal"] = False
            why = obstacle(own is nnx.dot_product_attention, options)
            call = AttentionCall(self.hooked_path, query, key, value, mask, is_causal, why, run)
            return hooks_in_use.value.attend(call)

        vars(self)["attention_fn"] = attention_fn
        try:
            return super().__call__(*args, decode=False, **keywords)
        finally:
            vars(self)["attention_fn"] = own


class _HookedEmbed(nnx.Embed):
    def __call__(self, inputs: Array, *args: Any, **keywords: Any) -> Array:
        hooks_in_use.value.embed(self.num_embeddings, inputs)
        return super().__call__(inputs, *args, **keywords)


@functools.cache
def _with_hook(kind: type, hooked: type) -> type:
    """A user's subclass keeps its own methods, and reaches the hook through `super`."""
    return hooked if kind is hooked.__base__ else type(kind.__name__, (kind, hooked), {})


def _layers(module: Any, kind: Any) -> list[tuple[str, Any]]:
    nodes = nnx.iter_graph(module)
    return [("/".join(map(str, path)), node) for path, node in nodes if isinstance(node, kind)]
