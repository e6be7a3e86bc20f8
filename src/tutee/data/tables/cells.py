"""Reading a table's file as rows of text: delimited text, a spreadsheet, JSON or Parquet."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.videos.names import VIDEO_SUFFIXES
from tutee.system.errors import InputError, first_line, require, some
from tutee.system.text import read_text

_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".jsonl", ".json", *_SPREADSHEET_SUFFIXES)
_SPACES_AFTER_PATH = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES + VIDEO_SUFFIXES))}) +", re.IGNORECASE)
_LABEL_STUDIO_KEYS = ("choices", "labels", "taxonomy")

Row = Sequence[str]
Delimiter = str | None
"""None stands for one path on each line, and a space for ImageNet's "path label"."""


def cell_of(row: Row, column: int | None) -> str:
    """Return one cell of a row. It is empty if the row is too short, or if there is no such column."""
    if column is None or column >= len(row):
        return ""
    return row[column]


class Cells(ABC):
    """The rows of one file. Text can be cut in several ways, and only the images tell which of them is right."""

    delimiters: tuple[Delimiter, ...] = (",",)
    """The ways of cutting it that are worth trying."""
    encoding_notice: str | None = None
    """What the user should know if the encoding had to be guessed."""

    @abstractmethod
    def _raw_rows(self, delimiter: Delimiter) -> Iterable[list[str]]: ...

    @abstractmethod
    def is_quoted(self, cell: str) -> bool:
        """Return whether the file marks such a cell as text, so that "NA" in it is not a missing value."""

    def rows(self, delimiter: Delimiter) -> Iterator[list[str]]:
        """Yield the rows that are not blank, with their cells stripped. Raises `csv.Error` where the text is broken."""
        for raw in self._raw_rows(delimiter):
            row = [cell.strip() for cell in raw]
            if any(row):
                yield row


class DelimitedCells(Cells):
    """CSV and its relatives."""

    delimiters = (",", ";", "\t", "|", None, " ")

    def __init__(self, file: str) -> None:
        text = read_text(file)
        self._text = text.content
        self.line = 0
        """The number of the line on which the latest row starts."""
        self.encoding_notice = text.guess

    def is_quoted(self, cell: str) -> bool:
        return f'"{cell}"' in self._text

    def _raw_rows(self, delimiter: Delimiter) -> Iterable[list[str]]:
        lines = io.StringIO(self._text, newline=None)
        if delimiter is None:
            return ([line.strip().strip('"')] for line in lines)
        if delimiter == " ":
            return map(_split_after_path, lines)
        return self._csv_rows(lines, delimiter)

    def _csv_rows(self, lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
        self.line = 1
        try:
            for row in reader:
                yield row
                self.line = reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(f"a quote is not closed, or a cell is too long, in line {self.line} ({error})") from None


def _split_after_path(line: str) -> list[str]:
    """Cut a line in two after an image's extension, since a path may contain spaces. Else cut at the first space."""
    if _SPACES_AFTER_PATH.search(line):
        return _SPACES_AFTER_PATH.sub("\\1\0", line.strip(), count=1).split("\0")
    return line.split(None, 1)


class _StructuredCells(Cells):
    """A file that keeps its cells apart by itself: a spreadsheet, JSON or Parquet."""

    def __init__(self, rows: Iterable[Iterable[Any]], has_nulls: bool) -> None:
        self._rows = [list(map(_as_text, row)) for row in rows]
        self._has_nulls = has_nulls

    def is_quoted(self, cell: str) -> bool:
        # A format with a null of its own has no need to write a missing value as text.
        return self._has_nulls

    def _raw_rows(self, delimiter: Delimiter) -> Iterable[list[str]]:
        return self._rows


def _as_text(value: Any) -> str:
    is_nan = value != value
    if value is None or is_nan:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _label_studio_classes(annotation: Mapping[str, Any]) -> Iterator[Any]:
    for result in annotation.get("result", ()):
        value = result.get("value", {})
        for key in _LABEL_STUDIO_KEYS:
            for name in value.get(key, ()):
                # A taxonomy gives the whole path to the class.
                yield name[-1] if isinstance(name, list) else name


def _flattened(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Flatten a task of Label Studio's full export, which nests its image and its classes. Other records stay."""
    is_task = isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)
    if not is_task:
        return record

    classes: list[Any] = []
    for annotation in record["annotations"]:
        if not annotation.get("was_cancelled"):
            classes.extend(_label_studio_classes(annotation))
    return record["data"] | {"label": list(dict.fromkeys(classes))}


def _records_in(stored: dict[str, Any]) -> list[Any]:
    """Return the records of a JSON object, which has either one list of them or a key for each image."""
    lists = [value for value in stored.values() if _is_list_of_records(value)]
    if len(lists) > 1:
        raise ValueError("it holds several lists; a COCO file is read when it lies among the data")
    if lists:
        return lists[0]

    records = []
    for image, value in stored.items():
        fields = value if isinstance(value, dict) else {"label": value}
        records.append({"image": image} | fields)
    return records


def _is_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict | list)


def _rows_of_records(stored: Any) -> list[Any]:
    """Turn parsed JSON into rows. If the records are objects, their keys become the header."""
    if isinstance(stored, dict):
        stored = _records_in(stored)
    if not all(isinstance(record, dict) for record in stored):
        return [record if isinstance(record, list) else [record] for record in stored]

    records = list(map(_flattened, stored))
    header = list(dict.fromkeys(key for record in records for key in record))
    body = [[record.get(key) for key in header] for record in records]
    return [header, *body]


def _json_rows(file: str) -> list[Any]:
    text = read_text(file).content
    try:
        if file.lower().endswith(".jsonl"):
            lines = io.StringIO(text, newline=None)
            return _rows_of_records([json.loads(line) for line in lines if line.strip()])
        return _rows_of_records(json.loads(text))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"cannot read {file} as a table: {first_line(error)}") from None


def _spreadsheet_rows(file: str) -> list[Any]:
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_path(file)
        sheets = {name: book.get_sheet_by_name(name).to_python() for name in book.sheet_names}
    except (calamine.CalamineError, OSError) as error:
        raise InputError(f"cannot read {file} as a spreadsheet ({first_line(error)}); save it as CSV") from None

    filled = [name for name, rows in sheets.items() if rows]
    # Beside a table, a sheet with one column only holds notes.
    wide = [name for name in filled if len(sheets[name][0]) > 1]
    tables = wide or filled
    if len(tables) > 1:
        raise InputError(f"{file} has several sheets ({some(tables)}); save the one that you mean as a file of its own")
    if not tables:
        return []
    return sheets[tables[0]]


def _parquet_rows(file: str) -> list[Any]:
    require("reading Parquet", "pyarrow")
    import pyarrow.parquet

    try:
        with open(file, "rb") as stream:
            return _rows_of_records(pyarrow.parquet.read_table(stream).to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from None


def read_cells(file: str) -> Cells:
    """Read a table's file in the format that its extension names. Any other file is taken for delimited text."""
    name = file.lower()
    if name.endswith(_SPREADSHEET_SUFFIXES):
        return _StructuredCells(_spreadsheet_rows(file), has_nulls=False)
    if name.endswith((".json", ".jsonl")):
        return _StructuredCells(_json_rows(file), has_nulls=True)
    if name.endswith(".parquet"):
        return _StructuredCells(_parquet_rows(file), has_nulls=True)
    return DelimitedCells(file)
