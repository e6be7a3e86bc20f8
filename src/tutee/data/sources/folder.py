"""Every image file in a folder, at any depth."""

import os
from collections.abc import Iterator

from tutee.config.limits import Limits
from tutee.data.images.formats import HEAD, IMAGE_SUFFIXES, sniff
from tutee.data.images.image_file import read_image_file
from tutee.data.sources.index import Listed
from tutee.data.sources.source import Source, file_stamp
from tutee.data.tables.cells import TABLE_SUFFIXES
from tutee.system.errors import InputError
from tutee.system.files import OUTPUT_RECORD

# Never worth opening to look for an image, and often as many as the images.
OTHER_SUFFIXES = (".txt", ".json", ".jsonl", ".xml", ".csv", ".md", ".yaml", ".yml", ".cls", ".db", ".ini", ".cache")
COMPRESSED = (".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".tar.zst")
SHARD_SUFFIXES = (".tar", ".zip", ".parquet")
_DOCUMENTS = (*TABLE_SUFFIXES, ".xml", ".yaml", ".yml", ".md", ".rst")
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


def _walk(root: str, prefix: str = "", above: tuple[tuple[int, int], ...] = ()) -> Iterator[str]:
    """Relative paths in sorted order. Links are followed, except back to a folder that is being walked.

    A folder that tutee wrote is given by its own path, which ends in a slash.
    """
    folder = os.path.join(root, prefix)
    try:
        status = os.stat(folder)
        if (identity := (status.st_dev, status.st_ino)) in above:
            return
        with os.scandir(folder) as entries:
            names = [e.name + "/" if _is_folder(e) else e.name for e in entries if not is_clutter(e.name)]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from None
    is_run = "run.json" in names and ("config.toml" in names or "images.jsonl.gz" in names)
    if is_run or (prefix and os.path.isfile(folder + OUTPUT_RECORD)):
        yield prefix or "./"
        return
    names.sort()
    for name in names:
        if name.endswith("/"):
            yield from _walk(root, prefix + name, (*above, identity))
        else:
            yield prefix + name


def spelt(name: str) -> str:
    """A path as a table may have it."""
    return os.path.expanduser(name.replace("\\", "/"))


def file_size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:  # A dangling link is reported as unreadable when its turn comes.
        return 0


class Files(Source):
    """Image files whose names are paths from `location`."""

    def content(self, number: int, limits: Limits) -> bytes:
        return read_image_file(self.path(number), limits)

    def stamp(self, number: int) -> str | None:
        return file_stamp(self.path(number))


class Folder(Files):
    """The images in a folder, in sorted order. No index is kept: checking one takes as long as making it."""

    index: Listed

    def __init__(self, root: str) -> None:
        super().__init__(root, Listed())
        self.shards: list[str] = []
        """The archives and Parquet files in it."""
        self.index = Listed(self._images())

    def _images(self) -> Iterator[tuple[str, int]]:
        root = os.path.join(self.location, "")
        for name in _walk(self.location):
            if name.endswith("/"):
                self.own_outputs.append(os.path.normpath(root + name))
            elif name.lower().endswith(SHARD_SUFFIXES):
                self.shards.append(name)
            elif _is_image(root + name):
                yield name, file_size(root + name)
            else:
                self.passed_over[extension(name)] += 1
                if name.lower().endswith(_DOCUMENTS) and os.path.isfile(root + name):
                    self.documents.append(root + name)
