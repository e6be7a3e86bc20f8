"""Masks that are drawn from annotations: LabelMe's shapes, and COCO's polygons and run lengths."""

import base64
import contextlib
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from tutee.config.limits import Limits
from tutee.data.images.decode import decode
from tutee.data.images.masks import BACKGROUND, Mask
from tutee.data.images.picture import Pixels
from tutee.data.masks.files import painted
from tutee.system.errors import InputError, UnreadableImage, first_line
from tutee.system.text import read_text
from tutee.system.urls import lasting_path

_PEN, _DOT = 10, 5  # The width of a line and the radius of a point, as LabelMe's own converter draws them.
_MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError)


def read_json(file: str) -> Any:
    """None for a file that is not JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(read_text(file).content)
    return None


@contextlib.contextmanager
def _drawing() -> Iterator[None]:
    try:
        yield
    except UnreadableImage:
        raise
    except _MALFORMED as error:
        raise UnreadableImage(f"its shapes cannot be drawn ({type(error).__name__}: {first_line(error)})") from None


def _labelme_region(shape: Mapping[str, Any], size: tuple[int, int], limits: Limits) -> Pixels:
    canvas = Image.new("1", size[::-1])
    pen, kind = ImageDraw.Draw(canvas), shape.get("shape_type") or "polygon"
    points = [(float(x), float(y)) for x, y in shape["points"]]
    (left, right), (top, bottom) = ((min(side), max(side)) for side in zip(*points, strict=True))
    if kind in ("polygon", "oriented_rectangle"):
        pen.polygon(points, fill=1, outline=1)
    elif kind == "rectangle":
        pen.rectangle((left, top, right, bottom), fill=1)
    elif kind in ("circle", "point"):
        pen.circle(points[0], math.dist(*points) if kind == "circle" else _DOT, fill=1)
    elif kind in ("line", "linestrip"):
        pen.line(points, fill=1, width=_PEN)
    elif kind == "mask":
        patch = decode(base64.b64decode(shape["mask"]), limits).pixels[..., 0] > 0
        canvas.paste(Image.fromarray(patch), (int(left), int(top)))
    else:
        raise UnreadableImage(f"it has a shape of the unknown type '{kind}'")
    return np.array(canvas)


class LabelMeMask(NamedTuple):
    """The shapes in one picture's JSON file. A later shape covers an earlier one."""

    file: str

    @property
    def cell(self) -> str:
        return lasting_path(self.file)

    def _stored(self) -> Any:
        if not isinstance(stored := read_json(self.file), dict):
            raise UnreadableImage("it is missing, or is not JSON")
        return stored

    def content(self) -> bytes:
        return json.dumps(self._stored().get("shapes")).encode()

    def read(self, limits: Limits) -> Mask:
        stored = self._stored()
        with _drawing():
            size = int(stored["imageHeight"]), int(stored["imageWidth"])
            limits.check_shape(*size)
            names = [str(shape["label"]).replace("_background_", BACKGROUND) for shape in stored["shapes"]]
            regions = (_labelme_region(shape, size, limits) for shape in stored["shapes"])
            return painted(zip(names, regions, strict=True), size)


def _coco_region(segmentation: Any, size: tuple[int, int]) -> Pixels:
    from pycocotools import mask as codec

    if isinstance(segmentation, list):
        polygons = [[float(value) for value in polygon] for polygon in segmentation if len(polygon) >= 6]
        if not polygons:
            return np.zeros(size, bool)
        if not max(abs(value) for polygon in polygons for value in polygon) <= 100 * max(size):
            raise UnreadableImage("a polygon lies far outside the picture")
        runs = codec.merge(codec.frPyObjects(polygons, *size))
    elif tuple(segmentation["size"]) != size:
        raise UnreadableImage(f"it has run lengths for {segmentation['size']} pixels, in a picture of {list(size)}")
    elif isinstance(segmentation["counts"], list):
        if sum(segmentation["counts"]) != math.prod(size):
            raise UnreadableImage("its run lengths do not add up to the picture")
        runs = codec.frPyObjects(segmentation, *size)
    else:
        runs = segmentation
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # From its own use of NumPy.
        return codec.decode(runs).astype(bool)


class CocoImage(NamedTuple):
    """One entry of a COCO file, with its objects. The smaller of two objects lies on top."""

    file: str
    identity: str
    name: str
    size: tuple[Any, Any]
    objects: list[tuple[str, Any]]
    """Each one's category, and its polygons or run lengths if it has any."""

    @property
    def cell(self) -> str:
        return f"{lasting_path(self.file)}#{self.identity}"

    def content(self) -> bytes:
        return json.dumps(self.objects).encode()

    def read(self, limits: Limits) -> Mask:
        with _drawing():
            size = int(self.size[0]), int(self.size[1])
            limits.check_shape(*size)
            regions = [(name, _coco_region(segmentation, size)) for name, segmentation in self.objects]
        return painted(sorted(regions, key=lambda region: -np.count_nonzero(region[1])), size)


def is_coco(stored: Any) -> bool:
    return isinstance(stored, dict) and {"images", "annotations", "categories"} <= stored.keys()


def coco_images(file: str, stored: Any) -> dict[str, CocoImage]:
    """By their IDs."""
    try:
        categories = {str(category["id"]): str(category["name"]) for category in stored["categories"]}
        images = {
            str(x["id"]): CocoImage(file, str(x["id"]), str(x["file_name"]), (x.get("height"), x.get("width")), [])
            for x in stored["images"]
        }
        if len(images) < len(stored["images"]):
            raise ValueError("two images have one id")
        for found in stored["annotations"]:
            images[str(found["image_id"])].objects.append(
                (categories[str(found["category_id"])], found.get("segmentation"))
            )
    except _MALFORMED as error:
        raise InputError(f"{file} is not valid COCO ({type(error).__name__}: {first_line(error)})") from None
    return images
