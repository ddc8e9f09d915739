"""The gated delta rule (Yang et al., 2024), for many tokens at once.

Each head has a state `S[key, value]`. A token decays it, corrects what it recalls for the token's
key, and reads it:

    S = exp(log_decay) S;   update = beta (value - key S);   S += key^T update;   output = query S

An update depends linearly on those before it, so one triangular solve gives the updates of a whole
chunk. A tree is the same, with its mask of ancestors in the place of the triangle.
"""

import functools
import importlib
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32

from jaxdecode.reductions import platforms, vary_like

State: TypeAlias = Float32[Array, "rows heads key value"]
Values: TypeAlias = Float32[Array, "rows heads new value"]
CHUNK = 64
_FEW = 16  # Over so few tokens, a sum of products beats a `dot`, since XLA can fuse it.


class Tokens(NamedTuple):
    """The rule's inputs. A token whose `log_decay` and `beta` are 0 changes no state."""

    query: Float[Array, "rows heads new key"]
    key: Float[Array, "rows heads new key"]
    value: Float[Array, "rows heads new value"]
    log_decay: Float32[Array, "rows heads new"]
    beta: Float32[Array, "rows heads new"]


class Chunk(NamedTuple):
    """All that can be computed of some tokens before the state that they start from is known.

    Attributes:
      decays: the log of how far that state has decayed at each token.
      solve: takes the errors in what that state recalls to the updates.
      scores: how much of each update each token's query reads.
    """

    tokens: Tokens
    decays: Float32[Array, "rows heads new"]
    solve: Float32[Array, "rows heads new new"]
    scores: Float32[Array, "rows heads new new"]

    @classmethod
    def of(cls, tokens: Tokens, mask: Bool[Array, "rows new new"] | None = None) -> "Chunk":
        """By default a chain. In a tree, each token's ancestors must come before it."""
        query, key, _, log_decay, beta = tokens
        dot, new = _product_for(key), key.shape[2]
        sees = jnp.tri(new, dtype=bool)[None, None] if mask is None else mask[:, None]
        decays = jnp.where(sees, log_decay[:, :, None], 0).sum(3)
        between = jnp.exp(jnp.where(sees, decays[..., None] - decays[:, :, None], -jnp.inf))
        overlaps = beta[..., None] * between * dot("rhik,rhjk->rhij", key, key)
        solve = _inverse(overlaps, dot) * beta[:, :, None]
        return cls(tokens, decays, solve, between * dot("rhik,rhjk->rhij", query, key))

    def read(self, state: State) -> tuple[Values, Values]:
        """Each token's output, and its update."""
        dot, (query, key, value, *_) = _product_for(self.tokens.key), self.tokens

        def recalled(vectors: Array) -> Values:
            return jnp.exp(self.decays)[..., None] * dot("rhik,rhkv->rhiv", vectors, state)

        updates = _mixed(self.solve, value.astype(jnp.float32) - recalled(key), dot)
        return recalled(query) + _mixed(self.scores, updates, dot), updates

    def advance(self, state: State) -> tuple[State, tuple[Values, Values]]:
        """For a chain: the state after it, and what `read` gives."""
        outputs, updates = self.read(state)
        return updated(state, self.tokens.key, self.tokens.log_decay, updates), (outputs, updates)


def updated(
    state: Float32[Array, "*heads key value"],
    keys: Float[Array, "*heads new key"],
    log_decay: Float32[Array, "*heads new"],
    updates: Float32[Array, "*heads new value"],
) -> Float32[Array, "*heads key value"]:
    """The state after a chain of tokens whose updates are known."""
    later = lax.cumsum(log_decay, log_decay.ndim - 1, reverse=True)
    decayed = jnp.exp(later - log_decay)[..., None] * updates
    added = _product_for(keys)("...ik,...iv->...kv", keys, decayed)
    return jnp.exp(later[..., :1, None]) * state + added


def over_chain(state: State, tokens: Tokens) -> tuple[State, tuple[Values, Values]]:
    """`Chunk.advance` for any number of tokens, in linear time."""
    if (new := tokens.beta.shape[2]) <= CHUNK:
        return Chunk.of(tokens).advance(state)
    chunks = jax.vmap(Chunk.of, in_axes=2)(jax.tree.map(_chunked, tokens))
    state, results = lax.scan(lambda old, x: x.advance(old), vary_like(state, tokens), chunks)
    return state, jax.tree.map(lambda x: _joined(jnp.moveaxis(x, 0, 2), new), results)


def over_prompt(state: State, tokens: Tokens) -> tuple[State, Float[Array, "rows heads new value"]]:
    """The state after a chain, and its outputs. On Hopper a kernel goes from chunk to chunk."""
    *_, new, key_size = tokens.key.shape
    suits = new > CHUNK and tokens.key.dtype == jnp.bfloat16 and platforms.is_on_one_device(state)
    if not (suits and platforms.has_tensor_core_kernels()):
        return _in_xla(state, tokens)
    if key_size not in _kernel().KEY_SIZES or tokens.value.shape[3] % _kernel().TILE:
        return _in_xla(state, tokens)

    def fastest(given: dict[str, Any]) -> tuple[State, Array]:
        like = given["state"], given["tokens"].value
        return platforms.by_platform(_in_mosaic, _in_xla, like, **given)

    run = platforms.differentiated_as(fastest, lambda given: _in_xla(**given))
    return run({"state": state, "tokens": tokens})


def _in_xla(state: State, tokens: Tokens) -> tuple[State, Array]:
    state, (outputs, _) = over_chain(state, tokens)
    return state, outputs.astype(tokens.value.dtype)


def _in_mosaic(state: State, tokens: Tokens) -> tuple[State, Array]:
    """XLA does what it can for all chunks at once. The kernel's heads are those of all rows."""
    rows, heads, new = tokens.beta.shape
    chunks = Chunk.of(jax.tree.map(lambda x: lax.collapse(_chunked(x), 0, 2), tokens))
    (query, key, value, *_), decays, solve, scores = chunks

    def scaled(array: Array, factors: Array) -> Array:
        return (array.astype(jnp.float32) * factors).astype(key.dtype)

    since_start, until_end = jnp.exp(decays), jnp.exp(decays[..., -1:] - decays)
    prepared = _kernel().Chunks(
        values=jnp.einsum("hcjv,hcij->hcvi", value, solve.astype(key.dtype)),
        corrections=scaled(solve, -since_start[:, :, None]) @ key,
        queries=scaled(query, since_start[..., None]),
        scores=scores.astype(key.dtype),
        keys=scaled(key, until_end[..., None]),
    )
    after, outputs = _kernel().advance(lax.collapse(state, 0, 2).mT, prepared, since_start[..., -1])
    outputs = outputs.mT.reshape(rows, heads, -1, CHUNK, value.shape[3])
    return after.mT.reshape(state.shape), _joined(outputs, new)


def _kernel() -> ModuleType:
    return importlib.import_module("pallas_kernels.mosaic.delta")


def _chunked(
    array: Float[Array, "rows heads new ..."],
) -> Float[Array, "rows heads chunks chunk ..."]:
    padding = [(0, -size % CHUNK * (axis == 2)) for axis, size in enumerate(array.shape)]
    return jnp.pad(array, padding).reshape(*array.shape[:2], -1, CHUNK, *array.shape[3:])


def _joined(array: Array, new: int) -> Array:
    """The inverse of `_chunked`."""
    return lax.collapse(array, 2, 4)[:, :, :new]


def _inverse(overlaps: Float32[Array, "... new new"], dot: Any) -> Float32[Array, "... new new"]:
    """That of the identity plus the part below the diagonal, from those of its two halves.

    It takes only matrix products, which a GPU runs far faster than a solver's many small steps.
    """
    if (new := overlaps.shape[-1]) == 1:
        return jnp.ones_like(overlaps)
    half = -(-new // 2)
    even = jnp.pad(overlaps, [(0, 0)] * (overlaps.ndim - 2) + [(0, new % 2)] * 2)
    halves = jnp.stack([even[..., :half, :half], even[..., half:, half:]], axis=-3)
    (first, second), joining = jnp.unstack(_inverse(halves, dot), axis=-3), even[..., half:, :half]
    if 2 * half <= _FEW:
        terms = (
            second[..., None, None] * joining[..., None, :, :, None] * first[..., None, None, :, :]
        )
        corner = terms.sum((-3, -2))
    else:
        corner = dot("...ij,...jk->...ik", dot("...ij,...jk->...ik", second, joining), first)
    return jnp.block([[first, jnp.zeros_like(first)], [-corner, second]])[..., :new, :new]


def _mixed(weights: Float32[Array, "rows heads new new"], values: Values, dot: Any) -> Values:
    if weights.shape[3] <= _FEW:
        return (weights[..., None] * values[:, :, None]).sum(3)
    return dot("rhij,rhjv->rhiv", weights, values)


def _product_for(keys: Array) -> Any:
    """`einsum` into float32. Beside half-precision keys, a GPU's 10-bit mantissas lose nothing."""
    precision = lax.Precision.HIGHEST if keys.dtype.itemsize > 2 else lax.Precision.DEFAULT
    einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    def product(formula: str, a: Array, b: Array) -> Array:
        a, b = (a, b) if a.dtype == b.dtype else (a.astype(jnp.float32), b.astype(jnp.float32))
        return einsum(formula, a, b)

    return product
