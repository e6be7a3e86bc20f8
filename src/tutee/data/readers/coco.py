"""COCO: one JSON file for each part, with polygons, run lengths or boxes."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.matching import Matcher
from tutee.data.masks.shapes import CocoImage, coco_images, is_coco, read_json
from tutee.data.readers.result import ReaderResult
from tutee.data.sources.source import MaskSource
from tutee.data.words import Role, parse_split
from tutee.system.errors import InputError

logger = logging.getLogger(__name__)

_TOP_LEVEL_KEYS = (b'"images"', b'"annotations"', b'"categories"', b'"licenses"', b'"info"')
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")
_MAX_FILES = 64

_Matched = Sequence[tuple[int, CocoImage]]
"""Images of a COCO file, each with its number in the catalogue."""


def _may_be_coco(file: str) -> bool:
    """Judge a file by its name and its first bytes, since reading all of it takes long."""
    if not file.lower().endswith(".json") or os.path.basename(file).startswith(_OTHER_TASKS):
        return False
    with open(file, "rb") as stream:
        head = stream.read(2**16)
    return any(key in head for key in _TOP_LEVEL_KEYS)


def _boxes_of(image: CocoImage) -> list[str]:
    return sorted(f"{each.category} {each.box}" for each in image.objects)


class _Annotations:
    """Collects what a data set's COCO files say about its pictures."""

    def __init__(self, catalogue: Catalogue, matcher: Matcher) -> None:
        self.catalogue = catalogue
        self.matcher = matcher
        self.files: set[str] = set()
        self.masks: dict[int, MaskSource] = {}
        self.boxes: dict[int, str] = {}
        self._boxed: dict[int, CocoImage] = {}
        self.parts: dict[int, Role] = {}
        self.refusal: str | None = None

    def add_file(self, file: str) -> None:
        content = read_json(file)
        if not is_coco(content):
            return
        try:
            images = list(coco_images(file, content).values())
            matched = self._match(file, images)
        except InputError as error:
            self.files.add(file)
            self.refusal = str(error)
            return
        if not matched:
            return

        self.files.add(file)
        self._add_boxes(matched)
        self._add_parts(file, matched)
        if any(each.segmentation for image in images for each in image.objects):
            self._add_masks(file, matched)

    def _match(self, file: str, images: Sequence[CocoImage]) -> _Matched:
        numbers = self.matcher.match_rows([image.name for image in images], file).tolist()
        matched = []
        missing = []
        for number, image in zip(numbers, images, strict=True):
            if number >= 0:
                matched.append((number, image))
            else:
                missing.append(image.name)
        if matched and missing:
            logger.info(f"{len(missing):,} images of {file} are not in the data; the first is '{missing[0]}'.")
        return matched

    def _add_boxes(self, matched: _Matched) -> None:
        for number, image in matched:
            earlier = self._boxed.setdefault(number, image)
            if _boxes_of(earlier) != _boxes_of(image):
                self.refusal = (
                    f"{earlier.cell} and {image.cell} give {self.catalogue.source.path(number)} different boxes; "
                    "move one of them out of the data"
                )
            self.boxes[number] = image.cell

    def _add_parts(self, file: str, matched: _Matched) -> None:
        split = parse_split(os.path.splitext(os.path.basename(file))[0])
        if split is None:
            return
        for number, _ in matched:
            # A file for trainval also holds the images of val, so any other part overrules training.
            if self.parts.get(number, Role.TRAIN) == Role.TRAIN:
                self.parts[number] = split.role

    def _add_masks(self, file: str, matched: _Matched) -> None:
        incomplete = 0
        for number, image in matched:
            if not all(each.segmentation for each in image.objects):
                incomplete += 1
                continue
            earlier = self.masks.setdefault(number, image)
            if earlier is not image and earlier.content() != image.content():
                self.refusal = (
                    f"{earlier.cell} and {image.cell} give {self.catalogue.source.path(number)} different masks; "
                    "move one of them out of the data"
                )
        if incomplete:
            logger.info(f"{incomplete:,} images of {file} have an object with a box alone, and so no mask.")


def read(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None:
    """Read the masks, boxes and parts of COCO files. If they have only boxes, mask files still count."""
    files = list(filter(_may_be_coco, catalogue.source.documents))
    if not files:
        return None
    pictures = catalogue.pictures & ~catalogue.among(found.mask_files)
    annotations = _Annotations(catalogue, Matcher(catalogue, pictures))
    for file in files[:_MAX_FILES]:
        annotations.add_file(file)
    if not annotations.files:
        return None

    result = found
    if annotations.masks or annotations.refusal:
        result = ReaderResult(masks=annotations.masks, refusal=annotations.refusal)
    parts = annotations.parts if Role.TRAIN in annotations.parts.values() else {}
    return replace(result, documents=annotations.files, parts=parts, boxes=annotations.boxes, folders_are_classes=False)
