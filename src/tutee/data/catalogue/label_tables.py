"""Bringing what tables state into the catalogue."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import TARGETS, Catalogue, LeftOut
from tutee.data.catalogue.matching import Matcher
from tutee.data.sources.index import Column
from tutee.data.tables.headings import SHARE, Wanted
from tutee.data.tables.table import Table, read_table
from tutee.data.words import Role, split_of
from tutee.system.errors import InputError, some
from tutee.system.messages import Messages, held_back

logger = logging.getLogger(__name__)

LOOK_AT = 2000
_STATED = (*TARGETS, "split", "group", "boxes", SHARE)


def wanted_columns(layout: Layout) -> Wanted:
    return Wanted(layout.label_column, layout.group, layout.masks != ("none",), layout.image_column, layout.label_type)


def metadata_files(catalogue: Catalogue) -> list[str]:
    """As Hugging Face's image folders have them."""
    return [path for path in catalogue.source.documents if os.path.basename(path) in ("metadata.jsonl", "metadata.csv")]


def _by_image(catalogue: Catalogue, table: Table, name: str, numbers: np.ndarray) -> Column:
    """One of the table's columns, with a row for each image."""
    column, codes = table.columns[name], np.full(len(catalogue), -1, np.int32)
    rows = np.flatnonzero((numbers >= 0) & (column.codes >= 0))
    codes[numbers[rows]] = column.codes[rows]
    for row in rows[codes[numbers[rows]] != column.codes[rows]][:1].tolist():
        other = rows[numbers[rows] == numbers[row]][-1]
        cells = dict.fromkeys(f"'{table.images[place]}'" for place in (row, other))
        raise InputError(
            f"{table.file} gives {catalogue.source.path(int(numbers[row]))} two {_plural(name)}, '{column[row]}' and "
            f"'{column[other]}', in the rows of {' and '.join(cells)}; keep one row for each image"
        )
    return Column(codes, column.names)


def _plural(name: str) -> str:
    return {"split": "parts", "group": "groups"}.get(name, "labels")


def _over_earlier(catalogue: Catalogue, file: str, name: str, new: Column, earlier: Column) -> Column:
    joined = new.over(earlier)
    differ = (earlier.codes >= 0) & (earlier.places(joined.names) != joined.codes)
    if differ.any():
        number = int(differ.argmax())
        raise InputError(
            f"{file} and an earlier table give {catalogue.source.path(number)} two {_plural(name)}, "
            f"'{new[number]}' and '{earlier[number]}'; correct one of them"
        )
    return joined


def _say_rows(catalogue: Catalogue, table: Table, numbers: np.ndarray, of_table: Messages) -> None:
    missed = np.flatnonzero(numbers < 0)
    first = f"; the first that does not is '{table.images[missed[0]]}'" if len(missed) else ""
    logger.info(f"{len(numbers) - len(missed):,} of {len(numbers):,} rows of {table.file} match an image{first}.")
    of_table.pass_on()
    if len(missed):
        reason = f"as rows of {table.file} that name no image"
        catalogue.left_out.append(LeftOut(reason, len(missed), table.images[missed[0]]))
    if "mask" in table.columns and table.columns["mask"].names:
        logger.info(f"The masks that {table.file} lists are used only where it is given as DATA.")


def read_tables(catalogue: Catalogue, files: Sequence[str], wanted: Wanted, for_labels: bool) -> np.ndarray:
    """Take what the tables state of the pictures, in place of what the data did. Returns which of them they name."""
    matcher, named = Matcher(catalogue, catalogue.pictures), np.zeros(len(catalogue), bool)
    parts = [said[0].name if (said := split_of(Path(file).stem)) else None for file in files]
    by_file_names = for_labels and Role.TRAIN.name in parts and len(set(parts)) > 1  # As train.csv and test.csv are.
    stated: dict[str, Column] = {}
    for file, part in zip(files, parts, strict=True):
        with held_back() as of_table:
            table = read_table(file, matcher.finds, wanted, LOOK_AT, for_labels)
        if for_labels and table.label_choices:
            raise InputError(
                f"{file} has no column headed 'label' or 'class'; choose among {some(table.label_choices, 12)} with "
                "--set data.label_column=NAME"
            )
        if by_file_names and part:
            by_name = Column.of([part] * len(table.images))
            table.columns["split"] = table.columns.get("split", by_name).over(by_name)
        splits = table.columns.get("split")
        numbers = matcher.rows(table.images, file, list(splits) if splits else None)
        named[numbers[numbers >= 0]] = True
        for name in _STATED & table.columns.keys():
            column = _by_image(catalogue, table, name, numbers)
            stated[name] = _over_earlier(catalogue, file, name, column, stated[name]) if name in stated else column
        _say_rows(catalogue, table, numbers, of_table)
    if stated.keys() & set(TARGETS):  # They replace the data's own labels in the parts that they speak of.
        spoken_of = np.isin(catalogue.roles, catalogue.roles[named]) if for_labels else named
        catalogue.columns["label"] = catalogue.column("label").without(spoken_of)
    everything = np.arange(len(catalogue))
    for name, column in stated.items():
        catalogue.columns[name] = column.take(everything).over(catalogue.column(name))
    read = set(map(os.path.abspath, files))
    catalogue.have_read([document for document in catalogue.unread if os.path.abspath(document) in read])
    return named
