"""What a column's heading says of it."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from tutee.config.settings import LabelType
from tutee.data.words import words
from tutee.system.errors import InputError, some

PREDICTION, SHARE = "prediction", "val_share"
"""Headings that tutee writes. The second marks a `split` column that `--val` drew with that share."""
_LABELS = ("label", "labels", "class", "class_name", "classname", "category", "target", "fine_label")
_LABEL_WORDS = ("label", "labels", "class", "category", "diagnosis", "dx", "species", "breed", "target")
_LAST_RESORTS = (PREDICTION, "choice", "tags", "number")
PATHS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path")
KEY_WORDS = {
    "path",
    "file",
    "filename",
    "filepath",
    "fname",
    "name",
    "image",
    "img",
    "photo",
    "picture",
    "id",
    "imageid",
}


class Wanted(NamedTuple):
    """What the user said of a table's columns."""

    label: str | None = None
    group: str | None = None
    masks: bool = True
    """Whether a column may hold masks."""
    image: str | None = None
    label_type: LabelType | None = None


def heading(cell: str) -> str:
    return "_".join(cell.lower().replace("-", " ").split())


def label_columns(headings: Sequence[str]) -> list[int]:
    """Those with the most usual heading, or else with a heading that contains one, as "class label" does."""
    spelt = [heading(cell) for cell in headings]
    exact = ([spelt.index(name)] for name in _LABELS if name in spelt)
    within = ([n for n, cell in enumerate(headings) if word in words(cell)] for word in _LABEL_WORDS)
    others = ([spelt.index(name)] for name in _LAST_RESORTS if name in spelt)
    return next(filter(None, itertools.chain(exact, within, others)), [])


def named_column(headings: Sequence[str], wanted: str, file: str) -> int:
    """The one that the user names or numbers."""
    spelt = [heading(cell) for cell in headings]
    if heading(wanted) in spelt:
        return spelt.index(heading(wanted))
    if number := re.fullmatch(r"(?:column_)?([1-9]\d*)", heading(wanted)):
        return int(number[1]) - 1
    known = f"its columns are {some(filter(None, headings), 12)}" if any(headings) else "give a column's number"
    raise InputError(f"{file} has no column '{wanted}'; {known}")


def label_column(headings: Sequence[str], wanted: str | None, file: str) -> int | None:
    """The one that the user names or numbers, or else the only one that is headed like labels."""
    if wanted:
        return named_column(headings, wanted, file)
    return found[0] if len(found := label_columns(headings)) == 1 else None


def says_key(cell: str, group: str | None) -> int:
    """How surely a heading means the images: "image_id" more than "id", and that more than "patient_id"."""
    said = set(words(cell))
    if group and heading(cell) == heading(group):
        return -1
    if said & KEY_WORDS - {"id", "name"}:
        return 3
    if said and said <= KEY_WORDS:
        return 2
    return int(bool(said & KEY_WORDS))
