"""Reading text files that people and spreadsheets saved."""

from pathlib import Path
from typing import NamedTuple

import chardet

from tutee.errors import InputError

# Unicode, and Excel's plain "CSV" in the west and in Cyrillic. Other code pages would win on some western files.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251")


_SOME_CYRILLIC = 0.04  # A real word scores more, and a stray western letter less. Released lists were read as western.


class Text(NamedTuple):
    """A file's text."""

    content: str
    guessed: str | None
    """The code page that it was taken to be in; None for Unicode, which needs no guess."""


def read_text(path: str | Path) -> Text:
    try:
        raw = Path(path).read_bytes()
        found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS, prefer_superset=True)
        encoding = found["encoding"] or "utf-8"
        if encoding == "Windows-1251" and found["confidence"] < _SOME_CYRILLIC:
            encoding = "Windows-1252"
        return Text(raw.decode(encoding), None if raw.isascii() or encoding.lower().startswith("utf") else encoding)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
