"""Fitting a classifier, on a frozen backbone or by fine-tuning."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.data.catalogue.split import Split, check_classes
from tutee.data.groups.held_out import split_by_group
from tutee.data.sources.derived import Subset
from tutee.evaluation import suspects
from tutee.evaluation.calibration import best_sharpness
from tutee.evaluation.familiarity import Familiarity
from tutee.evaluation.solver import Linear, place_in_class
from tutee.evaluation.suspects import Ranked
from tutee.features.backbone import Backbone
from tutee.features.components import GRAPH_COMPONENTS, Components
from tutee.features.network import POOLED, FeatureSpec
from tutee.model_io.model_card import public_name
from tutee.system import keyed, terminal
from tutee.system.errors import InputError, some
from tutee.tasks.base import TIMM_RIVAL, FitJob
from tutee.tasks.classes.objective import CrossEntropy
from tutee.tasks.classes.readings import Examples, Head, fit_heads
from tutee.tasks.classes.turns import harmful_turns
from tutee.tasks.judge import sampling_order
from tutee.tasks.objective import FineTuner, TuningPlan
from tutee.tasks.probe_table import size_text

logger = logging.getLogger(__name__)

# A default fine-tuning sees this many images, within these numbers of epochs.
_IMAGES_SEEN = 40_000
_MIN_EPOCHS = 3
_MAX_EPOCHS = 30
_MAX_BATCH = 32

# By default so many unlabelled images are embedded as this work allows, within these numbers.
_UNLABELLED_GFLOP = 30_000
_LEAST_UNLABELLED = 2000
_MOST_UNLABELLED = 20_000

_MOST_IN_BANK = 10_000
_MOST_IN_TUNED_BANK = 2000  # These take a pass of their own.

_LABELS_ALONE = "the labels alone"

_MIN_CALIBRATION_IMAGES = 20
_MAX_CALIBRATION_IMAGES = 400
_MIN_CALIBRATED_CLASS = 10


class Classifier(NamedTuple):
    """A backbone and a layer on its features."""

    backbone: Backbone
    layer: Linear
    calibrated: bool
    depths: tuple[str, ...] = ()
    """The stages that the layer reads before the pooled feature."""
    pooled_layer: Linear | None = None
    """With any of those, the best layer on the pooled feature alone."""
    familiarity: Familiarity | None = None
    strength: float | None = None
    cross_validated: float | None = None


class Fitting(NamedTuple):
    """What fitting gave."""

    kept: Classifier
    train_images: int
    description: str
    rivals: dict[str, Classifier]
    """By their titles."""
    to_label: Ranked | None = None
    unlabelled: Sequence[int] = ()
    """The images without a label that the kept head has learnt from."""


def fit_classifier(job: FitJob) -> Fitting:
    check_classes(job.split.train, job.data)
    _check_two_classes(job.split)
    labels = job.split.train.labels(job.split.train.classes)
    if job.fine_tuner:
        fitting = _fine_tuned(job, job.fine_tuner, labels)
    else:
        fitting = _on_frozen_backbone(job, labels)
    if not fitting.kept.calibrated:
        logger.info("There are too few labels to calibrate the confidences.")
    return fitting


def _check_two_classes(split: Split) -> None:
    classes = split.train.classes
    if len(classes) < 2:
        found = f"only '{classes[0]}'" if classes else "no labels"
        raise InputError(
            split.catalogue.no_classes
            or f"a classifier needs two classes or more, and the training images have {found}; "
            "give one folder for each class, or --labels. If all of them are good parts, give --task anomaly"
        )
    if split.val and (unknown := sorted(set(split.val.classes) - set(classes))):
        raise InputError(
            f"the held-out images have classes that no training image has ({some(unknown)}); "
            "add training images of those, or leave them out with --exclude"
        )


def _on_frozen_backbone(job: FitJob, labels: np.ndarray) -> Fitting:
    backbone = job.backbone
    numbers, examples = _examples(job, backbone, backbone.all_depths, labels, _unlabelled(job, labels))
    with terminal.waiting("Fitting the head"):
        heads = fit_heads(examples, job.seed, job.placement.device)

    best = heads.best
    depths = () if best is heads.pooled else backbone.all_depths.depths or ()
    width = best.layer.weight.shape[1]
    labelled = len(examples.labels)
    bank = _for_the_bank(examples.labels, _MOST_IN_BANK, job.seed)
    familiarity = Familiarity.from_own_groups(examples.features[bank, -backbone.width :], examples.groups[bank])
    kept = _classifier(backbone, best, depths)._replace(
        pooled_layer=heads.pooled.layer if depths else None, familiarity=familiarity
    )

    rivals = {}
    if depths:  # They read the kept head's features, so that the held-out images are embedded only once.
        rivals[TIMM_RIVAL] = _classifier(backbone, heads.pooled.widened(width), depths)
    if best.trust and heads.labels_alone.layer.weight.shape[1] <= width:
        rivals[_LABELS_ALONE] = _classifier(backbone, heads.labels_alone.widened(width), depths)
    elif best.trust:
        rivals[_LABELS_ALONE] = _classifier(backbone, heads.labels_alone, backbone.all_depths.depths or ())
    if job.download is not backbone:
        rivals |= _plain_download(job, labels)
    elif best is not heads.plain:
        rivals[_download_title(backbone)] = _classifier(backbone, heads.plain.widened(width), depths)

    description = _description(len(depths) + 1, len(numbers) - labelled, best)
    learnt_from = numbers[labelled:].tolist() if best.trust or heads.pooled.trust else []
    return Fitting(kept, labelled, description, rivals, _to_label(numbers, examples, width), learnt_from)


def _unlabelled(job: FitJob, labels: np.ndarray) -> np.ndarray:
    """Return the training images without a label that are learnt from. No held-out image is among them."""
    order = sampling_order(job.split.train)
    numbers = order[labels[order] < 0]
    most = job.unlabelled
    if most is None:
        affordable = int(_UNLABELLED_GFLOP / job.backbone.cost.gflop)
        most = min(_MOST_UNLABELLED, max(_LEAST_UNLABELLED, affordable))
        if most < len(numbers):
            logger.info(f"It looks at {most:,} of the {len(numbers):,} unlabelled images; --unlabelled N takes more.")
    return np.sort(numbers[:most])


def _examples(
    job: FitJob, backbone: Backbone, spec: FeatureSpec, labels: np.ndarray, unlabelled: np.ndarray
) -> tuple[np.ndarray, Examples]:
    """Return the numbers of the images that can be read, the labelled ones first, and what is known of them."""
    train = job.split.train
    numbers, features = job.pooled_features(np.concatenate([np.flatnonzero(labels >= 0), unlabelled]), backbone, spec)
    targets = torch.from_numpy(labels[numbers])
    present = set(targets.tolist())
    if lost := [name for place, name in enumerate(train.classes) if place not in present]:
        path, reason = next(iter(job.unreadable.items()))
        raise InputError(f"no training image of {some(lost)} can be read; {path}: {reason}")
    groups = torch.from_numpy(train.groups()[numbers])
    return numbers, Examples(features, backbone.width, targets[targets >= 0], groups, len(train.classes))


def _classifier(backbone: Backbone, head: Head, depths: tuple[str, ...] = ()) -> Classifier:
    calibrated = head.accuracy is not None
    return Classifier(backbone, head.layer, calibrated, depths, strength=head.strength, cross_validated=head.accuracy)


def _plain_download(job: FitJob, labels: np.ndarray) -> dict[str, Classifier]:
    """Return what the public model's pooled feature gives with the labels alone, if there is such a model."""
    download = job.download
    if download is None:
        return {}
    _, examples = _examples(job, download, POOLED, labels, np.empty(0, np.int64))
    with terminal.waiting(f"Fitting a head on {download.name}"):
        heads = fit_heads(examples, job.seed, job.placement.device)
    return {_download_title(download): _classifier(download, heads.plain)}


def _download_title(download: Backbone) -> str:
    return f"the plain {public_name(download.name)} at {size_text(download.size)}"


def _for_the_bank(labels: Tensor, most: int, seed: int) -> Tensor:
    """Return the rows whose features a classifier keeps. Where those are not all, every class keeps its first few."""
    return place_in_class(labels, seed, "bank").argsort(stable=True)[: max(most, int(labels.max()) + 1)].sort().values


def _description(depths: int, unlabelled: int, head: Head) -> str:
    sentence = f"The head reads {depths} depths" if depths > 1 else "The head reads the pooled feature"
    if head.trust:
        weight = f"{head.trust:.0%}"
        return f"{sentence}, and has learnt from {unlabelled:,} unlabelled images too, with a weight of {weight}."
    if unlabelled and head.accuracy is None:
        return f"{sentence}. The labels are too few to test the {unlabelled:,} unlabelled images, so those are unused."
    if unlabelled:
        return f"{sentence}. The labels showed no gain from the {unlabelled:,} unlabelled images, so those are unused."
    return f"{sentence}."


def _to_label(numbers: np.ndarray, examples: Examples, width: int) -> Ranked | None:
    rows = np.arange(len(numbers))
    labelled = len(examples.labels)
    if labelled == len(rows):
        return None
    features = examples.features[:, -width:]
    unit = Components.of(features, GRAPH_COMPONENTS).for_neighbours(features)
    chosen = suspects.to_label(unit, rows[labelled:], rows[:labelled])
    return chosen._replace(rows=numbers[chosen.rows])


def _fine_tuned(job: FitJob, fine_tuner: FineTuner, labels: np.ndarray) -> Fitting:
    source = job.split.train
    train, calibration = _set_aside(job, labels)
    epochs = min(_MAX_EPOCHS, max(_MIN_EPOCHS, math.ceil(_IMAGES_SEEN / len(train))))
    batch_size = min(_MAX_BATCH, max(2, len(train) // 4))
    kept_images = train[_for_the_bank(torch.from_numpy(labels[train]), _MOST_IN_TUNED_BANK, job.seed).numpy()]
    rivals = _plain_download(job, labels) if job.split.val else {}
    plan = TuningPlan(
        start=job.backbone,
        objective=CrossEntropy.for_labels(labels[train], source.classes),
        images=Subset(source, train),
        settings={
            "train": {"epochs": epochs, "batch_size": batch_size},
            "views": harmful_turns(source, train, job.backbone.preprocessing.pixel_format),
        },
        images_after=len(kept_images) + len(calibration) + len(job.split.val or ()),
    )
    backbone, head = fine_tuner(plan)

    layer = Linear(**head)
    bank = job.pooled_features(kept_images, backbone)
    familiarity: Familiarity | None
    if len(calibration):
        features = job.pooled_features(calibration, backbone)
        layer = layer.times(best_sharpness(layer(features.values), torch.from_numpy(labels[features.numbers])).factor)
        familiarity = Familiarity.from_others(bank.values, features.values)
    else:
        familiarity = Familiarity.from_own_groups(bank.values, torch.from_numpy(source.groups()[bank.numbers]))
    kept = Classifier(backbone, layer, calibrated=len(calibration) > 0, familiarity=familiarity)
    return Fitting(kept, len(train), "", rivals)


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
