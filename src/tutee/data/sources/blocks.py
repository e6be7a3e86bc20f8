"""The bounded part of the disk cache: blocks of remote files, and unpacked row groups. All processes share it."""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from tutee.data.sources.source import Source
from tutee.system.errors import InputError
from tutee.system.files import cache_file, store

_DEFAULT_GB, _SWEEP_TO = 20, 0.8
_PAGE, _SEAL = 2**15, 4
_UNSTORED_BYTES = 256 * 2**20
_unstored: dict[Path, bytes] = {}
"""The latest blocks that the disk had no room for."""


def cache_limit() -> int:
    text = os.environ.get("TUTEE_CACHE_GB") or _DEFAULT_GB
    try:
        return int(float(text) * 2**30)
    except (ValueError, OverflowError):
        raise InputError(f"TUTEE_CACHE_GB must be a number, not '{text}'") from None


def fits_in_cache(source: Source) -> bool:
    return int(source.index.sizes.sum()) <= _SWEEP_TO * cache_limit()


@contextlib.contextmanager
def one_at_a_time(lock: Path) -> Iterator[None]:
    """So that work is not done twice. A cache that cannot be locked only costs that."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(lock).acquire(poll_interval=0.005))
        yield


def _sweep(folder: Path, room: float) -> int:
    """Remove the blocks that were used longest ago, and return the size of the rest."""
    found = sorted(((status := file.stat()).st_mtime_ns, status.st_size, file) for file in folder.glob("*.block"))
    total = sum(size for _, size, _ in found)
    for _, size, file in found:
        if total > room:
            file.unlink()
            total -= size
    return total


class Block:
    """Bytes that can be made again from their `identity`. Each page has a checksum, so a read checks only its own."""

    def __init__(self, identity: str) -> None:
        self.file = cache_file("blocks-1", os.fsencode(f"in pages {identity}"), ".block")

    def _seal(self, page: int, content: bytes | memoryview) -> bytes:
        return zlib.crc32(content, zlib.crc32(f"{self.file.name} {page}".encode())).to_bytes(_SEAL)

    def _sealed(self, content: bytes) -> bytes:
        pages = (memoryview(content)[start : start + _PAGE] for start in range(0, len(content), _PAGE))
        return b"".join(part for number, page in enumerate(pages) for part in (page, self._seal(number, page)))

    def _from_disk(self, start: int, size: int) -> bytes | None:
        numbers, pages = range(start // _PAGE, (start + size - 1) // _PAGE + 1), []
        with self.file.open("rb", buffering=0) as file:
            os.utime(self.file)
            file.seek(numbers.start * (_PAGE + _SEAL))
            for number in numbers:
                sealed = file.read(_PAGE + _SEAL)
                if sealed[-_SEAL:] != self._seal(number, page := sealed[:-_SEAL]):
                    return None
                pages.append(page)
        return b"".join(pages)[start % _PAGE :][:size]

    def stored(self, start: int, size: int) -> bytes | None:
        """None where the cache lacks it, or has it damaged."""
        try:
            part = self._from_disk(start, size)
        except OSError:
            part = None
        if part is None or len(part) != size:
            part = _unstored.get(self.file, b"")[start : start + size] or None
        return part if part is not None and len(part) == size else None

    def keep(self, content: bytes) -> None:
        folder, limit, sealed = self.file.parent, cache_limit(), self._sealed(content)
        with contextlib.suppress(OSError), one_at_a_time(folder / "locks" / "total"):
            if len(sealed) <= limit:
                noted = (folder / "total").read_text() if (folder / "total").is_file() else ""
                if (total := int(noted) if noted.isdecimal() else limit) + len(sealed) > limit:
                    total = _sweep(folder, _SWEEP_TO * limit - len(sealed))
                (folder / "total").write_text(str(total + len(sealed)))
                store(self.file, lambda draft: draft.write_bytes(sealed))
                return
        for old in list(_unstored) if sum(map(len, list(_unstored.values()))) > _UNSTORED_BYTES else ():
            _unstored.pop(old, None)
        _unstored[self.file] = content

    def read(self, start: int, size: int, make: Callable[[], bytes]) -> bytes:
        """A part of it. If another process is making the block, this one waits for that."""
        if (part := self.stored(start, size)) is None:
            with one_at_a_time(self.file.parent / "locks" / self.file.name[:3]):
                if (part := self.stored(start, size)) is None:
                    self.keep(content := make())
                    part = content[start : start + size]
        return part
