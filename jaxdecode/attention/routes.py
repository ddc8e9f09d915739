"""The choice among XLA, cuDNN and the Mosaic kernel."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxdecode._core.arguments import jitted
from jaxdecode._core.mesh import by_rows_and_heads
from jaxdecode._core.pytrees import replace
from jaxdecode.attention import xla
from jaxdecode.attention.operands import Heads, Partial, Past, Queries, Segment, Weighting, merge
from jaxdecode.reductions import Implementation, backends, platforms

_HALF_PRECISION = (jnp.bfloat16, jnp.float16)
_MOST_REREAD = 2**17  # Keys that take about as long to read as three launches do.


@jitted("implementation")
def attend(
    query: Heads,
    key: Heads,
    value: Heads,
    past: Past,
    layer: Int32[Array, ""],
    weighting: Weighting,
    implementation: Implementation | None = None,
) -> Heads:
    """Attention of new tokens over a layer of the cache, and over each other.

    The cache is only read. The loops leave `implementation` alone, since routes round differently
    and a sampler's back end must not change the model's logits.
    """
    operands = {"query": query, "key": key, "value": value, "past": past, "layer": layer}
    route = functools.partial(_by_best_route, implementation=implementation)
    return _on_each_device(route, operands, weighting, groups=key.shape[2])


def _on_each_device(
    route: Callable[[dict[str, Any]], Heads],
    operands: dict[str, Any],
    weighting: Weighting,
    groups: int,
) -> Heads:
    """On a mesh each device attends with its own rows and heads, and needs nothing of another's."""

    def local(operands: dict[str, Any], per_head: dict[str, Any]) -> Heads:
        return route(operands | {"weighting": replace(operands["weighting"], **per_head)})

    query, per_head = operands["query"], {"bias": weighting.bias, "sinks": weighting.sinks}
    run = by_rows_and_heads(local, batch=len(query), heads=groups, result_like=query)
    return run(operands | {"weighting": replace(weighting, bias=None, sinks=None)}, per_head)


def _by_best_route(operands: dict[str, Any], implementation: Implementation | None) -> Heads:
    on_gpu = None if implementation == "xla" else _gpu_route(operands, implementation)

    def fastest(operands: dict[str, Any]) -> Heads:
        if on_gpu is None:
            return _in_xla(**operands)
        if implementation == "mosaic":
            return on_gpu(**operands)
        return platforms.by_platform(on_gpu, _in_xla, operands["query"], **operands)

    def with_derivative(operands: dict[str, Any]) -> Heads:
        return _in_xla(**operands, differentiable=True)

    return platforms.differentiated_as(fastest, with_derivative)(operands)


@jitted()
def attend_to_all(
    query: Heads,
    keys: Array,
    values: Array,
    lengths: Int32[Array, " batch"],
    weighting: Weighting,
) -> Heads:
    """Attention with no causal mask, as in an encoder or over its output, in linear memory.

    `keys` and `values` are `[batch, groups, length, size]`, and each row sees its first `lengths`.
    """

    def run(operands: dict[str, Any], differentiable: bool = False) -> Heads:
        query, segment = operands["query"], operands["segment"]
        positions = jnp.indices(query.shape[:2], jnp.int32)[1]
        queries = Queries.of(query, positions, rows=len(query), groups=segment.keys.shape[2])
        options = {"causal": False, "differentiable": differentiable}
        partial = xla.over_segment(queries, segment, 0, operands["weighting"], **options)
        return merge([partial], query)

    segment = Segment(keys[:, None], values[:, None], lengths, starts=jnp.zeros_like(lengths))
    route = platforms.differentiated_as(run, functools.partial(run, differentiable=True))
    return _on_each_device(route, {"query": query, "segment": segment}, weighting, keys.shape[1])


def _gpu_route(
    operands: dict[str, Any], implementation: Implementation | None
) -> Callable[..., Heads] | None:
    """What serves these operands on an NVIDIA GPU better than XLA does, if anything."""
    query, past, weighting = operands["query"], operands["past"], operands["weighting"]
    size = query.shape[3]
    if query.dtype not in _HALF_PRECISION or operands["value"].shape[3] != size:
        return None
    if weighting.bias is not None or not platforms.is_on_one_device(query):
        return None
    if past.own is None:
        is_plain = all(x is None for x in (weighting.window, weighting.softcap, weighting.sinks))
        has_cudnn = min(backends.gpu_generations(), default=0) >= 8
        # PyTorch and cuDNN's own tests keep it away from a single key.
        fits = query.shape[1] > 1
        fits &= size in range(8, 129, 8) or (size == 256 and backends.is_hopper())
        return _prompt_in_cudnn if has_cudnn and is_plain and fits else None
    if implementation != "mosaic" and not platforms.has_tensor_core_kernels():
        return None
    return _in_mosaic if size in _kernel().MOST_NEW_TOKENS else None


def _kernel() -> ModuleType:
    return importlib.import_module("pallas_kernels.mosaic.attention")


def _in_mosaic(**operands: Any) -> Heads:
    return _in_parts(**operands, kernel=_kernel())


def _in_xla(**operands: Any) -> Heads:
    return _in_parts(**operands, kernel=None)


def _prompt_in_cudnn(
    query: Heads, key: Heads, value: Heads, weighting: Weighting, **_: Any
) -> Heads:
    return jax.nn.dot_product_attention(
        query, key, value, scale=weighting.scale, is_causal=True, implementation="cudnn"
    )


def _is_quicker_read_by_each_row(shared: Segment, rows: int, weighting: Weighting) -> bool:
    """To read a shared prompt only once takes a kernel of its own, and a merge."""
    _, _, groups, entries, _ = shared.keys.shape
    is_plain = weighting.window is None and shared.table is None
    return is_plain and rows * groups * entries <= _MOST_REREAD


def _in_parts(
    query: Heads,
    key: Heads,
    value: Heads,
    past: Past,
    layer: Int32[Array, ""],
    weighting: Weighting,
    kernel: ModuleType | None,
    differentiable: bool = False,
) -> Heads:
    """Attends to the shared prompt, to each row's own cache and to the new tokens, and merges."""
    (rows, new), groups = past.positions.shape, key.shape[2]
    keys, values = (part.reshape(rows, new, groups, -1).swapaxes(1, 2) for part in (key, value))
    queries = Queries.of(query, past.positions, rows=rows, groups=groups)

    def layer_of(segment: Segment) -> Int32[Array, ""]:
        # Packed prompts attend to this layer's new keys as to a cache of one layer.
        return layer if segment.keys.shape[1] > 1 else jnp.int32(0)

    def over(
        segment: Segment, queries: Queries, new_tokens: Any, shared: Segment | None
    ) -> Partial:
        if kernel is None:
            return xla.over_segment(
                queries, segment, layer_of(segment), weighting, differentiable=differentiable
            )
        first_entries = None
        if weighting.window is not None:
            first_entries = queries.positions - segment.starts[:, None] - weighting.window + 1
        cached, before = (
            x and kernel.Cached(*x[:3], layer_of(x), first_entries, x.table and x.table.pages)
            for x in (segment, shared)
        )
        outputs, log_sums = kernel.attend(
            queries.vectors,
            cached,
            new_tokens,
            before,
            scale=weighting.scale,
            softcap=weighting.softcap,
            heads=query.shape[2] // groups,
        )
        return Partial(outputs, log_sums)

    def parts(segment: Segment, new_tokens: Any = None, shared: Any = None) -> list[Partial]:
        if segment.table and segment.table.has_common_prefix:
            common, rest = segment.split_common_prefix()
            return parts(common) + parts(rest, new_tokens, shared)
        by_row = Queries.of(query, past.positions, rows=len(segment.lengths), groups=groups)
        return [over(segment, by_row, new_tokens, shared)]

    if kernel and past.own is not None and new <= kernel.MOST_NEW_TOKENS[query.shape[3]]:
        visible = xla.visible_among_new(queries, past.positions, past.mask, weighting)
        shared, partials = past.shared, []
        if shared and not _is_quicker_read_by_each_row(shared, rows, weighting):
            partials = parts(shared)
            shared = None
        partials += parts(past.own, kernel.New(keys, values, visible), shared)
        return merge(partials, query, weighting.sinks, in_one_pass=True)
    partials = [] if past.shared is None else parts(past.shared)
    if past.own is not None:
        partials += parts(past.own)
    if past.mask is not None:
        among_new = xla.over_masked(queries, keys, values, past.positions, past.mask, weighting)
    else:
        starts = past.positions[:, 0]
        chain = Segment(keys[:, None], values[:, None], jnp.full_like(starts, new), starts)
        among_new = xla.over_segment(queries, chain, 0, weighting, differentiable=differentiable)
    return merge([*partials, among_new], query, weighting.sinks)
