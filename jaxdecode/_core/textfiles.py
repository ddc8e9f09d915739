"""Reading users' text files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

SMALL, LARGE = 2**24, 2**30


def read_text(path: Path, most_bytes: int = LARGE) -> str:
    """A UTF-8 file, with or without a byte-order mark, whatever its line endings."""
    if (size := path.stat().st_size) > most_bytes:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {most_bytes:,}.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            # A pipe has no size to check first.
            text = file.read() if size else file.read(most_bytes + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}.") from error
    if len(text) > most_bytes:
        raise ValueError(f"{path} goes on past the limit of {most_bytes:,} bytes.")
    return text


def read_json(path: Path, most_bytes: int = LARGE) -> Any:
    """The value in a JSON file."""
    try:
        return json.loads(read_text(path, most_bytes))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
