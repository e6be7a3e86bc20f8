"""Every image file in a folder, at any depth."""

import os
from collections.abc import Iterator

from tutee.data.images.formats import HEAD, IMAGE_SUFFIXES, sniff
from tutee.data.sources.files import Files
from tutee.data.sources.index import Listed
from tutee.data.tables.cells import TABLE_SUFFIXES
from tutee.data.videos.names import VIDEO_SUFFIXES
from tutee.system.errors import InputError
from tutee.system.files import OUTPUT_RECORD

# Such files are never worth opening to look for an image, and there are often as many of them as of images.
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
    """Return whether a file or a folder is hidden, or is one that an operating system or a tool leaves behind."""
    return name.startswith(".") or name in _CLUTTER


def extension(name: str) -> str:
    """Return a name's extension in lower case, with both its parts for a compressed file. Digits count as none."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix == ".gz" or name.lower().endswith(COMPRESSED):
        return os.path.splitext(stem)[1] + suffix
    return "" if suffix[1:].isdigit() else suffix


def _is_image(path: str) -> bool:
    """Judge by the name, or else by the first bytes. A broken file that is named like an image is reported later."""
    lowered = path.lower()
    if lowered.endswith(IMAGE_SUFFIXES):
        return True
    if lowered.endswith((*OTHER_SUFFIXES, *VIDEO_SUFFIXES)) or not os.path.isfile(path):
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


def _names_in(folder: str) -> list[str]:
    """Return the sorted names in a folder, with a slash after those of folders."""
    with os.scandir(folder) as entries:
        wanted = (entry for entry in entries if not is_clutter(entry.name))
        return sorted(entry.name + "/" if _is_folder(entry) else entry.name for entry in wanted)


def _walk(root: str, prefix: str = "", above: tuple[tuple[int, int], ...] = ()) -> Iterator[str]:
    """Yield the relative path of each file, in sorted order. For a folder that tutee wrote, yield it and a slash.

    Links are followed, except back to a folder that is being walked. `above` has the devices and inodes of those.
    """
    folder = os.path.join(root, prefix)
    try:
        status = os.stat(folder)
        identity = (status.st_dev, status.st_ino)
        if identity in above:
            return
        names = _names_in(folder)
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from None
    is_run = "run.json" in names and ("config.toml" in names or "images.jsonl.gz" in names)
    if is_run or (prefix and os.path.isfile(folder + OUTPUT_RECORD)):
        yield prefix or "./"
        return
    for name in names:
        if name.endswith("/"):
            yield from _walk(root, prefix + name, (*above, identity))
        else:
            yield prefix + name


def spelt(name: str) -> str:
    """Return the path that a table's cell means. The cell may have backslashes, or start with a tilde."""
    return os.path.expanduser(name.replace("\\", "/"))


def file_size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:  # A dangling link is reported as unreadable when its turn comes.
        return 0


class Folder(Files):
    """The images in a folder, in sorted order. No index is kept: checking one takes as long as making it.

    Videos are passed over if `frame_rate` is 0.
    """

    def __init__(self, root: str, frame_rate: float = 0) -> None:
        super().__init__(root, Listed())
        self.shards: list[str] = []
        """The archives and Parquet files in it."""
        self.index = Listed(self._images(VIDEO_SUFFIXES if frame_rate else ()))
        self.sample_videos(frame_rate)

    def _images(self, video_suffixes: tuple[str, ...]) -> Iterator[tuple[str, int]]:
        """Yield each image's name and size, and note what else the folder holds."""
        root = os.path.join(self.location, "")
        for name in _walk(self.location):
            if name.endswith("/"):
                self.own_outputs.append(os.path.normpath(root + name))
            elif name.lower().endswith(SHARD_SUFFIXES):
                self.shards.append(name)
            elif name.lower().endswith(video_suffixes) or _is_image(root + name):
                yield name, file_size(root + name)
            else:
                self.passed_over[extension(name)] += 1
                if name.lower().endswith(_DOCUMENTS) and os.path.isfile(root + name):
                    self.documents.append(root + name)
