"""Judging a run by its masks, with the segmentation probe on some of them."""

import time
import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np

from tutee.data.masks.survey import survey_masks
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.windows import Windows
from tutee.features.backbone import Backbone
from tutee.features.cost import cost_of
from tutee.features.crops import CropSet
from tutee.features.input_size import DENSE_PROBE, input_size
from tutee.features.placement import Placement
from tutee.nets.backbones.adaptor import Size
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import adaptor_for, fitted
from tutee.nets.backbones.levels import dense_levels
from tutee.system import keyed
from tutee.tasks.judge import Affordable, Candidate, Judge, JudgeJob, PassCosts, Ranks
from tutee.tasks.masks.images import MaskedImages, MaskedParts
from tutee.tasks.masks.probe import MaskProbe
from tutee.tasks.masks.table import MaskComparison, MaskOverlaps

_MIN_MASKS = 4
_BUDGET_SHARE = 0.12
_MIN_AFFORDED_MASKS = 16
_HEAD_SECONDS = 0.02  # For each image, beside the backbone's pass.
_COVERED_BY_THE_MASKS = {"labels", "ignored_labels", "instances"}  # By their own checksum, and by the values.


class MaskJudge(Judge):
    """Each image is seen whole. The first rank measures for all."""

    table_type = MaskComparison
    measurement_type = MaskOverlaps
    curve = "miou"
    evidence = "masks"
    counted_as = "masks"
    is_cheap = False

    _probe: MaskProbe

    @classmethod
    def for_run(cls, job: JudgeJob) -> Self | None:
        if min(job.settings.monitor.mask_images, len(job.train.masked())) < _MIN_MASKS:
            return None
        if job.selects or (job.val and len(job.val.masked())):
            return cls(job)
        return None

    def afford(self, costs: PassCosts, budget: float) -> Affordable:
        each = self._seconds_for_each(costs)
        images = min(
            self.job.settings.monitor.mask_images, max(_MIN_AFFORDED_MASKS, int(_BUDGET_SHARE * budget / each))
        )
        return Affordable({"mask_images": images}, images * each)

    def expected_seconds(self, costs: PassCosts) -> float:
        return self._seconds_for_each(costs) * min(len(self.job.train), self.job.settings.monitor.mask_images)

    def prepare(self) -> None:
        job = self.job
        numbers = self._sample(job.train)
        survey = survey_masks(job.train, numbers.tolist(), job.settings.data)
        self._check_has_grids()
        val = None
        if job.val and len(held_out := self._sample(job.val)):
            val = MaskedImages(job.val, held_out, survey.code, strict=False)
        parts = MaskedParts(MaskedImages(job.train, numbers, survey.code, strict=False), val, survey)

        self._probe = MaskProbe(parts, seed=0, unreadable=job.unreadable, aside=1 / 3)
        self.has_held_out = val is not None
        self.train_images = len(numbers)
        code = survey.code.model_dump_json(exclude=_COVERED_BY_THE_MASKS)
        self.train_checksum = zlib.crc32(code.encode(), survey.checksum)
        self.checksum = 0
        for part in filter(None, (parts.train, parts.val)):
            for image in part.windowed(Preprocessing.of(job.settings), Windows(size=(8, 8)), 0, {}):
                self.checksum = zlib.crc32(image.classes.data, self.checksum)

    def training_sample(self) -> CropSet:
        return CropSet(self.job.train, self._probe.parts.train.numbers, Preprocessing.of(self.job.settings))

    def measure(
        self, ranks: Ranks, candidate: Candidate, held_out: bool = True, all_probes: bool = False
    ) -> MaskOverlaps:
        weights = candidate.backbone.weights
        windows = Windows(size=self._size(weights.architecture, weights.preprocessing.size))
        backbone = Backbone(weights, weights.preprocessing_for(self.job.settings.data, windows.size))
        placement = Placement((ranks.device,), self.job.workers)

        began = time.perf_counter()
        found = ranks.on_first(
            lambda: self._probe.measure(candidate.role, candidate.name, backbone, windows, placement, held_out)
        )
        if held_out and candidate.role in ("start", "untrained"):
            self.final_seconds = time.perf_counter() - began
        return found

    def compare(self, models: Sequence[MaskOverlaps]) -> MaskComparison:
        table = self._probe.compare(list(models))
        assert self.job.val
        available = (len(self.job.train.masked()), len(self.job.val.masked()))
        if max(available) > self.job.settings.monitor.mask_images:
            table.sampled_from = available
        return table

    def _size(self, architecture: Architecture, own: Size) -> Size:
        return input_size(architecture, own, max(self.job.survey.typical_size), DENSE_PROBE)

    def _sample(self, images: Source) -> np.ndarray:
        """Return some of the images that have masks; or none, if all of them have a twin in training."""
        numbers = images.masked()
        numbers = numbers[keyed.permutation(len(numbers), "masks")]
        twinned = images.twinned()[numbers]
        if twinned.all():
            return numbers[:0]
        untwinned_first = numbers[np.argsort(twinned, kind="stable")]
        return np.sort(untwinned_first[: self.job.settings.monitor.mask_images])

    def _check_has_grids(self) -> None:
        channels = self.job.settings.data.channels
        size = self._size(self.job.architecture, self.job.settings.input_size)
        model = fitted(self.job.architecture, size, channels).meta_model
        dense_levels(adaptor_for(model)(model, size), channels)

    def _seconds_for_each(self, costs: PassCosts) -> float:
        """Return what each of `monitor.mask_images` costs over the whole run."""
        settings = self.job.settings
        size = self._size(self.job.architecture, settings.input_size)
        one_pass = cost_of(self.job.architecture, size, settings.data.channels).gflop / costs.speed + _HEAD_SECONDS
        # The start, the last weights and each rival see both parts. Earlier checkpoints see only the training part.
        return one_pass * (2 * (2 + costs.rivals) + costs.checkpoints - 1)
