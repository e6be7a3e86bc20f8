"""Images in a Parquet file, as Hugging Face's datasets library writes them."""

import bisect
import copy
import functools
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tutee.config.limits import Limits
from tutee.data.images.image_file import read_image_file
from tutee.data.masks.files import MaskFile
from tutee.data.sources.blocks import Block
from tutee.data.sources.index import Column, Listed
from tutee.data.sources.source import MaskSource, Source
from tutee.data.sources.storage import file_at, in_background
from tutee.data.tables.headings import Wanted, label_column
from tutee.data.words import says_mask
from tutee.system.errors import InputError, UnreadableImage, first_line
from tutee.system.files import cache_file

_ELSEWHERE = b"\0path:"  # datasets may store only where an image is.


def _arrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError("reading Parquet needs pyarrow: pip install pyarrow") from None
    return pyarrow


class Parquet(Source):
    """The image column of one Parquet file, with its labels.

    A row group can only be read whole. So it is unpacked once into the cache, from where any process reads one image.
    """

    reads_blocks = True

    def __init__(self, file: str, wanted: Wanted) -> None:
        self._file = file_at(file)
        self.is_remote, self._self_contained = self._file.is_remote, True
        kept = cache_file("parquet-1", ascii((self._file.stamp, wanted)).encode(), ".npz")
        if not (self.is_remote and (stored := Listed.recall(kept))):  # A local file is as quick to read as its index.
            stored = self._scan(wanted)
            if self.is_remote:
                stored[0].store(kept, stored[1], **stored[2])
        index, (self.column, holders, masks, self._starts, names), codes = stored
        super().__init__(file, index)
        index.columns = {kind: Column(codes[kind], names[kind]) for kind in names}
        self._masks = copy.copy(self) if masks and self.column not in masks else None
        if self._masks:
            self._masks.column = masks[0]
        if holders[1:]:
            paired = f", and their masks from '{masks[0]}'" if self._masks else ""
            self.notify(f"Of the columns {', '.join(holders)}, images are read from '{self.column}'{paired}.")

    def _scan(self, wanted: Wanted) -> tuple[Listed, Any, dict[str, np.ndarray]]:
        arrow, file = _arrow(), self._file.path
        try:
            with self._file.open(whole=False) as opened, arrow.parquet.ParquetFile(opened, pre_buffer=False) as table:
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
                images = next((name for name in pictures if name.lower() in ("image", "img")), pictures[0])
                plain = [name for name in schema.names if name not in holders]
                place = label_column(plain, wanted.label, file)
                named = {"label": None if place is None else plain[place], "group": wanted.group}
                columns = {kind: _texts(table, name) for kind, name in named.items() if name and name in plain}
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"cannot read {file}: {first_line(error)}") from None
        starts = [0, *itertools.accumulate(group.num_rows for group in groups)]
        sizes = (group.total_byte_size // group.num_rows for group in groups for _ in range(group.num_rows))
        return (
            Listed((f"row {row}", size) for row, size in enumerate(sizes)),
            [images, holders, masks, starts, {kind: column.names for kind, column in columns.items()}],
            {kind: column.codes for kind, column in columns.items()},
        )

    def mask(self, number: int) -> MaskSource | None:
        return MaskFile(self._masks, number) if self._masks else None

    def stamp(self, number: int) -> str | None:
        return f"{self._file.stamp} {number}" if self._self_contained and self._file.unchanged else None

    def _group_of(self, number: int) -> tuple[int, Block]:
        group = bisect.bisect_right(self._starts, number) - 1
        return group, Block(f"{self._file.stamp} {self.column} {group}")

    def _unpack(self, group: int) -> bytes:
        """Where each cell starts and the last one ends, and then the cells."""
        arrow = _arrow()
        try:
            with self._file.open(whole=False) as opened, arrow.parquet.ParquetFile(opened, pre_buffer=False) as table:
                column = table.read_row_group(group, [self.column], use_threads=False).column(0)
        except arrow.ArrowException as error:
            raise UnreadableImage(first_line(error)) from None
        cells = list(map(_stored_cell, column.to_pylist()))
        borders = np.cumsum([8 * (len(cells) + 1), *map(len, cells)], dtype=np.int64)
        return b"".join([borders.tobytes(), *cells])

    def prefetch(self, numbers: Iterable[int]) -> None:
        for group, block in map(self._group_of, numbers):
            in_background(block, functools.partial(self._unpack, group))

    def content(self, number: int, limits: Limits) -> bytes:
        group, block = self._group_of(number)
        unpack = functools.partial(self._unpack, group)
        start, stop = np.frombuffer(block.read(8 * (number - self._starts[group]), 16, unpack), np.int64).tolist()
        if not (cell := block.read(start, stop - start, unpack)).startswith(_ELSEWHERE):
            return cell
        self._self_contained = False
        return read_image_file(Path(self.location).parent / os.fsdecode(cell.removeprefix(_ELSEWHERE)), limits)


def _stored_cell(cell: bytes | dict[str, Any] | None) -> bytes:
    if not isinstance(cell, dict):
        return cell or b""
    return cell["bytes"] or (_ELSEWHERE + os.fsencode(cell["path"]) if cell.get("path") else b"")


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
