"""The numbers of some images."""

from typing import NamedTuple

import numpy as np

from tutee.data.sources.source import Source
from tutee.data.tables.number_cells import parse_numbers
from tutee.system.errors import InputError

_LARGEST = 1e30  # The head computes in fp32.


class Values(NamedTuple):
    """A number for each image, or NaN where it has none."""

    numbers: np.ndarray
    unit: str


def values_of(images: Source) -> Values:
    """Refuses a cell that cannot be read, by its image."""
    column = images.index.column("number")
    parsed = parse_numbers(column.names)
    faults = parsed.faults | {cell: "is too large" for cell, value in parsed.values.items() if abs(value) > _LARGEST}
    for number, cell in enumerate(column if faults else ()):
        if cell in faults:
            others = f" So it is with {len(faults) - 1:,} other cells." if len(faults) > 1 else ""
            raise InputError(
                f"the row of {images.path(number)} has '{cell}', which {faults[cell]}.{others}".rstrip(".")
            )
    by_cell = np.array([*map(parsed.values.__getitem__, column.names), np.nan])
    return Values(by_cell[column.codes], parsed.unit)
