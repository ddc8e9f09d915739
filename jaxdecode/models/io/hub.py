"""A model's files, from a folder or from the Hugging Face Hub."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import huggingface_hub
from huggingface_hub import errors

from jaxdecode._core.textfiles import read_json
from jaxdecode.models.io.writing import find_file

Name: TypeAlias = str | os.PathLike[str]

# With HF_HUB_OFFLINE the cache stands for the repository, so a file that it lacks is absent. Not
# so these: nearly every model has them, and going on without one would change its answers.
_EXPECTED_OFFLINE = ("config.json", "generation_config.json", "tokenizer_config.json")


@dataclasses.dataclass(frozen=True)
class Repository:
    """Where a model's files are: a local folder, or else a repository on the Hub.

    Attributes:
      name: the folder, or the name on the Hub.
      revision: a branch, tag or commit on the Hub.
      subfolder: where in the folder or repository the files lie.
    """

    name: Name
    revision: str | None = None
    subfolder: str | None = None

    def __post_init__(self) -> None:
        if self.revision is not None and self._local_path().exists():
            raise ValueError(f"revision is for the Hub, and {self.name} is local. Leave it out.")

    def __str__(self) -> str:
        place = f"{self.name}/{self.subfolder}" if self.subfolder else os.fspath(self.name)
        return f"{place} at {self.revision}" if self.revision else place

    def find(self, filename: str) -> Path | None:
        """The path of a file, downloaded if need be. `None` only if there is no such file."""
        relative = f"{self.subfolder}/{filename}" if self.subfolder else filename
        if self._local_path().is_dir():
            return find_file(self._local_path() / (self.subfolder or ""), filename)
        name = os.fspath(self.name)
        try:
            # The cache records which files the last commit that it saw lacks. Without that, a
            # cached model could not load while the Hub is down.
            cached = huggingface_hub.try_to_load_from_cache(name, relative, revision=self.revision)
            if cached is huggingface_hub._CACHED_NO_EXIST:
                return None
            return Path(huggingface_hub.hf_hub_download(name, relative, revision=self.revision))
        except errors.HFValidationError as error:
            raise FileNotFoundError(f"{self.name} is neither a folder nor a Hub name.") from error
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            # When a request fails and the cache cannot stand in, the failure is the cause.
            is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
            cause = (error.__cause__ or error) if is_wrapped else error
            if _means_absent(cause, filename):
                return None
            raise self._explain(cause, filename) from error
        except Exception as error:  # The Hub's HTTP library, and so its errors, differ by version.
            if isinstance(error, OSError) and error.errno:  # Such as a full disk.
                raise
            raise ConnectionError(
                f"The download of {filename} of {self} broke off ({error}). Try again."
            ) from error

    def require(self, filename: str) -> Path:
        """As `find`, for a file that must exist."""
        if path := self.find(filename):
            return path
        if self._local_path().is_dir():
            raise FileNotFoundError(f"The folder {self} has no {filename}.")
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise self._explain(errors.OfflineModeIsEnabled(), filename)
        raise FileNotFoundError(
            f"{self} is not a folder, and the Hub has no {filename} for it (404). Check the name."
        )

    def settings(self, filename: str, *, required: bool = False) -> dict[str, Any]:
        """The object in a JSON file. A file that is absent has no settings."""
        if (path := self.require(filename) if required else self.find(filename)) is None:
            return {}
        if not isinstance(settings := read_json(path), dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(settings).__name__}.")
        return settings

    @contextlib.contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        """Turns the errors of picking apart valid JSON of the wrong form into one that names it."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{self} has a malformed {what}: {error!r}.") from error

    def _local_path(self) -> Path:
        return Path(self.name).expanduser()

    def _explain(self, cause: BaseException, filename: str) -> OSError:
        """An error that says why a file could not be had, and what to do."""
        match cause, _status(cause):
            case errors.GatedRepoError(), _:
                fix = "accept its licence on the Hub, then run `hf auth login`"
                return PermissionError(f"{self} is gated ({_status(cause)}): {fix}.")
            case errors.RevisionNotFoundError(), _:
                return FileNotFoundError(f"{self.name} has no revision {self.revision!r} (404).")
            case errors.RepositoryNotFoundError(), status:
                return FileNotFoundError(
                    f"{self.name} is neither a folder nor a model that the Hub shows you "
                    f"({status}). Check the name, and for a private model run `hf auth login`."
                )
            case _, (401 | 403) as status:
                return PermissionError(
                    f"The Hub denied access to {filename} of {self} ({status}). If it is gated, "
                    "accept its licence. Run `hf auth login` with a token that may read it."
                )
            case _, 429:
                why = "the Hub is limiting your requests (429). Wait, or run `hf auth login`"
            case _, int(status):
                why = f"the Hub failed with status {status}. Try again later"
            case errors.OfflineModeIsEnabled(), _:
                why = "HF_HUB_OFFLINE is set. Load it once from the network, or pass a folder"
            case _:
                why = f"the Hub could not be reached ({cause}). Check the name and the network"
        return ConnectionError(f"{filename} of {self} is not in the cache, and {why}.")


def _means_absent(cause: BaseException, filename: str) -> bool:
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return filename not in _EXPECTED_OFFLINE
    # Mirrors of the Hub answer with a bare 404, which `huggingface_hub` does not classify.
    is_about_the_file = not isinstance(
        cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError
    )
    return _status(cause) == 404 and is_about_the_file


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
