"""Reading users' text files, with errors that name the file."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

SMALL, LARGE = 2**24, 2**30


def read_text(path: Path, most_bytes: int = LARGE) -> str:
    """A UTF-8 file, with or without a byte-order mark, whatever its line endings."""
    if (size := path.stat().st_size) > most_bytes:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {most_bytes:,}.")
    # A pipe has no size to check first.
    text = next(read_pieces(path, size or most_bytes + 1), "")
    if len(text) > most_bytes:
        raise ValueError(f"{path} goes on past the limit of {most_bytes:,} bytes.")
    return text


def read_pieces(path: Path, characters: int) -> Iterator[str]:
    """As `read_text`, so many characters at a time, for a file of any size."""
    with _opened(path) as file:
        while piece := file.read(characters):
            yield piece


def read_lines(path: Path) -> Iterator[str]:
    """As `read_text`, a line at a time, for a file of any size."""
    with _opened(path) as file:
        while line := file.readline(SMALL + 1):
            if len(line) > SMALL:
                raise ValueError(f"{path} has a line of more than {SMALL:,} characters.")
            yield line


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}.") from error


def read_json(path: Path, most_bytes: int = LARGE) -> Any:
    """The value in a JSON file."""
    try:
        return json.loads(read_text(path, most_bytes))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
