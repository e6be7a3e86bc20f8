"""The task itself. Its parts are in the other files of this folder."""

import logging
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import nn

from tutee.config.limits import USUAL
from tutee.config.settings import Reading
from tutee.data.catalogue.split import Split
from tutee.data.images.picture import Picture
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.data.tables.headings import PREDICTION
from tutee.data.windows import ShapedWindows
from tutee.evaluation.conformal import groups_needed
from tutee.evaluation.scores import HeldOut
from tutee.features.backbone import Backbone
from tutee.features.extractor import Extractor
from tutee.features.network import FeatureSpec
from tutee.system.errors import InputError, some
from tutee.tasks.anomalies.bank import PatchBank
from tutee.tasks.anomalies.fitting import FALSE_ALARMS, choose_windows, fit_bank
from tutee.tasks.anomalies.inspecting import Inspected, Inspector, heat_map
from tutee.tasks.anomalies.planted import Planted
from tutee.tasks.anomalies.tally import AUROC, AnomalyScores, AnomalyTally, heat_card
from tutee.tasks.anomalies.truth import DEFECTIVE, GOOD, UNKNOWN, good_images, good_label, sounds_good, states
from tutee.tasks.answer_files import AnswerTable, Row
from tutee.tasks.base import Claim, FitJob, Fitted, HeadJob
from tutee.tasks.head_probe.measuring import probed_by_its_head
from tutee.tasks.head_probe.task import ProbedTask
from tutee.tasks.panels import ReportPanel, Strips
from tutee.tasks.tally import Answer
from tutee.tasks.windowed import WindowedImages, by_image
from tutee.tasks.windows_on_card import windows_code

logger = logging.getLogger(__name__)

_SUSPECTS_SHOWN = 8


@probed_by_its_head
class Anomalies(ProbedTask):
    """A bank of good patches. An image's score says how far its oddest patches are from all of those."""

    name = "anomaly"
    target = "label"
    evidence = "good images with made-up defects"
    column = "label"
    metric = AUROC
    probe_metric = AUROC
    own_settings = ("good", "shrink")
    reads_masks = True
    writer = AnswerTable({PREDICTION: str, "score": float})
    scores_type = AnomalyScores
    output_names = ("score", "map")
    draws_maps = True

    windows: ShapedWindows
    depths: tuple[str, ...] | None
    good: str | None
    """The label of the good training images."""
    threshold: float
    false_alarms: float | None
    """The rate that the threshold promises, or None for the user's own threshold."""

    @classmethod
    def has_targets(cls, images: Source) -> np.ndarray:
        return super().has_targets(images) | images.has_mask()

    @classmethod
    def learns_from(cls, images: Source) -> np.ndarray:
        return np.ones(len(images), bool)

    @classmethod
    def claim(cls, split: Split, data: Reading) -> Claim:
        return Claim.ASKED if cls.can_judge(split.train, data) else Claim.NONE

    @classmethod
    def can_judge(cls, train: Source, data: Reading) -> bool:
        return data.good is not None or (len(train.classes) == 1 and sounds_good(train.classes[0]))

    @classmethod
    def varies(cls, images: Source, data: Reading) -> bool:
        return {GOOD, DEFECTIVE} <= set(states(images, data.good, data.limits).tolist())

    @classmethod
    def probe_images(cls, train: Source, data: Reading) -> np.ndarray:
        return good_images(train, data.good, data.limits)

    @classmethod
    def with_targets(cls, aside: Source, data: Reading) -> Source:
        return Planted(aside, good_label(aside, data.good) or "good")

    @classmethod
    def probe_gflop(cls, backbone: Backbone, survey: Survey) -> float:
        windows = choose_windows(backbone, survey.sizes, asked=False, shrink=None)
        boxes = windows.boxes(survey.typical_size)
        return 1.5 * len(boxes) * backbone.showing_all(windows.input_size(boxes[0].shape)).cost.gflop

    @classmethod
    def fit(cls, job: FitJob) -> Fitted:
        return cls.fit_head(job)

    @classmethod
    def fit_head(cls, job: HeadJob) -> Fitted:
        found = fit_bank(job)
        task = cls(
            state=found.bank.state_dict(),
            windows=found.windows,
            depths=found.backbone.dense_depths,
            good=good_label(job.train, job.data.good),
            threshold=found.threshold.value,
            false_alarms=found.threshold.rate,
        )
        description = f"An image is anomalous if its score is above {task.threshold:.4g}. {task._promise()}"
        panels = task._point_out(found.suspects, job, found.backbone)
        return Fitted(task, found.backbone, found.train_images, description=description, panels=panels)

    def _promise(self) -> str:
        assert self.false_alarms
        if self.false_alarms <= FALSE_ALARMS:
            return f"That promises at most {FALSE_ALARMS:.0%} false alarms on new images like the good ones."
        promised = "no rate of" if self.false_alarms == 1 else f"only at most {self.false_alarms:.1%}"
        return (
            f"So few good images promise {promised} false alarms; {groups_needed(FALSE_ALARMS)} independent ones "
            f"promise {FALSE_ALARMS:.0%}."
        )

    def _point_out(self, suspects: dict[int, float], job: HeadJob, backbone: Backbone) -> list[ReportPanel]:
        if not suspects:
            return []
        worst = sorted(suspects, key=suspects.__getitem__, reverse=True)
        paths = some(map(job.train.path, worst), 20)
        logger.warning(f"{len(worst):,} training images do not look good, and are left out: {paths}.")
        extractor = Extractor(backbone, job.placement, self.features)
        pixel_format = backbone.preprocessing.pixel_format
        cards = [
            heat_card(
                job.train, number, output, self.threshold, pixel_format, f"{suspects[number]:.1f} times the usual score"
            )
            for number, output in self.answers(extractor, job.train, np.array(worst[:_SUSPECTS_SHOWN]), {})
        ]
        explanation = "These stand far out from the other training images. Images like them will be flagged."
        return [ReportPanel("suspects", "Training images that do not look good", explanation, [Strips(cards, {})])]

    @property
    def features(self) -> FeatureSpec:
        return FeatureSpec("dense", self.depths)

    def head(self) -> nn.Module:
        return PatchBank.of_state(self.state)

    def answers(
        self, extractor: Extractor, images: Source, numbers: np.ndarray, unreadable: dict[str, str]
    ) -> Iterator[Answer]:
        preprocessing = extractor.backbone.preprocessing
        windowed = WindowedImages(images, numbers, preprocessing, self.windows, extractor.placement.workers, unreadable)
        for image, maps in by_image(extractor, windowed, self.head().to(extractor.placement.device)):
            yield Answer(image.number, Inspected.of(maps, self.windows, image.shape))

    def with_threshold(self, threshold: float) -> Self:
        if not 0 < threshold < math.inf:
            raise InputError(f"--threshold must be a score above 0; this run's own is {self.threshold:.4g}")
        return self.model_copy(update={"threshold": threshold, "false_alarms": None})

    def describe(self, output: Inspected) -> Row:
        return {PREDICTION: "anomalous" if output.score > self.threshold else "normal", "score": output.score}

    def heat_map(self, output: Inspected) -> Image.Image:
        return heat_map(output.pixels(), self.threshold)

    def caveats(self) -> Iterator[str]:
        if self.false_alarms and self.false_alarms > FALSE_ALARMS:
            yield self._promise()

    def scorable(self, images: Source, chosen: np.ndarray) -> np.ndarray:
        return chosen & (states(images, self.good, USUAL) != UNKNOWN)

    def why_unscorable(self, images: Source, chosen: np.ndarray) -> str:
        if images.classes:
            return f"none of the labels ({some(images.classes)}) says '{self.good or 'good'}'"
        return super().why_unscorable(images, chosen)

    def tally(self, images: Source, held_out: HeldOut, data: Reading, preprocessing: Preprocessing) -> AnomalyTally:
        return AnomalyTally(images, held_out, self.good, self.threshold, preprocessing.pixel_format)

    def module(self, backbone: nn.Module, preprocessing: Preprocessing) -> Inspector:
        return Inspector(backbone, self.head(), preprocessing, self.features).eval()

    def predict_picture(self, module: nn.Module, picture: Picture, preprocessing: Preprocessing) -> Row:
        assert isinstance(module, Inspector)
        inspected = module.inspect(picture, self.windows)
        return {**self.describe(inspected), "map": inspected.pixels()}

    def onnx_metadata(self) -> dict[str, Any]:
        return {"threshold": self.threshold, "size_step": self.windows.step, "window_span": self.windows.span}

    def scored_by(self, data: Reading) -> Self:
        return self.model_copy(update={"good": data.good or self.good})

    def check_takes_int8(self) -> None:
        raise InputError(
            "int8's rounding would count as an anomaly, and break the threshold; leave out --precision int8"
        )

    def onnx_usage(self, preprocessing: Preprocessing) -> str:
        step = self.windows.step
        sizing = f"size = {self.windows.size}"
        if step:
            zoom = f"min(np.divide({self.windows.size}, np.maximum(shape, {self.windows.span})))"
            sizing = f"zoom = {zoom}\n        size = [max(2, round(side * zoom / {step})) * {step} for side in shape]"
        return f"""{windows_code(self.windows)}
def predict(image, threshold={self.threshold!r}):
    score, heat = 0, np.empty(image.shape[:2], 'float32')
    for window, (x, y), (left, top, right, bottom) in windows(image):
        shape = window.shape[:2]
        {sizing}
        own_score, own_heat = run(window, size)
        score = max(score, own_score)
        own_heat = np.array(Image.fromarray(own_heat).resize(shape[::-1], Image.BILINEAR))
        heat[top:bottom, left:right] = own_heat[top - y : bottom - y, left - x : right - x]
    return {{'prediction': 'anomalous' if score > threshold else 'normal', 'score': score, 'map': heat}}
"""

    def purpose(self) -> str:
        return (
            "An anomaly detector, exported by tutee with its bank of good patches. It gives a score and a heat map, "
            f"and an image is anomalous above {self.threshold:.4g}. The code below cuts a large image into windows."
        )
