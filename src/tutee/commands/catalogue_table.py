"""Tables that `check` writes, and that are read back as DATA, --labels or --exclude."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from tutee.config.settings import Reading
from tutee.data.catalogue.split import Split
from tutee.data.tables.headings import SHARE
from tutee.system.errors import InputError
from tutee.system.outputs import OutputFile

CORRECTED = "corrected_labels"
_LISTS = ("duplicates", "leaks", "outliers", "wrong_labels", "to_label", CORRECTED)
_TARGETS = ("label", "tags", "number", "mask", "boxes")
Row = dict[str, Any]


def catalogue_rows(split: Split) -> tuple[list[str], list[Row]]:
    """Return the columns that have a cell, and the rows. A drawn share is noted, so that --val draws nothing anew."""
    rows = [entry._asdict() | {SHARE: split.layout.val_share} for entry in split.entries()]
    filled = [name for name in (*_TARGETS, SHARE) if any(row[name] for row in rows)]
    if set(filled) <= {SHARE}:  # The user gets an empty column to fill in.
        filled.insert(0, "label")
    return ["path", "split", "group", *filled], rows


class ReportFiles:
    """`--report`: a page, and beside it a table for each list."""

    def __init__(self, page: Path, data: Reading, overwrite: bool) -> None:
        if page.suffix.lower() != ".html":
            raise InputError(f"--report must name a .html file, and {page} does not")
        names = {kind: page.with_name(f"{page.stem}-{kind.replace('_', '-')}.csv") for kind in _LISTS}
        self.page = OutputFile(page, "check", overwrite, "--report")
        self.tables = {kind: OutputFile(file, "check", overwrite, "--report") for kind, file in names.items()}
        read = {os.path.realpath(name) for name in (*data.train, *data.labels, *data.exclude)}
        for table in self.tables.values():
            if os.fspath(table.place) in read and not overwrite:
                raise table.refusal(f"{table.path} is in use, and would be written over")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Self]:
        with contextlib.ExitStack() as held:
            for output in (self.page, *self.tables.values()):
                held.enter_context(output.claimed())
            yield self
