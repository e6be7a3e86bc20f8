"""Images in tar and zip files, read where they lie. No member is ever written to disk."""

import itertools
import os
import posixpath
import tarfile
import zipfile
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from tutee.data.images.decode import sniff
from tutee.data.sources.folder import IMAGE_SUFFIXES, OTHER_SUFFIXES, is_clutter
from tutee.data.sources.source import Index, Source, file_stamp
from tutee.errors import InputError, UnreadableImage, first_line

_LARGEST_MEMBER = 2**32


class Member(NamedTuple):
    """One file in an archive."""

    name: str
    size: int
    place: int
    """Where to find it: an offset in a tar, a number in a zip."""


class Contents(NamedTuple):
    """What one scan of an archive found."""

    file: "ArchiveFile"
    images: list[Member]
    labels: dict[str, str]
    """From WebDataset's `.cls` members, by sample."""


class Archive(Source):
    """The images in an archive, or in its folder `inside`.

    A label comes from a `.cls` member of the same name, as in WebDataset, or else from the top-level folder.
    """

    def __init__(self, contents: Contents, inside: str = "") -> None:
        self._file = contents.file
        members = [member for member in contents.images if member.name.startswith(inside and f"{inside}/")]
        # A folder around everything, as archivers add, is not a class.
        folders = {tuple(member.name.split("/")[:-1]) for member in members}
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))
        root = "/".join(names[0] for names in shared)
        index, self._places = Index(), array("q", (member.place for member in members))
        lone = posixpath.basename(root) if len(folders) == 1 and not inside else None  # One archive for each class.
        for name, size, _ in members:
            below = name[len(root) :].lstrip("/")
            top, slash, _ = below.partition("/")
            index.add(below, size, contents.labels.get(_sample(name), top if slash else lone or None))
        super().__init__(f"{self._file.path}/{root}".rstrip("/"), index)

    def stamp(self, number: int) -> str | None:
        stamp = self._file.stamp
        return f"{stamp} {self._places[number]}" if stamp and file_stamp(self._file.path) == stamp else None

    def content(self, number: int) -> bytes:
        if (size := self.index.sizes[number]) > _LARGEST_MEMBER:
            raise UnreadableImage(f"unpacks to {size:,} bytes")
        return self._file.fetch(self._places[number], size)


class ArchiveFile(ABC):
    """Lists and reads the members of one kind of archive."""

    def __init__(self, path: str) -> None:
        self.path, self.stamp = path, file_stamp(path)

    def scan(self) -> Contents:
        found = Contents(self, [], {})
        for name, size, place in self.members():
            name = posixpath.normpath(name.replace("\\", "/"))
            if any(is_clutter(part) for part in name.split("/") if part != ".."):
                continue
            if name.endswith(".cls"):
                found.labels[_sample(name)] = self.fetch(place, min(size, 256)).decode(errors="replace").strip()
            elif self._is_image(name, size, place):
                found.images.append(Member(name, size, place))
        return found

    def _is_image(self, name: str, size: int, place: int) -> bool:
        if name.lower().endswith(IMAGE_SUFFIXES + OTHER_SUFFIXES):
            return name.lower().endswith(IMAGE_SUFFIXES)
        try:
            return sniff(self.fetch(place, min(size, 32))) is not None
        except UnreadableImage:
            return False

    @abstractmethod
    def members(self) -> Iterator[Member]:
        """Every file, in the order that its images are numbered in."""

    @abstractmethod
    def fetch(self, place: int, size: int) -> bytes:
        """The first `size` bytes of a member."""


def _sample(name: str) -> str:
    """WebDataset's key: the name up to the first dot of its last part."""
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"


class Tar(ArchiveFile):
    """An uncompressed tar, whose members can be read by their offsets."""

    def members(self) -> Iterator[Member]:
        try:
            with tarfile.open(self.path, "r:") as tar:
                files: dict[str, tarfile.TarInfo] = {}
                for member in tar:
                    data = files.get(member.linkname) if member.islnk() else member  # tar stores a hard link once.
                    if data and data.isfile():
                        files[member.name] = data
                        yield Member(member.name, data.size, data.offset_data)
                # tarfile stops without a word at a damaged header, and at the end of the first of several tars.
                end = self.fetch(tar.offset, 2**20)
                if len(end) < tarfile.BLOCKSIZE or end.strip(b"\0"):
                    raise tarfile.ReadError(f"no clean end marker at byte {tar.offset:,}")
        except (tarfile.TarError, OSError) as error:
            raise InputError(
                f"{self.path} is cut short, damaged, or not an uncompressed tar ({first_line(error)})"
            ) from None

    def fetch(self, place: int, size: int) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(place)
            return file.read(size)


class Zip(ArchiveFile):
    """A zip file, whose members are unpacked one at a time."""

    _opened: tuple[int, zipfile.ZipFile] | None = None

    def _zip(self) -> zipfile.ZipFile:
        """Each process needs its own handle: forked ones would share a file position."""
        if self._opened is None or self._opened[0] != os.getpid():
            self._opened = os.getpid(), zipfile.ZipFile(self.path)
        return self._opened[1]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    def members(self) -> Iterator[Member]:
        try:
            listed = self._zip().infolist()
        except (zipfile.BadZipFile, OSError) as error:
            raise InputError(f"cannot read {self.path}: {first_line(error)}") from None
        return iter(sorted(Member(m.filename, m.file_size, place) for place, m in enumerate(listed) if not m.is_dir()))

    def fetch(self, place: int, size: int) -> bytes:
        try:
            with self._zip().open(self._zip().infolist()[place]) as member:
                return member.read(size)
        except Exception as error:  # Encrypted, damaged, or packed in a way that Python cannot unpack.
            raise UnreadableImage(first_line(error)) from None
