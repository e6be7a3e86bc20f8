"""The first stage: opening the images and the models that a request names."""

import functools
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tutee.config.settings import Reading
from tutee.config.tables import Table
from tutee.data.catalogue.split import Split, open_split
from tutee.data.catalogue.stored import Kept
from tutee.data.sources.manifest import evidence_checksum
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.model_io.kept_copy import open_copy
from tutee.model_io.locate import lasting_name, open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.runs.folder import RunFolder
from tutee.system.errors import InputError
from tutee.training.given import Given
from tutee.training.request import TrainingRequest


@dataclass
class OpenedInputs:
    """The images, a survey of them, and the models."""

    train: Source
    val: Source | None
    survey: Survey
    paths: Table = field(default_factory=dict)
    """The settings that name the images and the models, with absolute paths."""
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
        """A checksum of what the scores depend on, other than the weights and the training images."""
        return evidence_checksum(self.train, self.val)

    @property
    def models(self) -> list[Pretrained]:
        start = [self.init] if self.init else []
        return [*start, *self.teachers, *self.baselines]

    def revisions(self) -> dict[str, str]:
        """Return the commit of each model that was downloaded, by its name."""
        return {model.name: model.revision for model in self.models if model.revision}

    def checksums(self) -> dict[str, int | None]:
        """Return a checksum of each trained model that the run's result depends on, by its option."""
        return {"--init": self.init.checksum() if self.init else None, "--teacher": self._teachers_checksum()}

    def _teachers_checksum(self) -> int | None:
        checksums = [teacher.checksum() for teacher in self.teachers]
        if not checksums:
            return None
        if len(checksums) == 1:
            return checksums[0]
        return zlib.crc32(str(checksums).encode())


def open_inputs(request: TrainingRequest, resumed: RunFolder | None = None) -> OpenedInputs:
    """List and survey the images, and read the models. `resumed` is the run that the request is to continue."""
    given = request.given
    split = _open_images(request) if resumed is None else _reopen_images(request, resumed)

    began = time.time()
    opener = _ModelOpener(given, resumed)
    init = opener.init()
    teachers = opener.teachers()
    baselines = opener.baselines()
    fetch_seconds = time.time() - began

    return OpenedInputs(
        train=split.train,
        val=split.val,
        survey=Survey.of(split.train, _surveyed_reading(given, init)),
        paths=_absolute_paths(given, split),
        init=init,
        teachers=teachers,
        baselines=baselines,
        gone=opener.gone,
        fetch_seconds=fetch_seconds,
        split=split,
    )


def _open_images(request: TrainingRequest) -> Split:
    given = request.given
    return open_split(given.reading, request.train, request.val, _split_of_start(given), given.runtime.workers)


def _split_of_start(given: Given) -> Kept | None:
    """A run that starts from another must not train on the images that the other held out."""
    if not given.init:
        return None
    start = RunFolder.behind(given.init)
    return start.kept_split() if start.started else None


def _reopen_images(request: TrainingRequest, run: RunFolder) -> Split:
    reading = Reading.of(run.data_again(request.given.data))
    kept = run.kept_split()
    if kept and kept.share != reading.val_share:
        kept = None
    workers = request.given.runtime.workers
    return open_split(reading, request.train, request.val, kept, workers, listed=run.listed_images())


def _surveyed_reading(given: Given, init: Pretrained | None) -> Reading:
    """Trained weights keep the bands that they know, unless the user names others."""
    if init and init.preprocessing.pixel_format.bands:
        return Reading.of({"bands": init.preprocessing.pixel_format.bands} | given.data)
    return given.reading


def _absolute_paths(given: Given, split: Split) -> Table:
    paths: Table = {
        "data": split.settings,
        "monitor": {"baselines": [lasting_name(name) for name in given.monitor.baselines]},
    }
    if given.init:
        paths["backbone"] = {"init": lasting_name(given.init)}
    if given.teachers:
        paths["teacher"] = {"model": [lasting_name(name) for name in given.teachers]}
    return paths


class _ModelOpener:
    """Reads the named models. A resumed run does without those that are gone, as far as it can."""

    def __init__(self, given: Given, resumed: RunFolder | None) -> None:
        self.gone: dict[str, InputError] = {}
        self._given = given
        self._resumed = resumed
        self._revisions = resumed.origin().revisions if resumed else {}

    def init(self) -> Pretrained | None:
        if not self._given.init:
            return None
        copy = self._resumed.init_copy if self._resumed else None
        models = self._open("--init", [self._given.init], copy)
        if not models:
            raise self.gone["--init"]
        return models[0]

    def teachers(self) -> list[Pretrained]:
        if self._resumed is None:
            return self._open("--teacher", self._given.teachers)
        models = self._open("--teacher", self._given.teachers, self._resumed.teacher_copy)
        if self._given.teachers and not models and not self._resumed.targets.is_file():
            raise self.gone["--teacher"]
        return models

    def baselines(self) -> list[Pretrained]:
        models = []
        for name in self._given.monitor.baselines:
            models += self._open(f"--baseline {lasting_name(name)}", [name])
        return models

    def _open(self, option: str, names: Sequence[str], copy: Path | None = None) -> list[Pretrained]:
        try:
            return [open_pretrained(name, self._given.backbone, self._revisions.get(name)) for name in names]
        except InputError as error:
            if self._resumed is None:
                raise
            self.gone[option] = error
        if copy and copy.is_dir():
            return [open_copy(copy)]
        return []
