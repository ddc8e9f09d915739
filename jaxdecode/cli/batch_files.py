"""The lines of a batch's input, and which of them its output has answered."""

import collections
import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from jaxdecode._core.textfiles import LARGE

_ID = "batch_req_"
_START = b'{"id": "' + _ID.encode()  # Of every line that we write.


class Line(NamedTuple):
    """A request, or why a line holds none.

    Attributes:
      digest: tells it from any other line, wherever in the file either stands.
    """

    custom_id: str
    digest: str
    url: str | None
    body: dict[str, Any]
    error: str | None

    def id(self, flags: str) -> str:
        """That of its answer under these flags."""
        return _ID + hashlib.sha256(f"{self.digest}{flags}".encode()).hexdigest()[:32]


def read_lines(path: Path) -> list[Line]:
    """All but the blank ones."""
    if (size := path.stat().st_size) > LARGE:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {LARGE:,}. Split it.")
    lines, uses = [], collections.Counter[str]()
    # A byte that is no UTF-8 spoils only its own line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            if number == 1 and "\0" in text:
                raise ValueError(f"{path} is not UTF-8 text. Save it as that.")
            if not text.strip():
                continue
            custom_id, url, body, error = _parse(text, number)
            uses[custom_id] += 1
            if uses[custom_id] > 1:
                error = error or f"Line {number} repeats the custom_id {custom_id!r}."
            content = json.dumps([custom_id, uses[custom_id], url, body, error], sort_keys=True)
            digest = hashlib.sha256(content.encode()).hexdigest()
            lines.append(Line(custom_id, digest, url, body, error))
    if not lines:
        raise ValueError(f"{path} holds no requests.")
    return lines


def _parse(text: str, number: int) -> tuple[str, str | None, dict[str, Any], str | None]:
    custom_id = str(number)
    try:
        text.encode()
        record = json.loads(text.removeprefix("\ufeff"))  # Files are often joined end to end.
    except UnicodeEncodeError:
        return custom_id, None, {}, f"Line {number} is not UTF-8 text."
    except (ValueError, RecursionError) as error:
        return (
            custom_id,
            None,
            {},
            f"Line {number} is not valid JSON: {getattr(error, 'msg', error)}.",
        )
    if not isinstance(record, dict):
        return custom_id, None, {}, f"Line {number} must be a JSON object."
    custom_id = str(record.pop("custom_id", custom_id))
    if not isinstance(body := record.get("body", record), dict):
        return custom_id, None, {}, f"The body on line {number} must be a JSON object."
    return custom_id, None if body is record else record.get("url"), body, None


@contextlib.contextmanager
def only_writer(path: Path) -> Iterator[None]:
    """Refuses a second run on the same output, which would answer the same lines again."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    try:
        held = filelock.FileLock(Path(tempfile.gettempdir(), f"jaxdecode-{name}.lock")).acquire(0)
    except filelock.Timeout:
        raise ValueError(f"Another run is writing {path}. Wait for it, or end it.") from None
    with held:
        yield


def answered(path: Path, ids: Collection[str]) -> set[str]:
    """The ids in an earlier run's output, which is left ready for more lines.

    It drops a last line that was cut off, and the error of a line that has since been changed.
    """
    if not path.is_file():
        return set()
    records = list(_records(path))
    for number, (_, record) in enumerate(records, 1):
        if record and record["id"] not in ids and not record["error"]:
            raise ValueError(
                f"Line {number} of {path} answers {record['custom_id']!r} for another request, or "
                "under other flags. Choose another --out, or delete that file."
            )
    kept = [(line, record["id"]) for line, record in records if record and record["id"] in ids]
    if len(kept) < len(records) or not all(line.endswith(b"\n") for line, _ in kept[-1:]):
        # The old file stays whole until the new one is.
        (new := path.with_name(f"{path.name}.partial")).write_bytes(
            b"".join(line.rstrip(b"\r\n") + b"\n" for line, _ in kept)
        )
        os.replace(new, path)
    return {each for _, each in kept}


def _records(path: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                yield line, {name: record[name] for name in ("id", "custom_id", "error")}
            except (ValueError, KeyError, TypeError):
                is_cut = not line.endswith(b"\n") and line[: len(_START)] == _START[: len(line)]
                if line.strip() and not is_cut:
                    raise ValueError(
                        f"Line {number} of {path} is not an answer of this command. "
                        "Choose another --out."
                    ) from None
                yield line, None
