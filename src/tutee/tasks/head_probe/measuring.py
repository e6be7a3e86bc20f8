"""The prober and the judge that every `ProbedTask` gets."""

import math
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from tutee.data.groups.held_out import split_by_group
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.derived import Subset
from tutee.data.sources.source import Source
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet
from tutee.features.placement import Placement
from tutee.model_io.pretrained import Pretrained
from tutee.system import keyed
from tutee.system.errors import InputError
from tutee.tasks.base import HeadJob, Task
from tutee.tasks.head_probe.probe import HeadProbe
from tutee.tasks.head_probe.table import HeadComparison, HeadMeasurement
from tutee.tasks.head_probe.task import ProbedTask
from tutee.tasks.judge import Affordable, Candidate, Judge, JudgeJob, PassCosts, Ranks, sampling_order
from tutee.tasks.objective import FineTuner
from tutee.tasks.probe_table import ALL_TWINNED, ProbeTable, Role
from tutee.tasks.prober import Probed, ProbeJob, Prober

_BUDGET_SHARE = 0.25
_LEAST_IMAGES = 16
_MOST_GFLOP = 10_000  # For the training images of one measurement during a run.
_ASIDE = 1 / 3

Own = TypeVar("Own", bound=type[ProbedTask])


class HeadProber(Prober):
    """Learns from all the training images."""

    task: ClassVar[type[ProbedTask]]
    table_type: ClassVar[type[HeadComparison]]
    needs_whole_images = True

    def __init__(self, job: ProbeJob) -> None:
        super().__init__(job)
        order = sampling_order(job.split.train)
        self.train_numbers = order[self.task.probe_images(job.split.train, job.data)[order]]
        queries = np.flatnonzero(self.task.has_targets(job.val))
        if not (len(self.train_numbers) and len(queries)):
            raise InputError(f"--probe {self.task.name} needs {self.task.evidence}, also among the held-out images")
        if job.val.twinned()[queries].all():
            raise InputError(ALL_TWINNED)
        self._probe = HeadProbe(self.task, None, job.val, queries)
        self._measured: list[HeadMeasurement] = []

    def measure(
        self, role: Role, name: str, backbone: Backbone, fitted: Task | None, fine_tuner: FineTuner | None
    ) -> None:
        job = self.job
        head_job = HeadJob(
            train=job.split.train,
            data=job.data,
            survey=job.survey,
            backbone=backbone,
            size_was_asked=job.size_was_asked,
            placement=job.placement,
            seed=job.seed,
            unreadable=job.unreadable,
        )
        self._measured.append(self._probe.measure(role, name, head_job))

    def conclude(self) -> Probed:
        held_out = self._probe.held_out()
        table = self.table_type.of(self._measured, self.task.probe_metric, held_out, len(self.train_numbers))
        figures = [{self.task.name: entry.model_dump(include={"score", "interval"})} for entry in table.entries]
        return Probed(table, figures, {})

    @classmethod
    def lines(cls, result: Mapping[str, Any]) -> list[str]:
        return cls.table_type(**result[cls.table_type.key]).lines()


class HeadJudge(Judge):
    """Learns from two thirds of a sample of the training images. The first rank measures for all."""

    task: ClassVar[type[ProbedTask]]
    table_type: ClassVar[type[HeadComparison]]
    measurement_type = HeadMeasurement
    is_cheap = False

    _train: Source
    _probe: HeadProbe

    @classmethod
    def for_run(cls, job: JudgeJob) -> Self | None:
        if not (job.settings.monitor.head_images and cls.task.can_judge(job.train, job.settings.data)):
            return None
        if job.selects or (job.val and cls.task.has_targets(job.val).any()):
            return cls(job)
        return None

    def afford(self, costs: PassCosts, budget: float) -> Affordable:
        each = self._seconds_for_each(costs)
        images = min(self._most_images(), max(_LEAST_IMAGES, int(_BUDGET_SHARE * budget / each)))
        return Affordable({"head_images": images}, min(images, len(self.job.train)) * each)

    def expected_seconds(self, costs: PassCosts) -> float:
        return self._seconds_for_each(costs) * min(len(self.job.train), self._most_images())

    def prepare(self) -> None:
        job = self.job
        usable = self.task.probe_images(job.train, job.settings.data)
        numbers = self._sample(job.train, usable)
        if len(numbers) < _LEAST_IMAGES:
            raise InputError(f"it takes {_LEAST_IMAGES} training images with those")
        learnt, aside = split_by_group(job.train.groups()[numbers], keyed.key("aside", numbers), share=_ASIDE)
        if not len(aside):
            raise InputError("the training images form one group")
        self._train = Subset(job.train, numbers[learnt])
        self.task.check_targets(self._train, job.settings.data)

        queries = np.empty(0, np.int64)
        if job.val and not job.val.twinned().all():
            queries = self._sample(job.val, self.task.has_targets(job.val) & ~job.val.twinned())
        self.has_held_out = bool(
            job.val and len(queries) and self.task.varies(Subset(job.val, queries), job.settings.data)
        )
        judged = self.task.with_targets(Subset(job.train, numbers[aside]), job.settings.data)
        self._probe = HeadProbe(self.task, judged, job.val if self.has_held_out else None, queries)
        self.train_images = len(numbers)
        self.train_checksum = self.checksum = self._checksum(Subset(job.train, numbers), 0)
        if job.val and self.has_held_out:
            self.checksum = self._checksum(Subset(job.val, queries), self.train_checksum)

    def training_sample(self) -> CropSet:
        return CropSet(self._train, np.arange(len(self._train)), Preprocessing.of(self.job.settings))

    def measure(
        self, ranks: Ranks, candidate: Candidate, held_out: bool = True, all_probes: bool = False
    ) -> HeadMeasurement:
        job = self.job
        head_job = HeadJob(
            train=self._train,
            data=job.settings.data,
            survey=job.survey,
            backbone=Backbone(candidate.backbone.weights, candidate.backbone.preprocessing),
            size_was_asked=False,
            placement=Placement((ranks.device,), job.workers),
            seed=0,
            unreadable=job.unreadable,
        )
        began = time.perf_counter()
        found = ranks.on_first(lambda: self._probe.measure(candidate.role, candidate.name, head_job, held_out))
        if held_out and candidate.role in ("start", "untrained"):
            self.final_seconds = time.perf_counter() - began
        return found

    def compare(self, models: Sequence[HeadMeasurement]) -> HeadComparison:
        job = self.job
        assert job.val
        table = self.table_type.of(models, self.task.probe_metric, self._probe.held_out(), len(self._train))
        train = int(self.task.probe_images(job.train, job.settings.data).sum())
        table.sampled_from = (train, int(self.task.has_targets(job.val).sum()))
        return table

    def _sample(self, images: Source, usable: np.ndarray) -> np.ndarray:
        order = sampling_order(images)
        return np.sort(order[usable[order]][: self._most_images()])

    def _checksum(self, images: Source, start: int) -> int:
        return zlib.crc32(self.task.targets_text(images).encode(), images.index.checksum(start))

    def _image_gflop(self) -> float:
        job = self.job
        weights = Pretrained("", job.architecture, {}, Preprocessing.of(job.settings))
        return self.task.probe_gflop(Backbone(weights), job.survey)

    def _most_images(self) -> int:
        affordable = max(_LEAST_IMAGES, math.ceil(_MOST_GFLOP / max(self._image_gflop(), 1e-6)))
        return min(self.job.settings.monitor.head_images, affordable)

    def _seconds_for_each(self, costs: PassCosts) -> float:
        # The start, the last weights and each rival see both parts. Earlier checkpoints see only the training part.
        return self._image_gflop() / costs.speed * (2 * (2 + costs.rivals) + costs.checkpoints - 1)


def probed_by_its_head(own: Own) -> Own:
    """Give a task its prober and its judge."""

    class Table(HeadComparison):
        key = own.name
        measure = own.probe_metric.title

        def __reduce__(self) -> tuple[Any, ...]:
            return _table_of, (own, self.model_dump())  # Pickle cannot find a local class by its name.

    class OwnProber(HeadProber):
        task = own
        table_type = Table
        probes = default_probes = (own.name,)

    class OwnJudge(HeadJudge):
        task = own
        table_type = Table
        curve = counted_as = own.name
        evidence = own.evidence

    own.prober = OwnProber
    own.judge = OwnJudge
    return own


def _table_of(task: type[ProbedTask], fields: Mapping[str, Any]) -> ProbeTable:
    assert task.judge
    return task.judge.table_type(**fields)
