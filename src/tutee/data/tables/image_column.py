"""Finding a table's delimiter and the column that names its images, by trying every column against the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tutee.data.tables.cells import Delimiter, Row, cell_of
from tutee.data.tables.columns import NamesImage, is_file_name
from tutee.data.tables.headings import PATH_HEADINGS, KeyRank, Wanted, heading, key_rank, named_column
from tutee.data.words import says_mask
from tutee.system.errors import InputError

_ROW_NUMBER_HEADINGS = ("", "unnamed:_0", "index")
_MAX_HEADER_ROW = 20
_LOOSE_DELIMITERS = (None, " ")  # These cut any text, so they count only where no real delimiter does.

Samples = Mapping[Delimiter, Sequence[Row]]
"""A table's first rows, as each delimiter cuts them."""


class NamesNoImage(InputError):
    """No column of a table names an image."""


class ImageColumn(NamedTuple):
    """How a table's rows are cut, and which of their cells names the image."""

    delimiter: Delimiter
    column: int


@dataclass(eq=False)
class _Candidate:
    """One column under one delimiter."""

    delimiter: Delimiter
    column: int
    cells: list[str]
    matches: Sequence[str] = ()
    """The cells that name an image."""

    @property
    def distinct_matches(self) -> int:
        return len(set(self.matches))

    def holds_file_names(self) -> bool:
        """Return whether the cells are mostly the names of image files, and those are not masks."""
        names = list(filter(is_file_name, self.cells))
        if 2 * len(names) < len(self.cells):
            return False
        return not says_mask(self.cells[0]) and not all(map(says_mask, names))

    def rank(self, wanted: Wanted) -> tuple[int, ...]:
        """Return a key that is larger for a likelier column. The most telling sign comes first."""
        above = self.cells[: self.cells.index(self.matches[0])]
        has_usual_heading = any(heading(cell) in PATH_HEADINGS for cell in above)
        if not wanted.masks:
            return len(self.matches), has_usual_heading

        headed_as_masks = bool(above) and says_mask(above[-1])
        heading_rank = max((key_rank(cell, wanted.group) for cell in above), default=KeyRank.NONE)
        holds_numbers = self.matches[0].isdigit()
        holds_masks = all(map(says_mask, self.matches))
        return (
            not headed_as_masks,
            heading_rank,
            not holds_numbers,
            not holds_masks,
            self.distinct_matches,
            has_usual_heading,
        )


def _candidates(samples: Samples, wanted: Wanted, file: str) -> list[_Candidate]:
    """Return every column under every delimiter, or only those that fit `data.image_column`."""
    candidates = []
    for delimiter, rows in samples.items():
        for column in range(max(map(len, rows), default=0)):
            candidates.append(_Candidate(delimiter, column, [cell_of(row, column) for row in rows]))
    if not wanted.image:
        return candidates

    title = heading(wanted.image)
    headed = [each for each in candidates if title in map(heading, each.cells[:_MAX_HEADER_ROW])]
    if headed:
        return headed
    number = named_column((), wanted.image, file)
    return [each for each in candidates if each.column == number]


def _shortlist(candidates: Sequence[_Candidate], samples: Samples) -> list[_Candidate]:
    """Return the candidates that name at least half as many images as the best. File names come before IDs."""
    matching = [each for each in candidates if each.matches]
    delimited = [each for each in matching if each.delimiter not in _LOOSE_DELIMITERS]
    if any(len(samples[each.delimiter][-1]) > 1 for each in delimited):
        matching = delimited

    matching = [each for each in matching if each.holds_file_names()] or matching
    most = max((each.distinct_matches for each in matching), default=0)
    return [each for each in matching if 2 * each.distinct_matches >= most]


def _refuse_a_tie(best: _Candidate, others: Sequence[_Candidate], wanted: Wanted, file: str) -> None:
    """Refuse a table with a header in which another column fits the images just as well, with other numbers."""
    has_header = best.cells[0] != best.matches[0]
    if not has_header:
        return
    for other in others:
        is_equal = other.delimiter == best.delimiter and other.rank(wanted) == best.rank(wanted)
        if is_equal and other.matches != best.matches:
            raise InputError(
                f"columns {best.column + 1} and {other.column + 1} of {file} could both be the images' numbers; "
                "name the right one with --set data.image_column=NAME"
            )


def _refuse_a_chance_match(best: _Candidate, candidates: Sequence[_Candidate], wanted: Wanted, file: str) -> None:
    """Refuse numbers that happen to fit the images where another column was clearly meant to name them."""
    numbers = [int(cell[:18]) for cell in best.cells if cell.isdecimal()]
    is_counter = bool(numbers) and max(numbers) - min(numbers) <= 3 * len(numbers)
    if not is_counter:  # Scattered numbers do not fit by chance.
        return

    title = best.cells[0]
    rank_to_beat = max(KeyRank.BARE, key_rank(title, None))
    if heading(title) in _ROW_NUMBER_HEADINGS:
        rank_to_beat = KeyRank.QUALIFIED

    for other in candidates:
        if other is best or other.delimiter != best.delimiter:
            continue
        cells = other.cells
        is_better_key = key_rank(cells[0], wanted.group) > rank_to_beat and len(set(cells)) == len(cells)
        if is_better_key or other.holds_file_names():
            raise NamesNoImage(
                f"{file} names no image that exists (such as '{cells[-1][:80]}' in its column '{cells[0][:80]}'); if "
                f"column {best.column + 1} has the images' numbers, say so with "
                f"--set data.image_column={best.column + 1}"
            )


def find_image_column(samples: Samples, names_image: NamesImage, wanted: Wanted, file: str) -> ImageColumn:
    """Return the delimiter and the column that name the images. Raises `NamesNoImage` if there is none."""
    candidates = _candidates(samples, wanted, file)
    for candidate in candidates:
        candidate.matches = [cell for cell in candidate.cells if cell and names_image(cell)]

    shortlist = _shortlist(candidates, samples)
    if not shortlist:
        example = " ".join(samples[","][-1])[:80]
        raise NamesNoImage(f"{file} names no image that exists (such as in '{example}')")

    best, *others = sorted(shortlist, key=lambda candidate: candidate.rank(wanted), reverse=True)
    if best.matches[0].isdigit():  # Row numbers and numbered classes can pass for the IDs of images.
        _refuse_a_tie(best, others, wanted, file)
        _refuse_a_chance_match(best, candidates, wanted, file)
    return ImageColumn(best.delimiter, best.column)
