"""What is known of each image without opening it, in a few flat buffers.

A list of a million strings would be copied page by page into every worker, as reading touches reference counts.
"""

import bisect
import itertools
import json
import os
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tutee.system.cache import Entry

Numbers = NDArray[np.integer]


class Column:
    """A text or None for each image, such as its label. Each distinct text is held once.

    Args:
        codes: For each image, the place of its text in `names`, or -1 if it has none.
        names: The distinct texts.
    """

    def __init__(self, codes: Numbers, names: Sequence[str] = ()) -> None:
        self.codes = codes
        self.names = list(names)

    @classmethod
    def empty(cls, count: int) -> "Column":
        """Return a column of `count` images without a text. It takes no memory."""
        return cls(np.broadcast_to(np.int32(-1), count))

    @classmethod
    def of(cls, texts: Iterable[str | None]) -> "Column":
        places: dict[str, int] = {}
        codes = array("i", (-1 if text is None else places.setdefault(text, len(places)) for text in texts))
        return cls(np.frombuffer(codes, np.int32), list(places))

    @classmethod
    def joined(cls, columns: Sequence["Column"]) -> "Column":
        """Return the columns one after another."""
        names = list(dict.fromkeys(name for column in columns for name in column.names))
        if not names:
            return cls.empty(sum(len(column.codes) for column in columns))
        return cls(np.concatenate([column.places(names, np.int32) for column in columns]), names)

    def __getitem__(self, number: int) -> str | None:
        code = self.codes[number]
        return None if code < 0 else self.names[code]

    def __iter__(self) -> Iterator[str | None]:
        texts = [*self.names, None]  # Here and below, the code -1 picks the last entry.
        return map(texts.__getitem__, self.codes)

    def counts(self) -> Numbers:
        """Return how many images have each of the names."""
        return np.bincount(self.codes + 1, minlength=len(self.names) + 1)[1:]

    def renamed(self, rename: Callable[[str], str | None]) -> "Column":
        """Return the column with each name replaced. Names that become equal are merged."""
        new_names = Column.of(map(rename, self.names))
        new_codes = np.append(new_names.codes, np.int32(-1))
        return Column(new_codes[self.codes], new_names.names)

    def places(self, names: Sequence[str], dtype: type[np.integer] = np.int64) -> Numbers:
        """Return the place of each image's text in `names`, or -1 if it has no text or another one."""
        place_of = {name: place for place, name in enumerate(names)}
        places = [place_of.get(name, -1) for name in self.names]
        return np.array([*places, -1], dtype)[self.codes]

    def take(self, numbers: Numbers) -> "Column":
        """Return the column of some images, with only the names that those have."""
        if not self.names:
            return Column.empty(len(numbers))
        taken = Column(self.codes[numbers], self.names)
        is_used = np.zeros(len(self.names) + 1, bool)
        is_used[taken.codes] = True
        names = list(itertools.compress(self.names, is_used))
        return Column(taken.places(names, np.int32), names)

    def without(self, images: NDArray[np.bool_]) -> "Column":
        """Return the column with no text for these images."""
        if not (self.names and images.any()):
            return self
        cleared = Column(np.where(images, -1, self.codes), self.names)
        return cleared.take(np.arange(len(images)))

    def over(self, other: "Column") -> "Column":
        """Return the column with the other's texts wherever this one has none."""
        if not self.names:
            return other
        if not other.names:
            return self
        names = list(dict.fromkeys(self.names + other.names))
        codes = np.where(self.codes >= 0, self.places(names, np.int32), other.places(names, np.int32))
        return Column(codes, names)


class Index(ABC):
    """Each image's name and size, and what the data states of it."""

    sizes: Numbers
    """The size of each image's file in bytes."""
    columns: dict[str, Column]
    """Any of "split", "group", "video", and the targets "label", "tags", "number", "mask" and "boxes"."""

    @abstractmethod
    def name(self, number: int) -> str:
        """Return an image's path with forward slashes, relative to the source."""

    def __len__(self) -> int:
        return len(self.sizes)

    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def column(self, name: str) -> Column:
        """Return a column, which is empty if the data does not state it."""
        return self.columns.get(name) or Column.empty(len(self))

    def label(self, number: int) -> str | None:
        return self.columns["label"][number] if "label" in self.columns else None

    def checksum(self, start: int) -> int:
        """Continue the CRC-32 `start` over the names and the sizes."""
        value = start
        for name in self.names():
            value = zlib.crc32(os.fsencode(name), value)
        return zlib.crc32(np.ascontiguousarray(self.sizes, np.int64).data, value)


class Listed(Index):
    """The index of what was found in one place. `entries` gives each image's name and size."""

    def __init__(self, entries: Iterable[tuple[str, int]] = ()) -> None:
        self.text = bytearray()
        """All names, one after another."""
        self.ends = array("q")
        """Where each name ends in `text`."""
        sizes = array("q")
        for name, size in entries:
            self.text += os.fsencode(name)
            self.ends.append(len(self.text))
            sizes.append(size)
        self.sizes = np.frombuffer(sizes, np.int64)
        self.columns = {}

    def name(self, number: int) -> str:
        start = self.ends[number - 1] if number else 0
        return os.fsdecode(bytes(self.text[start : self.ends[number]]))


@dataclass(frozen=True)
class Scan:
    """What reading through a shard found, in the form in which the cache keeps it."""

    index: Listed
    places: Numbers
    """Where in the shard the images are."""
    details: Any
    """Whatever else the shard's reader needs, as JSON holds it."""

    def store(self, entry: Entry) -> None:
        columns = self.index.columns
        header = {"details": self.details, "columns": {name: column.names for name, column in columns.items()}}
        entry.put_arrays(
            np.frombuffer(json.dumps(header).encode(), np.uint8),
            np.frombuffer(self.index.text, np.uint8),
            np.frombuffer(self.index.ends, np.uint8),
            self.index.sizes,
            self.places,
            *(column.codes for column in columns.values()),
        )

    @classmethod
    def recall(cls, entry: Entry) -> "Scan | None":
        """Return what `store` put in the entry, or None if the cache lacks it."""
        arrays = entry.get_arrays()
        if arrays is None:
            return None
        encoded_header, text, ends, sizes, places, *all_codes = arrays
        header = json.loads(encoded_header.tobytes())
        index = Listed()
        index.text = bytearray(text)
        index.ends.frombytes(ends.data)
        index.sizes = sizes
        for (name, texts), codes in zip(header["columns"].items(), all_codes, strict=True):
            index.columns[name] = Column(codes, texts)
        return cls(index, places, header["details"])


class Part(Index):
    """Some entries of another index, without the first `skip` characters of their names."""

    def __init__(self, whole: Index, numbers: Numbers, skip: int = 0) -> None:
        self.whole = whole
        self.numbers = numbers
        self.skip = skip
        self.sizes = whole.sizes[numbers]
        self.columns = {name: column.take(numbers) for name, column in whole.columns.items()}

    def name(self, number: int) -> str:
        return self.whole.name(self.numbers[number])[self.skip :]


class Chain(Index):
    """Several indexes, one after another, each under a prefix."""

    def __init__(self, parts: Sequence[Index], prefixes: Sequence[str]) -> None:
        self.parts = parts
        self.prefixes = prefixes
        self.starts = [0, *itertools.accumulate(map(len, parts))]
        if len(parts) == 1:
            self.sizes = parts[0].sizes  # This spares a copy.
        else:
            self.sizes = np.concatenate([part.sizes for part in parts])
        names = dict.fromkeys(name for part in parts for name in part.columns)
        self.columns = {name: Column.joined([part.column(name) for part in parts]) for name in names}

    def find(self, number: int) -> tuple[int, int]:
        """Return the part that holds an entry, and the entry's number there."""
        part = bisect.bisect_right(self.starts, number) - 1
        return part, number - self.starts[part]

    def name(self, number: int) -> str:
        part, number = self.find(number)
        return self.prefixes[part] + self.parts[part].name(number)
