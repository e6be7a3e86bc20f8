"""Writing a table that tutee can read back, from any working folder."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tutee.system.csv_cells import csv_writer, label_cell, path_cell
from tutee.system.urls import is_url

_PATHS = ("path", "copy_of", "held_out")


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
