"""The catalogue as a run stores it, and finding its images again in other data."""

import gzip
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tutee.data.groups.held_out import FREE, HELD, TRAINED
from tutee.data.sources.source import Source
from tutee.system.errors import InputError, LaterFormat
from tutee.system.files import check_format
from tutee.system.urls import lasting_path

FORMAT = 1


class Entry(NamedTuple):
    """One picture's row. None is an empty cell."""

    path: str
    split: str
    group: str | None = None
    label: str | None = None
    tags: str | None = None
    number: str | None = None
    mask: str | None = None
    boxes: str | None = None
    digest: int = 0
    """Of its pixels; 0 if they were not read."""


def catalogue_bytes(entries: Iterable[Entry], reader: str, share: float | None) -> bytes:
    """Gzipped JSON lines: a header, and then a list for each picture."""
    header = {"format": FORMAT, "reader": reader, "val_share": share, "columns": Entry._fields}
    packer = zlib.compressobj(1, wbits=31)
    lines = (json.dumps(line) + "\n" for line in itertools.chain([header], entries))
    return b"".join(packer.compress(line.encode()) for line in lines) + packer.flush()


@dataclass
class Kept:
    """The split and the groups of an earlier command, which a later one keeps."""

    run: str
    share: float | None
    entries: list[Entry] = field(default_factory=list)
    trains_all: bool = True
    """False where images without targets took no part, so that they may still be held out."""
    taught: bool = False
    """Whether the backbone has learned from the targets of the training images."""
    held_names: frozenset[str] = frozenset()
    """In place of `entries`: all that a run of format 1 stored."""

    @classmethod
    def read(cls, file: Path, remedy: str) -> "Kept":
        try:
            with gzip.open(file, "rt") as stream:
                header = json.loads(stream.readline())
                check_format(file, header["format"], FORMAT)
                return cls(str(file.parent), header["val_share"], [Entry(*json.loads(line)) for line in stream])
        except LaterFormat:
            raise
        except (OSError, EOFError, ValueError, KeyError, TypeError, zlib.error):
            raise InputError(f"{file} is {'damaged' if file.exists() else 'missing'}; {remedy}") from None

    def recognised(self, source: Source, digests: np.ndarray) -> Iterator[Entry | None]:
        """The entry of each image: by its path, or by its pixels where the data has moved."""
        by_path = {entry.path: entry for entry in self.entries}
        by_digest = {entry.digest: entry for entry in self.entries if entry.digest}
        unread = {entry.path.rpartition("/")[2]: entry for entry in self.entries if not entry.digest}
        for number, digest in enumerate(digests.tolist()):
            path = lasting_path(source.path(number))
            entry = by_path.get(path)
            if entry is None or (entry.digest != digest and digest in by_digest):
                entry = by_digest.get(digest) if digest else unread.get(path.rpartition("/")[2])
            yield entry

    def side_of(self, entry: Entry | None) -> int:
        if entry is None or entry.split == "test":
            return FREE
        if entry.split == "val":
            return HELD
        return TRAINED if self.trains_all or entry.label or entry.mask else FREE
