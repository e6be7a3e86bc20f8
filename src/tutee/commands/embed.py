"""`tutee embed`: each image's pooled feature, and perhaps its patch features, in a file or in arrays."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tutee.commands.accepted import check_accepted
from tutee.commands.embedding_files import Piece, writer_for
from tutee.commands.loaded_model import LoadedModel
from tutee.commands.placement import devices_of, place_of
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_images
from tutee.data.sources.source import Source
from tutee.evaluation.features import CropSet, model_encoder, patch_encoder
from tutee.model_io.locate import check_architecture_is_needed
from tutee.request import Request
from tutee.runs.terminal import Terminal
from tutee.system.errors import InputError, TrainingError
from tutee.system.outputs import OutputFile


def check_not_input(out: Path, named: Sequence[str], source: Source) -> None:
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


def embed(model: str, request: Request, out: Path | None, patches: bool, terminal: Terminal) -> dict[str, Any]:
    check_accepted("embed", request)
    check_architecture_is_needed([model], request.given.get("backbone"))
    if out is None:
        return _embed(model, request, None, patches, terminal)
    writer_for(out, patches)  # A name that it cannot write is refused first.
    with OutputFile(out, "embed", request.overwrite).claimed() as output:
        return _embed(model, request, output, patches, terminal)


def _embed(
    model: str, request: Request, output: OutputFile | None, patches: bool, terminal: Terminal
) -> dict[str, Any]:
    out, (_, workers), devices = output.path if output else None, place_of(request), devices_of(request)
    loaded = LoadedModel(model, request.asked("views.size"), request.given.get("backbone"))
    given = loaded.data_settings(request)
    if request.train is None and not given.get("train"):
        raise InputError("name the images to embed")
    source = open_images(Reading.of(given), request.train).source
    if out:
        check_not_input(out, given.get("train", ()), source)
    notices = list(source.notices)
    if tile := given.get("tile"):
        notices.append(f"Each row is a tile of {tile[0]}x{tile[1]}, and its path ends in #top,left.")
    preprocessing = loaded.preprocessing(source, given)
    crops = CropSet(source, np.arange(len(source)), preprocessing, workers, keep=False)
    encoder_of: Callable[..., Any] = patch_encoder if patches else model_encoder
    rows, shapes = 0, dict[str, list[int]]()

    def pieces() -> Iterator[Piece]:
        nonlocal rows
        with terminal.counting("Embedding", len(source)) as advance:
            for batch, found in crops.through(loaded.create(), devices, encoder_of):
                named = zip(("embeddings", "patches"), found if isinstance(found, tuple) else (found,), strict=False)
                arrays = {name: values.numpy() for name, values in named}
                if not np.isfinite(arrays["embeddings"]).all():
                    raise TrainingError(f"{model} gives features that are not finite")
                rows += len(batch.numbers)
                shapes.update({name: list(values.shape[1:]) for name, values in arrays.items()})
                advance(len(batch.numbers))
                yield Piece(batch.numbers, arrays)
        if not rows:
            raise crops.none_readable()

    kept: dict[str, Any] = {}
    if output:
        with output.writing() as draft:
            writer_for(output.path, patches)(draft, source, pieces())
    else:
        made = list(pieces())
        kept = {name: np.concatenate([piece.arrays[name] for piece in made]) for name in shapes}
        kept["paths"] = [source.path(number) for piece in made for number in piece.numbers.tolist()]
    return {
        "out": out and os.fspath(out),
        "images": rows,
        "width": shapes["embeddings"][0],
        **({"patch_shape": shapes["patches"]} if patches else {}),
        **kept,
        "skipped_files": sorted(crops.unreadable),
        "skip_reasons": crops.unreadable,
        "notices": [*loaded.notices, *notices],
    }
