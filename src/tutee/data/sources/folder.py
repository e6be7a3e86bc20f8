"""Images in a folder: flat, nested, or with one folder for each class."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tutee.data.images.decode import sniff
from tutee.data.sources.source import Index, Source, file_stamp
from tutee.errors import InputError
from tutee.files import cache_file, store

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif")
# Never worth opening to look for an image, and often as many as the images.
OTHER_SUFFIXES = (".txt", ".json", ".xml", ".csv", ".md", ".yaml", ".yml", ".cls", ".db", ".ini")
_SHARD_SUFFIXES = (".tar", ".zip", ".parquet")
_BUFFERS = ("text", "ends", "sizes", "labels")
_CLUTTER = {"__MACOSX", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "lost+found"}
REMEMBER_FROM = 50_000
"""Smaller folders are listed afresh each time, which also notices files that were rewritten in place."""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _is_image(path: str) -> bool:
    """A file named like an image counts even if it is broken, so that it gets reported."""
    lowered = path.lower()
    if lowered.endswith(IMAGE_SUFFIXES):
        return True
    if lowered.endswith(OTHER_SUFFIXES) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return sniff(file.read(32)) is not None
    except OSError:
        return False


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


def _walk(
    root: str, stamps: dict[str, int], prefix: str = "", above: tuple[tuple[int, int], ...] = ()
) -> Iterator[str]:
    """Relative paths in sorted order. Links are followed, except back to a folder that is being walked.

    `stamps` gains each folder's time of change.
    """
    folder = os.path.join(root, prefix)
    try:
        status = os.stat(folder)
        if (identity := (status.st_dev, status.st_ino)) in above:
            return
        stamps[prefix] = status.st_mtime_ns
        with os.scandir(folder) as entries:
            names = [e.name + "/" if _is_folder(e) else e.name for e in entries if not is_clutter(e.name)]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from None
    if "run.json" in names and "config.toml" in names:  # A run that was put among the data, with its pictures.
        return
    names.sort()
    for name in names:
        if name.endswith("/"):
            yield from _walk(root, stamps, prefix + name, (*above, identity))
        else:
            yield prefix + name


def file_size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:  # A dangling link is reported as unreadable when its turn comes.
        return 0


class Folder(Source):
    """An image's label is the top-level folder that it lies in."""

    def __init__(self, root: str) -> None:
        super().__init__(root, Index())
        self.shards: list[str] = []
        """The archives and Parquet files in it."""
        remembered = cache_file("index-1", os.fsencode(os.path.realpath(root)), ".npz")
        if self._recall(remembered):
            return
        stamps: dict[str, int] = {}
        for name in _walk(root, stamps):
            if name.lower().endswith(_SHARD_SUFFIXES):
                self.shards.append(name)
            elif _is_image(path := os.path.join(root, name)):
                top, slash, _ = name.partition("/")
                self.index.add(name, file_size(path), top if slash else None)
        if len(self) >= REMEMBER_FROM:
            about = json.dumps([stamps, self.index.classes, self.shards]).encode()
            buffers = {name: np.frombuffer(getattr(self.index, name), np.uint8) for name in _BUFFERS}
            with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
                store(
                    remembered,
                    lambda draft: np.savez(draft, about=np.frombuffer(about, np.uint8), allow_pickle=False, **buffers),
                )

    def _recall(self, remembered: Path) -> bool:
        """Take the stored index if no folder has gained, lost or renamed an entry since."""
        index = Index()
        try:
            with np.load(remembered, allow_pickle=False) as stored:
                stamps, index.classes, shards = json.loads(stored["about"].tobytes())
                if any(
                    os.stat(os.path.join(self.location, name)).st_mtime_ns != stamp for name, stamp in stamps.items()
                ):
                    return False
                index.text = bytearray(stored["text"])
                for name in _BUFFERS[1:]:
                    getattr(index, name).frombytes(stored[name].tobytes())
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return False
        self.index, self.shards = index, shards
        return True

    def content(self, number: int) -> bytes:
        return Path(self.path(number)).read_bytes()

    def stamp(self, number: int) -> str | None:
        return file_stamp(self.path(number))


class OneImage(Source):
    """A single image file."""

    def __init__(self, file: str) -> None:
        super().__init__(os.path.dirname(file), Index())
        self.index.add(os.path.basename(file), file_size(file), None)

    def content(self, number: int) -> bytes:
        return Path(self.path(number)).read_bytes()

    def stamp(self, number: int) -> str | None:
        return file_stamp(self.path(number))
