"""Making a command start fast and run fast."""

import contextlib
import os
from pathlib import Path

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
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
