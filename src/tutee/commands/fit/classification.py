"""Fitting and scoring a classifier."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.commands.fit.finetune import class_options, finetune
from tutee.commands.fit.job import Fitted, Job, Pictures
from tutee.commands.fit.turns import harmful_turns
from tutee.data.groups.held_out import FREE, TRAINED, draw_groups
from tutee.data.sources.derived import Tiled
from tutee.data.sources.source import Source
from tutee.evaluation.calibration import best_sharpness
from tutee.evaluation.comparison import Features
from tutee.evaluation.feature_cache import CachedFeatures
from tutee.evaluation.linear_head import fit_linear_head
from tutee.evaluation.scores import Answers, score_classes
from tutee.methods.supervised import Classify
from tutee.model_io.fitted_folder import Head, Task
from tutee.model_io.pretrained import Pretrained
from tutee.runs.report.thumbnails import shown
from tutee.system import keyed
from tutee.system.errors import InputError, some

_MISTAKES = 24
_IMAGES_SEEN = 40_000  # By a default fine-tuning, within 3 to 30 epochs.
_LEAST_ASIDE, _MOST_ASIDE = 20, 400


def _check_classes(train: Source, val: Source | None, why_none: str | None) -> None:
    if why_none and len(train.classes) < 2:
        raise InputError(why_none)
    if len(train.classes) < 2:
        found = f"only '{train.classes[0]}'" if train.classes else "no labels"
        raise InputError(
            f"a classifier needs two classes or more, and the training images have {found}; "
            "give one folder for each class, or --labels"
        )
    if val and (strangers := sorted(set(val.classes) - set(train.classes))):
        raise InputError(
            f"the held-out images have classes that no training image has ({some(strangers)}); "
            "add training images of those, or leave them out with --exclude"
        )


def _labelled(job: Job, source: Source) -> np.ndarray:
    return np.flatnonzero(source.labels(job.fit.classes) >= 0)


def _features(job: Job, model: Pretrained, source: Source, numbers: np.ndarray) -> Features:
    cached = CachedFeatures(model, job.preprocessing, job.device)
    with job.terminal.counting("Embedding", len(numbers)) as advance:
        read, values = cached.of(source, numbers, job.workers, advance)
    job.fit.skip_reasons |= cached.unreadable
    if not len(read):
        raise InputError(f"no labelled image of {source.location} can be read: {some(cached.unreadable.values(), 1)}")
    return Features(read, values.float(), torch.from_numpy(source.labels(job.fit.classes)[read]))


def _frozen(job: Job, numbers: np.ndarray) -> tuple[Pretrained, dict[str, Tensor], bool]:
    model, source, fit = job.loaded.weights, job.split.train, job.fit
    train = _features(job, model, source, numbers)
    if lost := [name for place, name in enumerate(fit.classes) if place not in train.labels]:
        reasons = (f"{path}: {reason}" for path, reason in fit.skip_reasons.items())
        raise InputError(f"no training image of {some(lost)} can be read; {next(reasons)}")
    with job.terminal.waiting("Fitting the head"):
        groups = source.groups()[train.numbers]
        head = fit_linear_head(train.values, train.labels, groups, len(fit.classes), job.seed, job.device)
    fit.train_images, fit.regularisation = len(train.numbers), head.strength
    if judged := len(head.judged) > 0:
        fit.cross_validated = float((head.logits.argmax(1) == train.labels[head.judged]).double().mean())
    return model, {"weight": head.weights[:, :-1], "bias": head.weights[:, -1]}, judged


def _finetuned(job: Job, numbers: np.ndarray) -> tuple[Pretrained, dict[str, Tensor], bool]:
    """Up to a tenth of each large class is not trained on, and calibrates the confidences."""
    source, fit = job.split.train, job.fit
    labels, groups = source.labels(fit.classes)[numbers], source.groups()[numbers]
    large = np.where(np.bincount(labels)[labels] >= 10, labels, -1)
    share = min(0.1, _MOST_ASIDE / len(numbers))
    sides = np.where(large < 0, TRAINED, FREE)
    aside = draw_groups(groups, large, keyed.key(job.seed, "calibration", numbers), share, sides)
    calibrated = int(aside.sum()) >= _LEAST_ASIDE
    trained = numbers[~aside] if calibrated else numbers
    fit.train_images = len(trained)
    epochs = min(30, max(3, math.ceil(_IMAGES_SEEN / len(trained))))
    length = {"epochs": epochs, "batch_size": min(32, max(2, len(trained) // 4))}
    chosen = {"method": class_options(source, trained, fit.classes), "train": length}
    chosen["views"] = harmful_turns(source, trained, job.preprocessing.pixel_format)
    model, head = finetune(job, Classify, trained, chosen, len(numbers) - len(trained) + len(job.split.val or ()))
    job.preprocessing = model.preprocessing
    if calibrated:
        judged = _features(job, model, source, numbers[aside])
        sharpness, _ = best_sharpness(F.linear(judged.values, **head), judged.labels)
        head = {name: x * sharpness for name, x in head.items()}
    return model, head, calibrated


def _score(job: Job, source: Source, val: Features, logits: Tensor, commonest: int) -> Pictures:
    classes, truth = job.fit.classes, val.labels.numpy()
    confidence, said = (x.numpy() for x in logits.softmax(1).max(1))
    groups, twinned = source.groups()[val.numbers], source.twinned()[val.numbers]
    job.fit.scores, job.fit.with_twins = score_classes(
        Answers(truth, said, confidence), groups, twinned, classes, commonest
    )
    worst = [row for row in np.argsort(-confidence, kind="stable") if said[row] != truth[row]][:_MISTAKES]
    captions = (f"{classes[truth[row]]}, taken for {classes[said[row]]} at {confidence[row]:.0%}" for row in worst)
    reading = job.preprocessing.pixel_format
    return Pictures(
        [shown(source, int(val.numbers[n]), reading, text) for n, text in zip(worst, captions, strict=True)]
    )


def fit_classifier(job: Job) -> Fitted:
    train, val, fit = job.split.train, job.split.val, job.fit
    _check_classes(train, val, job.split.catalogue.no_classes)
    fit.classes = train.classes
    model, head, calibrated = (_finetuned if fit.finetune else _frozen)(job, _labelled(job, train))
    if not calibrated:
        job.note("There are too few labels to calibrate the confidences.")
    pictures, commonest = Pictures(), int(np.bincount(train.labels(fit.classes) + 1)[1:].argmax())
    if val and len(numbers := _labelled(job, val)):
        held_out = _features(job, model, val, numbers)
        pictures = _score(job, val, held_out, F.linear(held_out.values, **head), commonest)
    elif val:
        job.note("The held-out images have no labels, so they are not scored.")
    tile = train.tile if isinstance(train, Tiled) else None
    task = Task(name="classification", classes=fit.classes, calibrated=calibrated, commonest=commonest, tile=tile)
    return Fitted(model.as_seen(job.preprocessing), Head(task, head), pictures)
