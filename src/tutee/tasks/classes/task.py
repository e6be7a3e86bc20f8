"""The task itself. Its parts are in the other files of this folder."""

import logging
from typing import Any

import numpy as np
from torch import Tensor, nn

from tutee.config.settings import Reading
from tutee.data.catalogue.split import Split
from tutee.data.images.picture import Picture
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.tables.headings import PREDICTION
from tutee.evaluation.scores import ACCURACY, HeldOut
from tutee.model_io.fitted_folder import TimmClassifier
from tutee.system.errors import some
from tutee.tasks.answer_files import AnswerTable, Row
from tutee.tasks.base import Claim, FitJob, Fitted, Task
from tutee.tasks.classes.fitting import fit_classifier
from tutee.tasks.classes.judge import LabelJudge
from tutee.tasks.classes.labels import known_labels, unknown_labels
from tutee.tasks.classes.objective import CrossEntropy
from tutee.tasks.classes.prober import LabelProber
from tutee.tasks.classes.tally import ClassifierScores, LabelTally

logger = logging.getLogger(__name__)

_CLASSES_ON_CARD = 20


class Classification(Task):
    """A linear layer on the pooled feature, whose softmax is each class's probability."""

    name = "classification"
    target = "label"
    metric = ACCURACY
    writer = AnswerTable({PREDICTION: str, "confidence": float})
    scores_type = ClassifierScores
    objective = CrossEntropy
    prober = LabelProber
    judge = LabelJudge

    calibrated: bool = False
    commonest: int | None = None
    """The class that most training images have."""

    @classmethod
    def has_targets(cls, images: Source) -> np.ndarray:
        return images.index.column("label").codes >= 0

    @classmethod
    def claim(cls, split: Split, data: Reading) -> Claim:
        has_classes = len(split.train.classes) >= 2
        # Labels that were given and cannot be used are this task's to explain.
        if data.labels and (has_classes or split.catalogue.no_classes):
            return Claim.ASKED
        return Claim.HAS_TARGETS if has_classes else Claim.NONE

    @classmethod
    def classes_in(cls, images: Source) -> list[str]:
        return images.classes

    @classmethod
    def fit(cls, job: FitJob) -> Fitted:
        found = fit_classifier(job)
        task = cls(
            state=found.layer._asdict(),
            classes=job.split.train.classes,
            tile=job.data.tile,
            calibrated=found.calibrated,
            commonest=found.commonest,
        )
        return Fitted(task, found.backbone, found.train_images, found.strength, found.cross_validated)

    def describe(self, output: Tensor) -> Row:
        confidence, place = output.softmax(0).max(0)
        return {PREDICTION: self.classes[int(place)], "confidence": float(confidence)}

    def caveat(self) -> str | None:
        return None if self.calibrated else "The run had too few labels to calibrate its confidences."

    def scorable(self, images: Source, chosen: np.ndarray) -> np.ndarray:
        scorable = chosen & (known_labels(images, self.classes) >= 0)
        left_out = int((chosen & self.has_targets(images) & ~scorable).sum())
        if left_out and scorable.any():
            logger.info(
                f"The score leaves out {left_out:,} images whose classes the model does not have, and so cannot get "
                f"right: {some(unknown_labels(images, chosen, self.classes))}."
            )
        return scorable

    def why_unscorable(self, images: Source, chosen: np.ndarray) -> str:
        if unknown := unknown_labels(images, chosen, self.classes):
            return f"no label ({some(unknown)}) is one of the model's classes ({some(self.classes)})"
        return super().why_unscorable(images, chosen)

    def tally(self, images: Source, held_out: HeldOut, data: Reading, preprocessing: Preprocessing) -> LabelTally:
        return LabelTally(images, held_out, self.classes, self.commonest, preprocessing.pixel_format)

    def predict_picture(self, module: nn.Module, picture: Picture, preprocessing: Preprocessing) -> Row:
        logits = self.output_for(module, picture, preprocessing)
        probabilities = dict(zip(self.classes, logits.softmax(0).tolist(), strict=True))
        return {**self.describe(logits), "probabilities": probabilities}

    def timm_classifier(self) -> TimmClassifier:
        return TimmClassifier(self.state["weight"], self.state["bias"], self.classes)

    def onnx_metadata(self) -> dict[str, Any]:
        return {"classes": self.classes}

    def hub_tag(self) -> str:
        return "image-classification"

    def purpose(self) -> str:
        names = some(self.classes, _CLASSES_ON_CARD)
        return f"A classifier, exported by tutee, that gives logits for {len(self.classes)} classes ({names})."
