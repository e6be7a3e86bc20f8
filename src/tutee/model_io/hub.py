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
    for cause in _causes(error):
        if isinstance(cause, RevisionNotFoundError):
            repository, _, revision = name.partition("@")
            return InputError(
                f"{repository} has no revision '{revision}'; give a branch, a tag or a commit after the @"
            )
        if getattr(getattr(cause, "response", None), "status_code", None) == _TOO_MANY_REQUESTS:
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
    return folder.name if folder.parent.name == "snapshots" else None


def cached_commit(repository: str) -> str | None:
    """Of the weights that timm has just loaded."""
    files = (huggingface_hub.try_to_load_from_cache(repository, x) for x in ("model.safetensors", "pytorch_model.bin"))
    return next(filter(None, map(_commit_of, files)), None)


class Repository:
    """OWNER/NAME, or OWNER/NAME@REVISION. Call it for the path of a file, which is None if it has none of that name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.repository, _, self.asked = name.partition("@")
        self.commit: str | None = None
        """That of the first file. The others come from it too, though the branch may move meanwhile."""

    def __call__(self, file: str) -> Path | None:
        revision = self.commit or self.asked or None
        try:
            path = Path(huggingface_hub.hf_hub_download(self.repository, file, revision=revision))
        except LocalEntryNotFoundError as error:
            # The cache also remembers which files the hub said that it does not have.
            if huggingface_hub.try_to_load_from_cache(self.repository, file, revision=revision) is not None:
                return None
            what = self.name if file == "config.json" else f"{self.name}'s {file}"
            raise OutOfReach(str(download_failed(what, error))) from None
        except EntryNotFoundError:
            return None
        except Exception as error:  # The hub client passes on its HTTP library's errors.
            raise download_failed(self.name, error) from None
        self.commit = self.commit or _commit_of(path)
        return path
