"""A table's file as rows of text: delimited text, a spreadsheet, JSON or Parquet."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.system.errors import InputError, first_line, require, some
from tutee.system.text import read_text

_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".jsonl", ".json", *_SPREADSHEETS)
_AFTER_PATH = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))}) +", re.IGNORECASE)
_NAMING = ("choices", "labels", "taxonomy")


class Cells(ABC):
    """The rows of one file. Text can be cut in several ways, and only the images tell which is right."""

    delimiters: tuple[str | None, ...] = (",",)
    guess: str | None = None
    """What had to be assumed of its encoding."""
    line = 0
    """Where the row that was last given starts."""

    @abstractmethod
    def _rows(self, delimiter: str | None) -> Iterable[list[str]]: ...

    def rows(self, delimiter: str | None) -> Iterator[list[str]]:
        """Without blank ones. Raises `csv.Error` where the text is broken."""
        stripped = ([cell.strip() for cell in row] for row in self._rows(delimiter))
        return (row for row in stripped if any(row))

    def quotes(self, cell: str) -> bool:
        """Whether the file marks such a cell as text."""
        return False


class Delimited(Cells):
    """CSV and its relatives. No delimiter is one path on each line, and a space is ImageNet's "path label"."""

    delimiters = (",", ";", "\t", "|", None, " ")

    def __init__(self, file: str) -> None:
        self._text, guessed = read_text(file)
        if guessed:
            self.guess = f"{file} is not UTF-8, and was read as {guessed}; if names look wrong, save it as UTF-8"

    def _rows(self, delimiter: str | None) -> Iterable[list[str]]:
        lines = io.StringIO(self._text, newline=None)
        if delimiter is None:
            return ([line.strip().strip('"')] for line in lines)
        if delimiter == " ":
            return map(_after_the_path, lines)
        return self._quoted_rows(lines, delimiter)

    def _quoted_rows(self, lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
        self.line = 1
        try:
            for row in reader:
                yield row
                self.line = reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(f"a quote is not closed, or a cell is too long, in line {self.line} ({error})") from None

    def quotes(self, cell: str) -> bool:
        return f'"{cell}"' in self._text


def _after_the_path(line: str) -> list[str]:
    if _AFTER_PATH.search(line):
        return _AFTER_PATH.sub("\\1\0", line.strip(), count=1).split("\0")
    return line.split(None, 1)


class _Typed(Cells):
    """Cells that the file itself keeps apart."""

    def __init__(self, rows: Iterable[Iterable[Any]], has_nulls: bool) -> None:
        self._all = [list(map(_as_text, row)) for row in rows]
        self._has_nulls = has_nulls

    def _rows(self, delimiter: str | None) -> Iterable[list[str]]:
        return self._all

    def quotes(self, cell: str) -> bool:
        return self._has_nulls


def _as_text(value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _flattened(task: Mapping[str, Any]) -> Mapping[str, Any]:
    """Label Studio's full export nests the image under "data", and the classes within its annotations."""
    if not (isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list)):
        return task
    kept = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    values = [result.get("value", {}) for annotation in kept for result in annotation.get("result", ())]
    names = [name for value in values for key in _NAMING for name in value.get(key, ())]
    leaves = (name[-1] if isinstance(name, list) else name for name in names)
    return task["data"] | {"label": list(dict.fromkeys(leaves))}


def _record_rows(stored: Any) -> list[Any]:
    """A list of objects or of lists, perhaps under one key; or an object with a key for each image."""
    if isinstance(stored, dict):
        lists = [x for x in stored.values() if isinstance(x, list) and x and isinstance(x[0], dict | list)]
        if len(lists) == 1:
            return _record_rows(lists[0])
        if lists:
            raise ValueError("it holds several lists; a COCO file is read when it lies among the data")
        stored = [{"image": key} | (x if isinstance(x, dict) else {"label": x}) for key, x in stored.items()]
    if not all(isinstance(record, dict) for record in stored):
        return [record if isinstance(record, list) else [record] for record in stored]
    records = list(map(_flattened, stored))
    keys = list(dict.fromkeys(key for record in records for key in record))
    return [keys, *([record.get(key) for key in keys] for record in records)]


def _json_rows(file: str) -> list[Any]:
    text = read_text(file).content
    try:
        if file.lower().endswith(".jsonl"):
            return _record_rows([json.loads(line) for line in io.StringIO(text, newline=None) if line.strip()])
        return _record_rows(json.loads(text))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"cannot read {file} as a table: {first_line(error)}") from None


def _sheet_rows(file: str) -> list[Any]:
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_path(file)
        sheets = {name: book.get_sheet_by_name(name).to_python() for name in book.sheet_names}
    except (calamine.CalamineError, OSError) as error:
        raise InputError(f"cannot read {file} as a spreadsheet ({first_line(error)}); save it as CSV") from None
    tables = {name: rows for name, rows in sheets.items() if rows}
    if len(tables) > 1:  # A sheet of notes has one column.
        tables = {name: rows for name, rows in tables.items() if len(rows[0]) > 1} or tables
    if len(tables) > 1:
        raise InputError(f"{file} has several sheets ({some(tables)}); save the one that you mean as a file of its own")
    return next(iter(tables.values()), [])


def _parquet_rows(file: str) -> list[Any]:
    require("reading Parquet", "pyarrow")
    import pyarrow.parquet

    try:
        with open(file, "rb") as stream:
            return _record_rows(pyarrow.parquet.read_table(stream).to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from None


def cells_of(file: str) -> Cells:
    name = file.lower()
    if name.endswith(_SPREADSHEETS):
        return _Typed(_sheet_rows(file), has_nulls=False)
    if name.endswith((".json", ".jsonl")):
        return _Typed(_json_rows(file), has_nulls=True)
    if name.endswith(".parquet"):
        return _Typed(_parquet_rows(file), has_nulls=True)
    return Delimited(file)
