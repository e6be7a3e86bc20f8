"""`tutee embed`: each image's pooled feature, in a file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tutee.commands.embedding_files import is_embeddings_csv, writer_for
from tutee.commands.loaded_model import LoadedModel, place_of
from tutee.data.layout.split import open_images
from tutee.data.sources.source import Source
from tutee.errors import InputError, TrainingError
from tutee.evaluation.features import CropSet, model_encoder
from tutee.files import check_writable, replacing_file
from tutee.request import Request
from tutee.runs.terminal import Terminal


def _check_not_input(out: Path, named: list[str], source: Source) -> None:
    files = (
        {os.path.dirname(source.path(number)) for number in range(len(source))}
        if out.suffix.lower() == ".parquet"
        else set()
    )
    for path in (*named, *files):
        with contextlib.suppress(OSError):
            if os.path.samefile(path, out):
                raise InputError(f"{out} is part of the data; give another --out")
    among = any(out.resolve().is_relative_to(Path(path).resolve()) for path in named)
    if among and files and not any(map(os.path.isdir, files)):
        raise InputError(f"{out} would be taken for one of the data's shards; give an --out elsewhere")
    if out.is_file() and out.suffix.lower() == ".csv" and not is_embeddings_csv(out):
        raise InputError(f"{out} exists and does not hold embeddings; give another --out")


def embed(model: str, request: Request, out: Path, terminal: Terminal) -> dict[str, Any]:
    write, (device, workers) = writer_for(out), place_of(request)
    if out.is_dir():
        raise InputError(f"{out} is a folder; give a file name for --out")
    loaded = LoadedModel(model, request.asked("views.size"), request.given.get("backbone"))
    given = loaded.data_settings(request)
    if request.train is None and not given.get("train"):
        raise InputError("name the images to embed")
    source = open_images(given, request.train)
    _check_not_input(out, list(given.get("train", ())), source)
    notices = list(source.notices)
    if tile := given.get("tile"):
        notices.append(f"Each row is a tile of {tile[0]}x{tile[1]}, and its path ends in #top,left.")
    preprocessing = loaded.preprocessing(source, given)
    check_writable(out)
    crops = CropSet(source, np.arange(len(source)), preprocessing, workers, keep=False)
    encode, rows, width = model_encoder(loaded.create().to(device), preprocessing), 0, 0

    def pieces() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        nonlocal rows, width
        with terminal.counting("Embedding", len(source)) as advance:
            for batch in crops:
                features = encode(batch.pixels).numpy()
                if not np.isfinite(features).all():
                    raise TrainingError(f"{model} gives features that are not finite")
                rows, width = rows + len(features), features.shape[1]
                advance(len(features))
                yield batch.numbers, features
        if not rows:
            raise crops.none_readable()

    with replacing_file(out) as draft:
        write(draft, source, pieces())
    return {
        "out": os.fspath(out),
        "images": rows,
        "width": width,
        "skipped_files": sorted(crops.unreadable),
        "skip_reasons": crops.unreadable,
        "notices": [*loaded.notices, *notices],
    }
