"""The task itself. Its parts are in the other files of this folder."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from tutee.config.settings import Reading
from tutee.data.boxes.reading import BoxReader
from tutee.data.images.picture import Picture
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.data.tables.headings import PREDICTION
from tutee.data.windows import PaddedWindows
from tutee.evaluation.box_matching import AP50, CLASS, CONFIDENCE, OBJECT, OUTCOMES, RIGHT
from tutee.evaluation.orders import Order
from tutee.evaluation.scores import HeldOut
from tutee.features.backbone import Backbone
from tutee.features.extractor import Extractor
from tutee.features.network import FeatureSpec
from tutee.nets.box_head import BoxHead
from tutee.system import keyed, terminal
from tutee.system.errors import InputError, some
from tutee.tasks.answer_files import Row
from tutee.tasks.base import FitJob, Fitted, HeadJob, checked_probability
from tutee.tasks.boxes.box_files import SIDES, BoxTable
from tutee.tasks.boxes.detecting import LEAST_CONFIDENCE, MOST_CANDIDATES, SAME_OBJECT, Detections, Detector, joined
from tutee.tasks.boxes.fitting import FittedDetector, fine_tuned, on_frozen_backbone
from tutee.tasks.boxes.objective import BoxLoss
from tutee.tasks.boxes.scale import USUAL_PIXELS, whole_image_input
from tutee.tasks.boxes.tally import BoxTally, DetectorScores
from tutee.tasks.boxes.truth import read_annotated
from tutee.tasks.head_probe.measuring import probed_by_its_head
from tutee.tasks.head_probe.task import ProbedTask
from tutee.tasks.tally import Answer
from tutee.tasks.windowed import WindowedImages, by_image
from tutee.tasks.windows_on_card import windows_code

_CLASSES_ON_CARD = 20
_THRESHOLD_IMAGES = 32
_USUAL_THRESHOLD = 0.4
_HIGHEST_THRESHOLD = 0.5  # A head is surer of the images that it has learnt than of new ones.


@probed_by_its_head
class Detection(ProbedTask):
    """A small head on the grids of several depths, run on the whole image or on windows that cover it."""

    name = "detection"
    target = "box"
    evidence = "images with boxes"
    column = "boxes"
    metric = AP50
    probe_metric = AP50
    own_settings = ()
    writer = BoxTable()
    scores_type = DetectorScores
    output_names = ("corners", "confidences")
    objective = BoxLoss

    windows: PaddedWindows
    depths: tuple[str, ...] | None
    threshold: float = _USUAL_THRESHOLD
    """The confidence from which a table has a box."""
    least_ranked: float = LEAST_CONFIDENCE
    """The same for COCO results."""

    @classmethod
    def varies(cls, images: Source, data: Reading) -> bool:
        reader = BoxReader(images)
        return any(len(reader.annotation(number).boxes.names) for number in range(len(images)))

    @classmethod
    def check_targets(cls, images: Source, data: Reading) -> None:
        annotated = read_annotated(images, data.limits, {})
        if not any(len(image.boxes.names) for image in annotated):
            raise InputError(f"no image of {images.location} has a box")

    @classmethod
    def targets_text(cls, images: Source) -> str:
        annotations = map(BoxReader(images).annotation, range(len(images)))
        return ascii([[field.tolist() for field in annotation.boxes] for annotation in annotations])

    @classmethod
    def probe_gflop(cls, backbone: Backbone, survey: Survey) -> float:
        return 1.5 * backbone.showing_all(whole_image_input(backbone, survey.typical_size, USUAL_PIXELS)).cost.gflop

    @classmethod
    def fit(cls, job: FitJob) -> Fitted:
        if job.split.val:  # A bad annotation is refused before the work.
            read_annotated(job.split.val, job.backbone.preprocessing.pixel_format, job.unreadable)
        found = on_frozen_backbone(job)
        if job.fine_tuner:
            found = fine_tuned(job, job.fine_tuner, found, _THRESHOLD_IMAGES + len(job.split.val or ()))
        task = cls._of(found)
        task = task.model_copy(update={"threshold": task._best_threshold(job, found)})
        description = f"A table from `tutee predict` has the boxes from a confidence of {task.threshold:.2f}."
        return Fitted(task, found.backbone, len(found.annotated), description=description)

    @classmethod
    def fit_head(cls, job: HeadJob) -> Fitted:
        found = on_frozen_backbone(job)
        return Fitted(cls._of(found), found.backbone, len(found.annotated))

    @classmethod
    def _of(cls, found: FittedDetector) -> Self:
        return cls(state=found.head, classes=found.classes, windows=found.windows, depths=found.depths)

    def _best_threshold(self, job: HeadJob, found: FittedDetector) -> float:
        """Return the confidence of the best F1 on some training images."""
        numbers = np.array([image.number for image in found.annotated])
        numbers = np.sort(numbers[keyed.permutation(len(numbers), "threshold")[:_THRESHOLD_IMAGES]])
        held_out = HeldOut(job.train.groups(), job.train.twinned())
        tally = self.tally(job.train, held_out, job.data, found.backbone.preprocessing)
        extractor = Extractor(found.backbone, job.placement, self.features)
        with terminal.waiting("Choosing the threshold"):
            rows = np.concatenate(list(map(tally.statistics, self.answers(extractor, job.train, numbers, {}))))
        rows = rows[rows[:, CLASS] >= 0]
        answers = rows[rows[:, CONFIDENCE] != OBJECT]
        is_right = answers[:, OUTCOMES][:, 0] == RIGHT
        if not is_right.any():
            return _USUAL_THRESHOLD
        best = Order(answers[:, CONFIDENCE], is_right).best_threshold(all_positives=len(rows) - len(answers))
        return round(min(best, _HIGHEST_THRESHOLD), 3)

    @property
    def features(self) -> FeatureSpec:
        return FeatureSpec("dense", self.depths)

    def head(self) -> nn.Module:
        levels = sum(name.startswith("projections.") and name.endswith(".weight") for name in self.state)
        widths = [self.state[f"projections.{level}.weight"].shape[1] for level in range(levels)]
        with torch.device("meta"):
            head = BoxHead(widths, len(self.classes))
        head.load_state_dict(self.state, assign=True)
        return head.requires_grad_(False).eval()

    def answers(
        self, extractor: Extractor, images: Source, numbers: np.ndarray, unreadable: dict[str, str]
    ) -> Iterator[Answer]:
        preprocessing = extractor.backbone.preprocessing
        windowed = WindowedImages(images, numbers, preprocessing, self.windows, extractor.placement.workers, unreadable)
        for image, outputs in by_image(extractor, windowed, self.head().to(extractor.placement.device)):
            found = joined(outputs, self.windows.boxes(image.shape), image.shape)
            yield Answer(image.number, Detections(found, image.shape, image.orientation))

    def with_threshold(self, threshold: float) -> Self:
        return self.model_copy(update=dict.fromkeys(("threshold", "least_ranked"), checked_probability(threshold)))

    def describe(self, output: Detections) -> Row:
        boxes = [
            {PREDICTION: self.classes[own], "confidence": confidence} | dict(zip(SIDES, corners, strict=True))
            for own, corners, confidence in zip(*(field.tolist() for field in output.found), strict=True)
        ]
        return {
            "boxes": [box for box in boxes if box["confidence"] >= self.threshold],
            "ranked": [box for box in boxes if box["confidence"] >= self.least_ranked],
            "size": output.size,
            "orientation": output.orientation,
        }

    def tally(self, images: Source, held_out: HeldOut, data: Reading, preprocessing: Preprocessing) -> BoxTally:
        return BoxTally(images, held_out, self.classes, self.threshold, preprocessing.pixel_format)

    def module(self, backbone: nn.Module, preprocessing: Preprocessing) -> Detector:
        return Detector(backbone, self.head(), preprocessing, self.features).eval()

    def predict_picture(self, module: nn.Module, picture: Picture, preprocessing: Preprocessing) -> list[Row]:
        assert isinstance(module, Detector)
        return self.describe(module.detect(picture, self.windows))["boxes"]

    def onnx_metadata(self) -> dict[str, Any]:
        return {"classes": self.classes, "threshold": self.threshold, "windows": self.windows.model_dump()}

    def onnx_usage(self, preprocessing: Preprocessing) -> str:
        return f"""{windows_code(self.windows)}
classes = {self.classes!r}

def overlap(one, other):
    sides = np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])
    shared = sides.clip(0).prod()
    return shared / ((one[2:] - one[:2]).prod() + (other[2:] - other[:2]).prod() - shared)

def predict(image, threshold={self.threshold!r}):
    candidates = []
    for window, origin, own in windows(image):
        shares, confidences = run(window)
        corners = (shares * (window.shape[1::-1] * 2) + origin * 2).clip(0, image.shape[1::-1] * 2)
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        is_own = ((own[:2] <= centres) & (centres < own[2:]) & (corners[:, :2] < corners[:, 2:])).all(1)
        least = max(threshold, np.sort(confidences, None)[-{MOST_CANDIDATES}:][0])
        for point, place in np.argwhere((confidences >= least) & is_own[:, None]):
            candidates.append((confidences[point, place], classes[place], corners[point]))
    kept = []
    for confidence, name, box in sorted(candidates, key=lambda candidate: -candidate[0]):
        if all(name != other_name or overlap(box, other) <= {SAME_OBJECT} for other_name, _, other in kept):
            kept.append((name, confidence, box))
    columns = {(PREDICTION, "confidence", *SIDES)!r}
    return [dict(zip(columns, (name, confidence, *box))) for name, confidence, box in kept]
"""

    def hub_tag(self) -> str:
        return "object-detection"

    def purpose(self) -> str:
        return (
            f"A detector, exported by tutee, for {len(self.classes)} classes ({some(self.classes, _CLASSES_ON_CARD)}). "
            "For each point of a window it gives a box, in shares of the window's sides, and each class's confidence. "
            "The code below cuts an image into such windows, and keeps one box for each object."
        )
