"""From the catalogue's cell to sound boxes in an upright picture's own pixels."""

import os
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

import numpy as np

from tutee.data.boxes import formats
from tutee.data.boxes.boxes import Boxes, areas, clipped, overlaps, upright
from tutee.data.boxes.formats import Annotation, YoloDescription
from tutee.data.images.picture import SIDEWAYS
from tutee.data.masks.cells import COCO_CELL, MaskCells
from tutee.data.masks.shapes import MALFORMED, CocoImage
from tutee.data.sources.source import Source
from tutee.data.tables.label_cells import normalise_label
from tutee.system.errors import InputError, first_line

_DOUBLED = 0.98  # The overlap from which two boxes of a class are one that was drawn twice.
_SLACK = 1.5  # Pixels by which a box may stick out, as tools count from 0 or from 1.


class Checked(NamedTuple):
    """An image's sound boxes, and a clause on each that is not."""

    boxes: Boxes
    faults: list[str]


def was_not_turned(drawn_on: tuple[int, int] | None, size: tuple[int, int], orientation: int) -> bool:
    """Whether boxes were drawn on a picture's stored pixels, by a tool that ignored its EXIF turn."""
    return drawn_on == size[::-1] != size and orientation in SIDEWAYS


class BoxReader:
    """Reads the boxes of a source's images. It keeps what several images share, such as a COCO file."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._cells = source.index.column("boxes")
        self._coco = MaskCells("")
        self._yolo: dict[str, YoloDescription] = {}

    def read(self, number: int, size: tuple[int, int], orientation: int) -> Checked:
        """Return the boxes of an image that has this upright size and EXIF orientation."""
        boxes, drawn_on, in_shares = self.annotation(number)
        height, width = size
        corners = boxes.corners
        if in_shares:
            corners = corners * [width, height, width, height]
        elif was_not_turned(drawn_on, size, orientation):
            corners = upright(corners, size, orientation)
        elif drawn_on not in (None, size) and len(corners):
            assert drawn_on
            raise InputError(
                f"{self.source.path(number)} is {height}x{width}, and {self._cells[number]} has the boxes of a picture "
                f"of {drawn_on[0]}x{drawn_on[1]}. Correct one of them, or leave the image out with --exclude"
            )
        return _checked(boxes._replace(corners=corners), size)

    def annotation(self, number: int) -> Annotation:
        cell = self._cells[number]
        assert cell
        try:
            found = self._parse(number, cell)
        except InputError:
            raise
        except (*MALFORMED, ParseError, OSError) as error:
            where = f"the boxes of {self.source.path(number)}" if cell.startswith("[") else cell
            raise InputError(f"cannot read {where} ({type(error).__name__}: {first_line(error)})") from None
        if not (all(found.boxes.names) and np.isfinite(found.boxes.corners).all()):
            raise InputError(f"a box of {self.source.path(number)} lacks its class or a corner")
        names = np.array([normalise_label(name) for name in found.boxes.names], object)
        return found._replace(boxes=found.boxes._replace(names=names))

    def coco_image(self, number: int) -> CocoImage | None:
        cell = self._cells[number]
        if not cell or cell.startswith("[") or not COCO_CELL.fullmatch(cell):
            return None
        image = self._coco.mask(cell)
        assert isinstance(image, CocoImage)
        return image

    def _parse(self, number: int, cell: str) -> Annotation:
        if cell.startswith("["):
            return formats.from_cell(cell)
        if image := self.coco_image(number):
            return formats.from_coco(image)
        if cell.lower().endswith(".xml"):
            return formats.from_voc(cell)
        if cell.lower().endswith(".json"):
            return formats.from_labelme(cell)
        folder = os.path.dirname(cell)
        if folder not in self._yolo:
            self._yolo[folder] = formats.yolo_description(folder)
        return formats.from_yolo(cell, self._yolo[folder])


def _checked(boxes: Boxes, size: tuple[int, int]) -> Checked:
    """Leave out what is empty, wholly outside the picture or doubled. A box that only sticks out stays."""
    corners = boxes.corners
    inside = clipped(corners, size)
    same = (overlaps(corners, corners) >= _DOUBLED) & (boxes.names[:, None] == boxes.names)
    left_out = {
        "is empty": areas(corners) == 0,
        "lies outside the picture": areas(inside) == 0,
        "is doubled": np.tril(same, -1).any(1),
    }
    kinds = left_out | {"reaches outside the picture": (np.abs(inside - corners) > _SLACK).any(1)}

    faults = []
    for place in np.flatnonzero(np.any(list(kinds.values()), 0)):
        fault = next(fault for fault, has in kinds.items() if has[place])
        where = ", ".join(f"{value:.0f}" for value in corners[place])
        faults.append(f"the box of {boxes.names[place]} at ({where}) {fault}")
    return Checked(boxes.take(~np.any(list(left_out.values()), 0)), faults)
