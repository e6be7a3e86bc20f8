"""What a column's heading says about its content."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from tutee.config.settings import LabelType
from tutee.data.words import words
from tutee.system.errors import InputError, some

PREDICTION = "prediction"
"""The heading of the answers that `predict` writes."""
SHARE = "val_share"
"""The heading by which `check` records that `--val` drew the `split` column, and with which share."""

PATH_HEADINGS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path")
_IMAGE_WORDS = {"path", "file", "filename", "filepath", "fname", "image", "img", "photo", "picture", "imageid"}
KEY_WORDS = _IMAGE_WORDS | {"id", "name"}
"""The words in headings of columns that identify a row."""

# Each of these is in order of preference.
_LABEL_HEADINGS = ("label", "labels", "class", "class_name", "classname", "category", "target", "fine_label")
_LABEL_WORDS = ("label", "labels", "class", "category", "diagnosis", "dx", "species", "breed", "target")
_FALLBACK_HEADINGS = (PREDICTION, "choice", "tags", "number")


class Wanted(NamedTuple):
    """What the user has said about a table's columns. A column is given by its heading or its number."""

    label: str | None = None
    group: str | None = None
    masks: bool = True
    """Whether a column may hold masks."""
    image: str | None = None
    label_type: LabelType | None = None


def heading(cell: str) -> str:
    """Return a heading in one spelling, so that "Class Name" and "class-name" are both "class_name"."""
    return "_".join(cell.lower().replace("-", " ").split())


def label_columns(header: Sequence[str]) -> list[int]:
    """Return the columns that are headed most like labels. A usual heading beats one that only contains such a word."""
    headings = list(map(heading, header))
    for name in _LABEL_HEADINGS:
        if name in headings:
            return [headings.index(name)]
    for word in _LABEL_WORDS:
        containing = [column for column, cell in enumerate(header) if word in words(cell)]
        if containing:
            return containing
    for name in _FALLBACK_HEADINGS:
        if name in headings:
            return [headings.index(name)]
    return []


def named_column(header: Sequence[str], wanted: str, file: str) -> int:
    """Return the column that the user names by its heading, or by its number counted from 1."""
    headings = list(map(heading, header))
    name = heading(wanted)
    if name in headings:
        return headings.index(name)
    number = re.fullmatch(r"(?:column_)?([1-9]\d*)", name)
    if number:
        return int(number[1]) - 1

    advice = "give a column's number"
    if any(header):
        advice = f"its columns are {some(filter(None, header), 12)}"
    raise InputError(f"{file} has no column '{wanted}'; {advice}")


def label_column(header: Sequence[str], wanted: str | None, file: str) -> int | None:
    """Return the column that the user names, or else the only one that is headed like labels, or else None."""
    if wanted:
        return named_column(header, wanted, file)
    found = label_columns(header)
    return found[0] if len(found) == 1 else None


class KeyRank(IntEnum):
    """How surely a heading means the column that names the images."""

    GROUP = -1
    """The user has said that it holds the groups."""
    NONE = 0
    QUALIFIED = 1
    """It may identify something else, as "patient_id" does."""
    BARE = 2
    """It is only "id" or "name"."""
    IMAGE = 3
    """It speaks of images or files, as "image_id" does."""


def key_rank(cell: str, group: str | None) -> KeyRank:
    """Return how surely a heading means the images. `group` is the heading that the user gave for the groups."""
    if group and heading(cell) == heading(group):
        return KeyRank.GROUP
    found = set(words(cell))
    if found & _IMAGE_WORDS:
        return KeyRank.IMAGE
    if not found & KEY_WORDS:
        return KeyRank.NONE
    if found <= KEY_WORDS:
        return KeyRank.BARE
    return KeyRank.QUALIFIED
