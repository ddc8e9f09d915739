"""Tables for the docs."""

import os
from collections.abc import Sequence

import jax


def hardware() -> str:
    """The device and the version of JAX."""
    kind = jax.devices()[0].device_kind
    return f"{f'{os.cpu_count()} CPU cores' if kind == 'cpu' else kind}, JAX {jax.__version__}"


def table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, with every column but the first aligned to the right."""
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return f"{caption}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
