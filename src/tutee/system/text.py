"""Reading text files that people and spreadsheets saved."""

import re
from pathlib import Path
from typing import NamedTuple

import chardet

from tutee.system.errors import InputError

# Unicode, and Excel's plain "CSV" in the west. Of other code pages only the Cyrillic one can be told from it reliably.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_MOST_BYTES = 2**32
_CYRILLIC_WORD = re.compile(rb"[\x80-\xff]{3}")  # Without one, the detector may take a lone "à" for a Cyrillic letter.


class Text(NamedTuple):
    """A file's text."""

    content: str
    guessed: str | None
    """The code page that it was taken to be in; None for Unicode, which needs no guess."""


def read_text(path: str | Path) -> Text:
    try:
        if (size := Path(path).stat().st_size) > _MOST_BYTES:
            raise InputError(f"{path} has {size:,} bytes, which is over the limit of {_MOST_BYTES:,} for text")
        raw = Path(path).read_bytes()
        candidates = (*_ENCODINGS, "cp1251") if _CYRILLIC_WORD.search(raw) else _ENCODINGS
        found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=candidates, prefer_superset=True)
        encoding = found["encoding"] or "utf-8"
        if "\0" in (content := raw.decode(encoding)):
            raise InputError(f"{path} holds zero bytes, so it is damaged or is not text")
        return Text(content, None if raw.isascii() or encoding.lower().startswith("utf") else encoding)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
