"""Pascal VOC: JPEGImages beside Annotations, SegmentationClass and ImageSets."""

import logging
import os
from collections import defaultdict

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.readers.reading import Reading
from tutee.data.words import Role, stem
from tutee.system.text import read_text

logger = logging.getLogger(__name__)

_PICTURES = "JPEGImages"
# A later list overrules an earlier one, as trainval holds val too.
_LISTS = {"trainval": Role.TRAIN, "train": Role.TRAIN, "test": Role.TEST, "val": Role.VAL}


def _listed(file: str) -> list[str]:
    return [stem(line.strip()) for line in read_text(file).content.splitlines() if line.strip()]


def _parts(top: str, pictures: dict[str, int], documents: set[str], reading: Reading) -> None:
    """Where there are masks, their own lists decide."""
    for task in ("", "Main", "Segmentation") if reading.masks else ("", "Segmentation", "Main"):
        for name, role in _LISTS.items():
            if (file := os.path.join(top, "ImageSets", task, f"{name}.txt")) not in documents:
                continue
            listed = _listed(file)
            reading.documents.add(file)
            reading.parts |= {pictures[name]: role for name in listed if name in pictures}
            if missing := [name for name in listed if name not in pictures]:
                logger.info(f"{len(missing):,} rows of {file} name no image; the first is '{missing[0]}'.")


def read(catalogue: Catalogue, masks: Reading) -> Reading | None:
    inside = catalogue.pictures & catalogue.within(lambda batch: batch.folder[-1:] == (_PICTURES,))
    by_top: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for number in np.flatnonzero(inside).tolist():
        batch = catalogue.batch(number)
        by_top[catalogue.place(batch.root, batch.folder[:-1])][stem(catalogue.file(number))] = number
    reading, documents = masks, set(catalogue.source.documents) if by_top else set()
    reading.documents, reading.parts, reading.boxes = set(), {}, {}
    for top, pictures in by_top.items():
        _parts(top, pictures, documents, reading)
        files = {number: os.path.join(top, "Annotations", f"{name}.xml") for name, number in pictures.items()}
        reading.boxes |= {number: file for number, file in files.items() if file in documents}
    reading.documents |= set(reading.boxes.values())
    if not (by_top and reading.explained):
        return None
    if reading.parts and (unlisted := int(inside.sum()) - len(reading.parts)):
        logger.info(f"{unlisted:,} images are in no list of ImageSets, and train.")
    reading.folders_are_classes = False
    return reading
