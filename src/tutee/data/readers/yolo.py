"""YOLO: images/ beside labels/, which has a text file of boxes for each picture, and perhaps data.yaml."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np
import yaml

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.readers.reading import Reading
from tutee.data.words import Role
from tutee.system.errors import InputError
from tutee.system.text import read_text

_PARTS = {"test": Role.TEST, "val": Role.VAL, "train": Role.TRAIN}


def _box_file(picture: str) -> str | None:
    """The last folder that is called images gives way to labels."""
    above, found, below = picture.rpartition(f"{os.sep}images{os.sep}")
    return os.path.join(above, "labels", os.path.splitext(below)[0] + ".txt") if found else None


def _places(top: str, entry: object) -> Iterator[str]:
    """The folders and images that an entry of data.yaml names. Roboflow writes ../ before its own folders."""
    for name in entry if isinstance(entry, list) else [entry]:
        place = os.path.abspath(os.path.join(top, str(name).removeprefix("../")))
        if not (place.endswith(".txt") and os.path.isfile(place)):
            yield place
            continue
        for line in filter(None, map(str.strip, read_text(place).content.splitlines())):
            yield os.path.abspath(os.path.join(os.path.dirname(place), line))


def _roles(description: str) -> dict[str, Role]:
    """By folder or by image. Where one is given for training and for validation, it trains."""
    with contextlib.suppress(yaml.YAMLError, InputError):
        stored = yaml.safe_load(read_text(description).content)
        if isinstance(stored, dict) and stored.get("train"):
            order = [(stored[key], role) for key, role in _PARTS.items() if stored.get(key)]
            own = os.path.dirname(description)
            tops = own, os.path.join(own, str(stored.get("path") or "."))
            return {place: role for entry, role in order for top in tops for place in _places(top, entry)}
    return {}


def read(catalogue: Catalogue, masks: Reading) -> Reading | None:
    texts = {os.path.abspath(path): path for path in catalogue.source.documents if path.endswith(".txt")}
    if not any(f"{os.sep}labels{os.sep}" in path for path in texts):
        return None
    paths = {n: os.path.abspath(catalogue.source.path(n)) for n in np.flatnonzero(catalogue.pictures).tolist()}
    boxes = {number: texts[file] for number, path in paths.items() if (file := _box_file(path) or "") in texts}
    if not boxes:
        return None
    reading = masks
    reading.boxes, reading.documents, reading.parts = boxes, set(boxes.values()), {}
    reading.folders_are_classes = False
    for description in (path for path in catalogue.source.documents if path.endswith((".yaml", ".yml"))):
        roles = _roles(description)
        found = {number: roles.get(path, roles.get(os.path.dirname(path))) for number, path in paths.items()}
        if Role.TRAIN in found.values():
            reading.parts = {number: role for number, role in found.items() if role is not None}
            reading.documents.add(description)
            break
    return reading
