"""The choice among XLA, cuDNN and the Mosaic kernel."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir
from jaxtyping import Array, Int32

from jaxdecode._core.arguments import jitted
from jaxdecode._core.mesh import by_rows_and_heads
from jaxdecode._core.pytrees import replace
from jaxdecode.attention import xla
from jaxdecode.attention.operands import Heads, Partial, Past, Queries, Segment, Weighting, merge
from jaxdecode.reductions import Implementation, backends, vary_like

_HALF_PRECISION = (jnp.bfloat16, jnp.float16)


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
        leaves, tree = jax.tree.flatten((vary_like(operands["query"], operands), operands))
        # Traced here, since JAX must see cuDNN's call before lowering, to tell it the devices.
        traced = jax.make_jaxpr(_on_leaves(on_gpu, tree))(*leaves)
        return _by_platform_p.bind(*leaves, tree=tree, on_gpu=traced)

    def with_derivative(operands: dict[str, Any]) -> Heads:
        return _in_xla(**operands, differentiable=True)

    return _differentiated_as(fastest, with_derivative)(operands)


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
    route = _differentiated_as(run, functools.partial(run, differentiable=True))
    return _on_each_device(route, {"query": query, "segment": segment}, weighting, keys.shape[1])


def _on_leaves(route: Callable[..., Heads], tree: Any) -> Callable[..., Heads]:
    return lambda *leaves: route(**jax.tree.unflatten(tree, leaves)[1])


def _lower(context: Any, *leaves: Any, tree: Any, on_gpu: Any) -> Any:
    module = context.module_context
    is_gpu = tuple(module.platforms) == ("cuda",) and not module.lowering_parameters.for_export
    route = jaxpr_as_fun(on_gpu) if is_gpu else _on_leaves(_in_xla, tree)
    return mlir.lower_fun(route, multiple_results=is_gpu)(context, *leaves)


# As `lax.platform_dependent`, but it also keeps cuDNN and the kernel out of `jax.export`, whose
# programs must run elsewhere. Its first operand has the type of its result.
_by_platform_p = Primitive("jaxdecode_attention_by_platform")
_by_platform_p.def_abstract_eval(lambda query, *_, **__: query)
_by_platform_p.def_impl(lambda *leaves, tree, on_gpu: _on_leaves(_in_xla, tree)(*leaves))
batching.primitive_batchers[_by_platform_p] = lambda leaves, axes, *, tree, on_gpu: (
    jax.vmap(_on_leaves(_in_xla, tree), in_axes=tuple(axes))(*leaves),
    0,
)
mlir.register_lowering(_by_platform_p, _lower)


def _differentiated_as(fast: Callable[[Any], Heads], plain: Callable[[Any], Heads]) -> Any:
    """`fast`, whose loops and kernels have no derivative, with that of its equal, `plain`."""
    function = jax.custom_jvp(lambda operands: fast(operands))
    function.defjvp(functools.partial(jax.jvp, plain))
    return function


def _gpu_route(
    operands: dict[str, Any], implementation: Implementation | None
) -> Callable[..., Heads] | None:
    """What serves these operands on an NVIDIA GPU better than XLA does, if anything."""
    query, past, weighting = operands["query"], operands["past"], operands["weighting"]
    size = query.shape[3]
    if query.dtype not in _HALF_PRECISION or operands["value"].shape[3] != size:
        return None
    # The compiler would gather the operands of a call that it cannot look into.
    mesh = jax.typeof(query).sharding.mesh
    if weighting.bias is not None or set(mesh.axis_names) - set(mesh.manual_axes):
        return None
    if past.own is None:
        is_plain = all(x is None for x in (weighting.window, weighting.softcap, weighting.sinks))
        has_cudnn = min(backends.gpu_generations(), default=0) >= 8
        # PyTorch and cuDNN's own tests keep it away from a single key.
        fits = query.shape[1] > 1
        fits &= size in range(8, 129, 8) or (size == 256 and backends.is_hopper())
        return _prompt_in_cudnn if has_cudnn and is_plain and fits else None
    # The kernel multiplies with `wgmma`, which GPUs after Hopper no longer have.
    is_default = backends.is_hopper() and backends.default_backend().name == "mosaic"
    if implementation != "mosaic" and not is_default:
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

    def over(segment: Segment, queries: Queries, new_tokens: Any = None) -> Partial:
        # Packed prompts attend to this layer's new keys as to a cache of one layer.
        index = layer if segment.keys.shape[1] > 1 else jnp.int32(0)
        if kernel is None:
            return xla.over_segment(
                queries, segment, index, weighting, differentiable=differentiable
            )
        first_entries = None
        if weighting.window is not None:
            first_entries = queries.positions - segment.starts[:, None] - weighting.window + 1
        outputs, log_sums = kernel.attend(
            queries.vectors,
            kernel.Cached(
                *segment[:3], index, first_entries, segment.table and segment.table.pages
            ),
            new_tokens,
            scale=weighting.scale,
            softcap=weighting.softcap,
        )
        return Partial(outputs, log_sums)

    def parts(segment: Segment, new_tokens: Any = None) -> list[Partial]:
        if segment.table and segment.table.has_common_prefix:
            common, rest = segment.split_common_prefix()
            return parts(common) + parts(rest, new_tokens)
        by_row = Queries.of(query, past.positions, rows=len(segment.lengths), groups=groups)
        return [over(segment, by_row, new_tokens)]

    partials = [] if past.shared is None else parts(past.shared)
    if kernel and past.own is not None and new <= kernel.MOST_NEW_TOKENS[query.shape[3]]:
        visible = xla.visible_among_new(queries, past.positions, past.mask, weighting)
        partials += parts(past.own, kernel.New(keys, values, visible))
        return merge(partials, query, weighting.sinks)
    if past.own is not None:
        partials += parts(past.own)
    if past.mask is not None:
        among_new = xla.over_masked(queries, keys, values, past.positions, past.mask, weighting)
    else:
        starts = past.positions[:, 0]
        chain = Segment(keys[:, None], values[:, None], jnp.full_like(starts, new), starts)
        among_new = xla.over_segment(queries, chain, 0, weighting, differentiable=differentiable)
    return merge([*partials, among_new], query, weighting.sinks)
