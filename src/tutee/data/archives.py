"""Images in tar and zip files, read where they lie. No member is ever written to disk."""

import itertools
import os
import posixpath
import tarfile
import zipfile
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from tutee.data.decode import sniff
from tutee.data.folder import IMAGE_SUFFIXES, OTHER_SUFFIXES, is_clutter
from tutee.data.source import Index, Source, file_stamp
from tutee.errors import InputError, UnreadableImage, first_line

_LARGEST_MEMBER = 2**32


class Member(NamedTuple):
    name: str
    size: int
    place: int
    """Where to find it: an offset in a tar, a number in a zip."""


class Archive(Source):
    """A label comes from a `.cls` member of the same name, as in WebDataset, or else from the top-level folder."""

    def __init__(self, file: str, inside: str = "") -> None:
        """Only the members in the folder `inside`, if given."""
        self.file, self._stamp = file, file_stamp(file)
        members, classes = [], {}
        for name, size, place in self.members():
            name = posixpath.normpath(name.replace("\\", "/"))
            if not name.startswith(inside and f"{inside}/") or any(is_clutter(p) for p in name.split("/") if p != ".."):
                continue
            if name.endswith(".cls"):
                classes[_sample(name)] = self.fetch(place, min(size, 256)).decode(errors="replace").strip()
            elif self._is_image(name, size, place):
                members.append(Member(name, size, place))
        # A folder around everything, as archivers add, is not a class.
        folders = {tuple(member.name.split("/")[:-1]) for member in members}
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))
        self.root = "/".join(names[0] for names in shared)
        index, self._places = Index(), array("q", (member.place for member in members))
        lone = (
            posixpath.basename(self.root) if len(folders) == 1 and not inside else None
        )  # One archive for each class.
        for name, size, _ in members:
            below = name[len(self.root) :].lstrip("/")
            top, slash, _ = below.partition("/")
            index.add(below, size, classes.get(_sample(name), top if slash else lone or None))
        super().__init__(f"{file}/{self.root}".rstrip("/"), index)

    def _is_image(self, name: str, size: int, place: int) -> bool:
        if name.lower().endswith(IMAGE_SUFFIXES + OTHER_SUFFIXES):
            return name.lower().endswith(IMAGE_SUFFIXES)
        try:
            return sniff(self.fetch(place, min(size, 32))) is not None
        except UnreadableImage:
            return False

    def members(self) -> Iterator[Member]:
        raise NotImplementedError

    def fetch(self, place: int, size: int) -> bytes:
        raise NotImplementedError

    def stamp(self, number: int) -> str | None:
        return f"{self._stamp} {self._places[number]}" if self._stamp and file_stamp(self.file) == self._stamp else None

    def content(self, number: int) -> bytes:
        if (size := self.index.sizes[number]) > _LARGEST_MEMBER:
            raise UnreadableImage(f"unpacks to {size:,} bytes")
        return self.fetch(self._places[number], size)


def _sample(name: str) -> str:
    """WebDataset's key: the name up to the first dot of its last part."""
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"


class Tar(Archive):
    def members(self) -> Iterator[Member]:
        try:
            with tarfile.open(self.file, "r:") as tar:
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
                f"{self.file} is cut short, damaged, or not an uncompressed tar ({first_line(error)})"
            ) from None

    def fetch(self, place: int, size: int) -> bytes:
        with open(self.file, "rb") as file:
            file.seek(place)
            return file.read(size)


class Zip(Archive):
    _opened: tuple[int, zipfile.ZipFile] | None = None

    def _zip(self) -> zipfile.ZipFile:
        """Each process needs its own handle: forked ones would share a file position."""
        if self._opened is None or self._opened[0] != os.getpid():
            self._opened = os.getpid(), zipfile.ZipFile(self.file)
        return self._opened[1]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    def members(self) -> Iterator[Member]:
        try:
            listed = self._zip().infolist()
        except (zipfile.BadZipFile, OSError) as error:
            raise InputError(f"cannot read {self.file}: {first_line(error)}") from None
        return iter(sorted(Member(m.filename, m.file_size, place) for place, m in enumerate(listed) if not m.is_dir()))

    def fetch(self, place: int, size: int) -> bytes:
        try:
            with self._zip().open(self._zip().infolist()[place]) as member:
                return member.read(size)
        except Exception as error:  # Encrypted, damaged, or packed in a way that Python cannot unpack.
            raise UnreadableImage(first_line(error)) from None
