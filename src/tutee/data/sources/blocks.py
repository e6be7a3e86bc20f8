"""The bounded part of the cache: blocks of remote files, and unpacked row groups. Those used longest ago go first."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from tutee.data.sources.source import Source
from tutee.system import cache
from tutee.system.errors import InputError

_KIND = "blocks-1"
_SUFFIX = ".block"
_DEFAULT_GB = 20
_EVICT_TO = 0.8  # Of the limit. Evicting more than is needed spares a listing for each new block.
_MOST_IN_MEMORY = 256 * 2**20
_in_memory: dict[str, bytes] = {}
"""The latest blocks that the disk had no room for, by their files."""


def cache_limit() -> int:
    """Return the most bytes that the blocks may take together."""
    text = os.environ.get("TUTEE_CACHE_GB") or _DEFAULT_GB
    try:
        return int(float(text) * 2**30)
    except (ValueError, OverflowError):
        raise InputError(f"TUTEE_CACHE_GB must be a number, not '{text}'") from None


def fits_in_cache(source: Source) -> bool:
    """Return whether all of the source's blocks can be kept at once."""
    return int(source.index.sizes.sum()) <= _EVICT_TO * cache_limit()


class Block:
    """Bytes that are costly to make, and are then read a part at a time. `key` says which bytes they are."""

    def __init__(self, key: str) -> None:
        self.entry = cache.Entry(_KIND, key, _SUFFIX)

    def read(self, start: int, size: int, make: Callable[[], bytes]) -> bytes:
        """Return a part of the block, and `make` the block if need be. If another process is making it, wait."""
        part = self.stored(start, size)
        if part is not None:
            return part
        with self.entry.lock():
            part = self.stored(start, size)
            if part is not None:
                return part
            content = make()
            self.keep(content)
            return content[start : start + size]

    def stored(self, start: int, size: int) -> bytes | None:
        """Return a part of the block, or None if the cache lacks the block or has it damaged."""
        part = self.entry.get_part(start, size)
        if part is not None:
            with contextlib.suppress(OSError):
                os.utime(self.entry.file)  # Eviction goes by this time.
            return part
        content = _in_memory.get(self.entry.file)
        if content is None or start + size > len(content):
            return None
        return content[start : start + size]

    def keep(self, content: bytes) -> None:
        """Store the whole block: on the disk if there is room, and otherwise for a while in memory."""
        size = cache.file_bytes(len(content))
        if size <= cache_limit():
            with contextlib.suppress(OSError), cache.locked(_KIND, "total"):
                _make_room(size)
                self.entry.write(lambda file: file.write(content))
                return
        held = list(_in_memory.values())  # A copy, since other threads add to it.
        if sum(map(len, held)) > _MOST_IN_MEMORY:
            _in_memory.clear()
        _in_memory[self.entry.file] = content


def _make_room(size: int) -> None:
    """Add a new block to the running total, after evicting others if it would pass the limit."""
    folder = Path(cache.cache_folder(), _KIND)
    total_file = folder / "total"
    limit = cache_limit()
    try:
        total = int(total_file.read_bytes())
    except (FileNotFoundError, ValueError):
        total = limit  # The eviction counts it anew.
    if total + size > limit:
        total = _evict(folder, _EVICT_TO * limit - size)
    total_file.write_text(str(total + size))


def _evict(folder: Path, most_bytes: float) -> int:
    """Remove the blocks that were used longest ago until at most `most_bytes` are left. Return how many are left."""
    statuses = {file: file.stat() for file in folder.rglob(f"*{_SUFFIX}")}
    total = sum(status.st_size for status in statuses.values())
    for file in sorted(statuses, key=lambda file: statuses[file].st_mtime_ns):
        if total <= most_bytes:
            break
        file.unlink()
        total -= statuses[file].st_size
    return total
