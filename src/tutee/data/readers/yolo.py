"""YOLO: images/ beside labels/, which has a text file of boxes for each picture, and perhaps data.yaml.

Darknet and labelImg put that file beside its picture.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import yaml

from tutee.data.boxes.boxes import NO_BOXES
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import numbers_of
from tutee.data.readers.result import ReaderResult
from tutee.data.videos.names import frame_named
from tutee.data.words import Role, stem
from tutee.system.errors import InputError
from tutee.system.text import read_text

# A later key overrules an earlier one, so a folder that is given for both training and validation trains.
_SPLIT_KEYS = {"test": Role.TEST, "val": Role.VAL, "train": Role.TRAIN}
_BOX_LINE = re.compile(rb"\d+(\s+[-+.\deE]+){4,}$")
_DESCRIBING_KEY = re.compile(rb"""^(\xef\xbb\xbf|{)?["']?(names|nc|train)["']? *:""", re.MULTILINE)
_SAMPLE_FILES = 32


def _box_file(picture: str) -> str:
    """Return where a picture's boxes would be: at its own path, with the last "images" replaced by "labels"."""
    above, images, below = picture.rpartition(f"{os.sep}images{os.sep}")
    if not images:
        return ""
    name = below if frame_named(below) else os.path.splitext(below)[0]
    return os.path.join(above, "labels", name + ".txt")


def _hold_boxes(files: Sequence[str]) -> bool:
    """Judge by the first line of some of the files."""
    lines = []
    for file in files[:: 1 + len(files) // _SAMPLE_FILES]:
        with open(file, "rb") as stream:
            lines.append(stream.readline(4096).strip())
    return any(lines) and all(_BOX_LINE.search(line) for line in lines if line)


def _with_backgrounds(boxes: Mapping[int, str], paths: Mapping[int, str], is_described: bool) -> dict[int, str]:
    """A picture without a file shows no object, if others in its folder have one.

    Without a data.yaml, a folder in which most have none is taken to be not labelled yet.
    """
    pictures = Counter(map(os.path.dirname, paths.values()))
    labelled = Counter(os.path.dirname(paths[number]) for number in boxes)
    done = {folder for folder, count in labelled.items() if is_described or 2 * count > pictures[folder]}
    return {number: NO_BOXES for number, path in paths.items() if os.path.dirname(path) in done} | dict(boxes)


def _paths_in(entry: Any, top: str) -> Iterator[str]:
    """Yield the folders and images that an entry of data.yaml names, itself or through a text file."""
    names = entry if isinstance(entry, list) else [entry]
    for name in names:
        # Roboflow writes ../ before folders that lie beside the file.
        path = os.path.abspath(os.path.join(top, str(name).removeprefix("../")))
        if path.endswith(".txt") and os.path.isfile(path):
            lines = filter(None, map(str.strip, read_text(path).content.splitlines()))
            yield from (os.path.abspath(os.path.join(os.path.dirname(path), line)) for line in lines)
        else:
            yield path


def _roles_by_path(file: str) -> dict[str, Role]:
    description = yaml.safe_load(read_text(file).content)
    if not isinstance(description, dict) or not description.get("train"):
        return {}
    folder = os.path.dirname(file)
    tops = (folder, os.path.join(folder, str(description.get("path") or ".")))

    roles: dict[str, Role] = {}
    for key, role in _SPLIT_KEYS.items():
        if description.get(key):
            for top in tops:
                roles |= dict.fromkeys(_paths_in(description[key], top), role)
    return roles


def _is_description(file: str) -> bool:
    """Whether this is a data.yaml, and not any other YAML file."""
    if not file.endswith((".yaml", ".yml")):
        return False
    with open(file, "rb") as stream:
        return _DESCRIBING_KEY.search(stream.read(2**16)) is not None


def _parts_in(file: str, paths: Mapping[int, str]) -> dict[int, Role]:
    """Return the part that a YAML file gives each picture. Any file other than a data.yaml gives none."""
    try:
        roles = _roles_by_path(file)
    except (yaml.YAMLError, InputError):
        return {}
    parts = {}
    for number, path in paths.items():
        role = roles.get(path, roles.get(os.path.dirname(path)))
        if role is not None:
            parts[number] = role
    return parts


def read(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None:
    """Read each picture's file of boxes, and the parts from the first YAML file that names training pictures."""
    texts = {os.path.abspath(path): path for path in catalogue.source.documents if path.endswith(".txt")}
    if not texts:
        return None

    paths = {number: os.path.abspath(catalogue.source.path(number)) for number in numbers_of(catalogue.pictures)}
    boxes = {number: file for number, path in paths.items() if (file := _box_file(path)) in texts}
    if not boxes:
        boxes = {number: file for number, path in paths.items() if (file := stem(path) + ".txt") in texts}
        if not _hold_boxes(list(boxes.values())):  # Captions are kept in the same way.
            return None

    documents = {texts[file] for file in boxes.values()}
    descriptions = [file for file in catalogue.source.documents if _is_description(file)]
    cells = _with_backgrounds(boxes, paths, is_described=bool(descriptions))
    result = replace(found, boxes=cells, documents=documents, folders_are_classes=False)
    for file in descriptions:
        parts = _parts_in(file, paths)
        if Role.TRAIN in parts.values():
            return replace(result, parts=parts, documents=result.documents | {file})
    return result
