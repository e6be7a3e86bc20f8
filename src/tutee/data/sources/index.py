"""What is known of each image without opening it, in a few flat buffers.

A list of a million strings would be copied page by page into every worker, as reading touches reference counts.
"""

import bisect
import contextlib
import itertools
import json
import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tutee.system.files import store

Numbers = NDArray[np.integer]


class Column:
    """A text for each image, or none: its label, say. Each distinct text is held once."""

    def __init__(self, codes: Numbers, names: Sequence[str] = ()) -> None:
        self.codes, self.names = codes, list(names)
        """A code is a place in `names`, or -1."""

    @classmethod
    def empty(cls, count: int) -> "Column":
        return cls(np.broadcast_to(np.int32(-1), count))

    @classmethod
    def of(cls, texts: Iterable[str | None]) -> "Column":
        places: dict[str, int] = {}
        codes = array("i", (-1 if text is None else places.setdefault(text, len(places)) for text in texts))
        return cls(np.frombuffer(codes, np.int32), list(places))

    @classmethod
    def joined(cls, columns: Sequence["Column"]) -> "Column":
        names = list(dict.fromkeys(name for column in columns for name in column.names))
        if not names:
            return cls.empty(sum(len(column.codes) for column in columns))
        return cls(np.concatenate([column.places(names, np.int32) for column in columns]), names)

    def __getitem__(self, number: int) -> str | None:
        return None if self.codes[number] < 0 else self.names[self.codes[number]]

    def __iter__(self) -> Iterator[str | None]:
        return map([*self.names, None].__getitem__, self.codes)

    def counts(self) -> Numbers:
        """Of each name."""
        return np.bincount(self.codes + 1, minlength=len(self.names) + 1)[1:]

    def renamed(self, rename: Callable[[str], str | None]) -> "Column":
        """Names that become equal are one."""
        new = Column.of(map(rename, self.names))
        return Column(np.append(new.codes, np.int32(-1))[self.codes], new.names)

    def places(self, names: Sequence[str], dtype: type[np.integer] = np.int64) -> Numbers:
        """Each image's place in `names`; -1 without a text or with another one."""
        place = {name: number for number, name in enumerate(names)}
        return np.array([*(place.get(name, -1) for name in self.names), -1], dtype)[self.codes]

    def take(self, numbers: Numbers) -> "Column":
        """Of some images, and with only the names that those have."""
        if not self.names:
            return Column.empty(len(numbers))
        part, used = Column(self.codes[numbers], self.names), np.zeros(len(self.names) + 1, bool)
        used[part.codes] = True
        names = list(itertools.compress(self.names, used))
        return Column(part.places(names, np.int32), names)

    def without(self, images: NDArray[np.bool_]) -> "Column":
        """With no text for these images."""
        if not (self.names and images.any()):
            return self
        return Column(np.where(images, -1, self.codes), self.names).take(np.arange(len(images)))

    def over(self, other: "Column") -> "Column":
        """With the other's texts where this has none."""
        if not (self.names and other.names):
            return self if self.names else other
        names = list(dict.fromkeys(self.names + other.names))
        return Column(np.where(self.codes >= 0, self.places(names, np.int32), other.places(names, np.int32)), names)


class Index(ABC):
    """Each image's name and size, and what the data states of it."""

    sizes: Numbers
    columns: dict[str, Column]
    """Any of "split", "group", and the targets "label", "tags", "number", "mask" and "boxes"."""

    @abstractmethod
    def name(self, number: int) -> str:
        """A path with forward slashes, relative to the source."""

    def __len__(self) -> int:
        return len(self.sizes)

    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def column(self, name: str) -> Column:
        return self.columns.get(name) or Column.empty(len(self))

    def label(self, number: int) -> str | None:
        return self.columns["label"][number] if "label" in self.columns else None

    def checksum(self, start: int) -> int:
        """Of the names and the sizes."""
        for name in self.names():
            start = zlib.crc32(os.fsencode(name), start)
        return zlib.crc32(np.ascontiguousarray(self.sizes, np.int64).data, start)


class Listed(Index):
    """The index of what was found in one place."""

    def __init__(self, entries: Iterable[tuple[str, int]] = ()) -> None:
        """`entries` are names with sizes."""
        self.text, self.ends, sizes = bytearray(), array("q"), array("q")
        for name, size in entries:
            self.text += os.fsencode(name)
            self.ends.append(len(self.text))
            sizes.append(size)
        self.sizes, self.columns = np.frombuffer(sizes, np.int64), {}

    def name(self, number: int) -> str:
        return os.fsdecode(bytes(self.text[self.ends[number - 1] if number else 0 : self.ends[number]]))

    def store(self, file: Path, about: Any, **arrays: np.ndarray) -> None:
        """Put it in the cache, with some JSON and further arrays. A cache that cannot be written only costs time."""
        parts = {"about": json.dumps(about).encode(), "text": self.text, "ends": self.ends, "sizes": self.sizes}
        buffers = {name: np.frombuffer(part, np.uint8) for name, part in parts.items()}  # type: ignore[call-overload]
        with contextlib.suppress(OSError):
            store(file, lambda draft: np.savez(draft, allow_pickle=False, **buffers, **arrays))

    @classmethod
    def recall(cls, file: Path) -> "tuple[Listed, Any, dict[str, np.ndarray]] | None":
        index = cls()
        try:
            with np.load(file, allow_pickle=False) as stored:
                index.text = bytearray(stored["text"])
                index.ends.frombytes(stored["ends"].data)
                index.sizes = stored["sizes"].view(np.int64)
                arrays = {name: stored[name] for name in stored if name not in ("about", "text", "ends", "sizes")}
                return index, json.loads(stored["about"].tobytes()), arrays
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None


class Part(Index):
    """Some entries of another index, less the first `skip` characters of their names."""

    def __init__(self, whole: Index, numbers: Numbers, skip: int = 0) -> None:
        self.whole, self.numbers, self.skip = whole, numbers, skip
        self.sizes = whole.sizes[numbers]
        self.columns = {name: column.take(numbers) for name, column in whole.columns.items()}

    def name(self, number: int) -> str:
        return self.whole.name(self.numbers[number])[self.skip :]


class Chain(Index):
    """Several indexes, one after another, each under a prefix."""

    def __init__(self, parts: Sequence[Index], prefixes: Sequence[str]) -> None:
        self.parts, self.prefixes = parts, prefixes
        self.starts = [0, *itertools.accumulate(map(len, parts))]
        self.sizes = np.concatenate([part.sizes for part in parts]) if parts[1:] else parts[0].sizes
        names = dict.fromkeys(name for part in parts for name in part.columns)
        self.columns = {name: Column.joined([part.column(name) for part in parts]) for name in names}

    def find(self, number: int) -> tuple[int, int]:
        """The part that holds an entry, and its number there."""
        part = bisect.bisect_right(self.starts, number) - 1
        return part, number - self.starts[part]

    def name(self, number: int) -> str:
        part, number = self.find(number)
        return self.prefixes[part] + self.parts[part].name(number)
