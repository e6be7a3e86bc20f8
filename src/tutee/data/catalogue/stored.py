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
from tutee.system.errors import LaterFormat
from tutee.system.migrations import CATALOGUE
from tutee.system.stored import damaged
from tutee.system.urls import lasting_path

_GZIP_WINDOW_BITS = 31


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
    """A hash of its pixels, or 0 if they were not read."""


def catalogue_bytes(entries: Iterable[Entry], reader: str, share: float | None) -> bytes:
    """Return the content of catalogue.jsonl.gz: a line with the header, and then a JSON list for each picture."""
    header = CATALOGUE.stamped({"reader": reader, "val_share": share, "columns": Entry._fields})
    compressor = zlib.compressobj(level=1, wbits=_GZIP_WINDOW_BITS)
    lines = (json.dumps(line) + "\n" for line in itertools.chain([header], entries))
    return b"".join(compressor.compress(line.encode()) for line in lines) + compressor.flush()


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]


@dataclass
class Kept:
    """The split and the groups of an earlier run, which a later command keeps."""

    run: str
    """The run's folder."""
    share: float | None
    """The share that it held out, if it drew one."""
    entries: list[Entry] = field(default_factory=list)
    trains_all: bool = True
    """False if images without targets took no part in it, so that they may still be held out."""
    taught: bool = False
    """Whether the backbone has learned from the targets of the training images."""
    held_names: frozenset[str] = frozenset()
    """The names of the held-out images. A run of format 1 stored these in place of `entries`."""

    @classmethod
    def read(cls, file: Path, remedy: str) -> "Kept":
        """Read a run's catalogue. `remedy` tells the user what to do if it is missing or damaged."""
        try:
            with gzip.open(file, "rt") as stream:
                header = CATALOGUE.upgrade(json.loads(stream.readline()), file, remedy)
                entries = [Entry(*json.loads(line)) for line in stream]
            return cls(str(file.parent), header["val_share"], entries)
        except LaterFormat:
            raise
        except (OSError, EOFError, ValueError, KeyError, TypeError, zlib.error):
            raise damaged(file, remedy) from None

    def recognised(self, source: Source, digests: np.ndarray) -> Iterator[Entry | None]:
        """Yield the entry of each image of a source, found by its path, or by its pixels if the data has moved."""
        by_path = {entry.path: entry for entry in self.entries}
        by_digest = {entry.digest: entry for entry in self.entries if entry.digest}
        unread_by_name = {_file_name(entry.path): entry for entry in self.entries if not entry.digest}
        for number, digest in enumerate(digests.tolist()):
            path = lasting_path(source.path(number))
            entry = by_path.get(path)
            if entry is None and not digest:
                entry = unread_by_name.get(_file_name(path))
            elif entry is None or entry.digest != digest:
                # Pixels that the run knew under another path count for more than the path.
                entry = by_digest.get(digest, entry)
            yield entry

    def side_of(self, entry: Entry | None) -> int:
        """Return whether an image must stay `TRAINED` or `HELD`, or is `FREE` to be drawn."""
        if entry is None or entry.split == "test":
            return FREE
        if entry.split == "val":
            return HELD
        if self.trains_all or any((entry.label, entry.tags, entry.number, entry.mask, entry.boxes)):
            return TRAINED
        return FREE
