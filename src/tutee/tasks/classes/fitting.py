"""Fitting a classifier, on a frozen backbone or by fine-tuning."""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch

from tutee.data.catalogue.split import Split, check_classes
from tutee.data.groups.held_out import split_by_group
from tutee.data.sources.derived import Subset
from tutee.evaluation.calibration import best_sharpness
from tutee.evaluation.solver import Linear, cross_validated
from tutee.features.backbone import Backbone
from tutee.system import keyed, terminal
from tutee.system.errors import InputError, some
from tutee.tasks.base import FitJob
from tutee.tasks.classes.objective import CrossEntropy
from tutee.tasks.classes.turns import harmful_turns
from tutee.tasks.objective import FineTuner, TuningPlan

logger = logging.getLogger(__name__)

# A default fine-tuning sees this many images, within these numbers of epochs.
_IMAGES_SEEN = 40_000
_MIN_EPOCHS = 3
_MAX_EPOCHS = 30
_MAX_BATCH = 32

_MIN_CALIBRATION_IMAGES = 20
_MAX_CALIBRATION_IMAGES = 400
_MIN_CALIBRATED_CLASS = 10


class Classifier(NamedTuple):
    """What fitting gave."""

    backbone: Backbone
    layer: Linear
    calibrated: bool
    commonest: int
    train_images: int
    strength: float | None = None
    cross_validated: float | None = None


def fit_classifier(job: FitJob) -> Classifier:
    check_classes(job.split.train, job.data)
    _check_two_classes(job.split)
    labels = job.split.train.labels(job.split.train.classes)
    if job.fine_tuner:
        classifier = _fine_tuned(job, job.fine_tuner, labels)
    else:
        classifier = _on_frozen_backbone(job, labels)
    if not classifier.calibrated:
        logger.info("There are too few labels to calibrate the confidences.")
    return classifier


def _check_two_classes(split: Split) -> None:
    classes = split.train.classes
    if len(classes) < 2:
        found = f"only '{classes[0]}'" if classes else "no labels"
        raise InputError(
            split.catalogue.no_classes
            or f"a classifier needs two classes or more, and the training images have {found}; "
            "give one folder for each class, or --labels"
        )
    if split.val and (unknown := sorted(set(split.val.classes) - set(classes))):
        raise InputError(
            f"the held-out images have classes that no training image has ({some(unknown)}); "
            "add training images of those, or leave them out with --exclude"
        )


def _commonest(labels: np.ndarray) -> int:
    return int(np.bincount(labels[labels >= 0]).argmax())


def _on_frozen_backbone(job: FitJob, labels: np.ndarray) -> Classifier:
    train = job.split.train
    features = job.pooled_features(np.flatnonzero(labels >= 0))
    targets = torch.from_numpy(labels[features.numbers])
    present = set(targets.tolist())
    if lost := [name for place, name in enumerate(train.classes) if place not in present]:
        path, reason = next(iter(job.unreadable.items()))
        raise InputError(f"no training image of {some(lost)} can be read; {path}: {reason}")

    with terminal.waiting("Fitting the head"):
        groups = train.groups()[features.numbers]
        fitted = cross_validated(
            features.values, targets, groups, len(train.classes), seed=job.seed, device=job.placement.device
        )
    accuracy = None
    if len(fitted.judged):
        accuracy = float((fitted.logits.argmax(1) == targets[fitted.judged]).double().mean())
    return Classifier(
        backbone=job.backbone,
        layer=fitted.layer,
        calibrated=accuracy is not None,
        commonest=_commonest(labels),
        train_images=len(features.numbers),
        strength=fitted.strength,
        cross_validated=accuracy,
    )


def _fine_tuned(job: FitJob, fine_tuner: FineTuner, labels: np.ndarray) -> Classifier:
    source = job.split.train
    train, calibration = _set_aside(job, labels)
    epochs = min(_MAX_EPOCHS, max(_MIN_EPOCHS, math.ceil(_IMAGES_SEEN / len(train))))
    batch_size = min(_MAX_BATCH, max(2, len(train) // 4))
    plan = TuningPlan(
        start=job.backbone,
        objective=CrossEntropy.for_labels(labels[train], source.classes),
        images=Subset(source, train),
        settings={
            "train": {"epochs": epochs, "batch_size": batch_size},
            "views": harmful_turns(source, train, job.backbone.preprocessing.pixel_format),
        },
        images_after=len(calibration) + len(job.split.val or ()),
    )
    backbone, head = fine_tuner(plan)

    layer = Linear(**head)
    if len(calibration):
        features = job.pooled_features(calibration, backbone)
        factor = best_sharpness(layer(features.values), torch.from_numpy(labels[features.numbers])).factor
        layer = Linear(layer.weight * factor, layer.bias * factor)
    return Classifier(backbone, layer, len(calibration) > 0, _commonest(labels), len(train))


def _set_aside(job: FitJob, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the images to train on, and those that calibrate the confidences: up to a tenth of each large class."""
    labelled = np.flatnonzero(labels >= 0)
    if job.resumed_images is not None:
        return job.resumed_images, np.setdiff1d(labelled, job.resumed_images)
    train, calibration = split_by_group(
        job.split.train.groups()[labelled],
        keyed.key(job.seed, "calibration", labelled),
        share=0.1,
        labels=labels[labelled],
        at_most=_MAX_CALIBRATION_IMAGES,
        smallest_class=_MIN_CALIBRATED_CLASS,
    )
    if len(calibration) < _MIN_CALIBRATION_IMAGES:
        return labelled, labelled[:0]
    return labelled[train], labelled[calibration]
