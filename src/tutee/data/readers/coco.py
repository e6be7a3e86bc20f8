"""COCO: one JSON file for each part, with polygons, run lengths or boxes."""

import logging
import os

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.matching import Matcher
from tutee.data.masks.shapes import CocoImage, coco_images, is_coco, read_json
from tutee.data.readers.reading import Reading
from tutee.data.words import Role, split_of
from tutee.system.errors import InputError

logger = logging.getLogger(__name__)

_KEYS = (b'"images"', b'"annotations"', b'"categories"', b'"licenses"', b'"info"')
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")
_MOST_FILES = 64


def _may_be_coco(file: str) -> bool:
    """From its name and its first bytes, as reading one whole takes long."""
    if not file.lower().endswith(".json") or os.path.basename(file).startswith(_OTHER_TASKS):
        return False
    with open(file, "rb") as stream:
        head = stream.read(2**16)
    return any(key in head for key in _KEYS)


def _take(catalogue: Catalogue, matcher: Matcher, file: str, images: list[CocoImage], reading: Reading) -> None:
    numbers = matcher.rows([image.name for image in images], file).tolist()
    found = [(number, image) for number, image in zip(numbers, images, strict=True) if number >= 0]
    if not found:
        return
    reading.documents.add(file)
    if missed := [image.name for number, image in zip(numbers, images, strict=True) if number < 0]:
        logger.info(f"{len(missed):,} images of {file} are not in the data; the first is '{missed[0]}'.")
    has_regions = any(segmentation for image in images for _, segmentation in image.objects)
    part, boxed = split_of(os.path.splitext(os.path.basename(file))[0]), 0
    for number, image in found:
        if part and reading.parts.get(number, Role.TRAIN) == Role.TRAIN:  # A file for trainval holds val's too.
            reading.parts[number] = part[0]
        reading.boxes[number] = image.cell
        if not has_regions:
            continue
        if not all(segmentation for _, segmentation in image.objects):
            boxed += 1
        elif (earlier := reading.masks.setdefault(number, image)) is not image and earlier.content() != image.content():
            reading.refusal = (
                f"{earlier.cell} and {image.cell} give {catalogue.source.path(number)} different masks; "
                "move one of them out of the data"
            )
    if boxed:
        logger.info(f"{boxed:,} images of {file} have an object with a box alone, and so no mask.")


def read(catalogue: Catalogue, masks: Reading) -> Reading | None:
    files = list(filter(_may_be_coco, catalogue.source.documents))[:_MOST_FILES]
    if not files:
        return None
    matcher = Matcher(catalogue, catalogue.pictures & ~catalogue.marked(masks.mask_files))
    reading = Reading(folders_are_classes=False)
    for file in files:
        try:
            if is_coco(stored := read_json(file)):
                _take(catalogue, matcher, file, list(coco_images(file, stored).values()), reading)
        except InputError as error:
            reading.documents.add(file)
            reading.refusal = str(error)
    if Role.TRAIN not in reading.parts.values():
        reading.parts = {}
    if reading.masks or reading.refusal:
        return reading
    masks.boxes, masks.documents, masks.parts = reading.boxes, reading.documents, reading.parts
    masks.folders_are_classes = False
    return masks if reading.documents else None
