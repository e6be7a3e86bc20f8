"""Reading what any release of tutee has stored.

Everything that is stored is, or begins with, a JSON-like table whose "format" key is a version. A `Format` takes such a
table to today's version, so that the rest of the code knows only that one. `migrations` lists the formats.
"""

import copy
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tutee.system.errors import InputError, LaterFormat

if TYPE_CHECKING:
    from pydantic import BaseModel

Table = dict[str, Any]
Record = TypeVar("Record", bound="BaseModel")
Step = Callable[[Table], None]
"""Changes a table of one version, in place, into the next version."""

_RESTORE = "restore it"


class Damaged(InputError):
    """Something stored is missing, or cannot be understood. Unlike a `LaterFormat`, it may be rebuilt."""


def damaged(where: Path | str, remedy: str) -> Damaged:
    """The error for a stored file that cannot be used. `remedy` says what the user can do about it."""
    if isinstance(where, Path) and not where.exists():
        return Damaged(f"{where} is missing; {remedy}")
    return Damaged(f"{where} is damaged or was not written by tutee; {remedy}")


@dataclass(frozen=True)
class Format:
    """One kind of stored table, and its history.

    The methods that read take `where`, the file or model that messages name, and a `remedy` for damage. They raise
    `LaterFormat` for what a later release stored, and `Damaged` for anything else that they cannot use.
    """

    steps: tuple[Step, ...] = ()
    """The migrations in order. The first takes version 1 to version 2."""

    @property
    def version(self) -> int:
        """The version that is written today."""
        return len(self.steps) + 1

    def stamped(self, table: Mapping[str, Any]) -> Table:
        """The table as it is to be stored, with today's version as its first key."""
        return {"format": self.version, **table}

    def metadata(self) -> dict[str, str]:
        """Today's version for a safetensors file, whose metadata holds only text."""
        return {"format": str(self.version)}

    def upgrade(self, stored: Any, where: Path | str, remedy: str = _RESTORE) -> Table:
        """Return a stored table, or a safetensors file's metadata, in today's version. `stored` is not changed."""
        version = _version_of(stored)
        if version is None:
            raise damaged(where, remedy)
        if version > self.version:
            raise LaterFormat(f"{where} has format {version}, and this tutee reads {self.version}; upgrade tutee")

        table = stored
        if version < self.version:
            table = copy.deepcopy(stored)
        try:
            for step in self.steps[version - 1 :]:
                step(table)
        except (KeyError, TypeError, AttributeError, ValueError):
            raise damaged(where, remedy) from None
        return {**table, "format": self.version}

    def validate(self, stored: Any, model: type[Record], where: Path | str, remedy: str = _RESTORE) -> Record:
        """Return a stored table as today's typed record."""
        table = self.upgrade(stored, where, remedy)
        try:
            return model.model_validate(table)
        except ValueError:
            raise damaged(where, remedy) from None

    def read_table(self, file: Path, remedy: str = _RESTORE) -> Table:
        """Return a JSON file as a table in today's version."""
        return self.upgrade(read_json(file, remedy), file, remedy)

    def read(self, file: Path, model: type[Record], remedy: str = _RESTORE) -> Record:
        """Return a JSON file as today's typed record."""
        return self.validate(read_json(file, remedy), model, file, remedy)


def read_json(file: Path, remedy: str = _RESTORE) -> Any:
    """Return a JSON file's content just as it was stored, or raise `Damaged`."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        raise damaged(file, remedy) from None


def _version_of(stored: Any) -> int | None:
    if not isinstance(stored, Mapping):
        return None
    text = str(stored.get("format"))
    if not text.isdecimal() or int(text) < 1:
        return None
    return int(text)
