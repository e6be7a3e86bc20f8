"""Images in tar and zip files, read where they lie. No member is ever written to disk."""

import copy
import os
import posixpath
import tarfile
import time
import zipfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tutee.config.limits import USUAL, Limits
from tutee.data.images.formats import HEAD, IMAGE_SUFFIXES, format_of, sniff
from tutee.data.images.image_file import WORTH_A_LOOK
from tutee.data.sources.folder import OTHER_SUFFIXES, extension, is_clutter
from tutee.data.sources.index import Column, Index, Listed, Numbers, Part, Scan
from tutee.data.sources.source import Source
from tutee.data.sources.storage import file_at
from tutee.system.cache import Entry
from tutee.system.errors import InputError, UnreadableImage, first_line

_SETTLED_SECONDS = 2  # A file's times may be too coarse to show a change that follows sooner.
_LONGEST_LABEL = 256


class Member(NamedTuple):
    """One file in an archive."""

    name: str
    size: int
    place: int
    """Where to find it: an offset in a tar, a number in a zip."""


class Contents(NamedTuple):
    """What one scan of an archive found."""

    file: "ArchiveFile"
    images: Listed
    """The labels in this index are those of WebDataset's `.cls` members."""
    places: Numbers
    passed_over: Counter[str]
    """The number of other members, by extension."""


class Archive(Source):
    """The images in an archive, or in its folder `inside`. A `.cls` member labels the image of the same name."""

    def __init__(self, contents: Contents, inside: str = "") -> None:
        self._file = contents.file
        self._places = contents.places
        # Several sources may share one scan, and each may be given columns of its own.
        index: Index = copy.copy(contents.images)
        index.columns = dict(index.columns)
        if inside:
            prefix = f"{inside}/"
            within = np.flatnonzero([name.startswith(prefix) for name in index.names()])
            index = Part(index, within, skip=len(prefix))
            self._places = self._places[within]
        super().__init__(f"{self._file.path}/{inside}".rstrip("/"), index)
        if not inside:
            self.passed_over = contents.passed_over
        self.is_remote = self._file.storage.is_remote
        self.reads_blocks = self.is_remote

    def stamp(self, number: int) -> str | None:
        storage = self._file.storage
        if not storage.unchanged:
            return None
        return f"{storage.stamp} {self._places[number]}"

    def prefetch(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._file.storage.prefetch(int(self._places[number]), int(self.index.sizes[number]))

    def content(self, number: int, limits: Limits) -> bytes:
        place = int(self._places[number])
        size = int(self.index.sizes[number])
        limits.check_bytes(size, self._file.packed_size(place))
        if size > WORTH_A_LOOK:
            format_of(self._file.fetch(place, HEAD))
        return self._file.fetch(place, size)


class ArchiveFile(ABC):
    """Lists and reads the members of one kind of archive."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.storage = file_at(path)
        self._entry = Entry("archives-2", str(self.storage.stamp))

    @abstractmethod
    def members(self) -> Iterator[Member]:
        """Yield every file, in the order that the images are numbered in."""

    @abstractmethod
    def fetch(self, place: int, size: int) -> bytes:
        """Return the first `size` bytes of a member."""

    def packed_size(self, place: int) -> int | None:
        """Return a member's compressed size, or None if members are not compressed."""
        return None

    def contents(self) -> Contents:
        """Return the contents from the cache. The first process that needs them scans the archive, and others wait."""
        with self._entry.lock():
            cached = Scan.recall(self._entry)
            if cached is not None:
                return Contents(self, cached.index, cached.places, Counter(cached.details))
            is_settled = self.storage.is_remote or os.stat(self.path).st_ctime < time.time() - _SETTLED_SECONDS
            contents = self.scan()
            if is_settled and self.storage.unchanged:
                self.keep(contents)
            return contents

    def keep(self, contents: Contents) -> None:
        """Put the contents in the cache."""
        Scan(contents.images, contents.places, contents.passed_over).store(self._entry)

    def scan(self) -> Contents:
        """Read through the archive for its images and their labels."""
        images: list[Member] = []
        labels: dict[str, str] = {}
        passed_over: Counter[str] = Counter()
        for name, size, place in self.members():
            name = posixpath.normpath(name.replace("\\", "/"))
            if any(is_clutter(part) for part in name.split("/") if part != ".."):
                continue
            if name.endswith(".cls"):
                label = self.fetch(place, min(size, _LONGEST_LABEL))
                labels[_sample_key(name)] = label.decode(errors="replace").strip()
            elif self._is_image(name, size, place):
                images.append(Member(name, size, place))
            else:
                passed_over[extension(name)] += 1
        index = Listed((member.name.lstrip("/"), member.size) for member in images)
        if labels:
            index.columns["label"] = Column.of(labels.get(_sample_key(member.name)) for member in images)
        places = np.array([member.place for member in images], np.int64)
        return Contents(self, index, places, passed_over)

    def _is_image(self, name: str, size: int, place: int) -> bool:
        lowered = name.lower()
        if lowered.endswith(IMAGE_SUFFIXES):
            return True
        if lowered.endswith(OTHER_SUFFIXES):
            return False
        try:
            USUAL.check_bytes(size, self.packed_size(place))
            return sniff(self.fetch(place, min(size, HEAD))) is not None
        except UnreadableImage:
            return False


def _sample_key(name: str) -> str:
    """Return WebDataset's key of a member, which is its name up to the first dot of its last part."""
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"


class Tar(ArchiveFile):
    """An uncompressed tar, whose members can be read by their offsets. A tar within it counts as a folder."""

    def members(self) -> Iterator[Member]:
        try:
            with self.storage.open(whole=True) as file, tarfile.open(fileobj=file, mode="r:") as tar:
                for member in _files_of(tar):
                    if member.name.lower().endswith(".tar") and not is_clutter(posixpath.basename(member.name)):
                        yield from self._inner_members(member)
                    else:
                        yield member
                self._check_end(tar.offset)
        except (tarfile.TarError, OSError) as error:
            raise InputError(
                f"{self.path} is cut short, damaged, or not an uncompressed tar ({first_line(error)})"
            ) from None

    def fetch(self, place: int, size: int) -> bytes:
        return self.storage.read(place, size)

    def _check_end(self, offset: int) -> None:
        """tarfile stops without a word at a damaged header, and at the end of the first of several joined tars."""
        end = self.fetch(offset, 2**20)
        if len(end) < tarfile.BLOCKSIZE or end.strip(b"\0"):
            raise tarfile.ReadError(f"no clean end marker at byte {offset:,}")

    def _inner_members(self, outer: Member) -> Iterator[Member]:
        with self.storage.open(whole=True) as file:
            file.seek(outer.place)
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for header in tar:
                    if header.offset >= outer.place + outer.size:
                        break
                    if header.isfile():
                        name = posixpath.normpath(header.name).lstrip("/")
                        yield Member(f"{outer.name}/{name}", header.size, header.offset_data)


def _files_of(tar: tarfile.TarFile) -> Iterator[Member]:
    """Yield the files of a tar. It stores the data of hard links once, with the first of their names."""
    holders: dict[str, tarfile.TarInfo] = {}
    for header in tar:
        holder = holders.get(header.linkname) if header.islnk() else header
        if holder is not None and holder.isfile():
            holders[header.name] = holder
            yield Member(header.name, holder.size, holder.offset_data)


class Zip(ArchiveFile):
    """A zip file, whose members are unpacked one at a time."""

    _handle: zipfile.ZipFile | None = None
    _handle_process: int | None = None

    def members(self) -> Iterator[Member]:
        try:
            headers = self._zip().infolist()
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
            raise InputError(f"cannot read {self.path}: {first_line(error)}") from None
        yield from sorted(
            Member(header.filename, header.file_size, place)
            for place, header in enumerate(headers)
            if not header.is_dir()
        )

    def fetch(self, place: int, size: int) -> bytes:
        try:
            archive = self._zip()
            with archive.open(archive.infolist()[place]) as member:
                return member.read(size)
        except Exception as error:  # It is encrypted, damaged, or packed in a way that Python cannot unpack.
            raise UnreadableImage(first_line(error)) from None

    def packed_size(self, place: int) -> int | None:
        return self._zip().infolist()[place].compress_size

    def _zip(self) -> zipfile.ZipFile:
        """Return this process's own handle. Forked processes would share a position in the file."""
        if self._handle is None or self._handle_process != os.getpid():
            self._handle = zipfile.ZipFile(self.path)
            self._handle_process = os.getpid()
        return self._handle

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handle": None}
