"""Giving each of an architecture's attention calls its layer of the cache.

A Python object that counted the calls would break under `lax.scan` or `jax.jit`, which trace a
layer once. So `attention` only leaves a mark in the traced program. `run` then evaluates that
program, and at each mark attends to the next layer and collects the new keys and values. The hidden
states that `attention.tap` marks are collected in the same way.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, Primitive, jaxprs_in_params
from jax.interpreters import batching
from jaxtyping import Array, ArrayLike, Float, Int32

from jaxdecode._core.pytrees import pytree, static
from jaxdecode.attention import Heads, Past, Weighting, attend
from jaxdecode.contract.decoder_cache import Layers
from jaxdecode.contract.layer_caches import KeysAndValues, LayerCache, Places

Jaxpr: TypeAlias = Any


@pytree
class Attention:
    """Causal self-attention, as `from_decoder` passes it. It can be an argument of `jax.jit`.

    Attributes:
      most_tokens: no row holds more, counting the new ones.
    """

    most_tokens: int = static(default=0)

    def __call__(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        *,
        scale: ArrayLike | None = None,
        window: ArrayLike | None = None,
        softcap: float | None = None,
        bias: Float[Array, "heads 2*reach+1"] | None = None,
    ) -> Heads:
        """See `from_decoder`."""
        _check(query, key, value, window, softcap, bias)
        scale = query.shape[3] ** -0.5 if scale is None else scale
        if isinstance(scale, jax.Array):
            query, scale = query * scale.astype(query.dtype), 1.0
        window = None if window is None else jnp.asarray(window, jnp.int32)
        weighting = Weighting(float(scale), softcap, window, bias)  # type: ignore[arg-type]
        # Rotary positions in float32 often widen the query and the key. The cache need not follow.
        leaves, tree = jax.tree.flatten(
            (query.astype(value.dtype), key.astype(value.dtype), value, weighting)
        )
        return _attention_p.bind(*leaves, tree=tree).astype(query.dtype)

    def tap(self, hidden: Float[Array, "batch new width"]) -> Float[Array, "batch new width"]:
        """Marks a layer's input for EAGLE, and returns it. See `from_decoder`."""
        if jnp.ndim(hidden) != 3:
            raise ValueError(
                f"attention.tap takes an array [batch, new, width], got shape {jnp.shape(hidden)}."
            )
        return _tap_p.bind(hidden)


def _check(query: Heads, key: Heads, value: Heads, window: Any, softcap: Any, bias: Any) -> None:
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and (query.shape[:2], query.shape[3]) == (key.shape[:2], key.shape[3])
        and query.shape[2] % key.shape[2] == 0
    ):
        raise ValueError(
            "attention takes a query, a key and a value of shape [batch, new, heads, size], where "
            f"the key's heads divide the query's. Got {query.shape}, {key.shape} and {value.shape}."
        )
    if jnp.ndim(window) if isinstance(window, jax.Array) else window is not None and window < 1:
        raise ValueError(f"window must be None or one positive integer, got {window}.")
    if softcap is not None and not (isinstance(softcap, int | float) and softcap > 0):
        raise ValueError(f"softcap must be None or a positive Python number, got {softcap}.")
    if bias is not None and (
        bias.ndim != 2 or len(bias) != query.shape[2] or not bias.shape[1] % 2
    ):
        raise ValueError(f"bias must have shape [heads, 2 * reach + 1], got {bias.shape}.")


def _refuse(*_: Any, **__: Any) -> Any:
    raise ValueError(
        "attention must be called by `apply` itself, or under lax.scan, jax.jit or jax.checkpoint. "
        "It cannot run under vmap, cond or while_loop, nor outside from_decoder. To vary a window "
        "between scanned layers, pass it as an array."
    )


def _result_type(query: Any, key: Any, value: Any, *_: Any, tree: Any) -> Any:
    return query.update(shape=(*query.shape[:3], value.shape[3]), weak_type=False)


_attention_p = Primitive("jaxdecode_attention")
_attention_p.def_abstract_eval(_result_type)
_attention_p.def_impl(_refuse)
batching.primitive_batchers[_attention_p] = _refuse

_tap_p = Primitive("jaxdecode_tap")
_tap_p.def_abstract_eval(lambda hidden: hidden)
_tap_p.def_impl(_refuse)
batching.primitive_batchers[_tap_p] = _refuse

MARKS = (_attention_p, _tap_p)


class Result(NamedTuple):
    """What one run of an architecture gives.

    Attributes:
      output: what it returned.
      last_operand: the input of its last matrix product.
      taps: the hidden states that it marked, in order.
      layers: what it would cache.
    """

    output: Any
    last_operand: Float[Array, "batch new width"] | None
    taps: list[Float[Array, "batch new width"]]
    layers: Layers


class _Collected(NamedTuple):
    """What the marks in a part of a program left. Each tap is a stack, as a scan leaves several."""

    layers: Layers
    taps: list[Float[Array, "count batch new width"]]


def _has_marks(eqn: Any) -> bool:
    inner = (each for body in jaxprs_in_params(eqn.params) for each in equations(body))
    return any(each.primitive in MARKS for each in (eqn, *inner))


def equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """All the operations of a program, and of those that it calls."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in_params(eqn.params):
            yield from equations(body)


def check_marks(jaxpr: Jaxpr) -> None:
    """Refuses a program whose marks stand where `run` could not reach them."""
    if any(eqn.primitive.name not in _RULES and _has_marks(eqn) for eqn in equations(jaxpr)):
        _refuse()


def run(apply: Callable[[Any], Array], arguments: Any, layers: Layers, places: Places) -> Result:
    """`apply(arguments)`, where each layer reads its part of the cache. Prompts have no cache."""
    closed, output_type = jax.make_jaxpr(apply, return_shape=True)(arguments)
    jaxpr, position = closed.jaxpr, _Position(layers, places, dict.fromkeys(layers, jnp.int32(0)))
    wanted = (*jaxpr.outvars, *_last_operand(jaxpr, places.positions.size))
    values, collected = _evaluate(
        jaxpr, wanted, position, [*closed.consts, *jax.tree.leaves(arguments)]
    )
    count = len(jaxpr.outvars)
    output = jax.tree.unflatten(jax.tree.structure(output_type), values[:count])
    taps = [tap for stack in collected.taps for tap in jnp.unstack(stack)]
    return Result(output, next(iter(values[count:]), None), taps, collected.layers)


def collect_taps(function: Callable[[Any], Any], arguments: Any) -> list[Array]:
    """The arrays that a function marks with `tap`, even inside `scan`. It may not attend."""
    closed = jax.make_jaxpr(function)(arguments)
    nowhere = _Position({}, None, {})  # type: ignore[arg-type]
    _, found = _evaluate(closed.jaxpr, (), nowhere, [*closed.consts, *jax.tree.leaves(arguments)])
    return [tap for stack in found.taps for tap in jnp.unstack(stack)]


def _last_operand(jaxpr: Jaxpr, tokens: int) -> list[Any]:
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive is lax.dot_general_p:
            shapes = {i: atom.aval.shape for i, atom in enumerate(eqn.invars)}
            return [
                eqn.invars[i] for i, s in shapes.items() if len(s) == 3 and s[0] * s[1] == tokens
            ]
    return []


class _Position(NamedTuple):
    """The cache, where the new tokens stand, and the index of the next layer of each kind."""

    layers: Layers
    places: Places
    indices: dict[str, Int32[Array, ""]]

    def after(self, new: Layers) -> "_Position":
        counts = {name: jax.tree.leaves(each)[0].shape[1] for name, each in new.items()}
        return self._replace(indices={n: i + counts.get(n, 0) for n, i in self.indices.items()})


def _evaluate(
    jaxpr: Jaxpr,
    wanted: tuple[Any, ...],
    position: _Position,
    operands: list[Any],
) -> tuple[list[Any], _Collected]:
    """`jax.core.eval_jaxpr`, but for the equations that hold a mark."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], operands, strict=True))
    collected: dict[str, list[LayerCache]] = {}
    taps: list[Array] = []

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        given, primitive = [read(atom) for atom in eqn.invars], eqn.primitive
        with eqn.ctx.manager:
            if _has_marks(eqn):
                rule = _RULES.get(primitive.name, _refuse)
                results, found = rule(eqn, position, given)
                position, taps = position.after(found.layers), taps + found.taps
                for shape, each in found.layers.items():
                    collected.setdefault(shape, []).append(each)
            else:
                results = primitive.bind(*given, **primitive.get_bind_params(eqn.params))
                results = results if primitive.multiple_results else [results]
        known.update(zip(eqn.outvars, results, strict=True))
    stacked = {
        shape: jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *layers)
        for shape, layers in collected.items()
    }
    return [read(atom) for atom in wanted], _Collected(stacked, taps)


def _attend(eqn: Any, position: _Position, given: list[Any]) -> tuple[list[Any], _Collected]:
    query, key, value, weighting = jax.tree.unflatten(eqn.params["tree"], given)
    name = f"{key.shape[2]} heads of {key.shape[3]} and {value.shape[3]} in {key.dtype}"
    cache, (positions, *_) = position.layers.get(name), position.places
    if key.shape[0] * key.shape[1] != positions.size:
        raise ValueError(
            "attention needs a query for each of the tokens that `apply` was given, in the axes "
            f"[batch, new]. Got shape {query.shape} for {positions.size} tokens."
        )
    new = KeysAndValues.of_layer(*(x.reshape(*positions.shape, *x.shape[2:]) for x in (key, value)))
    past = Past(positions, mask=None, own=None, shared=None)
    if isinstance(cache, KeysAndValues):
        past = cache.past(position.places, new)
    output = attend(query, key, value, past, jnp.int32(position.indices.get(name, 0)), weighting)
    if past.own is None:
        # With the barrier, XLA packs a long prompt's scratch memory on a GPU into half as much.
        new = lax.optimization_barrier(new)
    return [output], _Collected({name: new}, taps=[])


def _tap(eqn: Any, position: _Position, given: list[Any]) -> tuple[list[Any], _Collected]:
    return given, _Collected(layers={}, taps=[given[0][None]])


def _call(body: Jaxpr, position: _Position, given: list[Any]) -> tuple[list[Any], _Collected]:
    jaxpr: Jaxpr = getattr(body, "jaxpr", body)
    constants = getattr(body, "consts", ())
    return _evaluate(jaxpr, tuple(jaxpr.outvars), position, [*constants, *given])


# Layers that share a jitted function share its traced body, and so are evaluated once too.
_jitted_call = jax.jit(_call, static_argnums=0)


def _scan(eqn: Any, position: _Position, given: list[Any]) -> tuple[list[Any], _Collected]:
    params, body = eqn.params, eqn.params["jaxpr"]
    jaxpr = getattr(body, "jaxpr", body)
    # A scan's operands are constants, carries and then scanned arrays, which lose an axis inside.
    # Its results are carries, and then stacked arrays.
    scanned = sum(jnp.ndim(x) != var.aval.ndim for x, var in zip(given, jaxpr.invars, strict=True))
    carried = sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, jaxpr.outvars, strict=True)
    )
    constants = given[: len(given) - scanned - carried]

    def step(carry: Any, slices: list[Any]) -> Any:
        at = position._replace(indices=carry[0])
        results, found = _call(body, at, [*constants, *carry[1], *slices])
        return (at.after(found.layers).indices, results[:carried]), (results[carried:], found)

    (_, carries), (stacked, found) = lax.scan(
        step,
        (position.indices, given[len(constants) : len(constants) + carried]),
        given[len(constants) + carried :],
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )

    if params["reverse"]:
        found = jax.tree.map(lambda array: array[::-1], found)
    layers = jax.tree.map(lambda array: lax.collapse(array.swapaxes(0, 1), 1, 3), found.layers)
    taps = [lax.collapse(jnp.concatenate(found.taps, axis=1), 0, 2)] if found.taps else []
    return [*carries, *stacked], _Collected(layers, taps)


def _checkpoint(eqn: Any, position: _Position, given: list[Any]) -> tuple[list[Any], _Collected]:
    """It stays a checkpoint, which saves memory when `score` is differentiated."""
    body = functools.partial(_call, eqn.params["jaxpr"])
    return jax.checkpoint(body, policy=eqn.params["policy"])(position, given)


_RULES: dict[str, Callable[..., tuple[list[Any], _Collected]]] = {
    _attention_p.name: _attend,
    _tap_p.name: _tap,
    "scan": _scan,
    "jit": lambda eqn, *rest: _jitted_call(eqn.params["jaxpr"], *rest),
    "remat2": _checkpoint,
    "closed_call": lambda eqn, *rest: _call(eqn.params["call_jaxpr"], *rest),
}
