"""`tutee predict`: a fitted run's answer for each image, written as it is made."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tutee.commands.accepted import check_accepted
from tutee.commands.answers import Advance, Answering, head_of, open_for, scored_part
from tutee.commands.csv_cells import csv_writer, label_cell, path_cell, valid_text
from tutee.commands.embed import check_not_input
from tutee.commands.loaded_model import LoadedModel
from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.masks.files import NAMES_FILE
from tutee.data.sources.source import Source
from tutee.data.tables.headings import PREDICTION
from tutee.model_io.fitted_folder import Head
from tutee.request import Request
from tutee.runs.terminal import Terminal
from tutee.system.errors import InputError, require
from tutee.system.outputs import OutputFile, OutputFolder

_COLUMNS = ("path", PREDICTION, "confidence")
_ROW_GROUP = 8192
Row = tuple[str, str | None, float | None]


def _rows(answering: Answering, advance: Advance) -> Iterator[Row]:
    """One for every image. An unreadable one has no prediction."""
    source, following = answering.source, 0
    for number, name, confidence in answering.classes(np.arange(len(source)), advance):
        yield from ((source.path(skipped), None, None) for skipped in range(following, number))
        yield source.path(number), name, round(confidence, 6)
        following = number + 1
    yield from ((source.path(skipped), None, None) for skipped in range(following, len(source)))


def _write_parquet(file: Path, rows: Iterator[Row]) -> None:
    import pyarrow
    import pyarrow.parquet

    schema = pyarrow.schema(zip(_COLUMNS, (pyarrow.string(), pyarrow.string(), pyarrow.float32()), strict=True))
    with file.open("wb") as stream, pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        while some := [(valid_text(p), c and valid_text(c), s) for p, c, s in itertools.islice(rows, _ROW_GROUP)]:
            writer.write_table(pyarrow.table(list(map(list, zip(*some, strict=True))), schema=schema))


def _write_csv(file: Path, rows: Iterator[Row], texts: Iterable[str]) -> None:
    with csv_writer(file, texts) as writer:
        writer.writerow(_COLUMNS)
        writer.writerows((path_cell(path), said and label_cell(said), sure) for path, said, sure in rows)


def _mask_names(source: Source) -> list[str]:
    """x.png for x.jpg, in the same subfolders. Where that would give two images one name, x.jpg.png."""
    paths = [os.path.abspath(source.path(number)) for number in range(len(source))]
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = [os.path.relpath(path, root) for path in paths]
    uses = Counter(os.path.splitext(name)[0].casefold() for name in set(names))
    return [(stem if uses[(stem := os.path.splitext(name)[0]).casefold()] == 1 else name) + ".png" for name in names]


def _write_masks(folder: Path, answering: Answering, advance: Advance) -> None:
    """Named classes are listed beside their masks, so that `--masks` reads them back."""
    code, names = answering.head.task.code, _mask_names(answering.source)
    assert code
    for number, classes in answering.masks(np.arange(len(names)), advance):
        (file := folder / names[number]).parent.mkdir(parents=True, exist_ok=True)
        code.image_of(classes).save(file)
        if code.labels and not file.with_name(NAMES_FILE).exists():
            file.with_name(NAMES_FILE).write_text("".join(f"{name}\n" for name in code.labels), encoding="utf-8")


def _output(out: Path, model: str, head: Head, overwrite: bool) -> OutputFile | OutputFolder:
    table = out.suffix.lower() in (".csv", ".parquet")
    if head.task.windows:
        if table or out.suffix.lower() in IMAGE_SUFFIXES:
            raise InputError(f"a segmenter writes masks, so --out must be a folder, and {out} is named like a file")
        return OutputFolder(out, "predict", overwrite, reads=[model])
    if not table:
        raise InputError(f"a classifier writes a table, so --out must end in .csv or .parquet, and {out} does not")
    if out.suffix.lower() == ".parquet":
        require("writing Parquet", "pyarrow")
    return OutputFile(out, "predict", overwrite)


def _write(draft: Path, out: Path, answering: Answering, advance: Advance) -> None:
    task, source = answering.head.task, answering.source
    if task.windows:
        _write_masks(draft, answering, advance)
    elif out.suffix.lower() == ".csv":
        texts = itertools.chain(task.classes, map(source.path, range(len(source))))
        _write_csv(draft, _rows(answering, advance), texts)
    else:
        _write_parquet(draft, _rows(answering, advance))


def _check_not_among_images(out: Path, source: Source) -> None:
    """A mask takes its picture's name, so not even --overwrite may put it there."""
    masks = (mask.cell for mask in map(source.mask, source.masked().tolist()) if mask)
    folders = {os.path.dirname(path) for path in itertools.chain(map(source.path, range(len(source))), masks)}
    if any(Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(out)) for folder in folders):
        raise InputError(f"{out} holds the images themselves, or their masks; give another --out")


def predict(model: str, request: Request, out: Path, terminal: Terminal) -> dict[str, Any]:
    check_accepted("predict", request)
    loaded = LoadedModel(model)
    head, given = head_of(loaded), loaded.data_settings(request)
    if request.train is None and not given.get("train"):
        raise InputError("name the images to predict")
    output = _output(out, model, head, request.overwrite)
    with output.claimed():
        with terminal.waiting("Opening the images"):
            images = open_for(loaded, given, request.train)
            source = images.source
            check_not_input(out, given.get("train", ()), source)
            _check_not_among_images(out, source)
            answering = Answering(loaded, source, given, request)
            answering.score_on(scored_part(images))
        with terminal.counting("Predicting", len(source)) as advance, output.writing() as draft:
            _write(draft, out, answering, advance)
    notices = [*loaded.notices, *images.rows.notices, *answering.notices]
    if not (head.task.windows or head.task.calibrated):
        notices.append("The run had too few labels to calibrate its confidences.")
    if not answering.scored and (len(answering.to_score) or given.get("labels")):
        notices.append(f"There is no score: {images.catalogue.no_classes or answering.why_unscored}.")
    written = {"out": os.fspath(out), "images": len(source) - len(answering.unreadable)}
    return written | answering.result() | {"notices": notices}
