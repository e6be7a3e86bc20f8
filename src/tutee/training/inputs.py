"""Opening what a request names outside itself: its images and its models."""

import functools
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from tutee.config.settings import Reading, Teacher
from tutee.config.tables import Table
from tutee.data.catalogue.split import Split, open_split
from tutee.data.sources.manifest import evidence_checksum
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.model_io.kept_copy import open_copy
from tutee.model_io.locate import lasting_name, open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.request import Request
from tutee.runs.folder import RunFolder
from tutee.system.errors import InputError


@dataclass
class OpenedInputs:
    """The images, a survey of them, and the models."""

    train: Source
    val: Source | None
    survey: Survey
    paths: Table = field(default_factory=dict)
    """The settings that name them, with absolute paths."""
    notices: list[str] = field(default_factory=list)
    init: Pretrained | None = None
    teachers: list[Pretrained] = field(default_factory=list)
    baselines: list[Pretrained] = field(default_factory=list)
    gone: dict[str, InputError] = field(default_factory=dict)
    """On a resume, by option: why a model cannot be read any more. The run's own copies then stand in for it."""
    fetch_seconds: float = 0.0
    """The time spent getting the models, which a time budget leaves out."""
    split: Split | None = None

    @functools.cached_property
    def evidence(self) -> int:
        """Changes when something that the scores depend on does, other than the weights and the training images."""
        return evidence_checksum(self.train, self.val)

    def revisions(self) -> dict[str, str]:
        """The commit of each model that was downloaded, by its name."""
        models = filter(None, (self.init, *self.teachers, *self.baselines))
        return {model.name: model.revision for model in models if model.revision}

    def checksums(self) -> dict[str, int | None]:
        """Of the trained models that the run's result depends on."""
        sums = [teacher.checksum() for teacher in self.teachers]
        return {
            "--init": self.init.checksum() if self.init else None,
            "--teacher": zlib.crc32(str(sums).encode()) if sums[1:] else next(iter(sums), None),
        }


def _open_images(request: Request, resumed: RunFolder | None) -> Split:
    given, workers = request.given.get("data", {}), request.asked("runtime.workers")
    if resumed is None:
        start = RunFolder.behind(request.asked("backbone.init") or "") if request.asked("backbone.init") else None
        kept = start.kept_split() if start and start.started else None
        return open_split(Reading.of(given), request.train, request.val, kept, workers)
    given, kept = resumed.data_again(given), resumed.kept_split()
    if kept and kept.share != given.get("val_share"):
        kept = None
    return open_split(Reading.of(given), request.train, request.val, kept, workers, listed=resumed.listed_images())


def open_inputs(request: Request, resumed: RunFolder | None = None) -> OpenedInputs:
    split, began = _open_images(request, resumed), time.time()
    given = request.given.get("data", {})
    gone: dict[str, InputError] = {}
    revisions = resumed.read_origin().get("revisions", {}) if resumed else {}

    def opened(option: str, names: tuple[str, ...], copy: Path | None = None) -> list[Pretrained]:
        try:
            return [open_pretrained(name, request.given.get("backbone"), revisions.get(name)) for name in names]
        except InputError as error:
            if resumed is None:
                raise
            gone[option] = error
            return [open_copy(copy)] if copy and copy.is_dir() else []

    start, teachers = request.asked("backbone.init"), Teacher(model=request.asked("teacher.model")).models
    init = next(iter(opened("--init", (start,) if start else (), resumed.init_copy if resumed else None)), None)
    if start and not init:
        raise gone["--init"]
    models = opened("--teacher", teachers, resumed.teacher_copy if resumed else None)
    if teachers and not models and resumed and not resumed.targets.is_file():
        raise gone["--teacher"]
    named = request.asked("monitor.baselines") or ()
    baselines = [model for name in named for model in opened(f"--baseline {lasting_name(name)}", (name,))]
    seconds = time.time() - began
    paths = {
        "data": split.settings,
        "backbone": {"init": lasting_name(start)} if start else {},
        "teacher": {"model": [lasting_name(name) for name in teachers]} if teachers else {},
        "monitor": {"baselines": [lasting_name(name) for name in named]},
    }
    if init and init.preprocessing.pixel_format.bands:
        given = {"bands": init.preprocessing.pixel_format.bands} | given
    survey = Survey.of(split.train, Reading.of(given))
    notices = [*split.notices, *(notice for model in (init, *models, *baselines) if model for notice in model.notices)]
    return OpenedInputs(split.train, split.val, survey, paths, notices, init, models, baselines, gone, seconds, split)
