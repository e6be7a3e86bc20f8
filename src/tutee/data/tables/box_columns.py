"""Tables that have a row for each box."""

import json
import os
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tutee.data.tables.cells import Row, cell_of
from tutee.data.tables.label_cells import MISSING_VALUES, normalise_label
from tutee.data.tables.number_cells import parse_numbers
from tutee.system.errors import InputError
from tutee.system.urls import lasting_path

Form = Literal["corners", "corner and size", "centre and size"]

_SIZES = (("w", "h"), ("width", "height"))
_FIRST_CORNERS = (("xmin", "ymin"), ("left", "top"), ("x1", "y1"))
_CENTRES = (("xcenter", "ycenter"), ("xcentre", "ycentre"), ("centerx", "centery"), ("cx", "cy"), ("xc", "yc"))
_HEADINGS: dict[tuple[str, ...], Form] = {
    ("xmin", "ymin", "xmax", "ymax"): "corners",
    ("left", "top", "right", "bottom"): "corners",
    ("x1", "y1", "x2", "y2"): "corners",
    ("x0", "y0", "x1", "y1"): "corners",
    **{(*corner, *size): "corner and size" for corner in _FIRST_CORNERS for size in _SIZES},
    **{(*centre, *size): "centre and size" for centre in _CENTRES for size in _SIZES},
}
_UNNAMED = "object"
_EMPTY = {"", *MISSING_VALUES}
_UNITS = {"": 1, "px": 1, "%": 0.01}


class BoxColumns(NamedTuple):
    """Four columns, of which the first and the third run across."""

    columns: tuple[int, ...]
    form: Form
    picture_size: tuple[int, ...] = ()
    """The columns with the height and the width of the picture, if there are such."""

    def corners(self, values: Sequence[float]) -> list[float]:
        x, y, third, fourth = values
        if self.form == "corners":
            return [x, y, third, fourth]
        if self.form == "corner and size":
            return [x, y, x + third, y + fourth]
        return [x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2]


def _picture_size(headings: Sequence[str]) -> tuple[int, ...]:
    for prefix in ("image", "img", ""):
        names = (f"{prefix}height", f"{prefix}width")
        if set(names) <= set(headings):
            return tuple(map(headings.index, names))
    return ()


def find_box_columns(header: Row, repeats_images: bool, file: str) -> BoxColumns | None:
    spelt = ["".join(filter(str.isalnum, cell.lower())) for cell in header]
    # Beside box_width, a plain width is the picture's.
    headings = ["" if {f"box{cell}", f"bbox{cell}"} & set(spelt) else re.sub("^b?box", "", cell) for cell in spelt]
    for names, form in _HEADINGS.items():
        if set(names) <= set(headings):
            columns = tuple(map(headings.index, names))
            others = ["" if column in columns else cell for column, cell in enumerate(spelt)]
            return BoxColumns(columns, form, _picture_size(others))
    if repeats_images and any({"x", "y", *size} <= set(headings) for size in _SIZES):
        raise InputError(
            f"x and y in {file} may be a box's corner or its centre; head them 'left' and 'top', or 'x_center' and "
            "'y_center'"
        )
    return None


def boxes_by_image(rows: Sequence[Row], image: int, label: int | None, box: BoxColumns, file: str) -> dict[str, str]:
    """Return each image's boxes as a JSON list of [class, left, top, right, bottom]. An empty row adds no box."""
    numbers = parse_numbers({cell_of(row, column) for row in rows for column in box.columns} - _EMPTY)
    if numbers.unit not in _UNITS:
        raise InputError(f"the boxes in {file} have the unit {numbers.unit}; give pixels, or shares of the sides")
    boxes: dict[str, list[list[str | float]]] = {}
    for row in rows:
        own = boxes.setdefault(cell_of(row, image), [])
        cells = [cell_of(row, column) for column in box.columns]
        if _EMPTY.issuperset(cells):
            continue
        name = _UNNAMED if label is None else normalise_label(cell_of(row, label))
        for cell in cells:
            if cell not in numbers.values:
                fault = numbers.faults.get(cell, "is empty")
                raise InputError(f"in {file}, a box of {cell_of(row, image)} has '{cell}', which {fault}")
        if not name:
            raise InputError(f"in {file}, a box of {cell_of(row, image)} has no class")
        corners = box.corners([numbers.values[cell] * _UNITS[numbers.unit] for cell in cells])
        own.append([name, *corners, *_stated_size(row, box, corners)])
    return {name: json.dumps(own, ensure_ascii=False) for name, own in boxes.items()}


def _stated_size(row: Row, box: BoxColumns, corners: Sequence[float]) -> list[float]:
    """Return the picture's height and width, if the row has those. Some tables repeat the box's own in their place."""
    cells = [cell_of(row, column) for column in box.picture_size]
    values = parse_numbers(cells).values
    size = [values[cell] for cell in cells if cell in values]
    if len(size) != 2:
        return []
    left, top, right, bottom = corners
    is_the_boxs = abs(size[0] - (bottom - top)) <= 1 and abs(size[1] - (right - left)) <= 1
    return [] if is_the_boxs else size


def lasting_boxes(cell: str, table: str) -> str:
    """Return a cell of the catalogue's own column. One that names a file does so from the table's folder."""
    if cell.startswith("["):
        return cell
    return lasting_path(os.path.join(os.path.dirname(table), cell))
