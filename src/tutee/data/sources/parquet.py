"""Images in a Parquet file, as Hugging Face's datasets library writes them."""

import bisect
import copy
import itertools
import json
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any, ClassVar

from tutee.data.sources.index import Column, Listed
from tutee.data.sources.source import Source, file_stamp
from tutee.data.sources.table import Wanted, label_column
from tutee.data.words import says_mask
from tutee.errors import InputError, UnreadableImage, first_line

_KEPT_BYTES = 256 * 2**20


def _arrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError("reading Parquet needs pyarrow: pip install pyarrow") from None
    return pyarrow


class Parquet(Source):
    """The image column of one Parquet file, with its labels."""

    # Parquet is read a row group at a time. Each process keeps the latest groups, of all files together.
    _groups: ClassVar[OrderedDict[tuple[str, str, int, int], Any]] = OrderedDict()

    def __init__(self, file: str, wanted: Wanted) -> None:
        arrow, self._stamp = _arrow(), file_stamp(file)
        try:
            with arrow.parquet.ParquetFile(file) as table:
                schema, groups = table.schema_arrow, [table.metadata.row_group(n) for n in range(table.num_row_groups)]
                holders = [
                    f.name for f in schema if arrow.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0
                ]
                holders += [
                    f.name for f in schema if arrow.types.is_binary(f.type) or arrow.types.is_large_binary(f.type)
                ]
                if not holders:
                    raise InputError(f"{file} has no column of images; its columns are {', '.join(schema.names)}")
                masks = [name for name in holders if wanted.masks and holders[1:] and says_mask(name)]
                pictures = [name for name in holders if name not in masks] or holders
                self.column = next((name for name in pictures if name.lower() in ("image", "img")), pictures[0])
                plain = [name for name in schema.names if name not in holders]
                place = label_column(plain, wanted.label, file)
                named = {"label": None if place is None else plain[place], "group": wanted.group}
                columns = {kind: _texts(table, name) for kind, name in named.items() if name and name in plain}
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"cannot read {file}: {first_line(error)}") from None
        self._starts = [0, *itertools.accumulate(group.num_rows for group in groups)]
        self._version = os.stat(file).st_mtime_ns
        sizes = (group.total_byte_size // group.num_rows for group in groups for _ in range(group.num_rows))
        super().__init__(file, Listed((f"row {row}", size) for row, size in enumerate(sizes)))
        self.index.columns = columns
        self._masks = copy.copy(self) if masks and self.column not in masks else None
        if self._masks:
            self._masks.column = masks[0]
        if holders[1:]:
            paired = f", and their masks from '{masks[0]}'" if self._masks else ""
            self.notices.append(f"Of the columns {', '.join(holders)}, images are read from '{self.column}'{paired}.")

    def mask(self, number: int) -> tuple[Source, int] | None:
        return (self._masks, number) if self._masks else None

    def stamp(self, number: int) -> str | None:
        return f"{self._stamp} {number}" if self._stamp and file_stamp(self.location) == self._stamp else None

    def content(self, number: int) -> bytes:
        group, groups = bisect.bisect_right(self._starts, number) - 1, self._groups
        key = self.location, self.column, self._version, group
        if key not in groups:
            while sum(column.nbytes for column in groups.values()) > _KEPT_BYTES:
                groups.popitem(last=False)
            arrow = _arrow()
            try:
                with arrow.parquet.ParquetFile(self.location, pre_buffer=False) as table:
                    groups[key] = table.read_row_group(group, [self.column], use_threads=False).column(0)
            except arrow.ArrowException as error:
                raise UnreadableImage(first_line(error)) from None
        groups.move_to_end(key)
        cell = groups[key][number - self._starts[group]].as_py()
        if isinstance(cell, dict):  # datasets may store only where the image is.
            in_file = not cell["bytes"] and cell.get("path")
            self._stamp = None if in_file else self._stamp  # It says nothing of images that are elsewhere.
            cell = (Path(self.location).parent / cell["path"]).read_bytes() if in_file else cell["bytes"]
        return cell or b""


def _texts(table: Any, column: str) -> Column:
    """A column's values, by the names that the datasets library stores for its classes."""
    schema = table.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names: dict[Any, str] = (
        dict(enumerate(features[column].get("names", ()))) if isinstance(features.get(column), dict) else {}
    )
    values = table.read([column], use_threads=False).column(0).to_pylist()
    return Column.of(
        names.get(value, str(value)) if isinstance(value, str | int | float) and value != -1 else None
        for value in values
    )
