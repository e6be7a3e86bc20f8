"""Reading text files that people and spreadsheets saved."""

import logging
from pathlib import Path
from typing import NamedTuple

from tutee.system.errors import InputError

logger = logging.getLogger(__name__)

# Unicode, and what Excel's plain "CSV" is in the west. A second code page cannot be told from it in a few labels: with
# Windows-1251 on offer, the "à" of "sac à dos" is read as a Cyrillic letter.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_MOST_BYTES = 2**32


class Text(NamedTuple):
    """A file's text."""

    content: str
    guess: str | None
    """A sentence that names the code page that it was taken to be in. Unicode needs no guess."""


def read_text(path: str | Path) -> Text:
    """Read a file in UTF-8, UTF-16 or Windows-1252. Raise InputError if it is missing or is not text."""
    import chardet  # Slow to import, and most commands read no text.

    raw = _read_bytes(Path(path))
    detected = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS, prefer_superset=True)
    encoding = detected["encoding"] or "utf-8"
    try:
        content = raw.decode(encoding)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in content:
        raise InputError(f"{path} holds zero bytes, so it is damaged or is not text")
    if raw.isascii() or encoding.lower().startswith("utf"):
        return Text(content, guess=None)
    guess = f"{path} is not UTF-8, and was read as {encoding}; if names look wrong, save it as UTF-8"
    logger.info(f"{guess}.")
    return Text(content, guess)


def _read_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        if size > _MOST_BYTES:
            raise InputError(f"{path} has {size:,} bytes, which is over the limit of {_MOST_BYTES:,} for text")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
