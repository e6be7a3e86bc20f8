"""Fetching a model's files from the Hugging Face hub, all from one revision."""

from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError, RevisionNotFoundError

from tutee.model_io.formats import OutOfReach
from tutee.system.errors import InputError, first_line

_TOO_MANY_REQUESTS = 429


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def download_failed(name: str, error: Exception) -> InputError:
    """Return the error for a model that could not be downloaded, with the remedy that fits its cause."""
    for cause in _causes(error):
        if isinstance(cause, RevisionNotFoundError):
            repository, _, revision = name.partition("@")
            return InputError(
                f"{repository} has no revision '{revision}'; give a branch, a tag or a commit after the @"
            )
        response = getattr(cause, "response", None)
        if getattr(response, "status_code", None) == _TOO_MANY_REQUESTS:
            return InputError(
                f"{name} could not be downloaded, as the hub's rate limit was reached (429); wait some minutes, or run "
                "`hf auth login` for a higher limit"
            )
    return InputError(
        f"{name} does not exist as a folder and could not be downloaded ({first_line(error)}); check the name and the "
        "connection, run `hf auth login` for a gated model, or download it elsewhere and give its folder"
    )


def _commit_of(file: object) -> str | None:
    """The hub's cache keeps each file in snapshots/COMMIT."""
    folder = Path(str(file)).parent
    if folder.parent.name != "snapshots":
        return None
    return folder.name


def cached_commit(repository: str) -> str | None:
    """Return the commit of the weights that timm has just loaded from this repository."""
    for file in ("model.safetensors", "pytorch_model.bin"):
        commit = _commit_of(huggingface_hub.try_to_load_from_cache(repository, file))
        if commit:
            return commit
    return None


class Repository:
    """A model on the hub, named as OWNER/NAME or OWNER/NAME@REVISION."""

    def __init__(self, name: str, commit: str | None = None) -> None:
        self.name = name
        self.repository, _, self.revision = name.partition("@")
        self.commit = commit
        """Unless it is given, the first file's. The others come from it too, though the branch may move meanwhile."""

    def fetch(self, file: str) -> Path | None:
        """Download one of the model's files and return its path, or None if the model has no such file."""
        revision = self.commit or self.revision or None
        try:
            path = Path(huggingface_hub.hf_hub_download(self.repository, file, revision=revision))
        except LocalEntryNotFoundError as error:
            # The cache also remembers which files the hub said that it does not have.
            if huggingface_hub.try_to_load_from_cache(self.repository, file, revision=revision) is not None:
                return None
            what = f"{self.name}'s {file}"
            if file == "config.json":  # It is asked for first, so the whole model is out of reach.
                what = self.name
            raise OutOfReach(str(download_failed(what, error))) from None
        except EntryNotFoundError:
            return None
        except Exception as error:  # The hub client passes on its HTTP library's errors.
            raise download_failed(self.name, error) from None
        self.commit = self.commit or _commit_of(path)
        return path
