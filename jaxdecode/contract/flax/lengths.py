"""What a module does only to long texts: the windows of its masks, and the limit of its positions.

A short trial would miss a wide window. So these are computed at full length, which is cheap, since
the rest of the module is left out of the program.
"""

import bisect
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from jaxtyping import Array, Int32

from jaxdecode._core.mesh import mesh_of
from jaxdecode.attention import Heads
from jaxdecode.contract.flax.module import AttentionCall, Bound, Hooks
from jaxdecode.contract.marks import Attention
from jaxdecode.contract.token_check import devices, with_rows
from jaxdecode.contract.tracing import collect_taps
from jaxdecode.contract.trials import once_per_shapes, outside_jit

FIRST_LENGTH = 2048  # A loop that reads more looks at the masks again.
# Finding a table's end takes a trace of that many tokens, in which a module may build its whole
# mask in NumPy. Published tables of positions are shorter than this.
_LONGEST_TABLE = 2**14


class Windows(NamedTuple):
    """What the masks of self-attention let a token see.

    Attributes:
      by_layer: the layers that have a causal window, and its size. The others are plainly causal.
      length: that holds for texts of up to so many tokens.
      max_length: the same, if the module fails on a longer one.
      obstacle: if a mask is anything else, says so.
    """

    by_layer: tuple[tuple[str, int], ...]
    length: int
    max_length: int | None
    obstacle: str | None


class _Probe(NamedTuple):
    """The part of a module's program that leads to some taps.

    Attributes:
      run: gives the taps, from the weights that they depend on.
      weights: where those are among the module's leaves.
      reads_text: whether the taps depend on the tokens or the inputs.
    """

    run: Callable[..., list[np.ndarray]]
    weights: list[int]
    reads_text: bool


def find_windows(bound: Bound, length: int) -> Windows:
    """For texts of up to `length` tokens, or as many of them as the module can read."""
    probe, longest = _mask_probe(bound, length)
    found = functools.partial(Windows, (), longest, longest if longest < length else None)
    if probe is None:
        return found("its masks cannot be computed alone. Leave vmap and cond out around attention")
    if probe.reads_text:
        return found(
            "a mask depends on the tokens or the inputs. Leave out any padding mask, since "
            "jaxdecode makes its own"
        )
    weights = [jax.tree.leaves(bound)[i] for i in probe.weights]
    if any(isinstance(each, jax.core.Tracer) for each in weights):
        return found("a mask is among its weights, which jit hides. Compute it in __call__")
    if (widest := max((max(each.shape, default=0) for each in weights), default=0)) > length:
        return find_windows(bound, widest)  # A loop could not look at this mask again.
    windows: dict[str, int] = {}
    for layer, window, is_window in (tap.ravel().tolist() for tap in probe.run(*weights)):
        name = bound.layers[layer]
        if not is_window or windows.setdefault(name, window) != window:
            return found(f"the mask of {name} is not one causal window. Make it one")
    return found(None)._replace(by_layer=tuple(x for x in windows.items() if x[1] < longest))


@once_per_shapes
def position_limit(bound: Bound, length: int) -> int | None:
    """The first position that is past the end of one of its embeddings, if there is one.

    Flax gives NaN for it. This looks at a text of `length` tokens, and then at a longer one if a
    table of positions has room for more.
    """

    def embed(size: int, ids: Int32[Array, "..."]) -> None:
        if ids.shape[-1:] == (length,):
            places = jnp.broadcast_to(jnp.arange(length), ids.shape)
            end = jnp.where(ids >= size, places, length).min()
            holds_positions = (ids[..., -1] > ids[..., 0]).all()  # The text's tokens are all 0.
            Attention().tap(jnp.array([[[end, jnp.where(holds_positions, size, 0)]]], jnp.int32))

    try:
        probe = _probe(bound, length, Hooks(_own_value, embed))
        taps = [tap.ravel().tolist() for tap in probe.run()]
    except Exception:  # Ids that depend on the weights, or an embedding under vmap, show no limit.
        return None
    if ends := [end for end, _ in taps if end < length]:
        return min(ends)
    sizes = [size for _, size in taps if length <= size < _LONGEST_TABLE]
    return position_limit(bound, min(sizes) + 1) if sizes else None


@once_per_shapes
def _mask_probe(bound: Bound, length: int) -> tuple[_Probe | None, int]:
    """And the length that it is for."""

    def attend(call: AttentionCall) -> Heads:
        if call.layer in bound.layers and call.mask is not None:
            mask = call.whole_mask()[0]
            queries, keys = jnp.indices(mask.shape, jnp.int32)[-2:]
            window = jnp.where(mask, queries - keys + 1, 1).max()
            is_window = (mask == (keys <= queries) & (queries - keys < window)).all()
            found = jnp.array([bound.layers.index(call.layer), window, is_window], jnp.int32)
            Attention().tap(found[None, None])
        return _own_value(call)

    def only_trace(call: AttentionCall) -> Heads:
        if call.layer in bound.layers:
            call.whole_mask()
        return _own_value(call)

    def probe(length: int, hooks: Hooks) -> _Probe | None:
        try:
            return _probe(bound, length, hooks)
        except Exception:  # A module can refuse a long text in any way.
            return None

    if found := probe(length, Hooks(attend)):
        return found, length
    plain = Hooks(only_trace)
    longest = bisect.bisect(range(1, length + 1), False, key=lambda n: probe(n, plain) is None)
    return probe(longest, Hooks(attend)), longest or length


def _probe(bound: Bound, length: int, hooks: Hooks) -> _Probe:
    """Traces the module on a text of token 0, and drops all that its taps do not need."""
    shape, mesh = (devices(bound), length), mesh_of(bound)

    def taps(bound: Bound, tokens: Array, inputs: Any) -> list[Array]:
        def read(given: Any) -> Any:
            bound, tokens, inputs = given
            tokens += jnp.zeros(shape, jnp.int32)  # As in `random_tokens`, to be on the mesh.
            return bound.read(tokens, jnp.indices(shape, jnp.int32)[1], inputs, hooks)[0]

        return collect_taps(read, (bound, tokens, inputs))

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), bound)
    text = jax.ShapeDtypeStruct(shape, jnp.int32), with_rows(bound.example_inputs, shape[0])
    closed = outside_jit(lambda: jax.make_jaxpr(taps)(shapes, *text), mesh)
    jaxpr, is_used = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    count = len(jax.tree.leaves(bound))
    used = [each for each, flag in zip(jax.tree.leaves(text), is_used[count:], strict=True) if flag]

    @jax.jit
    def evaluate(weights: Any) -> list[Array]:
        zeros = [jnp.zeros(each.shape, each.dtype) for each in used]
        return jax.core.eval_jaxpr(jaxpr, closed.consts, *weights, *zeros)

    def run(*weights: Array) -> list[np.ndarray]:
        if not jaxpr.outvars:
            return []
        return outside_jit(lambda: jax.device_get(evaluate(jax.device_get(weights))), mesh)

    weights = np.flatnonzero(is_used[:count]).tolist()
    return _Probe(run if weights else functools.cache(run), weights, reads_text=bool(used))


def _own_value(call: AttentionCall) -> Heads:
    """Has the shape of the layer's result, and spares a long text's matrix of scores."""
    return jnp.broadcast_to(call.query[..., :1], (*call.query.shape[:-1], call.value.shape[-1]))
