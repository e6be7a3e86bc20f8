"""Images in a Parquet file, as Hugging Face's datasets library writes them."""

import bisect
import contextlib
import copy
import functools
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tutee.config.limits import Limits
from tutee.data.images.image_file import read_image_file
from tutee.data.masks.files import MaskFile
from tutee.data.sources.blocks import Block
from tutee.data.sources.index import Column, Listed, Scan
from tutee.data.sources.source import MaskSource, Source
from tutee.data.sources.storage import file_at, in_background
from tutee.data.tables.headings import Wanted, label_column
from tutee.data.words import says_mask
from tutee.system.cache import Entry
from tutee.system.errors import InputError, UnreadableImage, first_line

logger = logging.getLogger(__name__)

_ONLY_A_PATH = b"\0path:"  # This starts a cell for which datasets stored only where the image is.
_OFFSET_BYTES = 8


class _ImageColumns(NamedTuple):
    """The names of the columns that hold encoded images."""

    candidates: list[str]
    images: str
    masks: str | None


class Parquet(Source):
    """The image column of one Parquet file, with its labels.

    A row group can only be read whole. So it is unpacked once into the cache, from where any process reads one image.
    """

    reads_blocks = True

    def __init__(self, file: str, wanted: Wanted) -> None:
        self._file = file_at(file)
        self.is_remote = self._file.is_remote
        self._self_contained = True
        # A local file is as quick to scan as its cached index is to read.
        scan = self._cached_scan(wanted) if self.is_remote else self._scan(wanted)
        super().__init__(file, scan.index)
        self._row_group_starts: list[int] = scan.places.tolist()

        columns = _ImageColumns(*scan.details)
        self.column = columns.images
        self._masks: Parquet | None = None
        if columns.masks is not None:
            self._masks = copy.copy(self)
            self._masks.column = columns.masks
        if len(columns.candidates) > 1:
            sentence = f"Of the columns {', '.join(columns.candidates)}, images are read from '{columns.images}'"
            if columns.masks is not None:
                sentence += f", and their masks from '{columns.masks}'"
            logger.info(f"{sentence}.")

    def mask(self, number: int) -> MaskSource | None:
        return MaskFile(self._masks, number) if self._masks else None

    def stamp(self, number: int) -> str | None:
        if self._self_contained and self._file.unchanged:
            return f"{self._file.stamp} {number}"
        return None

    def prefetch(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            row_group = self._row_group_of(number)
            in_background(self._block(row_group), functools.partial(self._unpack, row_group))

    def content(self, number: int, limits: Limits) -> bytes:
        cell = self._cell(number)
        if not cell.startswith(_ONLY_A_PATH):
            return cell
        self._self_contained = False
        path = os.fsdecode(cell.removeprefix(_ONLY_A_PATH))
        return read_image_file(Path(self.location).parent / path, limits)

    def _cell(self, number: int) -> bytes:
        row_group = self._row_group_of(number)
        row = number - self._row_group_starts[row_group]
        block = self._block(row_group)
        unpack = functools.partial(self._unpack, row_group)
        offsets = block.read(row * _OFFSET_BYTES, 2 * _OFFSET_BYTES, unpack)
        start, stop = np.frombuffer(offsets, np.int64).tolist()
        return block.read(start, stop - start, unpack)

    def _row_group_of(self, number: int) -> int:
        return bisect.bisect_right(self._row_group_starts, number) - 1

    def _block(self, row_group: int) -> Block:
        return Block(f"{self._file.stamp} {self.column} {row_group}")

    def _unpack(self, row_group: int) -> bytes:
        """Return a row group as one block: the offset of each cell and of the last one's end, and then the cells."""
        arrow = _import_arrow()
        try:
            with self._opened() as table:
                column = table.read_row_group(row_group, [self.column], use_threads=False).column(0)
        except arrow.ArrowException as error:
            raise UnreadableImage(first_line(error)) from None
        cells = [_cell_bytes(cell) for cell in column.to_pylist()]
        first_offset = _OFFSET_BYTES * (len(cells) + 1)
        offsets = np.cumsum([first_offset, *map(len, cells)], dtype=np.int64)
        return b"".join([offsets.tobytes(), *cells])

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        parquet = _import_arrow().parquet
        with self._file.open(whole=False) as file, parquet.ParquetFile(file, pre_buffer=False) as table:
            yield table

    def _cached_scan(self, wanted: Wanted) -> Scan:
        entry = Entry("parquet-2", ascii((self._file.stamp, wanted)))
        scan = Scan.recall(entry)
        if scan is None:
            scan = self._scan(wanted)
            scan.store(entry)
        return scan

    def _scan(self, wanted: Wanted) -> Scan:
        """Read the footer, the labels and the groups. The scan's places are the first rows of the row groups."""
        arrow = _import_arrow()
        path = self._file.path
        try:
            with self._opened() as table:
                row_groups = [table.metadata.row_group(number) for number in range(table.num_row_groups)]
                image_columns = _find_image_columns(table.schema_arrow, wanted, path)
                others = [name for name in table.schema_arrow.names if name not in image_columns.candidates]
                columns = _read_stated_columns(table, others, wanted, path)
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"cannot read {path}: {first_line(error)}") from None
        sizes = (group.total_byte_size // group.num_rows for group in row_groups for _ in range(group.num_rows))
        index = Listed((f"row {row}", size) for row, size in enumerate(sizes))
        index.columns = columns
        starts = np.cumsum([0, *(group.num_rows for group in row_groups)], dtype=np.int64)
        return Scan(index, starts, image_columns)


def _import_arrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError("reading Parquet needs pyarrow: pip install pyarrow") from None
    return pyarrow


def _find_image_columns(schema: Any, wanted: Wanted, path: str) -> _ImageColumns:
    candidates = _columns_of_bytes(schema)
    if not candidates:
        raise InputError(f"{path} has no column of images; its columns are {', '.join(schema.names)}")
    masks = [name for name in candidates if wanted.masks and says_mask(name)]
    pictures = [name for name in candidates if name not in masks]
    if not pictures:  # Where every column is named like masks, one of them holds the images.
        pictures = candidates
        masks = []
    images = next((name for name in pictures if name.lower() in ("image", "img")), pictures[0])
    return _ImageColumns(candidates, images, masks[0] if masks else None)


def _columns_of_bytes(schema: Any) -> list[str]:
    """Return the columns of datasets' own image type first, and then those of plain bytes."""
    types = _import_arrow().types
    structs = [field for field in schema if types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0]
    plain = [field for field in schema if types.is_binary(field.type) or types.is_large_binary(field.type)]
    return [field.name for field in structs + plain]


def _read_stated_columns(table: Any, names: Sequence[str], wanted: Wanted, path: str) -> dict[str, Column]:
    """Read the labels and the groups from among the columns `names`, as far as the file has them."""
    columns = {}
    place = label_column(names, wanted.label, path)
    if place is not None:
        columns["label"] = _read_texts(table, names[place])
    if wanted.group and wanted.group in names:
        columns["group"] = _read_texts(table, wanted.group)
    return columns


def _read_texts(table: Any, column: str) -> Column:
    """Read a column's values as texts. A class is given by its name, and -1 stands for none."""
    class_names = _class_names(table.schema_arrow, column)

    def text_of(value: Any) -> str | None:
        if not isinstance(value, str | int | float) or value == -1:
            return None
        return class_names.get(value, str(value))

    values = table.read([column], use_threads=False).column(0).to_pylist()
    return Column.of(map(text_of, values))


def _class_names(schema: Any, column: str) -> dict[Any, str]:
    """Return the names that the datasets library stores for a column's classes, by their numbers."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(column)
    if not isinstance(feature, dict):
        return {}
    return dict(enumerate(feature.get("names", ())))


def _cell_bytes(cell: bytes | dict[str, Any] | None) -> bytes:
    if not isinstance(cell, dict):
        return cell or b""
    if cell["bytes"]:
        return cell["bytes"]
    if cell.get("path"):
        return _ONLY_A_PATH + os.fsencode(cell["path"])
    return b""
