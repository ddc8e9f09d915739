"""A model's files, from a folder or from the Hugging Face Hub."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import huggingface_hub
from huggingface_hub import errors

from jaxdecode.textfiles import read_json

Name: TypeAlias = str | os.PathLike[str]


def find(name: Name, filename: str) -> Path | None:
    """The path of a model's file, downloaded if need be, or `None` if it has no such file."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder / filename if (folder / filename).is_file() else None
    try:
        # Offline, asking again for a file that the cache knows to be absent means many retries.
        if not isinstance(
            huggingface_hub.try_to_load_from_cache(os.fspath(name), filename), str | None
        ):
            return None
        return Path(huggingface_hub.hf_hub_download(os.fspath(name), filename))
    except errors.EntryNotFoundError:
        # Offline, this also stands for a file that is not in the cache.
        return None
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated: accept its licence on the Hub, then run `hf auth login`."
        ) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a model that the Hub serves: {_first_line(error)}"
        ) from error


def require(name: Name, filename: str) -> Path:
    """As `find`, for a file that must exist."""
    if path := find(name, filename):
        return path
    if Path(name).expanduser().is_dir():
        raise FileNotFoundError(f"The folder {name} has no {filename}.")
    raise FileNotFoundError(
        f"{name} is not a folder, and its {filename} could not be downloaded. "
        "Check the name and the network."
    )


def read_settings(path: Path | None) -> dict[str, Any]:
    """The object in a JSON file. A file that is absent has no settings."""
    if path is None:
        return {}
    settings = read_json(path)
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(settings).__name__}.")
    return settings


@contextlib.contextmanager
def expecting(name: Name, what: str) -> Iterator[None]:
    """Turns the errors of picking apart valid JSON of the wrong form into one that names it."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{name} has a malformed {what}: {error!r}.") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
