"""Parsing the boxes of VOC, YOLO, COCO, LabelMe and a table's cell. Malformed content raises a builtin error."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import yaml

from tutee.data.boxes.boxes import Boxes
from tutee.data.masks.shapes import CocoImage
from tutee.system.errors import InputError
from tutee.system.text import read_text

_NAME_LISTS = ("classes.txt", "obj.names", "_darknet.labels")
_FOLDERS_SEARCHED = 4


class Annotation(NamedTuple):
    """Boxes as a file states them."""

    boxes: Boxes
    size: tuple[int, int] | None = None
    """The height and width of the picture that they were drawn on, if the file says so."""
    in_shares: bool = False
    """Whether the corners are shares of the picture's sides, and not pixels."""


def _size(height: Any, width: Any) -> tuple[int, int] | None:
    size = int(float(height or 0)), int(float(width or 0))
    return size if all(size) else None


def _around(points: Any) -> list[float]:
    array = np.array(points, float).reshape(-1, 2)
    return [*array.min(0), *array.max(0)]


def from_cell(cell: str) -> Annotation:
    """A box is its class and its corners, and then perhaps the height and the width of its picture."""
    rows = json.loads(cell)
    boxes = Boxes.of([str(row[0]) for row in rows], [row[1:5] for row in rows])
    size = _size(*rows[0][5:]) if rows and rows[0][5:] else None
    return Annotation(boxes, size, in_shares=bool(np.abs(boxes.corners).max(initial=0) < 1.5))


def from_voc(file: str) -> Annotation:
    root = ElementTree.fromstring(Path(file).read_bytes())
    names = []
    corners = []
    for found in root.findall("object"):
        names.append((found.findtext("name") or "").strip())
        sides = (found.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax"))
        corners.append([float((side or "").replace(",", ".")) for side in sides])
    return Annotation(Boxes.of(names, corners), _size(root.findtext("size/height"), root.findtext("size/width")))


def from_coco(image: CocoImage) -> Annotation:
    corners = []
    for found in image.objects:
        if found.box:
            left, top, width, height = map(float, found.box)
            corners.append([left, top, left + width, top + height])
        else:
            corners.append(_around(np.concatenate(found.segmentation)))
    names = [found.category for found in image.objects]
    crowds = [found.is_crowd for found in image.objects]
    return Annotation(Boxes.of(names, corners, crowds), _size(image.height, image.width))


def from_labelme(file: str) -> Annotation:
    content = json.loads(read_text(file).content)
    shapes = content["shapes"]
    boxes = Boxes.of([str(shape["label"]) for shape in shapes], [_around(shape["points"]) for shape in shapes])
    return Annotation(boxes, _size(content.get("imageHeight"), content.get("imageWidth")))


class YoloDescription(NamedTuple):
    """What a data.yaml or a list of names says."""

    names: dict[int, str] | None = None
    has_key_points: bool = False


def from_yolo(file: str, description: YoloDescription) -> Annotation:
    """A line has the class, and then the centre and the size, or else the points of an outline."""
    names = description.names
    classes = []
    corners = []
    for line in filter(str.strip, read_text(file).content.splitlines()):
        number, *values = (float(word.replace(",", ".")) for word in line.split())
        if not number.is_integer() or (names and number not in names):
            raise InputError(f"{file} has the class {number:g}, which its list of names lacks")
        if len(values) < 6 or description.has_key_points:  # A confidence or key points may follow.
            x, y, width, height = values[:4]
            values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        elif len(values) % 2 or max(values) >= 2:
            raise InputError(
                f"{file} has the line '{line.strip():.60}', which is neither a box nor an outline in shares from 0 to "
                "1; if it has key points, give kpt_shape in data.yaml"
            )
        else:
            values = _around(values)
        if max(values) > 2:
            raise InputError(f"{file} has the line '{line.strip()}', but YOLO's numbers are shares from 0 to 1")
        classes.append(names[int(number)] if names else str(int(number)))
        corners.append(values)
    return Annotation(Boxes.of(classes, corners), in_shares=True)


def yolo_description(folder: str) -> YoloDescription:
    """Read the nearest data.yaml or list, in a folder of box files or above it."""
    for place in (Path(folder), *Path(folder).parents)[:_FOLDERS_SEARCHED]:
        found = dict(_names_in(place))
        if len({str(description.names) for description in found.values()}) > 1:
            raise InputError(f"{' and '.join(found)} give the classes different names; remove one")
        if found:
            return next(iter(found.values()))
    return YoloDescription()


def _names_in(folder: Path) -> Iterator[tuple[str, YoloDescription]]:
    for file in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]):
        try:  # This loader leaves all values as text, so that a class called "no" does not become False.
            description = yaml.load(read_text(file).content, yaml.BaseLoader)
        except yaml.YAMLError:
            continue
        names = description.get("names") if isinstance(description, dict) else None
        if isinstance(names, list):
            names = dict(enumerate(names))
        if isinstance(names, dict):
            numbered = {int(number): name for number, name in sorted(names.items(), key=_by_number)}
            yield os.fspath(file), YoloDescription(numbered, "kpt_shape" in description)
    for file in filter(Path.is_file, (folder / name for name in _NAME_LISTS)):
        yield (
            os.fspath(file),
            YoloDescription(dict(enumerate(map(str.strip, read_text(file).content.strip().splitlines())))),
        )


def _by_number(entry: tuple[str, str]) -> int:
    return int(entry[0])
