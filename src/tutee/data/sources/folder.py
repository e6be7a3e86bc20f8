"""Every image file in a folder, at any depth."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tutee.data.images.formats import HEAD, IMAGE_SUFFIXES, sniff
from tutee.data.sources.index import Listed
from tutee.data.sources.source import Source, file_stamp
from tutee.errors import InputError
from tutee.files import cache_file

# Never worth opening to look for an image, and often as many as the images.
OTHER_SUFFIXES = (".txt", ".json", ".jsonl", ".xml", ".csv", ".md", ".yaml", ".yml", ".cls", ".db", ".ini")
COMPRESSED = (".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".tar.zst")
SHARD_SUFFIXES = (".tar", ".zip", ".parquet")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_CLUTTER = {
    "DICOMDIR",
    "Thumbs.db",
    "desktop.ini",
    "__MACOSX",
    "__pycache__",
    "$RECYCLE.BIN",
    "System Volume Information",
    "@eaDir",
    "lost+found",
}
REMEMBER_FROM = 50_000
"""Smaller folders are listed afresh each time, which also notices files that were rewritten in place."""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def extension(name: str) -> str:
    """In lower case, and with both its parts for a compressed tar; empty if there is none."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix == ".gz" or name.lower().endswith(COMPRESSED):
        return os.path.splitext(stem)[1] + suffix
    return "" if suffix[1:].isdigit() else suffix


def _is_image(path: str) -> bool:
    """A file named like an image counts even if it is broken, so that it gets reported."""
    lowered = path.lower()
    if lowered.endswith(IMAGE_SUFFIXES):
        return True
    if lowered.endswith(OTHER_SUFFIXES) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return sniff(file.read(HEAD)) is not None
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


class Files(Source):
    """Image files whose names are paths from `location`."""

    def content(self, number: int) -> bytes:
        return Path(self.path(number)).read_bytes()

    def stamp(self, number: int) -> str | None:
        return file_stamp(self.path(number))


class Folder(Files):
    """The images in a folder, in sorted order."""

    index: Listed

    def __init__(self, root: str) -> None:
        super().__init__(root, Listed())
        self.shards: list[str] = []
        """The archives and Parquet files in it."""
        self._tables: list[str] = []
        remembered = cache_file("index-2", os.fsencode(os.path.realpath(root)), ".npz")
        if not self._recall(remembered):
            stamps: dict[str, int] = {}
            self.index = Listed(self._images(stamps))
            if len(self) >= REMEMBER_FROM:
                self.index.store(remembered, [stamps, self.shards, self._tables, self.passed_over])
        self.tables = [os.path.join(root, name) for name in self._tables]

    def _images(self, stamps: dict[str, int]) -> Iterator[tuple[str, int]]:
        root = os.path.join(self.location, "")
        for name in _walk(self.location, stamps):
            if name.lower().endswith(SHARD_SUFFIXES):
                self.shards.append(name)
            elif _is_image(root + name):
                yield name, file_size(root + name)
            else:
                self.passed_over[extension(name)] += 1
                if name.lower().endswith(_TABLE_SUFFIXES):
                    self._tables.append(name)

    def _recall(self, remembered: Path) -> bool:
        """Take the stored index if no folder has gained, lost or renamed an entry since."""
        if (stored := Listed.recall(remembered)) is None:
            return False
        index, (stamps, shards, tables, passed_over), _ = stored
        try:
            if any(os.stat(os.path.join(self.location, name)).st_mtime_ns != stamp for name, stamp in stamps.items()):
                return False
        except OSError:
            return False
        self.index, self.shards, self._tables, self.passed_over = index, shards, tables, Counter(passed_over)
        return True
