"""Giving each image file its role: a picture in one of the parts, a mask, or a file that is left out."""

import itertools
import logging

from tutee.config.settings import Layout
from tutee.data.catalogue import other_files, parts
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.exclude import exclude, is_table
from tutee.data.catalogue.inventory import numbers_of
from tutee.data.readers import read_layout
from tutee.data.readers.result import ReaderResult
from tutee.data.sources.index import Column
from tutee.data.words import Role
from tutee.system.errors import InputError

logger = logging.getLogger(__name__)


def _require_masks(catalogue: Catalogue, layout: Layout, result: ReaderResult) -> None:
    """Refuse masks that cannot be trusted, and a `--masks` that has given no picture a mask."""
    if result.refusal:
        raise InputError(result.refusal)
    if layout.masks not in ((), ("none",)) and not result.masks:
        example = catalogue.source.path(int(catalogue.named_as(Role.MASK).argmax()))
        raise InputError(f"no mask has the name of an image (such as {example}); x.png or x_mask.png belongs to x.jpg")


def _adopt(catalogue: Catalogue, result: ReaderResult) -> None:
    """Write a reader's result into the catalogue, except for its parts."""
    catalogue.reader = result.reader
    if result.refusal:
        logger.info(f"No masks were read: {result.refusal}.")
    else:
        catalogue.masks = result.masks

    lone_masks = catalogue.among(result.lone_masks)
    catalogue.lone_masks = lone_masks & catalogue.pictures
    catalogue.roles[catalogue.among(result.mask_files)] = Role.MASK
    catalogue.leave_out(lone_masks, "as masks that belong to no picture")
    for reason, numbers in result.left_out.items():
        catalogue.leave_out(catalogue.among(numbers), reason)
    catalogue.mark_read(result.documents)

    for name, cells in (("label", result.labels), ("boxes", result.boxes)):
        if cells:
            catalogue.columns[name] = Column.of(map(cells.get, range(len(catalogue))))


def _split(catalogue: Catalogue, result: ReaderResult, strict: bool) -> None:
    """Put the pictures in parts. What the reader states overrules the names of folders and files."""
    parts.split_by_folders(catalogue, keep_strays=not strict)
    parts.split_by_file_names(catalogue)
    stated = numbers_of(catalogue.among(result.parts) & catalogue.pictures)
    catalogue.roles[stated] = [result.parts[number] for number in stated]


def assign_roles(catalogue: Catalogue, layout: Layout, strict: bool) -> ReaderResult:
    """Find out which files are pictures, with their masks and their parts. Return the result of the layout's reader.

    Unless `strict`, masks that cannot be trusted are dropped with a notice, and pictures in no part are kept.
    """
    other_files.set_aside_sidecars(catalogue)
    other_files.set_aside_figures(catalogue)
    other_files.set_aside_named_twice(catalogue, layout)
    for pattern in itertools.filterfalse(is_table, layout.exclude):
        exclude(catalogue, pattern)

    result = read_layout(catalogue, layout)
    if strict:
        _require_masks(catalogue, layout, result)
    _adopt(catalogue, result)
    other_files.set_aside_arrays(catalogue)

    if layout.splits:
        _split(catalogue, result, strict)
    else:
        parts.ignore_parts(catalogue)

    # A table's rows are matched with the pictures and their parts, so those must be known first.
    for table in filter(is_table, layout.exclude):
        exclude(catalogue, table)
    return result
