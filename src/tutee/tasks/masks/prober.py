"""`tutee eval --probe segmentation`."""

from collections.abc import Mapping
from typing import Any

from tutee.features.backbone import Backbone
from tutee.system.columns import aligned
from tutee.system.errors import InputError
from tutee.tasks.base import Task
from tutee.tasks.masks.images import MaskedParts
from tutee.tasks.masks.probe import MaskProbe
from tutee.tasks.masks.segmenting import choose_windows
from tutee.tasks.masks.table import MaskComparison, MaskOverlaps
from tutee.tasks.objective import FineTuner
from tutee.tasks.probe_table import ALL_TWINNED, Role
from tutee.tasks.prober import Probed, ProbeJob, Prober

_CLASSES_SHOWN = 12


class MaskProber(Prober):
    """Covers the images with the windows that `tutee fit` would choose."""

    probes = ("segmentation",)
    table_type = MaskComparison
    needs_whole_images = True

    def __init__(self, job: ProbeJob) -> None:
        super().__init__(job)
        parts = MaskedParts.of(job.split)
        if parts.val is None:
            raise InputError("no held-out image has a mask; give their folder with --masks too")
        if job.val.twinned()[parts.val.numbers].all():
            raise InputError(ALL_TWINNED)
        self.train_numbers = parts.train.numbers
        self._probe = MaskProbe(parts, job.seed, job.unreadable)
        self._measured: list[MaskOverlaps] = []

    def measure(
        self, role: Role, name: str, backbone: Backbone, fitted: Task | None, fine_tuner: FineTuner | None
    ) -> None:
        job = self.job
        if not self._measured:
            self._probe.parts.check(backbone.preprocessing, job.placement.workers, job.unreadable)
        windows = choose_windows(backbone, job.survey, job.size_was_asked, job.data.shrink, fitted)
        self._measured.append(self._probe.measure(role, name, backbone, windows, job.placement))

    def conclude(self) -> Probed:
        table = self._probe.compare(self._measured)
        shown = {"miou", "interval", "per_class"}
        return Probed(table, [{"segmentation": entry.model_dump(include=shown)} for entry in table.entries], {})

    @classmethod
    def lines(cls, result: Mapping[str, Any]) -> list[str]:
        table = MaskComparison(**result[MaskComparison.key])
        return [*table.lines(), "", *aligned(table.class_rows(_CLASSES_SHOWN))]
