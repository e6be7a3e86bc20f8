"""`tutee check`: read every image once, and say what is there and what is wrong."""

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from tutee.commands.accepted import check_accepted, spelt
from tutee.commands.catalogue_table import ReportFiles, catalogue_rows, write_table
from tutee.config.limits import LIMITS, Limits
from tutee.config.settings import Data, Reading
from tutee.config.tables import validate
from tutee.data.catalogue.catalogue import LeftOut
from tutee.data.catalogue.split import Split, open_split
from tutee.data.sources.source import Source
from tutee.data.survey import Survey, fingerprint, is_blank
from tutee.data.workers import in_workers
from tutee.evaluation.neighbours import check_searchable
from tutee.request import Request
from tutee.runs.terminal import Terminal
from tutee.system.devices import cores
from tutee.system.errors import InputError, UnreadableImage
from tutee.system.outputs import OutputFile

_PIECE = 64
_FOR_A_MODEL = ("views.size", "backbone.name", "runtime.precision", "runtime.fast")


class _Facts(NamedTuple):
    """What reading one image showed."""

    shape: tuple[int, ...]
    dtype: str
    low: float
    high: float
    blank: bool
    fingerprint: bytes


class _Inspector(Dataset[list[_Facts | str]]):
    """Reads a run of images, in a worker."""

    def __init__(self, source: Source, given: Mapping[str, Any]) -> None:
        self.source, self.limits = source, Limits.among(given)
        self.channels, self.bands = given.get("channels"), given.get("bands")

    def _inspect(self, number: int) -> _Facts | str:
        try:
            picture = self.source.read(number, self.limits)
        except UnreadableImage as error:
            return str(error)
        pixels = picture.samples(self.channels, self.bands)
        values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels
        values = values if picture.nodata is None else values[values != picture.nodata]
        low, high = (values.min().item(), values.max().item()) if values.size else (math.inf, -math.inf)
        return _Facts(pixels.shape, pixels.dtype.name, low, high, is_blank(pixels), fingerprint(pixels))

    def __getitem__(self, start: int) -> list[_Facts | str]:
        return [self._inspect(number) for number in range(start, min(start + _PIECE, len(self.source)))]


def _scan(source: Source, given: Mapping[str, Any], workers: int, advance: Callable[[int], None]) -> dict[str, Any]:
    shapes: Counter[tuple[int, ...]] = Counter()
    dtypes: Counter[str] = Counter()
    copies: defaultdict[bytes, list[int]] = defaultdict(list)
    unreadable, blank, low, high = {}, [], math.inf, -math.inf
    starts = range(0, len(source), _PIECE)
    for start, piece in zip(
        starts, in_workers(_Inspector(source, given), starts, min(workers, len(starts) - 1)), strict=True
    ):
        advance(len(piece))
        for number, facts in enumerate(piece, start):
            if isinstance(facts, str):
                unreadable[source.path(number)] = facts
                continue
            shapes[facts.shape] += 1
            dtypes[facts.dtype] += 1
            low, high = min(low, facts.low), max(high, facts.high)
            if facts.blank:
                blank.append(source.path(number))
            else:
                copies[facts.fingerprint].append(number)
    by_area = sorted(shapes.elements(), key=lambda shape: shape[0] * shape[1])
    places = {"smallest": 0, "median": len(by_area) // 2, "largest": -1} if by_area else {}
    labels = np.bincount(source.labels(source.classes) + 1, minlength=len(source.classes) + 1).tolist()
    return {
        "location": source.location,
        "images": len(source),
        "readable": len(by_area),
        "classes": dict(zip(source.classes, labels[1:], strict=True)),
        "unlabelled": labels[0],
        **{name: int((source.index.column(name).codes >= 0).sum()) for name in ("tags", "number", "boxes")},
        "masks": len(source.masked()),
        "sizes": {name: list(by_area[place][:2]) for name, place in places.items()},
        "channels": {str(count): n for count, n in sorted(Counter(shape[2] for shape in by_area).items())},
        "dtypes": dict(dtypes),
        "range": [low, high] if low <= high else None,
        "unreadable": unreadable,
        "blank": blank,
        "duplicates": [[source.path(number) for number in group] for group in copies.values() if len(group) > 1],
    }


def check(
    request: Request, model: str | None, page: Path | None, table: Path | None, terminal: Terminal
) -> dict[str, Any]:
    check_accepted("check", request)
    if not model and (idle := [name for name in _FOR_A_MODEL if request.asked(name) is not None]):
        raise InputError(f"{spelt(idle[0])} is for --model")
    if table and table.suffix.lower() != ".csv":
        raise InputError(f"--table must name a .csv file, and {table} does not")
    given, workers = request.given.get("data", {}), request.asked("runtime.workers")
    with contextlib.ExitStack() as held:
        output = table and held.enter_context(OutputFile(table, "check", request.overwrite, "--table").claimed())
        outputs = held.enter_context(ReportFiles(page, given, request.overwrite).claimed()) if page else None
        with terminal.waiting("Opening the images"):
            split = open_split(Reading.of(given), request.train, request.val, workers=workers, thorough=True)
        if model or page:
            report = _with_suspects(split, request, model, outputs, terminal)
        else:
            report = _read(split, request, terminal)
        if output:
            with output.writing() as draft:
                write_table(draft, *catalogue_rows(split))
    return report | {"table": table and os.fspath(table)}


def _images_in(split: Split) -> int:
    return len(split.train) + len(split.val or ()) + len(split.unscored or ())


def _read(split: Split, request: Request, terminal: Terminal) -> dict[str, Any]:
    workers = request.given.get("runtime", {}).get("workers", min(16, cores()))
    with terminal.counting("Reading", _images_in(split)) as advance:
        return _report(split, request.given.get("data", {}), workers, advance)


def _with_suspects(
    split: Split, request: Request, model: str | None, files: ReportFiles | None, terminal: Terminal
) -> dict[str, Any]:
    from tutee.commands import cleaning  # These wait for timm, which takes longer than a plain check.
    from tutee.commands.loaded_model import LoadedModel
    from tutee.runs.report.page import unreadable_notes

    given = request.given.get("data", {})
    check_searchable(_images_in(split))
    loaded = LoadedModel(model, request.asked("views.size"), request.given.get("backbone")) if model else None
    report = _read(split, request, terminal)
    if report["settings"] is None:
        raise InputError(f"the images cannot be compared. {report['warnings'][-1]}")
    reading = {name: given[name] for name in ("bands", *LIMITS) if name in given}
    compared = cleaning.Cleaning(split, validate(Data, report["settings"] | reading, "data"), loaded, request, terminal)
    with terminal.waiting("Looking for suspects"):
        report["suspects"] = compared.find()
        report["not_checked"] |= compared.not_checked
        report["warnings"] += loaded.notices if loaded else []
        if files:
            unreadable = report["unreadable"] | (report["val"]["unreadable"] if split.val else {})
            notices = [*report["warnings"], *unreadable_notes(unreadable)]
            report |= {
                "tables": compared.write(files, report["suspects"], notices),
                "report": os.fspath(files.page.path),
            }
    return report


def _leaks(split: Split) -> list[list[str]] | None:
    """Each held-out image that has a twin in training, after that twin. None if nothing is held out."""
    catalogue, first = split.catalogue, split.grouping().first
    if not (split.val or split.unscored):
        return None
    used = catalogue.pictures & ~catalogue.excluded
    trained = {first[number]: number for number in np.flatnonzero(used & catalogue.training)[::-1].tolist()}
    held_out = np.flatnonzero(used & ~catalogue.training).tolist()
    return [
        [catalogue.source.path(trained[first[n]]), catalogue.source.path(n)] for n in held_out if first[n] in trained
    ]


def _report(split: Split, given: Mapping[str, Any], workers: int, advance: Callable[[int], None]) -> dict[str, Any]:
    """`advance` is told how many more images have been read."""
    warnings, catalogue, leaks = split.notices, split.catalogue, _leaks(split)
    report = _scan(split.train, given, workers, advance)
    for name, part in (("val", split.val), ("unscored", split.unscored)):
        report[name] = part and _scan(part, given, workers, advance)
    others = (LeftOut(f"as {suffix or 'other'} files", n, "") for suffix, n in (+catalogue.passed_over).items())
    report |= {
        "layout": catalogue.reader,
        "groups": len(np.unique(split.grouping().first[catalogue.pictures & ~catalogue.excluded])),
        "leaks": leaks,
        "not_checked": {} if leaks is not None else {"leaks": "nothing is held out"},
        "left_out": [
            {"reason": entry.reason, "count": entry.number, "example": entry.example or None}
            for entry in (*catalogue.left_out, *others)
        ],
    }
    try:
        survey = Survey.of(split.train, Reading.of(given))
        report["settings"] = survey.measure(Reading.of(given))
        warnings += survey.warnings
    except InputError as error:
        report["settings"] = None
        warnings.append(f"Pretraining would stop: {error}.")
    return report | {"warnings": warnings}
