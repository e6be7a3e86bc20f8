"""Writing answers as they are made. Most tasks write a table with one row for each image."""

import itertools
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from tutee.data.sources.source import Source
from tutee.data.videos.columns import frame_cells, frame_columns, frame_csv_cells
from tutee.system.csv_cells import csv_writer, label_cell, path_cell, valid_text
from tutee.system.errors import InputError, require
from tutee.system.outputs import OutputFile, OutputFolder

Row = Mapping[str, Any]
"""One image's answer, by column."""
NumberedRows = Iterable[tuple[int, Row]]
"""With each image's number, in rising order. An image that could not be read is missing."""
_RowsWithGaps = Iterable[tuple[int, Row | None]]
Columns = Mapping[str, type[str | float | bool]]

_ROW_GROUP = 8192
_DIGITS = 7


class AnswerWriter(ABC):
    """The form of `tutee predict`'s output."""

    noun: ClassVar[str]
    """What it writes, in the plural."""
    example: ClassVar[str]
    """A name for --out."""

    @abstractmethod
    def output(self, out: Path, model: str, overwrite: bool) -> OutputFile | OutputFolder:
        """Return the output at `out`, or refuse a name that does not suit it."""

    @abstractmethod
    def write(self, draft: Path, out: Path, images: Source, rows: NumberedRows, names: Sequence[str]) -> None:
        """Write the draft of `out`. `names` are all the texts that the rows can hold, such as the classes."""


class AnswerTable(AnswerWriter):
    """A .csv or .parquet file, with "path" and then `columns`. An unreadable image keeps its row, with empty cells."""

    noun = "predictions"
    example = "predictions.csv"

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def columns(self, names: Sequence[str]) -> Columns:
        return self._columns

    def lines(self, row: Row) -> Iterable[Iterable[Any]]:
        """Return the cells of one image's rows."""
        return [[row[column] for column in self._columns]]

    def output(self, out: Path, model: str, overwrite: bool) -> OutputFile:
        if out.suffix.lower() not in (".csv", ".parquet"):
            raise InputError(f"this model writes a table, so --out must end in .csv or .parquet, and {out} does not")
        if out.suffix.lower() == ".parquet":
            require("writing Parquet", "pyarrow")
        return OutputFile(out, "predict", overwrite)

    def write(self, draft: Path, out: Path, images: Source, rows: NumberedRows, names: Sequence[str]) -> None:
        self._write(draft, out, images, self._with_unreadable(len(images), rows), names)

    def write_some(self, draft: Path, out: Path, images: Source, rows: NumberedRows) -> None:
        """Write these rows alone, in any order."""
        self._write(draft, out, images, rows, ())

    def _write(self, draft: Path, out: Path, images: Source, rows: _RowsWithGaps, names: Sequence[str]) -> None:
        own = self.columns(names)
        of_frames = {f"frame_{name}" if name in own else name: kind for name, kind in frame_columns(images).items()}
        cells = self._cells(images, rows, len(own), len(of_frames))
        if out.suffix.lower() == ".parquet":
            self._write_parquet(draft, own, of_frames, cells)
            return

        texts = itertools.chain(names, map(images.path, range(len(images))))
        with csv_writer(draft, texts) as writer:
            writer.writerow(["path", *map(label_cell, own), *of_frames])
            for path, *values in cells:
                place = frame_csv_cells(path) if of_frames else ()
                writer.writerow([path_cell(path), *map(_csv_cell, values[: len(own)]), *place])

    @staticmethod
    def _with_unreadable(images: int, rows: NumberedRows) -> _RowsWithGaps:
        following = 0
        for number, row in rows:
            yield from ((skipped, None) for skipped in range(following, number))
            yield number, row
            following = number + 1
        yield from ((skipped, None) for skipped in range(following, images))

    def _cells(self, images: Source, rows: _RowsWithGaps, width: int, frame_width: int) -> Iterator[list[Any]]:
        for number, row in rows:
            path = images.path(number)
            lines = [] if row is None else list(self.lines(row))
            for line in lines or [[None] * width]:
                yield [path, *line, *frame_cells(path)[:frame_width]]

    def _write_parquet(self, file: Path, columns: Columns, of_frames: Columns, cells: Iterator[list[Any]]) -> None:
        import pyarrow
        import pyarrow.parquet

        types = {str: pyarrow.string(), float: pyarrow.float32(), bool: pyarrow.bool_()}
        fields = [("path", types[str]), *((name, types[kind]) for name, kind in columns.items())]
        fields += zip(of_frames, (pyarrow.string(), pyarrow.float64()), strict=False)
        schema = pyarrow.schema(fields)
        with file.open("wb") as stream, pyarrow.parquet.ParquetWriter(stream, schema) as writer:
            while group := list(itertools.islice(cells, _ROW_GROUP)):
                values = [list(map(_parquet_cell, column)) for column in zip(*group, strict=True)]
                writer.write_table(pyarrow.table(values, schema=schema))


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        return label_cell(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return float(f"{value:.{_DIGITS}g}")
    return value


def _parquet_cell(value: Any) -> Any:
    return valid_text(value) if isinstance(value, str) else value


def picture_names(images: Source) -> list[str]:
    """Return x.png for x.jpg, in the same subfolders; or x.jpg.png where that would give two images one name."""
    paths = [os.path.abspath(images.path(number)) for number in range(len(images))]
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = [os.path.relpath(path, root) for path in paths]
    uses = Counter(os.path.splitext(name)[0].casefold() for name in set(names))

    pictures = []
    for name in names:
        stem = os.path.splitext(name)[0]
        pictures.append(f"{stem}.png" if uses[stem.casefold()] == 1 else f"{name}.png")
    return pictures
