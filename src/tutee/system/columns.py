"""Tables as plain lines of text."""

from collections.abc import Iterable, Sequence

from tutee.system.errors import printable


def aligned(rows: Iterable[Sequence[str]], left: int = 1) -> list[str]:
    """The first `left` columns are text, the others numbers."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            c.ljust(w) if n < left else c.rjust(w) for n, (c, w) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
