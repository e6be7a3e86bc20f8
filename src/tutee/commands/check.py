"""`tutee check`: read every image once, and say what is there and what is wrong."""

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from tutee.commands.accepted import check_accepted
from tutee.commands.catalogue_table import ReportFiles, Row, catalogue_rows
from tutee.commands.inspection import Contents, inspect
from tutee.commands.options import SharedOptions
from tutee.commands.placement import placement_of, running_backbones
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.split import Split, open_split
from tutee.data.survey import Survey
from tutee.data.tables.writing import write_table
from tutee.features.neighbours import check_searchable
from tutee.system import messages, terminal
from tutee.system.devices import cores
from tutee.system.errors import InputError
from tutee.system.outputs import OutputFile

logger = logging.getLogger(__name__)

_FOR_A_MODEL = ("views.size", "backbone.name", "runtime.precision", "runtime.fast")
_MAX_WORKERS = 16


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    """With a `model` or a `report`, it also looks for suspects."""

    model: str | None
    report: Path | None
    table: Path | None
    shared: SharedOptions


class CheckResult(Contents):
    """The contents of the training images, and then what holds for the whole data."""

    val: Contents | None
    unscored: Contents | None
    layout: str
    groups: int
    leaks: list[list[str]] | None
    """Each held-out image that has a twin in training, after that twin. None if nothing is held out."""
    not_checked: dict[str, str]
    left_out: list[dict[str, Any]]
    settings: dict[str, Any] | None
    """The `data` settings that a run would measure, or None if it would refuse the images."""
    warnings: list[str] = Field(default_factory=list)
    table: str | None = None
    suspects: dict[str, list[Row] | None] | None = None
    tables: dict[str, str] | None = None
    report: str | None = None

    def as_dict(self) -> dict[str, Any]:
        absent = {name for name in ("suspects", "tables", "report") if getattr(self, name) is None}
        return self.model_dump(exclude=absent)


def check(options: CheckOptions) -> CheckResult:
    _check_options(options)
    shared = options.shared
    with contextlib.ExitStack() as stack:
        stack.enter_context(running_backbones(shared.runtime))
        said = stack.enter_context(messages.recorded())
        table = None
        if options.table:
            table = stack.enter_context(OutputFile(options.table, "check", shared.overwrite, "--table").claimed())
        report_files = None
        if options.report:
            report_files = stack.enter_context(ReportFiles(options.report, shared.data, shared.overwrite).claimed())

        with terminal.waiting("Opening the images"):
            split = open_split(shared.data, shared.train, shared.val, workers=shared.runtime.workers, thorough=True)
        if options.model or options.report:
            result = _with_suspects(split, options, report_files, said)
        else:
            result = _read_all(split, shared)
        if table:
            with table.writing() as draft:
                write_table(draft, *catalogue_rows(split))
            result.table = os.fspath(table.path)
    result.warnings = said.texts
    return result


def _check_options(options: CheckOptions) -> None:
    check_accepted("check", options.shared)
    if not options.model:
        options.shared.refuse(_FOR_A_MODEL, "is for --model")
    if options.table and options.table.suffix.lower() != ".csv":
        raise InputError(f"--table must name a .csv file, and {options.table} does not")


def _image_count(split: Split) -> int:
    return len(split.train) + len(split.val or ()) + len(split.unscored or ())


def _read_all(split: Split, shared: SharedOptions) -> CheckResult:
    workers = shared.runtime.workers
    if workers is None:
        workers = min(_MAX_WORKERS, cores())
    with terminal.counting("Reading", _image_count(split)) as advance:
        leaks = _leaks(split)
        train = inspect(split.train, shared.data, workers, advance)
        val = inspect(split.val, shared.data, workers, advance) if split.val else None
        unscored = inspect(split.unscored, shared.data, workers, advance) if split.unscored else None
    try:
        settings = Survey.of(split.train, shared.data).measure(shared.data)
    except InputError as error:
        settings = None
        logger.warning(f"Pretraining would stop: {error}.")

    catalogue = split.catalogue
    return CheckResult(
        **dict(train),
        val=val,
        unscored=unscored,
        layout=catalogue.reader,
        groups=len(np.unique(split.grouping().first[catalogue.pictures & ~catalogue.excluded])),
        leaks=leaks,
        not_checked={"leaks": "nothing is held out"} if leaks is None else {},
        left_out=_left_out(catalogue),
        settings=settings,
    )


def _with_suspects(
    split: Split, options: CheckOptions, files: ReportFiles | None, said: messages.Messages
) -> CheckResult:
    # These wait for timm, which takes longer than a plain check.
    from tutee.commands.cleaning import Cleaning
    from tutee.commands.named_model import NamedModel, measured_data
    from tutee.model_io.locate import check_architecture_is_needed
    from tutee.runs.report.page import unreadable_notes
    from tutee.tasks.boxes.pictures import given_boxes

    shared = options.shared
    check_searchable(_image_count(split))
    model = None
    if options.model:
        check_architecture_is_needed([options.model], shared.architecture)
        model = NamedModel(options.model, shared.image_size, shared.architecture)
    result = _read_all(split, shared)
    if result.settings is None:
        raise InputError(f"the images cannot be compared. {said.texts[-1]}")

    survey = Survey.of(split.train, shared.data)
    backbone = model.fair_backbone_for(split.train, shared.data, survey) if model else None
    cleaning = Cleaning(split, measured_data(survey, shared.data), backbone, placement_of(shared.runtime))
    with terminal.waiting("Looking for suspects"):
        result.suspects = cleaning.find()
        result.not_checked |= cleaning.not_checked
        if files:
            unreadable = result.unreadable | (result.val.unreadable if result.val else {})
            parts = filter(None, (result, result.val, result.unscored))
            faults = {path: found for part in parts for path, found in part.box_faults.items()}
            panels = given_boxes(cleaning.source, cleaning.numbers, faults, cleaning.reading)
            result.tables = cleaning.write(files, result.suspects, panels, [*said.texts, *unreadable_notes(unreadable)])
            result.report = os.fspath(files.page.path)
    return result


def _leaks(split: Split) -> list[list[str]] | None:
    catalogue = split.catalogue
    groups = split.grouping().first
    if not (split.val or split.unscored):
        return None
    used = catalogue.pictures & ~catalogue.excluded
    first_trained: dict[int, int] = {}
    for number in np.flatnonzero(used & catalogue.training).tolist():
        first_trained.setdefault(groups[number], number)
    return [
        [catalogue.source.path(first_trained[groups[number]]), catalogue.source.path(number)]
        for number in np.flatnonzero(used & ~catalogue.training).tolist()
        if groups[number] in first_trained
    ]


def _left_out(catalogue: Catalogue) -> list[dict[str, Any]]:
    entries = [
        {"reason": entry.reason, "count": entry.number, "example": entry.example or None}
        for entry in catalogue.left_out
    ]
    for suffix, count in (+catalogue.passed_over).items():
        entries.append({"reason": f"as {suffix or 'other'} files", "count": count, "example": None})
    return entries
