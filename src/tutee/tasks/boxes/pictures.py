"""Boxes drawn over their images, for the reports."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from tutee.data.boxes.boxes import Boxes
from tutee.data.boxes.reading import BoxReader
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.data.thumbnails import class_colours, data_uri, viewable
from tutee.system import keyed
from tutee.system.errors import InputError, some
from tutee.tasks.panels import Card, ReportPanel, Strips

SIDE = 480
_SHOWN = 12
_CLASSES_IN_LEGEND = 40


def boxes_over(image: Image.Image, size: tuple[int, int], corners: np.ndarray, classes: np.ndarray) -> str:
    """Draw on a copy of a small picture the boxes of its image, which has this size."""
    drawn = image.copy()
    pen = ImageDraw.Draw(drawn)
    colours = class_colours(int(classes.max(initial=0)) + 1)
    for (left, top, right, bottom), own in zip(corners * image.width / size[1], classes, strict=True):
        pen.rectangle((min(left, right), min(top, bottom), max(left, right), max(top, bottom)), None, colours[own], 2)
    return data_uri(drawn, SIDE)


def legend(classes: Sequence[str]) -> dict[str, str]:
    return dict(zip(classes, class_colours(_CLASSES_IN_LEGEND), strict=False))


def given_boxes(
    images: Source, readable: np.ndarray, faults: Mapping[str, list[str]], pixel_format: PixelFormat
) -> list[ReportPanel]:
    """Return `check`'s pictures of some images with their boxes, and of those that have a faulty one."""
    numbers = readable[images.index.column("boxes").codes[readable] >= 0]
    numbers = numbers[keyed.permutation(len(numbers), "shown")].tolist()
    faulty = [number for number in numbers if images.path(number) in faults]
    reader = BoxReader(images)
    panels = []
    for anchor, title, explanation, shown in (
        ("boxes", "Boxes", "Some images at random, with their boxes as they are read.", numbers),
        ("faulty-boxes", "Faulty boxes", "Only a box that reaches outside its picture is still used.", faulty),
    ):
        classes: dict[str, int] = {}
        cards = []
        for number in shown[:_SHOWN]:
            picture = images.read(number, pixel_format)
            names, corners, _ = Boxes.of([], [])
            with contextlib.suppress(InputError):  # That is among its faults.
                names, corners, _ = reader.read(number, picture.size, picture.orientation).boxes
            places = np.array([classes.setdefault(name, len(classes)) for name in names], int)
            drawn = boxes_over(viewable(images, number, pixel_format, SIDE), picture.size, corners, places)
            path = images.path(number)
            cards.append(Card([drawn], path, f"{path}: {some(faults.get(path, [f'{len(names):,} boxes']), 3)}"))
        if cards:
            panels.append(ReportPanel(anchor, title, explanation, [Strips(cards, legend(list(classes)))]))
    return panels
