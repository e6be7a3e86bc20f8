"""Images in a folder: flat, nested, or with one folder for each class."""

import os
from collections.abc import Iterator
from pathlib import Path

from tutee.data.decode import sniff
from tutee.data.source import Index, Source
from tutee.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".avif")
# Never worth opening to look for an image, and often as many as the images.
_OTHER_SUFFIXES = (".txt", ".json", ".xml", ".csv", ".md", ".yaml", ".yml", ".cls", ".db", ".ini")
_CLUTTER = {"__MACOSX", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "lost+found"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _is_image(path: str) -> bool:
    """A file named like an image counts even if it is broken, so that it gets reported."""
    lowered = path.lower()
    if lowered.endswith(IMAGE_SUFFIXES):
        return True
    if lowered.endswith(_OTHER_SUFFIXES) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return sniff(file.read(32)) is not None
    except OSError:
        return False


def walk(root: str, prefix: str = "", above: tuple[tuple[int, int], ...] = ()) -> Iterator[str]:
    """Relative paths in sorted order. Links are followed, except back to a folder that is being walked."""
    folder = os.path.join(root, prefix)
    try:
        status = os.stat(folder)
        if (identity := (status.st_dev, status.st_ino)) in above:
            return
        with os.scandir(folder) as entries:
            names = [e.name + "/" if e.is_dir() else e.name for e in entries if not is_clutter(e.name)]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from None
    names.sort()
    for name in names:
        if name.endswith("/"):
            yield from walk(root, prefix + name, (*above, identity))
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
        index = Index()
        for name in walk(root):
            if _is_image(path := os.path.join(root, name)):
                top, slash, _ = name.partition("/")
                index.add(name, file_size(path), top if slash else None)
        super().__init__(root, index)

    def content(self, number: int) -> bytes:
        return Path(self.path(number)).read_bytes()
