"""`tutee predict`: a fitted run's answer for each image, written as it is made."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tutee.commands.answers import Advance, Answering, head_of, open_for, scored_part
from tutee.commands.csv_cells import check_replaceable, csv_writer, label_cell, path_cell, valid_text
from tutee.commands.embed import check_not_input
from tutee.commands.loaded_model import LoadedModel
from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.masks.files import NAMES_FILE
from tutee.data.sources.source import Source
from tutee.data.tables.headings import PREDICTION
from tutee.errors import InputError, require
from tutee.files import OUTPUT_RECORD, check_writable, filling_folder, replacing_file
from tutee.model_io.fitted_folder import Head
from tutee.request import Request
from tutee.runs.terminal import Terminal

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
    (folder / OUTPUT_RECORD).touch()
    for number, classes in answering.masks(np.arange(len(names)), advance):
        (file := folder / names[number]).parent.mkdir(parents=True, exist_ok=True)
        code.image_of(classes).save(file)
        if code.labels and not file.with_name(NAMES_FILE).exists():
            file.with_name(NAMES_FILE).write_text("".join(f"{name}\n" for name in code.labels), encoding="utf-8")


def _check_out(out: Path, head: Head) -> None:
    table = out.suffix.lower() in (".csv", ".parquet")
    if head.task.name == "segmentation":
        if table or out.suffix.lower() in IMAGE_SUFFIXES or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
            raise InputError(f"a segmenter writes masks, so --out must be a new or empty folder, and {out} is not")
        return
    if not table:
        raise InputError(f"a classifier writes a table, so --out must end in .csv or .parquet, and {out} does not")
    if out.suffix.lower() == ".parquet":
        require("writing Parquet", "pyarrow")
    check_replaceable(out, _COLUMNS, "predictions")


def predict(model: str, request: Request, out: Path, terminal: Terminal) -> dict[str, Any]:
    loaded = LoadedModel(model)
    head = head_of(loaded)
    _check_out(out, head)
    given = loaded.data_settings(request)
    if request.train is None and not given.get("train"):
        raise InputError("name the images to predict")
    with terminal.waiting("Opening the images"):
        images = open_for(loaded, given, request.train)
        source = images.source
        answering = Answering(loaded, source, given, request)
        answering.score_on(scored_part(images))
    check_writable(out / "mask" if out.is_dir() else out)
    with terminal.counting("Predicting", len(source)) as advance:
        if head.task.windows:
            with filling_folder(out) as draft:
                _write_masks(draft, answering, advance)
        else:
            check_not_input(out, given.get("train", ()), source)
            rows = _rows(answering, advance)
            with replacing_file(out) as draft:
                if out.suffix.lower() == ".csv":
                    _write_csv(draft, rows, itertools.chain(head.task.classes, map(source.path, range(len(source)))))
                else:
                    _write_parquet(draft, rows)
    notices = [*loaded.notices, *images.rows.notices, *answering.notices]
    if not (head.task.windows or head.task.calibrated):
        notices.append("The run had too few labels to calibrate its confidences.")
    if not answering.scored and (len(answering.to_score) or given.get("labels")):
        notices.append(f"There is no score: {images.catalogue.no_classes or answering.why_unscored}.")
    written = {"out": os.fspath(out), "images": len(source) - len(answering.unreadable)}
    return written | answering.result() | {"notices": notices}
