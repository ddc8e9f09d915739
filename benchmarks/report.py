"""Tables for the docs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import jax


def hardware() -> str:
    """The device and the version of JAX."""
    kind = jax.devices()[0].device_kind
    return f"{f'{os.cpu_count()} CPU cores' if kind == 'cpu' else kind}, JAX {jax.__version__}"


def table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, with every column but the first aligned to the right."""
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return f"{caption}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def publish(text: str, name: str, page: Path | None) -> None:
    """Prints a table, and puts it between the page's `<!-- name -->` and `<!-- /name -->`."""
    print(text)
    if page is None:
        return
    marked = f"<!-- {name} -->\n{text}<!-- /{name} -->"
    old = page.read_text(encoding="utf-8") if page.exists() else ""
    new, found = re.subn(f"<!-- {name} -->.*<!-- /{name} -->", lambda _: marked, old, flags=re.S)
    page.write_text(new if found else f"{old}{marked}\n", encoding="utf-8")
