"""Finding a table's header, and what each column is for, from its first rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.tables.box_columns import BoxColumns, find_box_columns
from tutee.data.tables.cells import Row, cell_of
from tutee.data.tables.headings import KEY_WORDS, SHARE, Wanted, heading, label_column, label_columns
from tutee.data.tables.number_cells import split_number
from tutee.data.videos.names import is_video
from tutee.data.words import Role, parse_split, says_mask, says_only_split, words
from tutee.system.errors import InputError

YES = frozenset({"1", "1.0", "true", "yes"})
NO = frozenset({"0", "0.0", "false", "no"})
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "phase", "usage", "dataset", "data_set", "fold")

NamesImage = Callable[[str], bool]
"""Says whether a cell names an image that exists."""


_OBJECT_WORDS = {"name", "type", "kind", "object", "defect"}


def is_file_name(cell: str) -> bool:
    """Return whether a cell ends in an image's extension, apart from the query of a web address, or is a video."""
    name = cell.lower()
    return name.endswith(IMAGE_SUFFIXES) or name.partition("?")[0].endswith(IMAGE_SUFFIXES) or is_video(name)


@dataclass
class Columns:
    """The use of each column of a table. Columns and rows are counted from 0."""

    image: int
    first_row: int = 0
    """The first row below the header."""
    header: Row = ()
    label: int | None = None
    one_hot: list[int] = field(default_factory=list)
    """A column of 0 and 1 for each class, in place of `label`. A row may have several ones."""
    box: BoxColumns | None = None
    """The four columns of a box, in a table that has a row for each. `label` is then the box's class."""
    extras: dict[str, int] = field(default_factory=dict)
    """The columns for "split", "group", "mask", "boxes" and the held-out share, as far as there are any."""
    split_names: dict[str, str] = field(default_factory=dict)
    """The part that each cell stands for, where the split's column only says yes or no."""
    unused: list[int] = field(default_factory=list)

    @property
    def is_catalogue(self) -> bool:
        return _is_catalogue(self.header)

    def title(self, column: int) -> str:
        """Return what a message calls a column."""
        return cell_of(self.header, column) or f"column {column + 1}"

    def heading(self, column: int | None) -> str:
        """Return a column's heading in its standard spelling. It is empty in a table without a header."""
        return heading(cell_of(self.header, column))


class _Body:
    """The sampled rows from the first image on."""

    def __init__(self, rows: Sequence[Row], image: int) -> None:
        self.rows = rows
        filled = {column for row in rows for column, cell in enumerate(row) if cell}
        self.values = {column: list(filter(None, self.cells(column))) for column in sorted(filled - {image})}
        """The cells that are not empty, for each column that has any, except the images' own."""

    def cells(self, column: int) -> list[str]:
        return [cell_of(row, column) for row in self.rows]

    def is_yes_or_no(self, column: int) -> bool:
        return set(map(str.lower, self.values[column])) <= YES | NO

    def has_repeats(self, column: int) -> bool:
        return len(set(self.values[column])) < len(self.values[column])


def _first_image_row(rows: Sequence[Row], image: int, names_image: NamesImage) -> int:
    cells = (cell_of(row, image) for row in rows)
    return next(number for number, cell in enumerate(cells) if cell and (is_file_name(cell) or names_image(cell)))


def _find_header(above: Sequence[Row], image: int) -> Columns:
    """Find the header among the rows above the first image. They may also be titles, or rows of missing images."""
    # A title or a note fills only the first cell.
    wide = [number for number, row in enumerate(above) if any(row[1:])]

    def has_known_heading(row: Row) -> bool:
        return bool(label_columns(row) or KEY_WORDS.intersection(words(cell_of(row, image))))

    headers = [number for number in wide if has_known_heading(above[number])]
    if not headers:  # The name of a missing image is likely to contain a digit, and a heading is not.
        without_digits = [number for number in wide if not any(map(str.isdigit, cell_of(above[number], image)))]
        headers = without_digits[-1:]
    if not headers:
        return Columns(image, first_row=min(wide, default=len(above)))

    fullest = max(headers, key=lambda number: sum(map(bool, above[number])))
    return Columns(image, first_row=fullest + 1, header=above[fullest])


def _is_catalogue(header: Row) -> bool:
    return {"path", "split", "group"} <= set(map(heading, header))


def _extras_by_heading(header: Row, wanted: Wanted) -> dict[str, int]:
    headings = list(map(heading, header))
    title_of: dict[str, str] = {}
    # Only tutee's own table is trusted here. In another one, "group" may be a treatment.
    if _is_catalogue(header):
        title_of = {use: use for use in ("split", "group", "mask", "boxes")}
    title_of[SHARE] = SHARE
    if wanted.group:
        title_of["group"] = heading(wanted.group)
    return {use: headings.index(title) for use, title in title_of.items() if title in headings}


def _file_columns(columns: Columns, body: _Body, names_image: NamesImage) -> list[int]:
    """Return the further columns that name image files."""
    found = []
    for column, cells in body.values.items():
        if column not in columns.extras.values() and all(map(is_file_name, cells)) and any(map(names_image, cells)):
            found.append(column)
    return found


def _find_masks(columns: Columns, body: _Body, file_columns: Sequence[int]) -> None:
    for column in file_columns:
        if not columns.header or says_mask(cell_of(columns.header, column)) or says_mask(body.values[column][0]):
            columns.extras.setdefault("mask", column)
            return


def _holds_splits(title: str, cells: Sequence[str], wanted: Wanted) -> bool:
    """Return whether a column is headed as the split and names a part, or else holds nothing but several parts."""
    distinct = set(cells)
    splits = set(map(parse_split, distinct))
    if title in _SPLIT_HEADINGS and any(splits):
        return True
    is_label = title == heading(wanted.label or "label")
    return not is_label and len(splits) > 1 and all(map(says_only_split, distinct))


def _find_split(columns: Columns, body: _Body, wanted: Wanted) -> None:
    for column, cells in body.values.items():
        title = columns.heading(column)
        if _holds_splits(title, cells, wanted):
            columns.extras["split"] = column
            return

        flagged = parse_split(title)
        if flagged and title.startswith("is_") and body.is_yes_or_no(column):  # As fastai's is_valid.
            opposite = "test" if flagged.role == Role.TRAIN else "train"
            columns.extras["split"] = column
            columns.split_names = dict.fromkeys(YES, flagged.role.name) | dict.fromkeys(NO, opposite)
            return


def _one_hot_columns(columns: Columns, body: _Body, free: Sequence[int]) -> list[int]:
    """Return the columns of yes and no if they are the classes, and not remarks such as "verified"."""
    flags = [column for column in free if cell_of(columns.header, column) and body.is_yes_or_no(column)]
    if len(flags) < 2:
        return []
    one_in_each_row = all(sum(cell_of(row, column).lower() in YES for column in flags) == 1 for row in body.rows)

    if columns.label is None:
        may_have_other_labels = any(body.has_repeats(column) for column in free if column not in flags)
        are_classes = one_in_each_row or not may_have_other_labels
    elif columns.label in flags:  # A class may itself be called "target" or "wrong label".
        has_several_words = len(words(columns.title(columns.label))) > 1
        are_classes = has_several_words or (one_in_each_row and len(flags) > 2)
    else:
        are_classes = False
    return flags if are_classes else []


def _names_the_numbers(title: str, names: Sequence[str], numbers: Sequence[str]) -> bool:
    """Return whether a column with this heading gives each class number a name of its own."""
    pairs = set(zip(numbers, names, strict=True))
    is_one_to_one = len(pairs) == len(set(numbers)) == len(set(names))
    if not is_one_to_one or any(map(str.isdecimal, names)):
        return False
    # A "name" that never repeats is more likely the image's own.
    return bool(label_columns([title])) or ("name" in words(title) and len(pairs) < len(names))


def _prefer_class_names(columns: Columns, label: int, body: _Body, free: Sequence[int]) -> int:
    """Return the column of class names if the labels are numbers and one stands beside them, and else `label`."""
    numbers = body.cells(label)
    if not all(cell.isdecimal() for cell in numbers if cell):
        return label
    for column in free:
        if _names_the_numbers(columns.title(column), body.cells(column), numbers):
            return column
    return label


def _guess_labels(columns: Columns, body: _Body, free: Sequence[int], for_labels: bool) -> None:
    """Correct the choice that the headings gave, by what the `free` columns hold."""
    columns.one_hot = _one_hot_columns(columns, body, free)
    if columns.one_hot:
        columns.label = None
    elif columns.label is not None:
        columns.label = _prefer_class_names(columns, columns.label, body, free)
    elif len(free) == 1 and (for_labels or not columns.header):
        columns.label = free[0]


def _class_of_boxes(columns: Columns, body: _Body, files: set[int], file: str) -> int | None:
    """Return the column that names the objects. Without one they are all of one class, which no text may contradict."""
    unused = [column for column in _unused_columns(columns, body) if column not in files]
    named = [column for column in unused if columns.heading(column).rpartition("_")[2] in _OBJECT_WORDS]
    if len(named) == 1:
        return named[0]
    for column in unused:
        cells = set(filter(None, body.cells(column)))
        if len(cells) > 1 and not all(map(split_number, cells)):
            raise InputError(
                f"the column '{columns.title(column)}' of {file} may hold the boxes' classes; if so give "
                f"--set data.label_column='{columns.title(column)}', and otherwise add a column headed 'class'"
            )
    return None


def _unused_columns(columns: Columns, body: _Body) -> list[int]:
    headed = {column for column, cell in enumerate(columns.header) if cell}
    used = {columns.image, columns.label, *columns.one_hot, *columns.extras.values()}
    if columns.box:
        used.update(columns.box.columns, columns.box.picture_size)
    return [column for column in sorted(headed | body.values.keys()) if column not in used]


def find_columns(
    rows: Sequence[Row], image: int, names_image: NamesImage, wanted: Wanted, file: str, for_labels: bool
) -> Columns:
    """Return the use of each column, given a table's first rows and the column that names its images.

    `for_labels` says that the user gave the file for its labels, so that a single other column surely holds them.
    """
    first = _first_image_row(rows, image, names_image)
    columns = _find_header(rows[:first], image)
    body = _Body(rows[first:], image)

    columns.extras = _extras_by_heading(columns.header, wanted)
    file_columns = _file_columns(columns, body, names_image)
    if wanted.masks:
        _find_masks(columns, body, file_columns)
    else:
        columns.extras.pop("mask", None)
    if "split" not in columns.extras:
        _find_split(columns, body, wanted)

    # A column of files may be headed "label", and is then a column of masks.
    files = {image, *file_columns}
    header = ["" if column in files else cell for column, cell in enumerate(columns.header)]
    columns.label = label_column(header, wanted.label, file)
    if wanted.label_type is None:
        columns.box = find_box_columns(header, len(set(body.cells(image))) < len(body.rows), file)
    if columns.box and columns.label is None:
        columns.label = _class_of_boxes(columns, body, files, file)
    if not (wanted.label or columns.box):
        taken = files.union(columns.extras.values())
        free = [column for column in body.values if column not in taken]
        _guess_labels(columns, body, free, for_labels)

    columns.unused = _unused_columns(columns, body)
    return columns
