"""A list of what a run trained on, to tell on resume whether the data is still the same, and what changed if not."""

import contextlib
import gzip
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tutee.data.sources.source import Source
from tutee.system.errors import UnreadableImage
from tutee.system.migrations import IMAGE_LIST
from tutee.system.stored import Damaged

# Names and sizes cover every image. Checksums cover all of a small set, and a sample of a large one.
_CHECKED_BYTES = 256 * 2**20
_LEAST_CHECKED = 16
_MOST_CHECKED = 50_000
_CHECKED_MASKS = 5000


class _Image(NamedTuple):
    """One line of the list."""

    name: str
    size: int
    checksum: int | None

    def agrees_with(self, other: "_Image") -> bool:
        """A checksum that only one of them has proves nothing. Fewer files have one when the data is remote."""
        if self.name != other.name or self.size != other.size:
            return False
        return self.checksum == other.checksum or self.checksum is None or other.checksum is None


def manifest_bytes(source: Source) -> bytes:
    """Return the list of the source's images as it is stored: gzipped JSON lines, after one with the format."""
    header = json.dumps(IMAGE_LIST.stamped({})) + "\n"
    compressor = zlib.compressobj(1, wbits=31)
    parts = [compressor.compress(line.encode()) for line in itertools.chain([header], _lines(source))]
    return b"".join([*parts, compressor.flush()])


def is_whole(path: Path) -> bool:
    """Return whether a stored list is there and undamaged. One that a later release stored is refused."""
    try:
        with gzip.open(path, "rt") as file:
            first_line = file.readline()
            while file.read(2**22):  # At the end, gzip checks its own checksum.
                pass
        header = json.loads(first_line)
    except (OSError, EOFError, ValueError, zlib.error):
        return False
    try:
        IMAGE_LIST.upgrade(header, path)
    except Damaged:
        return False
    return True


def listed_names(path: Path) -> list[str]:
    """Return the names of the images in a stored list."""
    return [json.loads(line)[0] for line in _stored_lines(path)]


def manifest_difference(path: Path, source: Source) -> str | None:
    """Say how `source` differs from the stored list, or return None if it does not."""
    pairs = itertools.zip_longest(_stored_lines(path), _lines(source))
    if all(itertools.starmap(_agree, pairs)):
        return None
    before = _by_name(_stored_lines(path))
    now = _by_name(_lines(source))
    changes = {"added": now.keys() - before.keys(), "removed": before.keys() - now.keys()}
    if not any(changes.values()):
        changes = {"changed": _changed(before, now)}
    phrases = [f"{len(names)} {verb} (first: {min(names)})" for verb, names in changes.items() if names]
    return ", ".join(phrases) or "the images are in another order"


def evidence_checksum(train: Source, val: Source | None) -> int:
    """Return a checksum of what a score rests on: the held-out images, and both parts' labels, groups and masks."""
    if not val:
        return _targets_checksum(train, 0)
    value = zlib.crc32("".join(_lines(val)).encode())
    value = _targets_checksum(train, value)
    return _targets_checksum(val, value)


def _targets_checksum(source: Source, value: int) -> int:
    """Continue the CRC-32 `value` over the source's labels, its groups and a sample of its masks."""
    if not source:
        return value
    value = zlib.crc32(ascii(source.classes).encode(), value)
    value = zlib.crc32(source.labels(source.classes).tobytes(), value)
    for column in map(source.index.column, ("tags", "number")):
        if column.names:
            value = zlib.crc32(ascii(list(column)).encode(), value)
    # These are the groups that the data states. Those that pixels add follow from the images.
    value = zlib.crc32(Source.groups(source).tobytes(), value)
    twinned = source.twinned()
    if twinned.any():
        value = zlib.crc32(twinned.tobytes(), value)
    masked = source.masked()
    sample = masked[:: 1 + len(masked) // _CHECKED_MASKS]
    for mask in filter(None, map(source.mask, sample.tolist())):
        with contextlib.suppress(UnreadableImage):
            value = zlib.crc32(mask.content(), value)
    return value


def _lines(source: Source) -> Iterator[str]:
    count = _LEAST_CHECKED
    if not source.is_remote:
        count = max(count, min(source.images_within(_CHECKED_BYTES), _MOST_CHECKED))
    checked = set(source.spread(count))
    for number in range(len(source)):
        checksum = _checksum(source, number) if number in checked else None
        yield json.dumps([source.index.name(number), int(source.index.sizes[number]), checksum]) + "\n"


def _checksum(source: Source, number: int) -> int | None:
    try:
        return zlib.crc32(source.read_content(number))
    except UnreadableImage:
        return None


def _stored_lines(path: Path) -> Iterator[str]:
    with gzip.open(path, "rt") as file:
        IMAGE_LIST.upgrade(json.loads(file.readline()), path)
        yield from file


def _parsed(line: str) -> _Image:
    return _Image(*json.loads(line))


def _by_name(lines: Iterable[str]) -> dict[str, _Image]:
    return {image.name: image for image in map(_parsed, lines)}


def _agree(stored: str | None, current: str | None) -> bool:
    if stored == current:  # This spares parsing nearly every line.
        return True
    if stored is None or current is None:
        return False
    return _parsed(stored).agrees_with(_parsed(current))


def _changed(before: dict[str, _Image], now: dict[str, _Image]) -> set[str]:
    """Return the images whose size has changed, or if there are none, those whose checksum has."""
    resized = {name for name, image in now.items() if image.size != before[name].size}
    return resized or {name for name, image in now.items() if not image.agrees_with(before[name])}
