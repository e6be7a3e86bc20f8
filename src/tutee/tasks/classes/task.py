"""The task itself. Its parts are in the other files of this folder."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from tutee.config.settings import Reading
from tutee.data.catalogue.split import Split
from tutee.data.images.picture import Picture
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.tables.headings import PREDICTION
from tutee.evaluation.familiarity import Familiarity
from tutee.evaluation.scores import ACCURACY, HeldOut
from tutee.features.network import FeatureSpec
from tutee.model_io.fitted_folder import TimmClassifier
from tutee.system.errors import some
from tutee.tasks.answer_files import AnswerTable, Row
from tutee.tasks.base import Claim, FitJob, Fitted, Rival, Task
from tutee.tasks.classes.fitting import Classifier, fit_classifier
from tutee.tasks.classes.judge import LabelJudge
from tutee.tasks.classes.labels import known_labels, unknown_labels
from tutee.tasks.classes.objective import CrossEntropy
from tutee.tasks.classes.prober import LabelProber
from tutee.tasks.classes.tally import ClassifierScores, LabelTally

logger = logging.getLogger(__name__)

_CLASSES_ON_CARD = 20


class ClassOutput(NamedTuple):
    """What the head makes of one image."""

    logits: Tensor
    unfamiliar: bool | None
    """None from a head that has no threshold for it."""


class Classification(Task):
    """A linear layer on pooled features, whose softmax is each class's probability."""

    name = "classification"
    target = "label"
    metric = ACCURACY
    writer = AnswerTable({PREDICTION: str, "confidence": float, "unfamiliar": bool})
    scores_type = ClassifierScores
    objective = CrossEntropy
    prober = LabelProber
    judge = LabelJudge

    calibrated: bool = False
    commonest: int | None = None
    """The class that most training images have."""
    depths: tuple[str, ...] = ()
    """The stages whose means it reads before the pooled feature. With any, `state` has a second layer for timm."""

    @classmethod
    def has_targets(cls, images: Source) -> np.ndarray:
        return images.index.column("label").codes >= 0

    @classmethod
    def claim(cls, split: Split, data: Reading) -> Claim:
        has_classes = len(split.train.classes) >= 2
        # Labels that were given and cannot be used are this task's to explain.
        is_for_others = split.catalogue.has_target().any() and not split.catalogue.has_mask().any()
        if data.labels and (has_classes or (split.catalogue.no_classes and not is_for_others)):
            return Claim.ASKED
        return Claim.HAS_TARGETS if has_classes else Claim.NONE

    @classmethod
    def classes_in(cls, images: Source) -> list[str]:
        return images.classes

    @classmethod
    def fit(cls, job: FitJob) -> Fitted:
        fitting = fit_classifier(job)
        kept = fitting.kept
        rivals = [
            Rival(title, cls._of(rival, job), rival.backbone, rival.cross_validated)
            for title, rival in fitting.rivals.items()
        ]
        return Fitted(
            task=cls._of(kept, job),
            backbone=kept.backbone,
            train_images=fitting.train_images,
            regularisation=kept.strength,
            cross_validated=kept.cross_validated,
            description=fitting.description,
            rivals=rivals,
            to_label=fitting.to_label,
            unlabelled=fitting.unlabelled,
        )

    @classmethod
    def _of(cls, classifier: Classifier, job: FitJob) -> Self:
        state = classifier.layer._asdict()
        if classifier.pooled_layer:
            state |= {f"pooled.{name}": tensor for name, tensor in classifier.pooled_layer._asdict().items()}
        if classifier.familiarity:
            state |= classifier.familiarity._asdict()
        train = job.split.train
        labels = train.labels(train.classes)
        return cls(
            state=state,
            classes=train.classes,
            tile=job.data.tile,
            calibrated=classifier.calibrated,
            commonest=int(np.bincount(labels[labels >= 0]).argmax()),
            depths=classifier.depths,
        )

    @property
    def features(self) -> FeatureSpec:
        return FeatureSpec("pooled", self.depths or None)

    @property
    def _familiarity(self) -> Familiarity | None:
        if "bank" not in self.state:
            return None
        return Familiarity(*(self.state[name] for name in Familiarity._fields))

    def outputs(self, head: nn.Module, features: Tensor) -> Iterator[ClassOutput]:
        unfamiliar: list[bool | None] = [None] * len(features)
        if self._familiarity:
            unfamiliar = self._familiarity.is_unfamiliar(features.float()).tolist()
        return map(ClassOutput, head(features).float().cpu(), unfamiliar)

    def describe(self, output: ClassOutput) -> Row:
        confidence, place = output.logits.softmax(0).max(0)
        return {PREDICTION: self.classes[int(place)], "confidence": float(confidence), "unfamiliar": output.unfamiliar}

    def caveats(self) -> Iterator[str]:
        if not self.calibrated:
            yield "The run had too few labels to calibrate its confidences."
        if self._familiarity is None:
            yield 'The column "unfamiliar" is empty. To fill it, fit again, with labels from two groups or more.'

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
        output = self.output_for(module, picture, preprocessing)
        probabilities = dict(zip(self.classes, output.logits.softmax(0).tolist(), strict=True))
        return {**self.describe(output), "probabilities": probabilities}

    def timm_classifier(self) -> TimmClassifier:
        prefix = "pooled." if self.depths else ""
        return TimmClassifier(self.state[f"{prefix}weight"], self.state[f"{prefix}bias"], self.classes)

    def onnx_metadata(self) -> dict[str, Any]:
        return {"classes": self.classes}

    def hub_tag(self) -> str:
        return "image-classification"

    def purpose(self) -> str:
        names = some(self.classes, _CLASSES_ON_CARD)
        return f"A classifier, exported by tutee, that gives logits for {len(self.classes)} classes ({names})."
