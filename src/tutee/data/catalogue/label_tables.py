"""Bringing what tables state into the catalogue."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import TARGETS, Catalogue
from tutee.data.catalogue.matching import Matcher, Matches
from tutee.data.sources.index import Column
from tutee.data.tables.headings import SHARE, Wanted
from tutee.data.tables.table import Table, read_table
from tutee.data.words import Role, parse_split
from tutee.system.errors import InputError, some
from tutee.system.messages import Messages, held_back

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 2000
"""How many rows of a table decide what its columns are."""
_COLUMNS = (*TARGETS, "split", "group", SHARE)
_METADATA = ("metadata.jsonl", "metadata.csv", "_annotations.csv", "_classes.csv")


def wanted_columns(layout: Layout) -> Wanted:
    """Return what the settings say about the columns of tables."""
    return Wanted(
        label=layout.label_column,
        group=layout.group,
        masks=layout.masks != ("none",),
        image=layout.image_column,
        label_type=layout.label_type,
    )


def metadata_files(catalogue: Catalogue) -> list[str]:
    """Return the tables that Hugging Face's image folders and Roboflow's exports have."""
    return [path for path in catalogue.source.documents if os.path.basename(path) in _METADATA]


def unmatched_cells(table: Table, numbers: np.ndarray) -> list[str]:
    """Return the cells of the rows that name no image, given the image of each row."""
    return [table.images[row] for row in np.flatnonzero(numbers < 0)]


def _plural(column: str) -> str:
    return {"split": "parts", "group": "groups"}.get(column, "labels")


def _by_image(catalogue: Catalogue, table: Table, name: str, matches: Matches) -> Column:
    """Return one of a table's columns with a row for each file. Two rows that disagree on an image are refused."""
    numbers = matches.numbers
    column = Column(table.columns[name].codes[matches.rows], table.columns[name].names)
    rows = np.flatnonzero((numbers >= 0) & (column.codes >= 0))
    codes = np.full(len(catalogue), -1, np.int32)
    codes[numbers[rows]] = column.codes[rows]

    overwritten = rows[codes[numbers[rows]] != column.codes[rows]]
    if len(overwritten):
        first = overwritten[0]
        image = int(numbers[first])
        last = rows[numbers[rows] == image][-1]
        cells = dict.fromkeys(f"'{table.images[matches.rows[row]]}'" for row in (first, last))
        raise InputError(
            f"{table.file} gives {catalogue.source.path(image)} two {_plural(name)}, '{column[first]}' and "
            f"'{column[last]}', in the rows of {' and '.join(cells)}; keep one row for each image"
        )
    return Column(codes, column.names)


def _merged(catalogue: Catalogue, file: str, name: str, new: Column, earlier: Column) -> Column:
    """Merge a table's column with that of the earlier tables. They must agree wherever both have a value."""
    merged = new.over(earlier)
    differs = (earlier.codes >= 0) & (earlier.places(merged.names) != merged.codes)
    if differs.any():
        image = int(differs.argmax())
        raise InputError(
            f"{file} and an earlier table give {catalogue.source.path(image)} two {_plural(name)}, "
            f"'{new[image]}' and '{earlier[image]}'; correct one of them"
        )
    return merged


def _parts_by_file_name(files: Sequence[str]) -> dict[str, Role]:
    """Return the part that each table is named after, if there is one for training and another, as test.csv."""
    parts = {}
    for file in files:
        split = parse_split(Path(file).stem)
        if split:
            parts[file] = split.role
    distinct = set(map(parts.get, files))
    if Role.TRAIN in distinct and len(distinct) > 1:
        return parts
    return {}


def _require_labels(table: Table) -> None:
    if table.label_choices:
        raise InputError(
            f"{table.file} has no column headed 'label' or 'class'; choose among {some(table.label_choices, 12)} with "
            "--set data.label_column=NAME"
        )


def _set_default_part(table: Table, role: Role) -> None:
    default = Column.of([role.name] * len(table.images))
    table.columns["split"] = table.columns.get("split", default).over(default)


def _report(catalogue: Catalogue, table: Table, numbers: np.ndarray, about_columns: Messages) -> None:
    """Say how many rows have found their image, and then how the table was read."""
    unmatched = unmatched_cells(table, numbers)
    catalogue.record_unmatched_rows(table.file, unmatched)
    sentence = f"{len(numbers) - len(unmatched):,} of {len(numbers):,} rows of {table.file} match an image"
    if unmatched:
        sentence += f"; the first that does not is '{unmatched[0]}'"
    logger.info(f"{sentence}.")

    about_columns.pass_on()
    if "mask" in table.columns and table.columns["mask"].names:
        logger.info(f"The masks that {table.file} lists are used only where it is given as DATA.")


def _store(catalogue: Catalogue, stated: dict[str, Column], named: np.ndarray, for_labels: bool) -> None:
    if any(name in stated for name in TARGETS):
        replaced = named
        if for_labels:  # The user's tables replace the data's own labels in every part that they speak of.
            replaced = np.isin(catalogue.roles, catalogue.roles[named])
        catalogue.columns["label"] = catalogue.column("label").without(replaced)

    every_file = np.arange(len(catalogue))
    for name, column in stated.items():
        # Taking every file drops the values that only unmatched rows have.
        catalogue.columns[name] = column.take(every_file).over(catalogue.column(name))


def with_targets_in(catalogue: Catalogue, files: Sequence[str], wanted: Wanted) -> np.ndarray:
    """Return which pictures have a target in these tables. Nothing is changed or said."""
    matcher = Matcher(catalogue, catalogue.pictures)
    found = np.zeros(len(catalogue), bool)
    with held_back():
        for file in files:
            table = read_table(file, matcher.names_image, wanted, SAMPLE_ROWS, False)
            numbers = matcher.match_rows(table.images, file, list(table.columns.get("split", ())))
            matches = matcher.with_all_frames(table, numbers)
            for name in filter(table.columns.__contains__, TARGETS):
                found |= _by_image(catalogue, table, name, matches).codes >= 0
    return found


def read_tables(catalogue: Catalogue, files: Sequence[str], wanted: Wanted, for_labels: bool) -> np.ndarray:
    """Write what these tables state about the pictures into the catalogue, and return which pictures they name.

    `for_labels` says that the user gave the tables with `--labels`. If one is refused, no column is changed.
    """
    matcher = Matcher(catalogue, catalogue.pictures)
    part_of = _parts_by_file_name(files) if for_labels else {}
    named = np.zeros(len(catalogue), bool)
    stated: dict[str, Column] = {}
    for file in files:
        with held_back() as about_columns:
            table = read_table(file, matcher.names_image, wanted, SAMPLE_ROWS, for_labels)
        if for_labels:
            _require_labels(table)
        if file in part_of:
            _set_default_part(table, part_of[file])

        numbers = matcher.match_rows(table.images, file, list(table.columns.get("split", ())))
        matches = matcher.with_all_frames(table, numbers)
        named[matches.numbers[matches.numbers >= 0]] = True
        for name in filter(table.columns.__contains__, _COLUMNS):
            column = _by_image(catalogue, table, name, matches)
            if name in stated:
                column = _merged(catalogue, file, name, column, stated[name])
            stated[name] = column
        _report(catalogue, table, numbers, about_columns)

    _store(catalogue, stated, named, for_labels)
    catalogue.mark_read_by_any_path(files)
    return named
