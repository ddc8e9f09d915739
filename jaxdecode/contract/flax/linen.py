"""A `flax.linen` module as a `Module`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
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


class LinenModule(Module):
    """It keeps its state in the `"cache"` collection, which it fills for itself."""

    def init_cache(self, weights: Any, max_length: int, inputs: Any) -> Cache:
        places = jnp.arange(max_length, dtype=jnp.int32)[None]
        keywords = self.keywords(places, inputs)
        return self.structure.init(jax.random.key(0), jnp.zeros_like(places), **keywords)["cache"]

    def step(
        self, weights: Any, token: Array, keywords: Keywords, cache: Cache
    ) -> tuple[Logits, Cache]:
        variables = weights[0] | {"cache": cache}
        logits, state = self.structure.apply(variables, token, mutable=["cache"], **keywords)
        return logits, state["cache"]

    def _read(self, weights: Any, tokens: Array, keywords: Keywords) -> tuple[Logits, bool]:
        module = _not_decoding(self.structure) if self.as_trained else self.structure
        with linen.intercept_methods(_intercept):
            logits, state = module.apply(weights[0], tokens, mutable=["cache"], **keywords)
        return logits, bool(jax.tree.leaves(state))


def _not_decoding(value: Any) -> Any:
    """The flag may be a field of the module, or of its config."""
    if not hasattr(type(value), "__dataclass_fields__"):
        return value
    names = [f.name for f in dataclasses.fields(value) if f.init and f.name != "parent"]
    old = {name: getattr(value, name) for name in names}
    new = {k: False if k == "decode" and v is True else _not_decoding(v) for k, v in old.items()}
    if not (changed := {name: each for name, each in new.items() if each is not old[name]}):
        return value
    is_module = isinstance(value, linen.Module)
    return value.clone(**changed) if is_module else dataclasses.replace(value, **changed)


def _intercept(call: Callable[..., Any], args: Any, kwargs: Keywords, context: Any) -> Any:
    layer, hooks = context.module, hooks_in_use.value
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    if isinstance(layer, linen.Embed):
        hooks.embed(layer.num_embeddings, *args, *kwargs.values())
    # A subclass calls its parent, and so comes here twice.
    if not isinstance(layer, linen.MultiHeadDotProductAttention) or "_is_hooked" in vars(layer):
        return call(*args, **kwargs)
    own, decode = layer.attention_fn, layer.decode
    has_einsums = layer.qk_attn_weights_einsum_cls or layer.attn_weights_value_einsum_cls
    is_stock = own is linen.dot_product_attention and not has_einsums

    @functools.wraps(linen.dot_product_attention)  # Flax passes what the signature names.
    def attention_fn(query: Heads, key: Heads, value: Heads, mask: Any, **options: Any) -> Heads:
        def run(query: Heads, key: Heads, value: Heads, mask: Any) -> Heads:
            named = {*inspect.signature(own).parameters, "module"}
            given = {k: v for k, v in (options | {"mask": mask}).items() if k in named}
            return own(query, key, value, **given)

        why = obstacle(is_stock, options)
        return hooks.attend(
            AttentionCall("/".join(layer.path), query, key, value, mask, decode, why, run)
        )

    vars(layer).update(decode=False, attention_fn=attention_fn, _is_hooked=True)  # It is frozen.
    try:
        return call(*args, **kwargs)
    finally:
        vars(layer).update(decode=decode, attention_fn=own)
        del vars(layer)["_is_hooked"]
