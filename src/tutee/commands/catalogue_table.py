"""Tables that `check` writes, and that are read back as DATA, --labels or --exclude."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tutee.commands.csv_cells import csv_writer, label_cell, path_cell
from tutee.data.catalogue.split import Split
from tutee.data.tables.headings import SHARE
from tutee.urls import is_url

_PATHS = ("path", "copy_of", "held_out")
_TARGETS = ("label", "tags", "number", "mask", "boxes")
Row = dict[str, Any]


def catalogue_rows(split: Split) -> tuple[list[str], list[Row]]:
    """With the columns that have a cell. A drawn split says so, so that the same --val draws nothing anew."""
    rows = [entry._asdict() | {SHARE: split.layout.val_share} for entry in split.entries()]
    filled = [name for name in (*_TARGETS, SHARE) if any(row[name] for row in rows)]
    return ["path", "split", "group", *(filled if set(filled) - {SHARE} else ["label", *filled])], rows


def _cell(column: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if column in _PATHS:
        return value if is_url(value) else path_cell(os.path.abspath(value))
    return label_cell(value)


def write_table(file: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    cells = [[_cell(column, row.get(column)) for column in columns] for row in rows]
    with csv_writer(file, map(str, cells)) as writer:
        writer.writerows([columns, *cells])
