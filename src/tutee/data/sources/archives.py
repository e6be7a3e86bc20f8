"""Images in tar and zip files, read where they lie. No member is ever written to disk."""

import copy
import itertools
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
from tutee.data.sources.blocks import one_at_a_time
from tutee.data.sources.folder import OTHER_SUFFIXES, extension, is_clutter
from tutee.data.sources.index import Column, Index, Listed, Numbers, Part
from tutee.data.sources.source import Source
from tutee.data.sources.storage import file_at
from tutee.system.errors import InputError, UnreadableImage, first_line
from tutee.system.files import cache_file

_SETTLED_SECONDS = 2  # A file's times may be too coarse to show a change that follows sooner.


class Member(NamedTuple):
    """One file in an archive."""

    name: str
    size: int
    place: int
    """Where to find it: an offset in a tar, a number in a zip."""


class Contents(NamedTuple):
    """What one scan of an archive found. The labels are those of WebDataset's `.cls` members."""

    file: "ArchiveFile"
    images: Listed
    places: Numbers
    passed_over: Counter[str]


class Archive(Source):
    """The images in an archive, or in its folder `inside`. A `.cls` member labels the image of the same name."""

    def __init__(self, contents: Contents, inside: str = "") -> None:
        self._file, self._places = contents.file, contents.places
        index: Index = copy.copy(contents.images)
        index.columns = dict(index.columns)
        if inside:
            within = np.flatnonzero([name.startswith(f"{inside}/") for name in index.names()])
            index, self._places = Part(index, within, len(inside) + 1), self._places[within]
        super().__init__(f"{self._file.path}/{inside}".rstrip("/"), index)
        self.passed_over = Counter() if inside else contents.passed_over
        self.is_remote = self.reads_blocks = self._file.storage.is_remote

    def stamp(self, number: int) -> str | None:
        return f"{self._file.storage.stamp} {self._places[number]}" if self._file.storage.unchanged else None

    def prefetch(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._file.storage.prefetch(int(self._places[number]), int(self.index.sizes[number]))

    def content(self, number: int, limits: Limits) -> bytes:
        place, size = int(self._places[number]), int(self.index.sizes[number])
        limits.check_bytes(size, self._file.packed_size(place))
        if size > WORTH_A_LOOK:
            format_of(self._file.fetch(place, HEAD))
        return self._file.fetch(place, size)


class ArchiveFile(ABC):
    """Lists and reads the members of one kind of archive."""

    def __init__(self, path: str) -> None:
        self.path, self.storage = path, file_at(path)
        self._kept = cache_file("archives-1", os.fsencode(str(self.storage.stamp)), ".npz")

    def contents(self) -> Contents:
        """From the cache, where the first process that needs them puts them."""
        with one_at_a_time(self._kept.parent / "locks" / self._kept.name[:3]):
            if found := self._recall():
                return found
            settled = self.storage.is_remote or os.stat(self.path).st_ctime < time.time() - _SETTLED_SECONDS
            found = self.scan()
            if settled and self.storage.unchanged:
                self.keep(found)
            return found

    def keep(self, found: Contents) -> None:
        labels = found.images.column("label")
        found.images.store(self._kept, [labels.names, found.passed_over], places=found.places, labels=labels.codes)

    def _recall(self) -> Contents | None:
        if (stored := Listed.recall(self._kept)) is None:
            return None
        images, (names, passed_over), arrays = stored
        images.columns = {"label": Column(arrays["labels"], names)} if names else {}
        return Contents(self, images, arrays["places"], Counter(passed_over))

    def scan(self) -> Contents:
        images, labels, passed_over = list[Member](), dict[str, str](), Counter[str]()
        for name, size, place in self.members():
            name = posixpath.normpath(name.replace("\\", "/"))
            if any(is_clutter(part) for part in name.split("/") if part != ".."):
                continue
            if name.endswith(".cls"):
                labels[_sample(name)] = self.fetch(place, min(size, 256)).decode(errors="replace").strip()
            elif self._is_image(name, size, place):
                images.append(Member(name, size, place))
            else:
                passed_over[extension(name)] += 1
        index = Listed((member.name.lstrip("/"), member.size) for member in images)
        if labels:
            index.columns["label"] = Column.of(labels.get(_sample(member.name)) for member in images)
        return Contents(self, index, np.array([member.place for member in images], np.int64), passed_over)

    def _is_image(self, name: str, size: int, place: int) -> bool:
        if name.lower().endswith(IMAGE_SUFFIXES + OTHER_SUFFIXES):
            return name.lower().endswith(IMAGE_SUFFIXES)
        try:
            USUAL.check_bytes(size, self.packed_size(place))
            return sniff(self.fetch(place, min(size, HEAD))) is not None
        except UnreadableImage:
            return False

    def packed_size(self, place: int) -> int | None:
        """None where members are not compressed."""
        return None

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
            with self.storage.open(whole=True) as file, tarfile.open(fileobj=file, mode="r:") as tar:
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
        with self.storage.open(whole=True) as file:
            file.seek(start)
            with tarfile.open(fileobj=file, mode="r:") as inner:
                for member in itertools.takewhile(lambda member: member.offset < start + size, inner):
                    if member.isfile():
                        yield Member(
                            f"{name}/{posixpath.normpath(member.name).lstrip('/')}", member.size, member.offset_data
                        )

    def fetch(self, place: int, size: int) -> bytes:
        return self.storage.read(place, size)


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
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
            raise InputError(f"cannot read {self.path}: {first_line(error)}") from None
        return iter(sorted(Member(m.filename, m.file_size, place) for place, m in enumerate(listed) if not m.is_dir()))

    def packed_size(self, place: int) -> int | None:
        return self._zip().infolist()[place].compress_size

    def fetch(self, place: int, size: int) -> bytes:
        try:
            with self._zip().open(self._zip().infolist()[place]) as member:
                return member.read(size)
        except Exception as error:  # Encrypted, damaged, or packed in a way that Python cannot unpack.
            raise UnreadableImage(first_line(error)) from None
