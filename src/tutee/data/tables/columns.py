"""Which column of a table is what, from its first rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.tables.headings import (
    KEY_WORDS,
    PATHS,
    SHARE,
    Wanted,
    heading,
    label_column,
    label_columns,
    named_column,
    says_key,
)
from tutee.data.words import Role, says_mask, split_of, words
from tutee.system.errors import InputError

TRUE, FALSE = {"1", "1.0", "true", "yes"}, {"0", "0.0", "false", "no"}
_SPLITS = ("split", "set", "subset", "partition", "phase", "usage", "dataset", "data_set", "fold")
_ROW_NUMBERS = ("", "unnamed:_0", "index")
Rows = Sequence[Sequence[str]]
Finds = Callable[[str], bool]
"""Whether a cell names an image."""


class NamesNothing(InputError):
    """No column of a table names an image."""


def cell_of(row: Sequence[str], column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""


def is_file_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES) or cell.partition("?")[0].lower().endswith(IMAGE_SUFFIXES)


def _names_pictures(cells: Sequence[str]) -> bool:
    """Whether a column, with its heading, is mostly the names of files that are not masks."""
    names = list(filter(is_file_name, cells))
    return 2 * len(names) >= len(cells) and not says_mask(cells[0]) and not all(map(says_mask, names))


def image_column(heads: Mapping[str | None, Rows], finds: Finds, wanted: Wanted, file: str) -> tuple[str | None, int]:
    """The delimiter and the column that name the images. Row numbers and classes may pass for IDs."""
    cells = {
        (delimiter, column): [cell_of(row, column) for row in rows]
        for delimiter, rows in heads.items()
        for column in range(max(map(len, rows), default=0))
    }
    if wanted.image:
        headed = {choice: c for choice, c in cells.items() if heading(wanted.image) in map(heading, c[:20])}
        cells = headed or {(d, n): c for (d, n), c in cells.items() if n == named_column((), wanted.image, file)}
    hits = {choice: [cell for cell in column if cell and finds(cell)] for choice, column in cells.items()}
    if any(found and d not in (None, " ") and len(heads[d][-1]) > 1 for (d, _), found in hits.items()):
        hits = {choice: found for choice, found in hits.items() if choice[0] not in (None, " ")}
    by_name = {choice: found for choice, found in hits.items() if found and _names_pictures(cells[choice])}
    hits = by_name or hits
    if not (most := max((len(set(found)) for found in hits.values()), default=0)):
        raise NamesNothing(f"{file} names no image that exists (such as in '{' '.join(heads[','][-1])[:80]}')")

    def merit(choice: tuple[str | None, int]) -> tuple[int, ...]:
        found = hits[choice]
        above = cells[choice][: cells[choice].index(found[0])]
        usual = any(heading(cell) in PATHS for cell in above)
        if not wanted.masks:
            return len(found), usual
        headed_as_masks = any(map(says_mask, above[-1:]))
        keyed = max((says_key(cell, wanted.group) for cell in above), default=0)
        pictures = not all(map(says_mask, found))
        return not headed_as_masks, keyed, not found[0].isdigit(), pictures, len(set(found)), usual

    best, *others = sorted((c for c, found in hits.items() if 2 * len(set(found)) >= most), key=merit, reverse=True)
    if hits[best][0].isdigit():
        rivals = [c for c in others if c[0] == best[0] and merit(c) == merit(best) and hits[c] != hits[best]]
        if rivals and cells[best][0] != hits[best][0]:
            raise InputError(
                f"columns {best[1] + 1} and {rivals[0][1] + 1} of {file} could both be the images' numbers; "
                "name the right one with --set data.image_column=NAME"
            )
        _check_numbers(best, cells, wanted, file)
    return best


def _check_numbers(
    chosen: tuple[str | None, int], cells: Mapping[tuple[str | None, int], Sequence[str]], wanted: Wanted, file: str
) -> None:
    """Numbers that happen to fit the images are not their names where another column was meant to be."""
    title, numbers = cells[chosen][0], [int(cell[:18]) for cell in cells[chosen] if cell.isdecimal()]
    if not numbers or max(numbers) - min(numbers) > 3 * len(numbers):  # Only a counter fits by chance.
        return
    for other, column in cells.items():
        surer = says_key(column[0], wanted.group) > (
            1 if heading(title) in _ROW_NUMBERS else max(2, says_key(title, None))
        )
        keyed = surer and len(set(column)) == len(column)
        if other != chosen and other[0] == chosen[0] and (_names_pictures(column) or keyed):
            raise NamesNothing(
                f"{file} names no image that exists (such as '{column[-1][:80]}' in its column '{column[0][:80]}'); if "
                f"column {chosen[1] + 1} has the images' numbers, say so with --set data.image_column={chosen[1] + 1}"
            )


@dataclass
class Columns:
    """The use of each column, by its place."""

    image: int
    start: int = 0
    """The first row below the header."""
    header: Sequence[str] = ()
    label: int | None = None
    flags: list[int] = field(default_factory=list)
    """In place of `label`: a column of 0 and 1 for each class."""
    others: dict[str, int] = field(default_factory=dict)
    """Any of "split", "group", "mask", "boxes" and the share."""
    parts: dict[str, str] = field(default_factory=dict)
    """The part that a cell stands for, where the split's column only says yes or no."""
    unused: list[int] = field(default_factory=list)

    def title(self, column: int) -> str:
        return cell_of(self.header, column) or f"column {column + 1}"


def _header(rows: Rows, image: int, finds: Finds) -> tuple[Columns, Rows]:
    """With the rows from the first image on."""
    names = [cell_of(row, image) for row in rows]
    first = next(n for n, cell in enumerate(names) if is_file_name(cell) or (cell and finds(cell)))
    # Titles and notes have one cell. A header has one for each column, and rows below it may name no image.
    wide = [n for n in range(first) if sum(map(bool, rows[n])) > 1 or any(rows[n][1:])]
    known = [n for n in wide if label_columns(rows[n]) or KEY_WORDS & set(words(names[n]))]
    known = known or [n for n in wide if not any(map(str.isdigit, names[n]))][-1:]
    if not known:
        return Columns(image, min(wide, default=first)), rows[first:]
    place = max(known, key=lambda n: sum(map(bool, rows[n])))
    return Columns(image, place + 1, rows[place]), rows[first:]


def _find_split(columns: Columns, values: Mapping[int, Sequence[str]], wanted: Wanted) -> None:
    """By its heading or by its values."""
    for column, cells in values.items():
        title, said = heading(cell_of(columns.header, column)), [split_of(cell) for cell in set(cells)]
        by_values = all(found and not found[1] for found in said) and len(set(said)) > 1
        if (title in _SPLITS and any(said)) or (by_values and title != heading(wanted.label or "label")):
            columns.others["split"] = column
            return
        if (flag := title.startswith("is_") and split_of(title)) and set(map(str.lower, cells)) <= TRUE | FALSE:
            other = "test" if flag[0] == Role.TRAIN else "train"
            columns.others["split"] = column
            columns.parts = dict.fromkeys(TRUE, flag[0].name) | dict.fromkeys(FALSE, other)
            return


def _with_names(columns: Columns, label: int, free: Sequence[int], body: Rows) -> int:
    """Of a class's number and its name, each in a column, the name."""
    if all(cell_of(row, label).isdecimal() for row in body if cell_of(row, label)):
        for column in free:
            said, pairs = set(words(columns.title(column))), {(cell_of(r, label), cell_of(r, column)) for r in body}
            one_to_one = len(pairs) == len({n for n, _ in pairs}) == len({name for _, name in pairs})
            named = label_columns([columns.title(column)]) or ("name" in said and len(pairs) < len(body))
            if named and one_to_one and not any(name.isdecimal() for _, name in pairs):
                return column
    return label


def find_columns(rows: Rows, image: int, finds: Finds, wanted: Wanted, file: str, for_labels: bool) -> Columns:
    """`for_labels` says that the file was given for its labels, so that its only other column is surely those."""
    columns, body = _header(rows, image, finds)
    header, spelt = columns.header, [heading(cell) for cell in columns.header]
    filled = sorted({c for row in body for c, cell in enumerate(row) if cell and c != image})
    values = {column: [cell for row in body if (cell := cell_of(row, column))] for column in filled}
    # tutee's own table. In another, "group" may be a treatment, so it is read only when the user names it.
    is_catalogue = {"path", "split", "group"} <= set(spelt)
    by_heading = {name: name for name in ("split", "group", "mask", "boxes")} if is_catalogue else {}
    by_heading[SHARE] = SHARE
    by_heading |= {"group": heading(wanted.group)} if wanted.group else {}
    columns.others = {use: spelt.index(title) for use, title in by_heading.items() if title in spelt}
    unnamed = [c for c in filled if c not in columns.others.values()]
    files = [c for c in unnamed if all(map(is_file_name, values[c])) and any(map(finds, values[c]))]
    if masks := [c for c in files if not header or says_mask(cell_of(header, c)) or says_mask(values[c][0])]:
        columns.others.setdefault("mask", masks[0])
    if not wanted.masks:
        columns.others.pop("mask", None)
    if "split" not in columns.others:
        _find_split(columns, values, wanted)

    free = [c for c in filled if c not in (*files, *columns.others.values())]
    offered = ["" if c in (image, *files) else cell for c, cell in enumerate(header)]
    columns.label = label_column(offered, wanted.label, file)
    flags = [c for c in free if cell_of(header, c) and set(map(str.lower, values[c])) <= TRUE | FALSE]
    if not wanted.label and _flags_are_classes(columns, flags, {c: values[c] for c in free if c not in flags}, body):
        columns.label, columns.flags = None, flags
    elif columns.label is None and len(free) == 1 and (for_labels or not header):
        columns.label = free[0]
    elif columns.label is not None and not wanted.label:
        columns.label = _with_names(columns, columns.label, free, body)
    used = {image, columns.label, *columns.flags, *columns.others.values()}
    columns.unused = [c for c in sorted({*filled, *(c for c, cell in enumerate(header) if cell)}) if c not in used]
    return columns


def _flags_are_classes(columns: Columns, flags: Sequence[int], others: Mapping[int, Sequence[str]], body: Rows) -> bool:
    """Columns of yes and no may also be remarks beside the labels, such as "verified"."""
    if len(flags) < 2:
        return False
    one_each = all(sum(cell_of(row, column).lower() in TRUE for column in flags) == 1 for row in body)
    if columns.label is not None:  # A class may be called "target" or "wrong label".
        several_words = len(words(columns.title(columns.label))) > 1
        return columns.label in flags and (several_words or (one_each and len(flags) > 2))
    return one_each or not any(len(set(cells)) < len(cells) for cells in others.values())
