"""Writing features as they arrive, so that a file may be larger than memory."""

import contextlib
import csv
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from tutee.data.sources.source import Source
from tutee.errors import InputError, require

Pieces = Iterable[tuple[np.ndarray, np.ndarray]]
"""Image numbers, and their (images, width) float32 features."""

_ROWS = 8192


def _text(path: str) -> str:
    """A name that is not valid Unicode, with its stray bytes spelt out."""
    return path.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def _npz(file: Path, source: Source, pieces: Pieces) -> None:
    """An array's header holds its length, so the rows wait in a scratch file until that is known."""
    numbers, width = [], 0
    with tempfile.TemporaryFile(dir=file.parent) as rows, zipfile.ZipFile(file, "w") as archive:
        for found, features in pieces:
            numbers.append(found)
            width = features.shape[1]
            rows.write(features.astype("<f4").tobytes())
        count = sum(map(len, numbers))
        rows.seek(0)
        with archive.open("embeddings.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(
                member, {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
            )
            shutil.copyfileobj(rows, member)
        kind = f"<U{max(len(source.path(number)) for found in numbers for number in found.tolist())}"
        with archive.open("paths.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, {"descr": kind, "fortran_order": False, "shape": (count,)})
            for found in numbers:
                member.write(np.array([source.path(number) for number in found.tolist()], kind).tobytes())


def _parquet(file: Path, source: Source, pieces: Pieces) -> None:
    import pyarrow
    import pyarrow.parquet

    with contextlib.ExitStack() as opened:
        writer, waiting = None, []
        for numbers, features in pieces:
            paths = [_text(source.path(number)) for number in numbers.tolist()]
            vectors = pyarrow.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
            waiting.append(pyarrow.table({"path": paths, "embedding": vectors}))
            writer = writer or opened.enter_context(pyarrow.parquet.ParquetWriter(file, waiting[0].schema))
            if sum(map(len, waiting)) >= _ROWS:
                writer.write_table(pyarrow.concat_tables(waiting))
                waiting.clear()
        if writer and waiting:
            writer.write_table(pyarrow.concat_tables(waiting))


def _cell(path: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, even in quotes. With ./ it is text, and the same path."""
    path = _text(path)
    return path if path[0].isalpha() or path[0] in "/." else f"./{path}"


def _csv(file: Path, source: Source, pieces: Pieces) -> None:
    # Excel reads UTF-8 only after a byte-order mark, which other readers may trip over: so only where it is needed.
    plain = all(source.path(number).isascii() for number in range(len(source)))
    with file.open("w", newline="", encoding="utf-8" if plain else "utf-8-sig") as text:
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        for place, (numbers, features) in enumerate(pieces):
            if not place:
                writer.writerow(["path", *(f"e{column}" for column in range(features.shape[1]))])
            for number, row in zip(numbers.tolist(), features.tolist(), strict=True):
                writer.writerow([_cell(source.path(number)), *(float(f"{value:.9g}") for value in row)])


def is_embeddings_csv(file: Path) -> bool:
    """Or empty. Any other is more likely to be someone's labels."""
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        return '"path","e0"'.startswith(text.read(11))


_WRITERS = {".npz": _npz, ".parquet": _parquet, ".csv": _csv}


def writer_for(file: Path) -> Callable[[Path, Source, Pieces], None]:
    if (suffix := file.suffix.lower()) not in _WRITERS:
        raise InputError(f"--out must end in {', '.join(_WRITERS)}, and {file} does not")
    if suffix == ".parquet":
        require("writing Parquet", "pyarrow")
    return _WRITERS[suffix]
