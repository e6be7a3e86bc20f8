"""A list of what a run trained on, to tell on resume whether the data is still the same, and what changed if not."""

import contextlib
import gzip
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from tutee.data.sources.source import Source
from tutee.system.errors import UnreadableImage

_HEADER = '{"format": 1}\n'
# Names and sizes cover every image; checksums cover all of a small set and a sample of a large one.
_CHECKED_BYTES = 256 * 2**20
_CHECKED_FILES = 50_000
_CHECKED_MASKS = 5000


def _lines(source: Source) -> Iterator[str]:
    affordable = len(source) * _CHECKED_BYTES // max(int(source.index.sizes.sum()), 1)
    checked = set(source.spread(16 if source.is_remote else max(16, min(affordable, _CHECKED_FILES))))
    for number in range(len(source)):
        try:
            checksum = zlib.crc32(source.read_content(number)) if number in checked else None
        except UnreadableImage:
            checksum = None
        yield json.dumps([source.index.name(number), int(source.index.sizes[number]), checksum]) + "\n"


def manifest_bytes(source: Source) -> bytes:
    packer = zlib.compressobj(1, wbits=31)
    return (
        b"".join(packer.compress(line.encode()) for line in itertools.chain([_HEADER], _lines(source))) + packer.flush()
    )


def evidence_checksum(train: Source, val: Source | None) -> int:
    """Of the held-out images, and of both parts' labels, groups and masks."""
    value = zlib.crc32("".join(_lines(val)).encode()) if val else 0
    for source in filter(None, (train, val)):
        for part in (
            ascii(source.classes).encode(),
            source.labels(source.classes).tobytes(),
            Source.groups(source).tobytes(),  # As stated. Those that pixels add follow from the images.
        ):
            value = zlib.crc32(part, value)
        if (twinned := source.twinned()).any():
            value = zlib.crc32(twinned.tobytes(), value)
        masked = source.masked()
        for mask in filter(None, map(source.mask, masked[:: 1 + len(masked) // _CHECKED_MASKS].tolist())):
            with contextlib.suppress(UnreadableImage):
                value = zlib.crc32(mask.content(), value)
    return value


def is_whole(path: Path) -> bool:
    """gzip's own checksum covers the file."""
    try:
        with gzip.open(path, "rt") as file:
            headed = file.readline() == _HEADER
            while file.read(2**22):
                pass
    except (OSError, EOFError, ValueError, zlib.error):
        return False
    return headed


def listed_names(path: Path) -> list[str]:
    with gzip.open(path, "rt") as file:
        return [json.loads(line)[0] for line in itertools.islice(file, 1, None)]


def _agree(old: str | None, new: str | None) -> bool:
    """Fewer files have checksums when the data is remote."""
    if old == new or not (old and new):
        return old == new
    (*before, earlier), (*now, later) = json.loads(old), json.loads(new)
    return before == now and None in (earlier, later)


def manifest_difference(path: Path, source: Source) -> str | None:
    """How `source` differs from the stored manifest, in words; None if it does not."""
    with gzip.open(path, "rt") as file:
        if all(itertools.starmap(_agree, itertools.zip_longest(itertools.islice(file, 1, None), _lines(source)))):
            return None
    with gzip.open(path, "rt") as file:
        before = {name: rest for name, *rest in map(json.loads, itertools.islice(file, 1, None))}
    now = {name: rest for name, *rest in map(json.loads, _lines(source))}
    changes = {"added": now.keys() - before.keys(), "removed": before.keys() - now.keys()}
    if not any(changes.values()):
        resized = {name for name in now if now[name][0] != before[name][0]}
        changes = {
            "changed": resized
            or {name for name in now if now[name] != before[name] and None not in (*now[name], *before[name])}
        }
    found = [f"{len(names)} {verb} (first: {min(names)})" for verb, names in changes.items() if names]
    return ", ".join(found) or "the images are in another order"
