"""Reading users' text files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a byte-order mark, whatever its line endings."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}.") from error


def read_json(path: Path) -> Any:
    """The value in a JSON file."""
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
