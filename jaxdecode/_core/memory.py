"""Refusing a program that cannot fit in memory."""

import math
import os
from typing import Any

import jax

from jaxdecode._core.unread import unread


def compile_if_it_fits(jitted: Any, *args: Any, **keywords: Any) -> Any:
    """Compiles a jitted function for these arguments. See `if_it_fits`."""
    return if_it_fits(jitted.lower(*args, **keywords).compile())


def if_it_fits(compiled: Any) -> Any:
    """Refuses a program that cannot fit. On a CPU the system would kill it, with no message."""
    if (sizes := compiled.memory_analysis()) is not None:
        needed = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
        needed += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        if needed > (memory := _memory()):
            raise MemoryError(
                f"This needs {needed / 1e9:,.1f} GB of memory, and there is {memory / 1e9:,.1f}. "
                "Use fewer or shorter prompts, fewer beams, or fewer new tokens."
            )
    return compiled


def free_memory(model: Any) -> float:
    """The bytes that a cache may take beside this model. A CPU shares its own with all else."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" not in stats:
        return _memory() / 6
    return stats["bytes_limit"] - stats["bytes_in_use"] - size_in_bytes(unread(model))


def _memory() -> float:
    """The device's, in bytes."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if not hasattr(os, "sysconf"):  # Windows.
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def size_in_bytes(tree: Any) -> int:
    """That of all the arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
