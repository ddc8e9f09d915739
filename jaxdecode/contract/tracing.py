"""Running an architecture's traced program, and giving each of its `marks` its layer of the cache.

At each mark, `run` reads the next layer of that kind and collects what the new tokens would add.
The hidden states that `attention.tap` marks are collected in the same way.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params
from jaxtyping import Array, Float, Int32

from jaxdecode._core import explicit
from jaxdecode.attention import Heads, Past, attend
from jaxdecode.contract import marks, recurrence
from jaxdecode.contract.decoder_cache import Layers, New
from jaxdecode.contract.layer_caches import KeysAndValues, NewTokens, Places, Window

Jaxpr: TypeAlias = Any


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
    layers: New


class _Collected(NamedTuple):
    """What the marks in a part of a program left. Each tap is a stack, as a scan leaves several."""

    layers: New
    taps: list[Float[Array, "count batch new width"]]


def _has_marks(eqn: Any) -> bool:
    return eqn.primitive in _MARKS or any(map(_calls_marks, jaxprs_in_params(eqn.params)))


def _calls_marks(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive in _MARKS for eqn in equations(jaxpr))


def equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """All the operations of a program, and of those that it calls."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in_params(eqn.params):
            yield from equations(body)


def check_marks(jaxpr: Jaxpr) -> None:
    """Refuses a program whose marks stand where `run` could not reach them."""
    for eqn in equations(jaxpr):
        if eqn.primitive.name not in _CALLS and any(
            map(_calls_marks, jaxprs_in_params(eqn.params))
        ):
            marks.refuse()


def run(apply: Callable[[Any], Array], arguments: Any, layers: Layers, places: Places) -> Result:
    """`apply(arguments)`, where each layer reads its part of the cache. Prompts have no cache."""
    closed, output_type = jax.make_jaxpr(apply, return_shape=True)(arguments)
    jaxpr, position = closed.jaxpr, _Position(layers, places, dict.fromkeys(layers, jnp.int32(0)))
    wanted = (*jaxpr.outvars, *_last_operand(jaxpr, places.positions.size))
    values, collected = _evaluate(
        jaxpr, wanted, position, [*closed.consts, *jax.tree.leaves(arguments)]
    )
    count, values = len(jaxpr.outvars), explicit.as_in_loop(values)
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

    layers: dict[str, Any]
    places: Places
    indices: dict[str, Int32[Array, ""]]

    def after(self, new: New) -> "_Position":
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
    collected: dict[str, list[NewTokens]] = {}
    taps: list[Array] = []

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        given, primitive = [read(atom) for atom in eqn.invars], eqn.primitive
        if _has_marks(eqn):  # Our part runs on our mesh, though the architecture's may be explicit.
            results, found = _with_cache(eqn, position, explicit.as_in_loop(given))
            results = explicit.as_in_program(results, eqn.outvars)
            position, taps = position.after(found.layers), taps + found.taps
            for shape, each in found.layers.items():
                collected.setdefault(shape, []).append(each)
        else:
            with eqn.ctx.manager:
                results = primitive.bind(*given, **primitive.get_bind_params(eqn.params))
            results = results if primitive.multiple_results else [results]
        known.update(zip(eqn.outvars, results, strict=True))
    stacked = {
        shape: jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *layers)
        for shape, layers in collected.items()
    }
    return [read(atom) for atom in wanted], _Collected(stacked, taps)


def _with_cache(eqn: Any, position: _Position, given: list[Any]) -> tuple[list[Any], _Collected]:
    if eqn.primitive not in _MARKS:
        return _CALLS.get(eqn.primitive.name, marks.refuse)(eqn, position, given)
    params = dict(eqn.params)
    return _MARKS[eqn.primitive](position, jax.tree.unflatten(params.pop("tree"), given), **params)


def _by_row(position: _Position, arrays: Any) -> Any:
    """An architecture sees a prompt's beams or samples side by side, as one row."""
    shape = position.places.positions.shape

    def reshaped(array: Array) -> Array:
        if array.shape[0] * array.shape[1] != shape[0] * shape[1]:
            raise ValueError(
                "attention needs a value for each of the tokens that `apply` was given, in the "
                f"axes [batch, new]. Got shape {array.shape} for {shape[0] * shape[1]} tokens."
            )
        return array.reshape(*shape, *array.shape[2:])

    return jax.tree.map(reshaped, arrays)


def _keys_and_values(
    position: _Position, key: Heads, value: Heads, window: int | None
) -> tuple[str, KeysAndValues]:
    """The name of their kind of layer, and one layer of it."""
    name = f"{key.shape[2]} heads of {key.shape[3]} and {value.shape[3]} in {key.dtype}"
    new = KeysAndValues.of_layer(*_by_row(position, (key, value)))
    if window is None:
        return name, new
    return f"{name}, within {window}", Window(new.keys, new.values, size=window)


def _cache(position: _Position, operands: Any, window: int | None) -> tuple[list[Any], _Collected]:
    name, new = _keys_and_values(position, *operands, window)  # type: ignore[call-arg]
    if name not in position.layers:
        # With the barrier, XLA packs a long prompt's scratch memory on a GPU into half as much.
        new = lax.optimization_barrier(new)
    return [jnp.int32(position.indices.get(name, 0))], _Collected({name: new}, taps=[])


def _attend(position: _Position, operands: Any, window: int | None) -> tuple[list[Any], _Collected]:
    query, key, value, layer, weighting = operands
    name, new = _keys_and_values(position, key, value, window)
    past = Past(position.places.positions, mask=None, own=None, shared=None)
    if name in position.layers:
        past = position.layers[name].past(position.places, new)
    return [attend(query, key, value, past, layer, weighting)], _Collected({}, taps=[])


def _recur(
    position: _Position, rule: recurrence.Recurrence, initial: Any, inputs: Any
) -> tuple[list[Any], _Collected]:
    """Runs a recurrent layer from its cached states. `initial` is one row's before any token."""
    shapes = (f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(initial))
    name, places = f"{type(rule).__name__} of {', '.join(shapes)}", position.places
    shape, inputs = jax.tree.leaves(inputs)[0].shape[:2], _by_row(position, inputs)
    states = fresh = jax.tree.map(lambda x: lax.broadcast(x, places.positions.shape[:1]), initial)
    if name in position.layers:
        states = jax.tree.map(lambda x: x[:, position.indices[name]], position.layers[name].arrays)
    if places.counts is None:
        new, outputs = rule.over_drafts(states, inputs, places.mask)
    else:
        states = recurrence.where(places.positions[:, 0] == 0, fresh, states)
        states, outputs = rule.over_prompts(states, inputs, places.counts, places.follows)
        new = recurrence.States(states)
    results = [each.reshape(*shape, *each.shape[2:]) for each in jax.tree.leaves(outputs)]
    return results, _Collected({name: jax.tree.map(lambda x: x[:, None], new)}, taps=[])


def _previous(position: _Position, x: Array, count: int) -> tuple[list[Any], _Collected]:
    return _recur(position, recurrence.Previous(), jnp.zeros((count, *x.shape[2:]), x.dtype), x)


def _scan_tokens(position: _Position, operands: Any, step: Jaxpr) -> tuple[list[Any], _Collected]:
    constants, initial, inputs = operands

    def one_token(state: list[Array], token: list[Array]) -> tuple[list[Array], list[Array]]:
        typed = explicit.as_in_program(constants, step.constvars)
        results = jax.core.eval_jaxpr(step, typed, *state, *token)
        return results[: len(state)], results[len(state) :]

    return _recur(position, recurrence.Scan(one_token), initial, inputs)


def _delta_rule(position: _Position, tokens: Any) -> tuple[list[Any], _Collected]:
    initial = jnp.zeros((*tokens.key.shape[2:], tokens.value.shape[3]), jnp.float32)
    return _recur(position, recurrence.DeltaRule(), initial, tokens)


def _tap(position: _Position, hidden: Array) -> tuple[list[Any], _Collected]:
    return [hidden], _Collected(layers={}, taps=[hidden[None]])


def _call(body: Jaxpr, position: _Position, given: list[Any]) -> tuple[list[Any], _Collected]:
    jaxpr: Jaxpr = getattr(body, "jaxpr", body)
    constants = getattr(body, "consts", ())
    operands = [*constants, *explicit.as_in_program(given, jaxpr.invars)]
    results, found = _evaluate(jaxpr, tuple(jaxpr.outvars), position, operands)
    return explicit.as_in_loop(results), found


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


_MARKS: dict[Any, Callable[..., tuple[list[Any], _Collected]]] = {
    marks.cache_p: _cache,
    marks.attend_p: _attend,
    marks.previous_p: _previous,
    marks.scan_p: _scan_tokens,
    marks.delta_rule_p: _delta_rule,
    marks.tap_p: _tap,
}
_CALLS: dict[str, Callable[..., tuple[list[Any], _Collected]]] = {
    "scan": _scan,
    "jit": lambda eqn, *rest: _jitted_call(eqn.params["jaxpr"], *rest),
    "remat2": _checkpoint,
    "closed_call": lambda eqn, *rest: _call(eqn.params["call_jaxpr"], *rest),
}
