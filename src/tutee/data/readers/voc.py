"""Pascal VOC: JPEGImages beside Annotations, SegmentationClass and ImageSets; or just an XML file for each picture."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import numbers_of
from tutee.data.catalogue.matching import Matcher
from tutee.data.readers.result import ReaderResult
from tutee.data.words import Role, stem
from tutee.system.errors import InputError
from tutee.system.text import read_text
from tutee.system.urls import lasting_path

logger = logging.getLogger(__name__)

# A later list overrules an earlier one, as trainval also holds the images of val.
_LISTS = {"trainval": Role.TRAIN, "train": Role.TRAIN, "test": Role.TEST, "val": Role.VAL}
_SAMPLE_FILES = 8


def _split_lists(top: str, documents: Collection[str], has_masks: bool) -> dict[str, Role]:
    """Return the lists in ImageSets with the part of each. The lists for the data's own task come last, and decide."""
    tasks = ("", "Main", "Segmentation") if has_masks else ("", "Segmentation", "Main")
    lists = {}
    for task in tasks:
        for name, role in _LISTS.items():
            file = os.path.join(top, "ImageSets", task, f"{name}.txt")
            if file in documents:
                lists[file] = role
    return lists


def _listed_pictures(file: str, pictures: Mapping[str, int]) -> list[int]:
    names = [stem(line.strip()) for line in read_text(file).content.splitlines() if line.strip()]
    missing = [name for name in names if name not in pictures]
    if missing:
        logger.info(f"{len(missing):,} rows of {file} name no image; the first is '{missing[0]}'.")
    return [pictures[name] for name in names if name in pictures]


def _box_files(top: str, pictures: Mapping[str, int], documents: Collection[str]) -> dict[int, str]:
    files = {number: os.path.join(top, "Annotations", f"{name}.xml") for name, number in pictures.items()}
    return {number: file for number, file in files.items() if file in documents}


def _cells(files: Mapping[int, str]) -> dict[int, str]:
    return {number: lasting_path(file) for number, file in files.items()}


def _is_voc(file: str) -> bool:
    with open(file, "rb") as stream:
        return b"<annotation" in stream.read(1024).replace(b"\0", b"")


def _read_loose(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None:
    """Pair each XML file with the picture of its name: beside it, as labelImg and Roboflow save them, or elsewhere."""
    files = [file for file in catalogue.source.documents if file.lower().endswith(".xml")]
    if not any(map(_is_voc, files[:: 1 + len(files) // _SAMPLE_FILES])):
        return None
    pictures = catalogue.pictures & ~catalogue.among(found.mask_files)
    by_path = {stem(catalogue.source.path(number)): number for number in numbers_of(pictures)}
    matcher = Matcher(catalogue, pictures)
    boxes: dict[int, str] = {}
    for file in files:
        number = by_path.get(os.path.splitext(file)[0])
        if number is None:
            number = int(matcher.match_rows([Path(file).stem], file, [Path(file).parent.name])[0])
        if number in boxes:
            raise InputError(f"{boxes[number]} and {file} both belong to {catalogue.source.path(number)}; remove one")
        if number >= 0:
            boxes[number] = file
    if not boxes:
        return None
    return replace(found, documents=set(boxes.values()), boxes=_cells(boxes), folders_are_classes=False)


def read(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None:
    """Read the parts from ImageSets and the boxes from Annotations. The masks are ordinary mask files."""
    numbers = numbers_of(catalogue.pictures & catalogue.where(lambda files: files.folder[-1:] == ("JPEGImages",)))
    if not numbers:
        return _read_loose(catalogue, found)
    # Several years, such as VOC2007 and VOC2012, may lie side by side.
    pictures_by_top: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for number in numbers:
        files = catalogue.file_set(number)
        top = catalogue.folder_path(files.root, files.folder[:-1])
        pictures_by_top[top][stem(catalogue.file_name(number))] = number

    documents = set(catalogue.source.documents)
    lists = set()
    parts: dict[int, Role] = {}
    boxes: dict[int, str] = {}
    for top, pictures in pictures_by_top.items():
        for file, role in _split_lists(top, documents, has_masks=bool(found.masks)).items():
            lists.add(file)
            parts |= dict.fromkeys(_listed_pictures(file, pictures), role)
        boxes |= _box_files(top, pictures, documents)

    result = replace(
        found, documents=lists.union(boxes.values()), parts=parts, boxes=_cells(boxes), folders_are_classes=False
    )
    if not result.explained:
        return None
    if 0 < len(parts) < len(numbers):
        logger.info(f"{len(numbers) - len(parts):,} images are in no list of ImageSets, and train.")
    return result
