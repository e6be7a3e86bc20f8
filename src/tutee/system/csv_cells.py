"""CSV files in which the user's names stay text when a spreadsheet opens them."""

import contextlib
import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


def valid_text(text: str) -> str:
    """A name that is not valid Unicode, with its stray bytes spelt out."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def path_cell(path: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, even in quotes. With ./ it is text, and the same path."""
    path = valid_text(path)
    return path if path[0].isalpha() or path[0] in "/." else f"./{path}"


def label_cell(label: str) -> str:
    """An apostrophe marks text for spreadsheets. A number or a lone sign needs none."""
    formula = label.startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"[-+]+[\d.]*", label)
    return valid_text(f"'{label}" if formula else label)


@contextlib.contextmanager
def csv_writer(file: Path, texts: Iterable[str]) -> Iterator[Any]:
    """Excel reads UTF-8 only after a byte-order mark, which others may trip over: so only where `texts` need it."""
    with file.open("w", newline="", encoding="utf-8" if all(map(str.isascii, texts)) else "utf-8-sig") as text:
        yield csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
