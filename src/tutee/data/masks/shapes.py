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
from tutee.data.masks.files import LABELME_BACKGROUND, Region, largest_first, paint
from tutee.system.errors import InputError, UnreadableImage, first_line
from tutee.system.text import read_text
from tutee.system.urls import lasting_path

# LabelMe's own converter draws lines and points at these sizes.
_LINE_WIDTH = 10
_POINT_RADIUS = 5
# JSON of the wrong structure raises one of these.
MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError)


def read_json(file: str) -> Any:
    """Return the content of a JSON file, or None if it is missing or is not JSON."""
    try:
        return json.loads(read_text(file).content)
    except (ValueError, RecursionError):
        return None


@contextlib.contextmanager
def _malformed_is_unreadable() -> Iterator[None]:
    try:
        yield
    except UnreadableImage:
        raise
    except MALFORMED as error:
        raise UnreadableImage(f"its shapes cannot be drawn ({type(error).__name__}: {first_line(error)})") from None


def _checked_size(height: Any, width: Any, limits: Limits) -> tuple[int, int]:
    size = int(height), int(width)
    limits.check_shape(*size)
    return size


def _draw_labelme_shape(shape: Mapping[str, Any], size: tuple[int, int], limits: Limits) -> Region:
    name = str(shape["label"]).replace(LABELME_BACKGROUND, BACKGROUND)
    kind = shape.get("shape_type") or "polygon"
    points = [(float(x), float(y)) for x, y in shape["points"]]
    xs, ys = zip(*points, strict=True)

    canvas = Image.new("1", size[::-1])
    pen = ImageDraw.Draw(canvas)
    if kind in ("polygon", "oriented_rectangle"):
        pen.polygon(points, fill=1, outline=1)
    elif kind == "rectangle":
        pen.rectangle((min(xs), min(ys), max(xs), max(ys)), fill=1)
    elif kind == "circle":
        pen.circle(points[0], math.dist(*points), fill=1)
    elif kind == "point":
        pen.circle(points[0], _POINT_RADIUS, fill=1)
    elif kind in ("line", "linestrip"):
        pen.line(points, fill=1, width=_LINE_WIDTH)
    elif kind == "mask":
        patch = decode(base64.b64decode(shape["mask"]), limits).pixels[..., 0] > 0
        canvas.paste(Image.fromarray(patch), (int(min(xs)), int(min(ys))))
    else:
        raise UnreadableImage(f"it has a shape of the unknown type '{kind}'")
    return Region(name, np.array(canvas))


class LabelMeMask(NamedTuple):
    """The shapes in one picture's JSON file. A later shape covers an earlier one."""

    file: str

    @property
    def cell(self) -> str:
        return lasting_path(self.file)

    def content(self) -> bytes:
        return json.dumps(self._annotation().get("shapes")).encode()

    def read(self, limits: Limits) -> Mask:
        annotation = self._annotation()
        with _malformed_is_unreadable():
            size = _checked_size(annotation["imageHeight"], annotation["imageWidth"], limits)
            return paint((_draw_labelme_shape(shape, size, limits) for shape in annotation["shapes"]), size)

    def _annotation(self) -> dict[str, Any]:
        annotation = read_json(self.file)
        if not isinstance(annotation, dict):
            raise UnreadableImage("it is missing, or is not JSON")
        return annotation


def _encode_polygons(segmentation: list[Any], size: tuple[int, int]) -> Any:
    """Return COCO's run lengths for an object's polygons, or None if none of them has three corners."""
    from pycocotools import mask as codec

    polygons = [list(map(float, polygon)) for polygon in segmentation if len(polygon) >= 6]
    if not polygons:
        return None
    # pycocotools walks along every edge, so a huge coordinate would exhaust the memory.
    farthest = max(abs(value) for polygon in polygons for value in polygon)
    if math.isnan(farthest) or farthest > 100 * max(size):
        raise UnreadableImage("a polygon lies far outside the picture")
    return codec.merge(codec.frPyObjects(polygons, *size))


def _compressed_run_lengths(segmentation: Any, size: tuple[int, int]) -> Any:
    from pycocotools import mask as codec

    if tuple(segmentation["size"]) != size:
        raise UnreadableImage(f"it has run lengths for {segmentation['size']} pixels, in a picture of {list(size)}")
    if not isinstance(segmentation["counts"], list):
        return segmentation
    if sum(segmentation["counts"]) != math.prod(size):
        raise UnreadableImage("its run lengths do not add up to the picture")
    return codec.frPyObjects(segmentation, *size)


class CocoObject(NamedTuple):
    """One annotation of a COCO file."""

    category: str
    segmentation: Any
    """Its polygons or run lengths. This is empty or None if it has only a box."""
    box: Any
    """Left, top, width and height, if it states them."""
    is_crowd: bool

    def draw(self, size: tuple[int, int]) -> Region:
        from pycocotools import mask as codec

        if isinstance(self.segmentation, list):
            run_lengths = _encode_polygons(self.segmentation, size)
        else:
            run_lengths = _compressed_run_lengths(self.segmentation, size)
        if run_lengths is None:
            return Region(self.category, np.zeros(size, bool))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # From its own use of NumPy.
            return Region(self.category, codec.decode(run_lengths).astype(bool))


class CocoImage(NamedTuple):
    """One image of a COCO file, with its objects. The smaller of two objects lies on top."""

    file: str
    image_id: str
    name: str
    height: Any
    width: Any
    objects: list[CocoObject]

    @property
    def cell(self) -> str:
        return f"{lasting_path(self.file)}#{self.image_id}"

    def content(self) -> bytes:
        return json.dumps([(each.category, each.segmentation) for each in self.objects]).encode()

    def read(self, limits: Limits) -> Mask:
        with _malformed_is_unreadable():
            size = _checked_size(self.height, self.width, limits)
            regions = [each.draw(size) for each in self.objects]
        return paint(largest_first(regions), size)


def is_coco(content: Any) -> bool:
    """Return whether parsed JSON has the three lists of a COCO file."""
    return isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()


def _parse_coco(file: str, content: Any) -> dict[str, CocoImage]:
    categories = {str(category["id"]): str(category["name"]) for category in content["categories"]}

    images = {}
    for image in content["images"]:
        image_id = str(image["id"])
        images[image_id] = CocoImage(
            file, image_id, str(image["file_name"]), image.get("height"), image.get("width"), []
        )
    if len(images) < len(content["images"]):
        raise ValueError("two images have one id")

    for annotation in content["annotations"]:
        objects = images[str(annotation["image_id"])].objects
        category = categories[str(annotation["category_id"])]
        is_crowd = bool(annotation.get("iscrowd"))
        objects.append(CocoObject(category, annotation.get("segmentation"), annotation.get("bbox"), is_crowd))
    return images


def coco_images(file: str, content: Any) -> dict[str, CocoImage]:
    """Return the images of a COCO file by their IDs, given its parsed `content`."""
    try:
        return _parse_coco(file, content)
    except MALFORMED as error:
        raise InputError(f"{file} is not valid COCO ({type(error).__name__}: {first_line(error)})") from None
