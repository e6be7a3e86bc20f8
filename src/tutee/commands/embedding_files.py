"""Writing features as they arrive, so that a file may be larger than memory."""

import contextlib
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from tutee.data.sources.source import Source
from tutee.data.videos.columns import frame_arrays, frame_cells, frame_columns, frame_csv_cells
from tutee.system.csv_cells import csv_writer, path_cell, valid_text
from tutee.system.errors import InputError, require


class Piece(NamedTuple):
    """The features of some images, in float32."""

    numbers: np.ndarray
    arrays: dict[str, np.ndarray]
    """"embeddings" as (images, width), and perhaps "patches" as (images, h, w, width)."""


Pieces = Iterable[Piece]
_ROWS = 8192


def _npz(file: Path, source: Source, pieces: Pieces) -> None:
    """An array's header holds its length, so the rows wait in scratch files until that is known."""
    numbers = []
    scratch: dict[str, tuple[IO[bytes], tuple[int, ...]]] = {}
    with contextlib.ExitStack() as opened, zipfile.ZipFile(file, "w") as archive:
        for piece in pieces:
            numbers.append(piece.numbers)
            for name, values in piece.arrays.items():
                if name not in scratch:
                    scratch[name] = opened.enter_context(tempfile.TemporaryFile(dir=file.parent)), values.shape[1:]
                scratch[name][0].write(values.astype("<f4").tobytes())

        def member(name: str, kind: str, shape: tuple[int, ...]) -> IO[bytes]:
            stream = archive.open(f"{name}.npy", "w", force_zip64=True)
            header = {"descr": kind, "fortran_order": False, "shape": (sum(map(len, numbers)), *shape)}
            np.lib.format.write_array_header_1_0(stream, header)
            return stream

        for name, (rows, shape) in scratch.items():
            rows.seek(0)
            with member(name, "<f4", shape) as stream:
                shutil.copyfileobj(rows, stream)
        if frame_columns(source):
            for name, values in frame_arrays([source.path(number) for found in numbers for number in found]).items():
                with member(name, values.dtype.str, ()) as stream:
                    stream.write(values.tobytes())
        kind = f"<U{max(len(source.path(number)) for found in numbers for number in found.tolist())}"
        with member("paths", kind, ()) as stream:
            for found in numbers:
                stream.write(np.array([source.path(number) for number in found.tolist()], kind).tobytes())


def _parquet(file: Path, source: Source, pieces: Pieces) -> None:
    import pyarrow
    import pyarrow.parquet

    with file.open("wb") as stream, contextlib.ExitStack() as opened:  # pyarrow opens only paths that are text.
        writer = None
        waiting = []
        for numbers, arrays in pieces:
            paths = [valid_text(source.path(number)) for number in numbers.tolist()]
            features = arrays["embeddings"]
            vectors = pyarrow.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
            columns = {"path": paths, "embedding": vectors}
            if frame_columns(source):
                videos, times = zip(*map(frame_cells, paths), strict=True)
                columns["video"] = pyarrow.array(videos, pyarrow.string())
                columns["time"] = pyarrow.array(times, pyarrow.float64())
            waiting.append(pyarrow.table(columns))
            writer = writer or opened.enter_context(pyarrow.parquet.ParquetWriter(stream, waiting[0].schema))
            if sum(map(len, waiting)) >= _ROWS:
                writer.write_table(pyarrow.concat_tables(waiting))
                waiting.clear()
        if writer and waiting:
            writer.write_table(pyarrow.concat_tables(waiting))


def _csv(file: Path, source: Source, pieces: Pieces) -> None:
    of_frames = frame_columns(source)
    with csv_writer(file, map(source.path, range(len(source)))) as writer:
        for place, (numbers, arrays) in enumerate(pieces):
            if not place:
                writer.writerow(
                    ["path", *of_frames, *(f"e{column}" for column in range(arrays["embeddings"].shape[1]))]
                )
            for number, row in zip(numbers.tolist(), arrays["embeddings"].tolist(), strict=True):
                path = source.path(number)
                moment = frame_csv_cells(path) if of_frames else ()
                writer.writerow([path_cell(path), *moment, *(float(f"{value:.9g}") for value in row)])


_WRITERS = {".npz": _npz, ".parquet": _parquet, ".csv": _csv}


def writer_for(file: Path, patches: bool) -> Callable[[Path, Source, Pieces], None]:
    if patches and file.suffix.lower() != ".npz":
        raise InputError(f"--patches writes a .npz file, and {file} is not one")
    if (suffix := file.suffix.lower()) not in _WRITERS:
        raise InputError(f"--out must end in {', '.join(_WRITERS)}, and {file} does not")
    if suffix == ".parquet":
        require("writing Parquet", "pyarrow")
    return _WRITERS[suffix]
