"""Telling what a column of labels holds: one class for each image, several tags, or a measurement."""

import ast
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from tutee.config.settings import LabelType
from tutee.data.tables.number_cells import split_number
from tutee.data.words import words
from tutee.system.errors import InputError

MISSING_VALUES = {"NA", "N/A", "n/a", "NaN", "nan", "null", "NULL"}
"""What programs write for a missing value. Each of them is also somebody's class."""
SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?"}
COLUMN_OF: dict[LabelType, str] = {"class": "label", "tags": "tags", "number": "number"}
"""The catalogue's column for each type of label."""
TAG_SEPARATOR = ";"
"""The catalogue joins an image's tags with this."""
NO_TAGS = "[]"
"""Its cell for an image that is known to have none."""

_SEPARATORS = "|;, "  # In order of preference.
_NUMBERS_SHARE = 0.8  # Among so many numbers, any other cell is a slip, which is refused by its row.
_INTEGER = re.compile(r"[-+]?\d+")
_NUMPY_LIST = re.compile(r"\[ *('[^']*'|\d+)(\s+('[^']*'|\d+))+\]")
_UNQUOTED_LIST = re.compile(r"\[[^\W\d][^][]*\]")
_CLASS_WORDS = {"class", "category", "id", "diagnosis", "species", "grade", "level", "type"}
_LABEL_WORDS = {"label", "labels"}
_PLURAL_WORDS = {"labels", "tags", "classes", "categories"}
_MEASUREMENT_WORD = re.compile(
    r"age|count|weight|mass|height|width|length|size|area|volume|depth|thickness|distance|angle|price|score|"
    r"temperature|yield|concentration|percent|percentage|number|days|months|years|mm|cm|kg"
)


def normalise_label(label: str) -> str:
    """Undo what saving a table does to a label."""
    label = re.sub(r"^'(?=[-=+@])", "", label)  # The quote keeps a spreadsheet from seeing a formula.
    label = unicodedata.normalize("NFC", label).replace("\xa0", " ")  # Pasted text has other accents and spaces.
    return re.sub(r"^(-?\d+)\.0$", r"\1", label)  # A column of integers with gaps is saved as floats.


def missing_labels(cells: Collection[str], has_gaps: bool, is_quoted: Callable[[str], bool]) -> set[str]:
    """Return those of a column's distinct cells that mean "no label".

    "NA" is a class if it is in quotes, or if it stands among codes such as "EU". `has_gaps` says whether some cells
    of the column are empty.
    """
    missing = {cell for cell in MISSING_VALUES.intersection(cells) if not is_quoted(cell)}
    others = [cell for cell in cells if cell not in MISSING_VALUES]
    among_codes = bool(others) and all(re.fullmatch(r"[A-Z]{2,4}", cell) for cell in others)
    # R quotes all text and leaves no gaps, so there a bare NA is a missing value even among codes.
    if among_codes and (has_gaps or not any(map(is_quoted, others))):
        missing.discard("NA")
    return missing | SPREADSHEET_ERRORS.intersection(cells)


def _parse_list(cell: str) -> list[str] | None:
    """Parse a list as JSON, Python or NumPy writes it, or Label Studio's {"choices": [...]}. Other cells give None."""
    if cell[0] + cell[-1] not in ("[]", "{}", "()"):
        return None
    if _NUMPY_LIST.fullmatch(cell):  # Python would join texts that have no comma between them.
        return [item.strip("'") for item in re.findall(r"'[^']*'|\d+", cell)]
    try:
        parsed = ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _split(cell[1:-1], ",") if _UNQUOTED_LIST.fullmatch(cell) else None

    if isinstance(parsed, dict):
        parsed = parsed.get("choices")
    if isinstance(parsed, list | tuple | set) and all(isinstance(item, str | int) for item in parsed):
        return [str(item) for item in parsed]
    return None


def _split(cell: str, separator: str) -> list[str]:
    return [part.strip() for part in cell.split(separator) if part.strip()]


def _are_recombined(split_cells: Sequence[list[str]], combined: Sequence[list[str]]) -> bool:
    """Return whether the parts of some cell all occur alone too, or also occur in another order."""
    alone = {parts[0] for parts in split_cells if len(parts) == 1}
    if any(alone.issuperset(parts) for parts in combined):
        return True
    return len(set(map(frozenset, combined))) < len(combined)


def _separates_tags(separator: str, cells: Collection[str], has_plural_heading: bool) -> bool:
    """Return whether a separator joins tags in these cells, and not the words of a name such as "hot dog"."""
    split_cells = [_split(cell, separator) for cell in cells]
    combined = [parts for parts in split_cells if len(parts) > 1]
    if not combined:
        return False
    if _are_recombined(split_cells, combined):
        return True

    uses = Counter(part for parts in split_cells for part in set(parts))
    sharing_a_part = sum(any(uses[part] > 1 for part in parts) for parts in combined)
    if separator in "|;":
        return sharing_a_part > 0 or has_plural_heading
    if separator == ",":
        lengths = set(map(len, split_cells))
        return 5 * sharing_a_part >= len(combined) and len(lengths) > 1

    # A word of a name keeps its place, as "ace" and "clubs" do. A tag comes first whenever those before it are absent.
    leading = {parts[0] for parts in split_cells}
    changes_place = any(leading.intersection(parts[1:]) for parts in combined)
    return changes_place and len(split_cells) > len(uses)


def _find_separator(cells: Collection[str], title: str, are_tags: bool) -> str | None:
    """Return what separates the tags within a cell. If the cells surely `are_tags`, any separator in them will do."""
    has_plural_heading = not _PLURAL_WORDS.isdisjoint(words(title))
    for separator in _SEPARATORS:
        if _separates_tags(separator, cells, has_plural_heading):
            return separator
    if are_tags:
        for separator in _SEPARATORS.strip():
            if any(separator in cell for cell in cells):
                return separator
        # A space may lie within a name, but not within a number, and hardly within every name.
        if all(cell.replace(" ", "").isdecimal() for cell in cells) or (cells and all(" " in cell for cell in cells)):
            return " "
    return None


def _are_measurements(counts: Mapping[str, int], title: str) -> bool:
    """Return whether the cells are measurements. Integers may as well be numbered classes."""
    numbers = list(filter(None, map(split_number, counts)))
    if not numbers or len(numbers) < _NUMBERS_SHARE * len(counts):
        return False
    title_words = set(words(title))
    if title_words & _PLURAL_WORDS and _separates_tags(",", counts, has_plural_heading=True):  # As in "1,2".
        return False
    is_plain = len(numbers) == len(counts) and {number.unit for number in numbers} <= {"", "%"}
    # Classes may be named like "10x" or "0.5 mg".
    if not is_plain and len(numbers) < 8 and not any(map(_MEASUREMENT_WORD.fullmatch, title_words)):
        return False
    if not all(_INTEGER.fullmatch(number.digits) and number.unit != "%" for number in numbers):
        return True

    if title_words & _CLASS_WORDS or len(counts) <= 2:
        return False
    if any(map(_MEASUREMENT_WORD.fullmatch, title_words)):
        return True

    values = sorted(int(number.digits) for number in numbers)
    are_nearly_consecutive = values[-1] - values[0] < 2 * len(values)
    if are_nearly_consecutive or len(values) < 8:
        return False
    are_mostly_unique = 2 * len(values) > sum(counts.values())
    return are_mostly_unique or not title_words & _LABEL_WORDS


class ParsedLabels(NamedTuple):
    """What a column of labels holds."""

    type: LabelType
    spelling: dict[str, str]
    """Each distinct cell as the catalogue writes it. An empty text means that there is no label."""


def parse_labels(counts: Mapping[str, int], title: str, stated: LabelType | None) -> ParsedLabels:
    """Parse a column, given how often each cell occurs, its heading, and the type if the user has stated it."""
    lists: dict[str, list[str]] = {}
    for cell in counts:
        items = _parse_list(cell)
        if items is not None:
            lists[cell] = items

    spelling = {cell: TAG_SEPARATOR.join(lists.get(cell, [cell])) for cell in counts}
    if stated in ("class", "number"):
        return ParsedLabels(stated, spelling)
    if not stated and not lists and _are_measurements(counts, title):
        return ParsedLabels("number", spelling)

    plain = [cell for cell in counts if cell not in lists]
    are_tags = stated == "tags" or title == "tags"
    separator = _find_separator(plain, title, are_tags)
    has_longer_list = any(len(items) > 1 for items in lists.values())
    if not (are_tags or separator or has_longer_list):
        return ParsedLabels("class", spelling)

    tags = {cell: _split(cell, separator or TAG_SEPARATOR) for cell in plain} | lists
    return ParsedLabels("tags", {cell: tags_cell(names) for cell, names in tags.items()})


def tags_cell(names: Collection[str]) -> str:
    """Return an image's tags as the catalogue writes them."""
    for name in names:
        if TAG_SEPARATOR in name:
            raise InputError(f"the label '{name}' holds a '{TAG_SEPARATOR}', which separates labels; rename it")
    return TAG_SEPARATOR.join(sorted(set(names))) or NO_TAGS


def tags_in(cell: str) -> list[str]:
    return [] if cell == NO_TAGS else _split(cell, TAG_SEPARATOR)
