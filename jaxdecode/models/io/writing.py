"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """Writes beside the file, and then takes its place. A failure leaves the old file as it was."""
    with _scratch_beside(path) as scratch:
        _write(scratch, data)
        scratch.replace(path)


def check_writable(path: Path, size: int) -> None:
    """Raises now the `OSError` that writing so many bytes would raise later, by trying it."""
    with _scratch_beside(path) as scratch:
        _write(scratch, bytes(size))
        if not os.path.lexists(path):  # Its name may be one that the file system refuses.
            scratch.replace(path).unlink()


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    # Its name is short whatever the file's, which may already be as long as names can be.
    scratch = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def _write(path: Path, data: bytes) -> None:
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
