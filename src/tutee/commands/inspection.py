"""Reading every image of one part of the data, and counting what is there."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel
from torch.utils.data import Dataset

from tutee.config.settings import Reading
from tutee.data.boxes.reading import BoxReader
from tutee.data.images.picture import Picture
from tutee.data.sources.source import Source
from tutee.data.survey import fingerprint, is_blank
from tutee.data.workers import in_workers
from tutee.system.errors import InputError, UnreadableImage
from tutee.system.terminal import Advance

_IMAGES_AT_ONCE = 64


class Contents(BaseModel):
    """What one part holds."""

    location: str
    images: int
    readable: int
    classes: dict[str, int]
    unlabelled: int
    tags: int
    number: int
    boxes: int
    masks: int
    sizes: dict[str, list[int]]
    """The height and width of the smallest, the median and the largest image."""
    channels: dict[str, int]
    dtypes: dict[str, int]
    range: list[int | float] | None
    unreadable: dict[str, str]
    blank: list[str]
    duplicates: list[list[str]]
    box_classes: dict[str, int]
    """How many sound boxes each class has."""
    box_faults: dict[str, list[str]]
    """What is wrong with an image's boxes, by its path."""


class _Facts(NamedTuple):
    """What reading one image showed."""

    shape: tuple[int, ...]
    dtype: str
    low: float
    high: float
    blank: bool
    fingerprint: bytes
    box_names: list[str]
    box_faults: list[str]


class _Inspector(Dataset[list[_Facts | str]]):
    """Reads a run of images, in a worker. An unreadable one gives the reason."""

    def __init__(self, source: Source, data: Reading) -> None:
        self.source = source
        self.data = data
        self.limits = data.limits
        self.boxes = BoxReader(source)

    def __getitem__(self, start: int) -> list[_Facts | str]:
        return [self._inspect(number) for number in range(start, min(start + _IMAGES_AT_ONCE, len(self.source)))]

    def _inspect(self, number: int) -> _Facts | str:
        try:
            picture = self.source.read(number, self.limits)
        except UnreadableImage as error:
            return str(error)
        pixels = picture.samples(self.data.channels, self.data.bands)
        values = pixels
        if pixels.dtype.kind == "f":
            values = values[np.isfinite(values)]
        if picture.nodata is not None:
            values = values[values != picture.nodata]
        low = values.min().item() if values.size else math.inf
        high = values.max().item() if values.size else -math.inf
        return _Facts(
            pixels.shape,
            pixels.dtype.name,
            low,
            high,
            is_blank(pixels),
            fingerprint(pixels),
            *self._boxes(number, picture),
        )

    def _boxes(self, number: int, picture: Picture) -> tuple[list[str], list[str]]:
        """Return the classes of the sound boxes, and the faults."""
        if self.source.index.column("boxes")[number] is None:
            return [], []
        try:
            boxes, faults = self.boxes.read(number, picture.size, picture.orientation)
        except InputError as error:
            return [], [str(error)]
        return boxes.names.tolist(), faults


def inspect(source: Source, data: Reading, workers: int, advance: Advance) -> Contents:
    shapes: Counter[tuple[int, ...]] = Counter()
    dtypes: Counter[str] = Counter()
    copies: defaultdict[bytes, list[int]] = defaultdict(list)
    unreadable = {}
    blank = []
    box_classes: Counter[str] = Counter()
    box_faults = {}
    low = math.inf
    high = -math.inf
    for number, facts in enumerate(_facts_of_each(source, data, workers, advance)):
        if isinstance(facts, str):
            unreadable[source.path(number)] = facts
            continue
        shapes[facts.shape] += 1
        dtypes[facts.dtype] += 1
        low = min(low, facts.low)
        high = max(high, facts.high)
        box_classes.update(facts.box_names)
        if facts.box_faults:
            box_faults[source.path(number)] = facts.box_faults
        if facts.blank:
            blank.append(source.path(number))
        else:
            copies[facts.fingerprint].append(number)

    unlabelled, *labelled = np.bincount(source.labels(source.classes) + 1, minlength=len(source.classes) + 1).tolist()
    channels = Counter(shape[2] for shape in shapes.elements())
    return Contents(
        location=source.location,
        images=len(source),
        readable=shapes.total(),
        classes=dict(zip(source.classes, labelled, strict=True)),
        unlabelled=unlabelled,
        tags=_filled(source, "tags"),
        number=_filled(source, "number"),
        boxes=_filled(source, "boxes"),
        masks=len(source.masked()),
        sizes=_sizes(shapes),
        channels={str(count): images for count, images in sorted(channels.items())},
        dtypes=dtypes,
        range=[low, high] if low <= high else None,
        unreadable=unreadable,
        blank=blank,
        duplicates=[list(map(source.path, group)) for group in copies.values() if len(group) > 1],
        box_classes=dict(sorted(box_classes.items())),
        box_faults=box_faults,
    )


def _facts_of_each(source: Source, data: Reading, workers: int, advance: Advance) -> Iterator[_Facts | str]:
    starts = range(0, len(source), _IMAGES_AT_ONCE)
    for found in in_workers(_Inspector(source, data), starts, min(workers, len(starts) - 1)):
        advance(len(found))
        yield from found


def _filled(source: Source, column: str) -> int:
    return int((source.index.column(column).codes >= 0).sum())


def _sizes(shapes: Counter[tuple[int, ...]]) -> dict[str, list[int]]:
    by_area = sorted(shapes.elements(), key=lambda shape: shape[0] * shape[1])
    if not by_area:
        return {}
    places = {"smallest": 0, "median": len(by_area) // 2, "largest": -1}
    return {name: list(by_area[place][:2]) for name, place in places.items()}
