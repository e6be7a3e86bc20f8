"""From what the user names to sources, and from a data set's own layout to its held-out part."""

import os
from collections.abc import Sequence
from pathlib import Path

from tutee.data.folder import Folder
from tutee.data.source import Source
from tutee.errors import InputError

_HELD_OUT = ("val", "valid", "validation", "test")


def open_source(paths: Sequence[str]) -> Source:
    (path,) = paths
    if not os.path.isdir(path):
        raise InputError(f"{path} is not a folder" if os.path.exists(path) else f"{path} does not exist")
    source = Folder(path)
    if not len(source):
        raise InputError(f"{path} holds no images")
    return source


def find_split(path: str) -> tuple[str, str] | None:
    """The training and held-out folders, if `path` holds train/ beside val/ or test/."""
    try:
        folders = {entry.name.lower(): str(entry) for entry in sorted(Path(path).iterdir()) if entry.is_dir()}
    except OSError:
        return None
    held_out = next((folders[name] for name in _HELD_OUT if name in folders), None)
    return (folders["train"], held_out) if "train" in folders and held_out else None


def check_apart(train: Sequence[str], val: Sequence[str]) -> None:
    """Refuse held-out images that lie inside the training data, where they would be trained on."""
    for held_out in val:
        for trained in train:
            if Path(held_out).resolve().is_relative_to(Path(trained).resolve()):
                raise InputError(
                    f"the validation images {held_out} lie inside the training data {trained}; move them out"
                )
