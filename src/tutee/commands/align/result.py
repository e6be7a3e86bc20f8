"""What an alignment finds."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from tutee.commands.align.tolerances import Tolerances
from tutee.system.errors import InputError


@dataclass
class Row:
    """How one tensor of one step differs between the two sides."""

    step: int
    name: str
    ok: bool
    absolute: float = math.nan
    """The largest difference of one element."""
    relative: float = math.nan
    cosine: float = math.nan
    tolerance: float = math.nan
    """What `relative` may reach."""
    note: str = ""

    def matches(self, pattern: str) -> bool:
        """Whether the name contains this shell pattern."""
        return fnmatch.fnmatchcase(self.name, f"*{pattern}*")


@dataclass(frozen=True)
class Alignment:
    """The comparison of two sides."""

    candidate: str
    """Where and how the side that is being checked ran."""
    reference: str
    setup: str
    notes: list[str]
    """What the comparison could not see, or had to allow for."""
    tolerances: Tolerances
    rows: list[Row]
    """In the order of computation."""

    @property
    def first_divergence(self) -> str | None:
        """The name of the first tensor that differs, or None if the sides are aligned."""
        return next((row.name for row in self.rows if not row.ok), None)

    def only(self, patterns: Sequence[str]) -> Self:
        """Return the comparison of those tensors whose names contain one of the shell patterns."""
        for pattern in patterns:
            if not any(row.matches(pattern) for row in self.rows):
                raise InputError(f"no tensor matches '{pattern}'; --list prints their names")
        rows = [row for row in self.rows if any(row.matches(pattern) for pattern in patterns)]
        return replace(self, rows=rows)
