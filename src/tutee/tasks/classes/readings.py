"""Fitting a classifier on each reading of a frozen backbone's features, and choosing the best."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.evaluation.calibration import best_sharpness
from tutee.evaluation.propagation import with_unlabelled
from tutee.evaluation.solver import CrossValidated, Linear, cross_validated


class Examples(NamedTuple):
    """The training images. The labelled ones come first, in the order of `labels`."""

    features: Tensor
    """The means of any earlier depths, and then the pooled feature."""
    pooled_width: int
    labels: Tensor
    groups: Tensor
    classes: int


class Head(NamedTuple):
    """A linear layer, and how it did on training images that it was not fitted to."""

    layer: Linear
    """It takes the last of the features' columns, as many as it is wide."""
    strength: float
    trust: float
    """The weight of what the unlabelled images taught, from 0 to 1."""
    accuracy: float | None
    loss: float

    def widened(self, width: int) -> "Head":
        """Return the same head for features that have further columns before its own."""
        weight = F.pad(self.layer.weight, (width - self.layer.weight.shape[1], 0))
        return self._replace(layer=self.layer._replace(weight=weight))


class Heads(NamedTuple):
    """The best head under each of some restrictions. Several may be the very same."""

    best: Head
    pooled: Head
    """It reads the pooled feature alone, so that timm can load it."""
    labels_alone: Head
    plain: Head
    """It has both restrictions."""


def fit_heads(examples: Examples, seed: int, device: torch.device) -> Heads:
    """Cross-validation makes every choice. Where it has nothing to judge by, the plain head stands."""
    plain, pooled = _fit_reading(examples, examples.pooled_width, seed, device)
    width = examples.features.shape[1]
    if width == examples.pooled_width or plain.accuracy is None:
        return Heads(pooled, pooled, plain, plain)

    deep_alone, deep = _fit_reading(examples, width, seed, device)
    return Heads(_better(pooled, deep), pooled, _better(plain, deep_alone), plain)


def _better(simple: Head, other: Head) -> Head:
    return other if other.loss < simple.loss else simple


def _fit_reading(examples: Examples, width: int, seed: int, device: torch.device) -> tuple[Head, Head]:
    """Return the head from the labels alone, and the one from all the images."""
    features = examples.features[:, -width:]
    labels = examples.labels
    groups = examples.groups[: len(labels)].numpy()
    fitted = cross_validated(features[: len(labels)], labels, groups, examples.classes, seed=seed, device=device)
    alone = _judged(fitted, labels, trust=0.0)
    if len(features) == len(labels) or alone.accuracy is None:
        return alone, alone

    fitted, trust = with_unlabelled(fitted, features, labels, examples.groups)
    if not trust:
        return alone, alone
    return alone, _judged(fitted, labels, trust)


def _judged(fitted: CrossValidated, labels: Tensor, trust: float) -> Head:
    if not len(fitted.judged):
        return Head(fitted.layer, fitted.strength, trust, accuracy=None, loss=torch.inf)
    truth = labels[fitted.judged]
    accuracy = float((fitted.logits.argmax(1) == truth).double().mean())
    return Head(fitted.layer, fitted.strength, trust, accuracy, best_sharpness(fitted.logits, truth).loss)
