"""The one solver of linear classifiers: logistic regression by L-BFGS, for `fit`, the probes and `check`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.evaluation.calibration import best_sharpness
from tutee.evaluation.ranking import Ranking, rows_at_once
from tutee.system import keyed
from tutee.system.devices import sent

STRENGTHS = (1000.0, 100.0, 10.0, 1.0, 0.1)
"""The L2 penalties that cross-validation tries in turn, for as long as they get better."""
_USUAL_STRENGTH = 10.0
_FOLDS = 5
_WORTH_A_DEVICE = 2**26  # Fewer products in an iteration take the host no longer than a wait for the device.
_FOLD_ITERATIONS = 30  # Of L-BFGS, which starts from the fold's solution for the strength before.


class Linear(NamedTuple):
    """A linear layer, with its fields named as `nn.Linear` names them."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def times(self, factor: float) -> "Linear":
        return Linear(self.weight * factor, self.bias * factor)

    def rank(self, features: Tensor) -> Ranking:
        return Ranking.of(self(some) for some in features.split(rows_at_once(len(self.bias))))


class Scaling(NamedTuple):
    """Centres features, and brings their channels to about the same spread."""

    mean: Tensor
    factor: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "Scaling":
        variance, mean = torch.var_mean(features.float(), 0, correction=0)
        # A few images say little of one channel's spread, so it is pulled halfway to that of all channels.
        return cls(mean, ((variance + variance.mean()) / 2 + 1e-12).rsqrt())

    def __call__(self, features: Tensor) -> Tensor:
        return (features.float() - self.mean) * self.factor

    def folded_into(self, layer: Linear) -> Linear:
        """Turn a layer on scaled features into one on the features as they are, on the CPU."""
        weight = layer.weight.cpu() * self.factor
        return Linear(weight, layer.bias.cpu() - weight @ self.mean)


# No further fold is used once so many images have been judged.
THOROUGH = 5000
QUICK = 200
EVERY_IMAGE = math.inf


class FittedFold(NamedTuple):
    """One fold's rows, and its classifier for the features as they are."""

    trained: Tensor
    """Whether each row is trained on."""
    judged: Tensor
    layer: Linear


class CrossValidated(NamedTuple):
    """A classifier for the features as they are. Its softmax is calibrated, if any image could be judged."""

    layer: Linear
    strength: float
    judged: Tensor
    """The rows that a fold left out while it still had their class."""
    logits: Tensor
    """Their calibrated logits, from the fold that did not see them."""
    folds: list[FittedFold]


class _Fold(NamedTuple):
    trained: Tensor
    """Whether each row is trained on."""
    judged: Tensor


class _Choice(NamedTuple):
    strength: float
    loss: float
    logits: Tensor
    solutions: list[Linear]
    """One for each fold."""


@torch.enable_grad()
def logistic_regression(
    features: Tensor,
    labels: Tensor,
    classes: int,
    strength: float = 1.0,
    class_weights: Tensor | None = None,
    start: Linear | None = None,
    iterations: int = 100,
) -> Linear:
    """Minimise the summed cross-entropy plus `strength` times half the squared weights. The bias is not penalised.

    Labels of the shape (rows, classes) say yes or no for each class, which then has a logistic model of its own.
    """
    parameters = torch.zeros(classes, features.shape[1] + 1, dtype=features.dtype)
    if start:
        parameters = torch.cat([start.weight, start.bias[:, None]], dim=1).cpu()
    total_weight = len(features) if class_weights is None else class_weights[labels].sum()
    rows = rows_at_once(classes)
    summed_loss: Callable[..., Tensor] = F.cross_entropy if labels.ndim == 1 else F.binary_cross_entropy_with_logits
    # L-BFGS looks at a dozen numbers in each iteration, so it stays on the host, and reads the device once.
    optimizer = torch.optim.LBFGS([parameters], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        own = sent(parameters, features.device).detach().requires_grad_()
        terms = [strength * own[:, :-1].square().sum() / (2 * len(features))]
        terms[0].backward()
        for some, truth in zip(features.split(rows), labels.split(rows), strict=True):
            logits = F.linear(some, own[:, :-1], own[:, -1])
            terms.append(summed_loss(logits, truth, class_weights, reduction="sum") / total_weight)
            terms[-1].backward()
        assert own.grad is not None
        read = torch.cat([own.grad.flatten(), torch.stack(terms).detach().sum(0, keepdim=True)]).cpu()
        parameters.grad = read[:-1].view_as(parameters)
        return read[-1]

    optimizer.step(objective)
    solution = sent(parameters.detach(), features.device)
    return Linear(solution[:, :-1], solution[:, -1])


def cross_validated(
    features: Tensor,
    labels: Tensor,
    groups: np.ndarray,
    classes: int,
    *,
    seed: int,
    device: torch.device,
    effort: float = THOROUGH,
    balanced: bool = True,
) -> CrossValidated:
    """Choose the strength and the calibration on folds of whole groups, and then fit on all the rows.

    With `balanced`, the classes are weighted as `class_weights` says. Otherwise every image counts alike.
    """
    if features.numel() * classes < _WORTH_A_DEVICE:
        device = torch.device("cpu")
    scaling = Scaling.of(features)
    inputs = scaling(features).to(device)
    targets = labels.to(device)
    weights = class_weights(targets, classes) if balanced else None

    folds = _usable_folds(fold_numbers(labels, groups, _FOLDS, seed).to(device), targets, effort)
    judged = torch.cat([targets[:0], *(fold.judged for fold in folds)])
    choice = _Choice(_USUAL_STRENGTH, math.inf, inputs.new_empty(0, classes), [])
    sharpness = 1.0
    if folds:
        choice = _best_strength(inputs, targets, classes, folds, weights) or choice
    if len(choice.logits):
        sharpness = best_sharpness(choice.logits, targets[judged]).factor

    def for_features(solution: Linear) -> Linear:
        return scaling.folded_into(solution.times(sharpness))

    start = next(iter(choice.solutions), None)
    layer = for_features(logistic_regression(inputs, targets, classes, choice.strength, weights, start))
    fitted_folds = [
        FittedFold(fold.trained.cpu(), fold.judged.cpu(), for_features(solution))
        for fold, solution in zip(folds, choice.solutions, strict=False)
    ]
    return CrossValidated(layer, choice.strength, judged.cpu(), choice.logits.cpu() * sharpness, fitted_folds)


def class_weights(labels: Tensor, classes: int) -> Tensor:
    """Return weights that lie halfway between every image counting alike and every class counting alike."""
    weights = labels.bincount(minlength=classes).clamp_min(1).float().rsqrt()
    return weights / weights[labels].mean()


def place_in_class(labels: Tensor, *key: int | str) -> Tensor:
    """Return each image's place, from 0, in a shuffle of its own class."""
    order = keyed.permutation(len(labels), *key)
    order = order[np.argsort(labels.numpy()[order], kind="stable")]
    ordered = labels.numpy()[order]
    places = np.empty(len(labels), np.int64)
    places[order] = np.arange(len(labels)) - np.searchsorted(ordered, ordered)
    return torch.from_numpy(places)


def fold_numbers(labels: Tensor, groups: np.ndarray, count: int, seed: int) -> Tensor:
    """Return each image's fold. Every class is spread over the folds, and a group stays in one."""
    _, first_image, group_of_image = np.unique(groups, return_index=True, return_inverse=True)
    group_labels = labels[first_image]
    group_folds = (place_in_class(group_labels, seed, "folds") + group_labels) % count
    return group_folds[group_of_image]


def _usable_folds(numbers: Tensor, labels: Tensor, effort: float) -> list[_Fold]:
    folds: list[_Fold] = []
    for number in range(_FOLDS):
        trained = numbers != number
        judged = ~trained & torch.isin(labels, labels[trained])
        if judged.any() and sum(len(fold.judged) for fold in folds) < effort:
            folds.append(_Fold(trained, judged.nonzero()[:, 0]))
    return folds


def _best_strength(
    inputs: Tensor, labels: Tensor, classes: int, folds: list[_Fold], weights: Tensor | None
) -> _Choice | None:
    """Return None if no strength gives a finite loss, as with the features of a run that has diverged."""
    truth = labels[torch.cat([fold.judged for fold in folds])]
    solutions: list[Linear | None] = [None] * len(folds)
    best = None
    for strength in STRENGTHS:
        pieces = []
        for place, (trained, judged) in enumerate(folds):
            # A fold's penalty shrinks with its images, so that its logits have the scale of the final ones.
            penalty = strength * float(trained.float().mean())
            solution = logistic_regression(
                inputs[trained], labels[trained], classes, penalty, weights, solutions[place], _FOLD_ITERATIONS
            )
            solutions[place] = solution
            pieces.append(solution(inputs[judged]))
        logits = torch.cat(pieces)
        loss = best_sharpness(logits, truth, weights).loss
        if not math.isfinite(loss) or (best and loss >= best.loss):
            break
        best = _Choice(strength, loss, logits, list(filter(None, solutions)))
    return best
