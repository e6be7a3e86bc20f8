"""The disk cache, for whatever can be computed again: indexes, decoded images, features and blocks of remote files.

Each entry is one file, which holds the value and then a CRC-32 for each page of it. A file is written under a name of
its own and renamed, so any number of processes and machines share the cache without a lock, also on NFS. An entry
that is missing, damaged or cannot be written only costs time. Nothing is pickled.

diskcache does not fit. Its index is a SQLite database, which is unsafe on NFS, and one damaged page of that loses
every entry. It unpickles a row that says so, and has no checksums, least of all for a part of a large value.
"""

import contextlib
import hashlib
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np

_PAGE_BYTES = 2**15
_CHECKSUM_BYTES = 4
_LEFT_FREE = 5 * 2**30  # Checkpoints may share the disk.


def cache_folder() -> str:
    """Return the folder that holds the cache. Anything in it may be deleted between runs."""
    if chosen := os.environ.get("TUTEE_CACHE"):
        return chosen
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(caches, "tutee")


def free_bytes() -> int:
    """Return the room that is left on the cache's disk, or 0 if the cache cannot be made."""
    try:
        os.makedirs(cache_folder(), exist_ok=True)
        return shutil.disk_usage(cache_folder()).free
    except OSError:
        return 0


def has_room() -> bool:
    """Whether decoded images may still be added, which would otherwise fill any disk."""
    return free_bytes() > _LEFT_FREE


def file_bytes(value_bytes: int) -> int:
    """Return the size of the file that holds a value of this size."""
    return value_bytes + _CHECKSUM_BYTES * len(_pages(value_bytes))


def _pages(value_bytes: int) -> range:
    # The last page may be empty. Every value thus has a checksum, and an emptied file is not taken for a value.
    return range(value_bytes // _PAGE_BYTES + 1)


def _value_bytes(file: BinaryIO) -> int:
    """Invert `file_bytes` for an open file."""
    size = os.fstat(file.fileno()).st_size
    pages = (size - _CHECKSUM_BYTES) // (_PAGE_BYTES + _CHECKSUM_BYTES) + 1
    if pages < 1:
        raise OSError("the entry is cut short")
    return size - _CHECKSUM_BYTES * pages


@contextlib.contextmanager
def locked(kind: str, name: str) -> Iterator[None]:
    """Let one process at a time into the block. Where the cache cannot be locked, all are let in."""
    file = Path(cache_folder(), kind, "locks", name)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            file.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(file).acquire(poll_interval=0.005))
        yield


class Entry:
    """The place of one value in the cache, whether or not the value is there.

    Args:
        kind: The entry's folder in the cache, such as "twins-2". Raise its number when the values change in meaning.
        key: Everything that the value depends on. Only a digest of it is stored.
        suffix: The end of the file's name.
    """

    def __init__(self, kind: str, key: bytes | str, suffix: str = ".bin") -> None:
        self.kind = kind
        self.name = hashlib.sha256(os.fsencode(key)).hexdigest()[:32] + suffix
        self.file = os.path.join(cache_folder(), kind, self.name[:2], self.name)

    def get(self) -> bytes | None:
        """Return the value, or None if it is missing or damaged."""
        try:
            with open(self.file, "rb", buffering=0) as file:
                size = _value_bytes(file)
                return b"".join(self._checked_pages(file, size, _pages(size)))
        except OSError:
            return None

    def get_part(self, start: int, size: int) -> bytes | None:
        """Return `size` bytes of the value, or None. Only the pages that hold them are read and checked."""
        pages = range(start // _PAGE_BYTES, (start + size - 1) // _PAGE_BYTES + 1)
        try:
            with open(self.file, "rb", buffering=0) as file:
                total = _value_bytes(file)
                if start + size > total:
                    return None
                content = b"".join(self._checked_pages(file, total, pages))
        except OSError:
            return None
        offset = start % _PAGE_BYTES
        return content[offset : offset + size]

    def get_arrays(self) -> list[np.ndarray] | None:
        """Return the arrays that `put_arrays` stored, or None if they are missing or damaged."""
        arrays = []
        try:
            with open(self.file, "rb", buffering=0) as file:
                size = self._check(file)
                file.seek(0)
                while file.tell() < size:
                    arrays.append(np.load(file, allow_pickle=False))
        except (OSError, ValueError):
            return None
        return arrays

    def is_intact(self) -> bool:
        """Check the whole value without holding it in memory."""
        try:
            with open(self.file, "rb", buffering=0) as file:
                self._check(file)
        except OSError:
            return False
        return True

    def mapped_array(self) -> np.ndarray:
        """Map the first array into memory, so that a part of it is cheap to read. Ask `is_intact` once before."""
        return np.load(self.file, mmap_mode="r", allow_pickle=False)

    def put(self, value: bytes) -> None:
        """Store the value if the cache can be written."""
        with contextlib.suppress(OSError):
            self.write(lambda file: file.write(value))

    def put_arrays(self, *arrays: np.ndarray) -> None:
        """Store the arrays if the cache can be written."""

        def save(file: BinaryIO) -> None:
            for array in arrays:
                np.save(file, array, allow_pickle=False)

        with contextlib.suppress(OSError):
            self.write(save)

    def write(self, save: Callable[[BinaryIO], object]) -> None:
        """Store whatever `save` writes to the file that it is given. Unlike `put`, this raises OSError if it cannot."""
        folder = os.path.dirname(self.file)
        if not os.path.isdir(folder):
            os.makedirs(folder, exist_ok=True)
        draft = os.path.join(folder, f".{uuid.uuid4().hex}-{self.name}")
        try:
            with open(draft, "w+b") as file:
                save(file)
                self._append_checksums(file)
            os.replace(draft, self.file)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Hold this while computing a costly value, so that other processes wait for it and do not compute it too."""
        return locked(self.kind, self.name[:3])  # Entries share locks, which bounds the number of their files.

    def _checksum(self, page: bytes, number: int, value_bytes: int) -> bytes:
        """The checksum also covers where the page belongs, so that a moved page or a shortened file fails it."""
        place = f"{self.name} {value_bytes} {number}".encode()
        return zlib.crc32(page, zlib.crc32(place)).to_bytes(_CHECKSUM_BYTES)

    def _append_checksums(self, file: BinaryIO) -> None:
        size = file.tell()
        file.seek(0)
        checksums = [self._checksum(file.read(_PAGE_BYTES), number, size) for number in _pages(size)]
        file.write(b"".join(checksums))

    def _checked_pages(self, file: BinaryIO, value_bytes: int, pages: range) -> Iterator[bytes]:
        """Yield these pages of the value. Raise OSError at the first that is damaged."""
        file.seek(value_bytes + pages.start * _CHECKSUM_BYTES)
        checksums = file.read(len(pages) * _CHECKSUM_BYTES)
        file.seek(pages.start * _PAGE_BYTES)
        for place, number in enumerate(pages):
            page = file.read(min(_PAGE_BYTES, value_bytes - number * _PAGE_BYTES))
            if not checksums.startswith(self._checksum(page, number, value_bytes), place * _CHECKSUM_BYTES):
                raise OSError("the entry is damaged")
            yield page

    def _check(self, file: BinaryIO) -> int:
        """Check every page, and return the size of the value."""
        size = _value_bytes(file)
        return sum(map(len, self._checked_pages(file, size, _pages(size))))


def get_many(kind: str, keys: Iterable[bytes]) -> dict[bytes, bytes]:
    """Return the value of each key that the cache holds undamaged."""
    values = {key: Entry(kind, key).get() for key in keys}
    return {key: value for key, value in values.items() if value is not None}


def put_many(kind: str, values: Mapping[bytes, bytes]) -> None:
    """Store each value under its key, if the cache can be written."""
    for key, value in values.items():
        Entry(kind, key).put(value)
