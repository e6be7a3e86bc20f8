"""What a column of labels holds: one class for each image, several labels, or a measurement."""

import ast
import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from tutee.config.settings import LabelType
from tutee.data.words import words

MISSING = {"NA", "N/A", "n/a", "NaN", "nan", "null", "NULL"}
"""What programs write for an absent value. Each is also somebody's class."""
ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?"}
COLUMN_OF: dict[LabelType, str] = {"class": "label", "tags": "tags", "number": "number"}
"""Where the catalogue keeps each type."""
BETWEEN_TAGS = ";"
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?( ?%)?", re.IGNORECASE)
_CLASS_WORDS = {"label", "labels", "class", "category", "id", "diagnosis", "species", "grade", "level", "type"}
_MEASURES = re.compile(
    r"age|count|weight|mass|height|width|length|size|area|volume|depth|thickness|distance|angle|price|score|"
    r"temperature|yield|concentration|percent|percentage|number|days|months|years|mm|cm|kg"
)


def one_spelling(label: str) -> str:
    """A column with gaps is saved as 1.0 and 2.0, pasted text brings other spaces and accents, and '=a is text."""
    label = re.sub(r"^'(?=[-=+@])", "", label)
    return re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFC", label).replace("\xa0", " "))


def absent_words(cells: Collection[str], has_gaps: bool, quoted: Callable[[str], bool]) -> set[str]:
    """Those of the distinct `cells` that mean "no label". NA is a class in quotes, and among codes such as EU."""
    doubtful = {cell for cell in MISSING.intersection(cells) if not quoted(cell)}
    others = [cell for cell in cells if cell not in MISSING]
    among_codes = others and all(re.fullmatch(r"[A-Z]{2,4}", cell) for cell in others)
    if among_codes and (has_gaps or not any(map(quoted, others))):  # R quotes all text, and so never its own NA.
        doubtful.discard("NA")
    return doubtful | ERRORS.intersection(cells)


def _listed(cell: str) -> list[str] | None:
    """A list as JSON or Python writes it, or as Label Studio does: {"choices": [...]}."""
    if cell[0] + cell[-1] in ("[]", "{}", "()"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            stored = ast.literal_eval(cell)
            stored = stored.get("choices") if isinstance(stored, dict) else stored
            if isinstance(stored, list | tuple | set) and all(isinstance(item, str | int) for item in stored):
                return [str(item) for item in stored]
    return None


def _split(cell: str, separator: str) -> list[str]:
    return [part.strip() for part in cell.split(separator) if part.strip()]


def _combines(cells: Collection[str], separator: str, plural: bool) -> bool:
    """Whether cells are combinations of labels, and not names of several words such as "hot dog"."""
    parts = [_split(cell, separator) for cell in cells]
    several = [part for part in parts if len(part) > 1]
    if not several:
        return False
    alone = {part[0] for part in parts if len(part) == 1}
    uses = Counter(label for part in parts for label in set(part))
    if any(alone.issuperset(part) for part in several) or len({frozenset(part) for part in several}) < len(several):
        return True
    sharing = sum(any(uses[label] > 1 for label in part) for part in several)
    if separator in "|;":
        return bool(sharing) or plural
    if separator == ",":
        return 5 * sharing >= len(several) and len({len(part) for part in parts}) > 1
    # A word of a name keeps its place, as "ace" and "clubs" do. A tag comes first whenever those before it are absent.
    moves = {part[0] for part in parts} & {label for part in several for label in part[1:]}
    return bool(moves) and len(parts) > len(uses)


def _measures(counts: Mapping[str, int], title: str) -> bool:
    if not all(map(_NUMBER.fullmatch, counts)):
        return False
    said = set(words(title))
    if not all(re.fullmatch(r"[-+]?\d+", cell) for cell in counts):
        return True
    if said & _CLASS_WORDS - {"label", "labels"} or len(counts) <= 2:
        return False
    if any(map(_MEASURES.fullmatch, said)):
        return True
    values = sorted(map(int, counts))
    numbered = values[-1] - values[0] < 2 * len(values)
    mostly_unique = 2 * len(values) > sum(counts.values())
    return not numbered and len(values) >= 8 and (mostly_unique or not said & _CLASS_WORDS)


def read_labels(counts: Mapping[str, int], title: str, stated: LabelType | None) -> tuple[LabelType, dict[str, str]]:
    """The type of a column with these cells, and each cell in the catalogue's spelling. An empty one has no label."""
    lists = {cell: found for cell in counts if (found := _listed(cell)) is not None}
    spelt = {cell: BETWEEN_TAGS.join(lists[cell]) if cell in lists else cell for cell in counts}
    if stated in ("class", "number"):
        return stated, spelt
    if not (stated or lists) and _measures(counts, title):
        return "number", spelt
    plural = bool({"labels", "tags", "classes", "categories"} & set(words(title)))
    plain = [cell for cell in counts if cell not in lists]
    tagged = stated == "tags" or title == "tags"
    separator = next((mark for mark in "|;, " if _combines(plain, mark, plural)), None)
    if tagged and not separator:
        separator = next((mark for mark in "|;, " if any(mark in cell for cell in plain)), None)
    if not (tagged or separator or any(len(found) > 1 for found in lists.values())):
        return "class", spelt
    each = {cell: _split(cell, separator or BETWEEN_TAGS) for cell in plain} | lists
    return "tags", {cell: BETWEEN_TAGS.join(sorted(set(labels))) for cell, labels in each.items()}
