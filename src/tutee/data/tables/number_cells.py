"""Measurements as people type them: with a decimal comma, a mark between thousands, or a unit."""

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

_NUMBER = re.compile(
    r"(?P<sign>[-+\u2212]?)(?P<currency>[$€£¥]?) ?"
    r"(?P<digits>\d{1,3}(?:[ '\u202f]\d{3})+(?:[.,]\d*)?|\d[\d.,]*|[.,]\d+)(?P<exponent>[eE][-+]?\d+)?"
    r" ?(?P<unit>(?:[^\W\d_]|[%‰°$€£¥])(?:[^\W\d_]|[/%°.]|\^?[23²³]){0,11})?"
)
_OTHER_MARK = {".": ",", ",": "."}


class SplitNumber(NamedTuple):
    """The parts of one cell."""

    digits: str
    """With the sign, the exponent, and any points and commas."""
    unit: str


class Numbers(NamedTuple):
    """What the distinct cells of a column say."""

    values: dict[str, float]
    unit: str
    faults: dict[str, str]
    """Why each of the other cells cannot be read, as a clause that follows the cell."""


def split_number(cell: str) -> SplitNumber | None:
    match = _NUMBER.fullmatch(cell)
    if match is None:
        return None
    sign = "" if match["sign"] in ("", "+") else "-"
    digits = re.sub(r"[ '\u202f]", "", match["digits"])
    return SplitNumber(sign + digits + (match["exponent"] or ""), match["currency"] + (match["unit"] or ""))


def parse_numbers(cells: Collection[str]) -> Numbers:
    """Read a whole column, since only the other cells can tell whether "1,234" is a thousand or one."""
    parts = {cell: split for cell in cells if (split := split_number(cell))}
    decimal_marks = {mark for split in parts.values() if (mark := _sure_decimal_mark(split.digits))}
    if not decimal_marks and any(re.fullmatch(r"-?\d{3}", split.digits) for split in parts.values()):
        decimal_marks = set(_OTHER_MARK)  # Beside 850, "1.200" may well be a thousand.
    units = Counter(split.unit for split in parts.values())
    unit = max(units, key=units.__getitem__, default="")

    values = {}
    faults = {cell: "is not a number" for cell in cells if cell not in parts}
    for cell, split in parts.items():
        value = _value(split.digits, decimal_marks)
        if value is None:
            faults[cell] = "may have a decimal mark or one between thousands; write it without the latter"
        elif not math.isfinite(value):
            faults[cell] = "is not a number"
        elif split.unit != unit and (value or split.unit):
            faults[cell] = f"differs from the other rows, which have {f'the unit {unit}' if unit else 'no unit'}"
        else:
            values[cell] = value
    return Numbers(values, unit, faults)


def _groups_thousands(digits: str, mark: str) -> bool:
    return re.fullmatch(rf"-?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{_OTHER_MARK[mark]}\d*)?", digits) is not None


def _sure_decimal_mark(digits: str) -> str | None:
    """Return the decimal mark that this one number proves, if any."""
    marks = re.findall(r"[.,]", digits)
    if not marks:
        return None
    if not _groups_thousands(digits, marks[0]):
        return marks[0] if len(marks) == 1 else None
    return _OTHER_MARK[marks[0]] if len(marks) > 1 else None


def _value(digits: str, decimal_marks: set[str]) -> float | None:
    """Return None if the number has two readings, and NaN if it has none."""
    mark = _sure_decimal_mark(digits)
    if mark is None and len(re.findall(r"[.,]", digits)) > 1:
        return math.nan
    if mark is None and "," in digits:
        if len(decimal_marks) != 1:
            return None
        (mark,) = decimal_marks
    if mark is None and "." in digits and "," in decimal_marks:
        return None
    mark = mark or "."
    return float(digits.replace(_OTHER_MARK[mark], "").replace(mark, "."))
