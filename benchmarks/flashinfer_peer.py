"""FlashInfer's time for an operation: its fastest route, in a CUDA graph, on the same logits.

It needs `torch` and `flashinfer-python`, which jaxdecode does not install.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from benchmarks import timing
from benchmarks.operations import K

_CALLS = 20
_SEED = {"seed": 1, "offset": 0}

# Its `__init__` needs the dependencies of its attention kernels, so it is not run.
_spec: Any = importlib.util.find_spec("flashinfer")
sys.modules.setdefault("flashinfer", importlib.util.module_from_spec(_spec))
_sampling: Any = importlib.import_module("flashinfer.sampling")
_ranking: Any = importlib.import_module("flashinfer.topk")
_cake: Any = importlib.import_module("flashinfer.cake_sampling")


def microseconds(kind: str, inputs: list[Any], params: Any) -> float:
    """The best time over its routes, on the inputs as they are and in float32."""
    given = {
        name: _setting(v)
        for name, v in getattr(params, "__dict__", {}).items()
        if isinstance(v, jax.Array)
    }
    times = []
    for widen in (True, False) if kind in ("sample", "top_k", "filter") else (True,):
        tensors = jax.tree.map(lambda leaf, widen=widen: _tensor(leaf, widen), inputs)
        for route in _routes(kind, given, getattr(params, "joint", False), widen):
            times.append(_time(route, tensors))
    torch.cuda.empty_cache()
    return min(times)


def _routes(
    kind: str, given: dict[str, Any], joint: bool, is_wide: bool
) -> list[Callable[[Any], Any]]:
    fi, (k, p) = _sampling, (given.get("top_k"), given.get("top_p"))

    def probs(logits: Any) -> Any:
        return fi.softmax(logits.flatten(0, -2), given.get("temperature")).view(logits.shape)

    if kind != "sample":
        return [
            {
                "from_probs": lambda x: fi.top_p_sampling_from_probs(x, p, **_SEED),
                "top_k": lambda x: _ranking.top_k(x, K),
                "softmax": probs,
                "filter": lambda x: fi.top_k_mask_logits(x, k),
                "renormalize": lambda x: fi.top_p_renorm_probs(x, p),
                "verify": lambda x: fi.chain_speculative_sampling(
                    probs(x[1]), x[0], probs(x[2]), **_SEED
                ),
            }[kind]
        ]
    if k is not None and not joint and "temperature" not in given:
        return [
            lambda x: fi.top_k_top_p_sampling_from_logits(x, k, p, **_SEED),
            lambda x: _cake.top_k_top_p_sampling_from_probs(
                probs(x), k, p, philox_seed=1, philox_offset=0
            ),
        ]
    if k is not None:
        order = "joint" if joint else "top_k_first"
        return [
            lambda x: fi.top_k_top_p_sampling_from_probs(
                probs(x), k, p, filter_apply_order=order, **_SEED
            )
        ]
    if p is not None:
        return [lambda x: fi.top_p_sampling_from_probs(probs(x), p, **_SEED)]
    if "min_p" in given:
        return [lambda x: fi.min_p_sampling_from_probs(probs(x), given["min_p"], **_SEED)]
    return [lambda x: fi.sampling_from_logits(x, **_SEED)] if is_wide else []


def _setting(value: jax.Array) -> Any:
    return _tensor(value, False) if value.ndim else value.item()


def _tensor(array: jax.Array, widen: bool) -> Any:
    tensor = torch.from_dlpack(array)
    return tensor.float() if widen and jnp.issubdtype(array.dtype, jnp.floating) else tensor


def _time(route: Callable[[Any], Any], inputs: list[Any]) -> float:
    route(inputs[0])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in range(_CALLS):
            route(inputs[call % len(inputs)])
    times = []
    for _ in range(timing.RUNS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times) / _CALLS * 1e3
