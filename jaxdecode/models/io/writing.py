"""Writing a file, or a set of files, so that it appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

# A complete set of new files, which have yet to be moved into the folder that holds it.
_PENDING = ".jaxdecode-pending"
_DELETED = ".deleted"  # Marks an old file that has no successor.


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
def replacing(folder: Path, old: Iterable[str], last: str) -> Iterator[Path]:
    """Yields a scratch folder, whose files then take the place of the `old` ones, all or none.

    One rename decides: before it the old files hold, and after it the new ones, which `find_file`
    finds even if the process dies while it moves them. Other programs find no `last` until all are
    in place, and so never read a mix.
    """
    scratch = folder / f".{secrets.token_hex(8)}.partial"
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for path in _files_in(scratch):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for name in old:
            if not (scratch / name).exists():
                (scratch / name).parent.mkdir(exist_ok=True)
                (scratch / f"{name}{_DELETED}").touch()
        scratch.replace(folder / _PENDING)
        finish_replacing(folder, last)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        finish_replacing(folder, last)  # Again, in case Ctrl-C stopped it halfway.


def finish_replacing(folder: Path, last: str) -> None:
    """Moves into place whatever `replacing` left to move."""
    if not (pending := folder / _PENDING).is_dir():
        return
    if (pending / last).exists():
        (folder / last).unlink(missing_ok=True)
    for path in sorted(_files_in(pending), key=lambda path: path == pending / last):
        target = folder / path.relative_to(pending)
        if path.suffix == _DELETED:
            target.with_suffix("").unlink(missing_ok=True)
        else:
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
    shutil.rmtree(pending)


def find_file(folder: Path, name: str) -> Path | None:
    """The path of a folder's file as it will be once `replacing` has finished, or `None`."""
    if (folder / _PENDING / f"{name}{_DELETED}").exists():
        return None
    return next(
        (path for path in (folder / _PENDING / name, folder / name) if path.is_file()), None
    )


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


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
