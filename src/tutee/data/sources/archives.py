"""Images in tar and zip files, read where they lie. No member is ever written to disk."""

import itertools
import os
import posixpath
import tarfile
import zipfile
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from tutee.data.images.formats import HEAD, IMAGE_SUFFIXES, sniff
from tutee.data.sources.folder import OTHER_SUFFIXES, extension, is_clutter
from tutee.data.sources.index import Column, Listed
from tutee.data.sources.source import Source, file_stamp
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
    passed_over: Counter[str]


class Archive(Source):
    """The images in an archive, or in its folder `inside`. A `.cls` member labels the image of the same name."""

    def __init__(self, contents: Contents, inside: str = "") -> None:
        self._file, prefix = contents.file, inside and f"{inside}/"
        members = [member for member in contents.images if member.name.startswith(prefix)]
        index = Listed((name[len(prefix) :].lstrip("/"), size) for name, size, _ in members)
        if contents.labels:
            index.columns["label"] = Column.of(contents.labels.get(_sample(member.name)) for member in members)
        super().__init__(f"{self._file.path}/{inside}".rstrip("/"), index)
        self._places = array("q", (member.place for member in members))
        self.passed_over = Counter() if inside else contents.passed_over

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
        found = Contents(self, [], {}, Counter())
        for name, size, place in self.members():
            name = posixpath.normpath(name.replace("\\", "/"))
            if any(is_clutter(part) for part in name.split("/") if part != ".."):
                continue
            if name.endswith(".cls"):
                found.labels[_sample(name)] = self.fetch(place, min(size, 256)).decode(errors="replace").strip()
            elif self._is_image(name, size, place):
                found.images.append(Member(name, size, place))
            else:
                found.passed_over[extension(name)] += 1
        return found

    def _is_image(self, name: str, size: int, place: int) -> bool:
        if name.lower().endswith(IMAGE_SUFFIXES + OTHER_SUFFIXES):
            return name.lower().endswith(IMAGE_SUFFIXES)
        try:
            return sniff(self.fetch(place, min(size, HEAD))) is not None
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
    """An uncompressed tar, whose members can be read by their offsets. A tar within it counts as a folder."""

    def members(self) -> Iterator[Member]:
        try:
            with tarfile.open(self.path, "r:") as tar:
                files: dict[str, tarfile.TarInfo] = {}
                for member in tar:
                    data = files.get(member.linkname) if member.islnk() else member  # tar stores a hard link once.
                    if data and data.isfile():
                        files[member.name] = data
                        if member.name.lower().endswith(".tar") and not is_clutter(posixpath.basename(member.name)):
                            yield from self._inner_members(member.name, data.offset_data, data.size)
                        else:
                            yield Member(member.name, data.size, data.offset_data)
                # tarfile stops without a word at a damaged header, and at the end of the first of several tars.
                end = self.fetch(tar.offset, 2**20)
                if len(end) < tarfile.BLOCKSIZE or end.strip(b"\0"):
                    raise tarfile.ReadError(f"no clean end marker at byte {tar.offset:,}")
        except (tarfile.TarError, OSError) as error:
            raise InputError(
                f"{self.path} is cut short, damaged, or not an uncompressed tar ({first_line(error)})"
            ) from None

    def _inner_members(self, name: str, start: int, size: int) -> Iterator[Member]:
        with open(self.path, "rb") as file:
            file.seek(start)
            with tarfile.open(fileobj=file, mode="r:") as inner:
                for member in itertools.takewhile(lambda member: member.offset < start + size, inner):
                    if member.isfile():
                        yield Member(
                            f"{name}/{posixpath.normpath(member.name).lstrip('/')}", member.size, member.offset_data
                        )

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
