"""The `attention` that an architecture is given, through which alone its tokens may meet.

A Python object that counted the calls would break under `lax.scan` or `jax.jit`, which trace a
layer once. So each call only leaves a mark in the traced program, and `tracing` gives it its cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching
from jaxtyping import Array, ArrayLike, Float, Int32, PyTree

from jaxdecode._core.arguments import check_count
from jaxdecode._core.pytrees import pytree, static
from jaxdecode.attention import Heads, Weighting, delta
from jaxdecode.reductions import vary_like


@pytree
class SharedCache:
    """One layer's keys and values, from `attention.share`. Calling it attends to them.

    Attributes:
      layer: its place among the cached layers of its kind.
      window: as an array, if there is one.
      fixed_window: the same, if it is known before the model runs. Only that much is then cached.
    """

    key: Heads
    value: Heads
    layer: Int32[Array, ""]
    window: Int32[Array, ""] | None
    fixed_window: int | None = static()
    attention: "Attention" = static()

    def __call__(
        self,
        query: Heads,
        *,
        scale: ArrayLike | None = None,
        softcap: float | None = None,
        bias: Float[Array, "heads 2*reach+1"] | None = None,
        sinks: Float[Array, " heads"] | None = None,
    ) -> Heads:
        """See `from_decoder`."""
        _check_query(query, self.key, softcap, bias, sinks)
        scale = query.shape[3] ** -0.5 if scale is None else scale
        if isinstance(scale, jax.Array):
            query, scale = query * scale.astype(query.dtype), 1.0
        weighting = Weighting(float(scale), softcap, self.window, bias, sinks)  # type: ignore[arg-type]
        operands = query.astype(self.value.dtype), self.key, self.value, self.layer, weighting
        [seen] = self.attention._mark(attend_p, operands, window=self.fixed_window)
        return seen.astype(query.dtype)


@pytree
class Attention:
    """See `from_decoder`. It can be an argument of `jax.jit`.

    Attributes:
      most_tokens: no row holds more, counting the new ones.
    """

    most_tokens: int = static(default=0)

    def __call__(
        self, query: Heads, key: Heads, value: Heads, *, window: ArrayLike | None = None, **how: Any
    ) -> Heads:
        """Causal self-attention. The other options are those of calling a `SharedCache`."""
        return self.share(key, value, window=window)(query, **how)

    def share(self, key: Heads, value: Heads, *, window: ArrayLike | None = None) -> SharedCache:
        """Caches keys and values once, for the queries of any number of layers."""
        if not (key.ndim == value.ndim == 4 and key.shape[:3] == value.shape[:3]):
            raise ValueError(
                "attention takes a key and a value of shape [batch, new, heads, size]. "
                f"Got {key.shape} and {value.shape}."
            )
        is_traced = isinstance(window, jax.Array)
        if jnp.ndim(window) if is_traced else window is not None and window < 1:  # type: ignore[arg-type, operator]
            raise ValueError(f"window must be None or one positive integer, got {window}.")
        fixed = None if is_traced or window is None else int(window)  # type: ignore[arg-type]
        # Rotary positions in float32 often widen the query and the key. The cache need not follow.
        key = key.astype(value.dtype)
        [layer] = self._mark(cache_p, (key, value), window=fixed)
        window = None if window is None else jnp.asarray(window, jnp.int32)
        return SharedCache(key, value, layer, window, fixed, self)

    def previous(self, x: Float[Array, "batch new *shape"], n: int) -> Array:
        """The `n` values before each token, oldest first, as `[batch, new, n, *shape]`."""
        _check_tokens("attention.previous", x)
        return self._mark(previous_p, x, count=check_count("n", n, 1))[0]

    def scan(
        self, step: Callable[[Any, Any], tuple[Any, Any]], initial: Any, inputs: PyTree[Array]
    ) -> PyTree[Array]:
        """Each token's `y`, where `step(state, x) -> (state, y)` takes one token of one row."""
        _check_tokens("attention.scan", inputs)
        initial = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), initial)
        initial, inputs = vary_like((initial, inputs), (initial, inputs))
        token = jax.tree.map(lambda array: array.sum((0, 1), array.dtype), inputs)  # For its type.
        closed, (after, y) = jax.make_jaxpr(step, return_shape=True)(initial, token)
        types = [jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in (initial, after)]
        if types[0] != types[1] or not jax.tree.leaves(initial):
            raise ValueError(
                "attention.scan needs a step that returns a state with the shapes and dtypes of "
                f"`initial`, and then its output. `initial` is {types[0]}, and it gave {types[1]}."
            )
        operands = closed.consts, jax.tree.leaves(initial), jax.tree.leaves(inputs)
        results = self._mark(scan_p, operands, step=closed.jaxpr)
        return jax.tree.unflatten(jax.tree.structure(y), results)

    def delta_rule(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        log_decay: Float[Array, "batch new heads"],
        beta: Float[Array, "batch new heads"],
    ) -> Heads:
        """The gated delta rule. See `from_decoder`."""
        shapes = [jnp.shape(each) for each in (query, key, value, log_decay, beta)]
        if not (
            query.ndim == value.ndim == 4
            and query.shape == key.shape
            and query.shape[:2] == value.shape[:2]
            and value.shape[:3] == log_decay.shape == beta.shape
            and value.shape[2] % key.shape[2] == 0
        ):
            raise ValueError(
                "attention.delta_rule takes a query, a key and a value of shape [batch, new, "
                "heads, size], where the key's heads divide the value's, and log_decay and beta "
                f"with a number for each head of the value. Got {shapes}."
            )
        query, key = (
            jnp.repeat(x.astype(value.dtype), value.shape[2] // key.shape[2], 2)
            for x in (query, key)
        )
        gates = log_decay.astype(jnp.float32), beta.astype(jnp.float32)
        return self._mark(delta_rule_p, delta.Tokens(query, key, value, *gates))[0]

    def tap(self, hidden: Float[Array, "batch new width"]) -> Float[Array, "batch new width"]:
        """Marks a layer's input for EAGLE, and returns it."""
        if jnp.ndim(hidden) != 3:
            raise ValueError(
                f"attention.tap takes an array [batch, new, width], got shape {jnp.shape(hidden)}."
            )
        return self._mark(tap_p, hidden)[0]

    def _mark(self, primitive: Primitive, operands: Any, **params: Any) -> list[Array]:
        leaves, tree = jax.tree.flatten(operands)
        return primitive.bind(*leaves, tree=tree, **params)


def refuse(*_: Any, **__: Any) -> Any:
    """For a mark that stands where `tracing` cannot reach it."""
    raise ValueError(
        "attention must be called by `apply` itself, or under lax.scan, jax.jit or jax.checkpoint. "
        "It cannot run under vmap, cond or while_loop, in the step of attention.scan, nor outside "
        "from_decoder. To vary a window between scanned layers, pass it as an array."
    )


def _check_tokens(name: str, arrays: Any) -> None:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(arrays)]
    if len({shape[:2] for shape in shapes}) != 1 or len(shapes[0]) < 2:
        raise ValueError(f"{name} takes arrays that lead with [batch, new], got shapes {shapes}.")


def _check_query(query: Heads, key: Heads, softcap: Any, bias: Any, sinks: Any) -> None:
    if not (
        query.ndim == 4
        and (query.shape[:2], query.shape[3]) == (key.shape[:2], key.shape[3])
        and query.shape[2] % key.shape[2] == 0
    ):
        raise ValueError(
            "attention takes a query and a key of shape [batch, new, heads, size], where the key's "
            f"heads divide the query's. Got {query.shape} and {key.shape}."
        )
    if softcap is not None and not (isinstance(softcap, int | float) and softcap > 0):
        raise ValueError(f"softcap must be None or a positive Python number, got {softcap}.")
    if bias is not None and (
        bias.ndim != 2 or len(bias) != query.shape[2] or not bias.shape[1] % 2
    ):
        raise ValueError(f"bias must have shape [heads, 2 * reach + 1], got {bias.shape}.")
    if sinks is not None and jnp.shape(sinks) != query.shape[2:3]:
        raise ValueError(
            f"sinks must have a logit for each of {query.shape[2]} heads, got {jnp.shape(sinks)}."
        )


# For each mark, a function with results of the right types that treats each token alone. It gives
# the mark's types, and stands in for it where a model is tried on single tokens.
STAND_INS: dict[Primitive, Callable[..., list[Array]]] = {}


def _new_mark(name: str, stand_in: Callable[..., list[Array]]) -> Primitive:
    def types(*leaves: Any, tree: Any, **params: Any) -> list[Any]:
        traced = jax.make_jaxpr(lambda *x: stand_in(jax.tree.unflatten(tree, x), **params))
        return traced(*leaves).out_avals

    primitive = Primitive(f"jaxdecode_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)
    primitive.def_impl(refuse)
    batching.primitive_batchers[primitive] = refuse
    STAND_INS[primitive] = stand_in
    return primitive


def _own_value(operands: Any, window: int | None) -> list[Array]:
    query, key, value, *_ = operands
    own = jnp.broadcast_to(value.sum(2, keepdims=True), (*query.shape[:3], value.shape[3]))
    return [query[..., :1] + key[..., :1].sum(2, keepdims=True) + own]


def _first_step(operands: Any, step: Any) -> list[Array]:
    constants, initial, inputs = operands

    def outputs(*token: Array) -> list[Array]:
        return jax.core.eval_jaxpr(step, constants, *initial, *token)[len(initial) :]

    return jax.vmap(jax.vmap(outputs))(*inputs)


def _own_update(tokens: delta.Tokens) -> list[Array]:
    query, key, value, log_decay, beta = tokens
    return [value + (query + key)[..., :1] + (log_decay + beta)[..., None].astype(value.dtype)]


cache_p = _new_mark("cache", lambda _, window: [jnp.zeros((), jnp.int32)])
attend_p = _new_mark("attend", _own_value)
previous_p = _new_mark("previous", lambda x, count: [jnp.stack([x] * count, axis=2)])
scan_p = _new_mark("scan", _first_step)
delta_rule_p = _new_mark("delta_rule", _own_update)
tap_p = _new_mark("tap", lambda hidden: [hidden])
