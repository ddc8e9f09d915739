"""Making a command start fast and run fast."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def keep_compiled_code() -> None:
    """Turns on JAX's compilation cache, unless the user has set it up already."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    # A home that cannot be written costs time, and nothing else.
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxdecode"
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def round_up(size: int, most: int) -> int:
    """A power of two, if there is room, so that runs of similar sizes share compiled code."""
    return min(max(64, 1 << (size - 1).bit_length()), most)


def run_once(function: Callable[..., Any], fixed: dict[str, Any], **traced: Any) -> Any:
    """`function(**fixed, **traced)`, as one program, if it fits in memory."""
    return _compile(jax.jit(functools.partial(function, **fixed)), **traced)(**traced)


def compile_with(
    step: Callable[..., Any], models: tuple[Any, ...], state: Any, consume: bool = True, **more: Any
) -> Callable[..., Any]:
    """`step(*models, state, **more)` for inputs like these. It may consume the state's buffers."""
    # Flattening a Flax module at every step would cost more than a small model's pass on a GPU.
    weights, tree = jax.tree.flatten(models)
    jitted = jax.jit(
        lambda weights, state, more: step(*jax.tree.unflatten(tree, weights), state, **more),
        donate_argnums=(1,) if consume else (),
    )
    compiled = _compile(jitted, weights, state, more)
    return lambda state, **more: compiled(weights, state, more)


def _compile(jitted: Any, *args: Any, **keywords: Any) -> Any:
    """Refuses a program that cannot fit. On a CPU the system would kill it, with no message."""
    compiled = jitted.lower(*args, **keywords).compile()
    if (sizes := compiled.memory_analysis()) is not None:
        needed = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
        needed += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        if needed > (memory := _memory()):
            raise MemoryError(
                f"This needs {needed / 1e9:,.1f} GB of memory, and there is {memory / 1e9:,.1f}. "
                "Use fewer or shorter prompts, fewer beams, or a lower --max-new-tokens."
            )
    return compiled


def _memory() -> float:
    """The device's, in bytes."""
    if limit := (jax.devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if not hasattr(os, "sysconf"):  # Windows.
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
