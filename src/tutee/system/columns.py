"""Tables as plain lines of text."""

from collections.abc import Iterable, Sequence

from tutee.system.errors import printable


def aligned(rows: Iterable[Sequence[str]], left: int = 1) -> list[str]:
    """Return a line for each row. The first `left` columns are aligned to the left, and the others to the right."""
    table = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[:left] = [cell.ljust(width) for cell, width in zip(row[:left], widths[:left], strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines
