"""Reading the true boxes of some images, and turning them into the targets of a window."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tutee.config.limits import Limits
from tutee.data.boxes.boxes import Boxes, areas
from tutee.data.boxes.reading import BoxReader
from tutee.data.sources.source import Source
from tutee.data.words import folded
from tutee.features.crops import none_readable
from tutee.system import terminal
from tutee.system.errors import UnreadableImage

logger = logging.getLogger(__name__)

_VISIBLE = 0.6  # An object of which a window shows less is neither to be found nor to be passed over there.


class Annotated(NamedTuple):
    """One readable image."""

    number: int
    size: tuple[int, int]
    boxes: Boxes


def read_annotated(images: Source, limits: Limits, unreadable: dict[str, str]) -> list[Annotated]:
    """Return the images that have an annotation. One that does not fit its picture is refused."""
    reader = BoxReader(images)
    numbers = np.flatnonzero(images.index.column("boxes").codes >= 0).tolist()
    annotated = []
    faults = []
    with terminal.counting("Reading the boxes", len(numbers)) as advance:
        for number in numbers:
            advance(1)
            try:
                picture = images.read(number, limits, lambda height, width: min(height, width))
            except UnreadableImage as error:
                unreadable[images.path(number)] = str(error)
                continue
            checked = reader.read(number, picture.size, picture.orientation)
            annotated.append(Annotated(number, picture.size, checked.boxes))
            faults += [f"in {images.path(number)}, {fault}" for fault in checked.faults]
    if numbers and not annotated:
        raise none_readable(images, unreadable)
    if faults:
        logger.info(f"{len(faults):,} boxes are faulty: {faults[0]}. `tutee check` lists all.")
    return annotated


def class_names(annotated: Sequence[Annotated]) -> list[str]:
    """Return the sorted classes that have an object. Those that differ only in case are one."""
    names = {name for image in annotated for name in image.boxes.names[~image.boxes.crowds]}
    return sorted({folded(name): name for name in sorted(names)}.values())


def class_places(boxes: Boxes, classes: Sequence[str]) -> np.ndarray:
    """Return the place of each box's class, or -1."""
    places = {folded(name): place for place, name in enumerate(classes)}
    return np.array([places.get(folded(name), -1) for name in boxes.names], np.int64)


def window_targets(boxes: Boxes, classes: Sequence[str], seen: tuple[slice, slice]) -> np.ndarray:
    """Return the (boxes, 5) targets that `box_losses` takes, for this part of the image."""
    rows, columns = seen
    origin = [columns.start, rows.start] * 2
    sides = [columns.stop - columns.start, rows.stop - rows.start] * 2
    whole = (boxes.corners - origin) / sides
    inside = whole.clip(0, 1)
    is_judged = (areas(inside) >= _VISIBLE * areas(whole)) & ~boxes.crowds
    targets = np.column_stack([inside, np.where(is_judged, class_places(boxes, classes), -1)])
    return targets[areas(inside) > 0].astype(np.float32)


def padded(targets: np.ndarray, count: int) -> np.ndarray:
    return np.pad(targets, ((0, count - len(targets)), (0, 0)))
