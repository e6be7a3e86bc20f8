"""Linear classifiers on frozen features. None of them sees a held-out label."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.data.groups.held_out import draw_groups
from tutee.evaluation.accuracy import Ranking, rows_at_once
from tutee.system import keyed

Classifier = Callable[[Tensor], Tensor]
"""(images, width) features to (images, classes) scores."""

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)
SHOTS = (1, 5, 10, 50)
DRAWS = 5
_BATCH, _EPOCHS, _LEAST_STEPS = 256, 20, 500


def ranked(classify: Classifier, features: Tensor, classes: int) -> Ranking:
    return Ranking.of(map(classify, features.split(rows_at_once(classes))))


def standardiser(features: Tensor) -> Callable[[Tensor], Tensor]:
    std, mean = torch.std_mean(features, 0, correction=0)
    std = std.clamp_min(1e-2 * float(std.mean()) + 1e-12)  # A channel that is nearly dead must not become the loudest.
    return lambda x: (x - mean) / std


def place_in_class(labels: Tensor, *key: int | str) -> Tensor:
    """Each image's place, from 0, in a shuffle of its own class."""
    order = keyed.permutation(len(labels), *key)
    order = order[np.argsort(labels.numpy()[order], kind="stable")]
    ordered, places = labels.numpy()[order], np.empty(len(labels), np.int64)
    places[order] = np.arange(len(labels)) - np.searchsorted(ordered, ordered)
    return torch.from_numpy(places)


@torch.no_grad()
def _descend(
    features: Tensor,
    labels: Tensor,
    rows: Tensor,
    classes: int,
    rates: Sequence[float],
    seed: int,
    device: torch.device,
) -> list[Classifier]:
    """One classifier for each rate, trained side by side on `rows` by SGD with momentum and a cosine schedule."""
    standardise, per_epoch = standardiser(features), math.ceil(len(rows) / _BATCH)
    epochs = max(_EPOCHS, math.ceil(_LEAST_STEPS / per_epoch))
    weights = features.new_zeros(len(rates), features.shape[1] + 1, classes, device=device)
    velocity, peak = torch.zeros_like(weights), weights.new_tensor(rates).view(-1, 1, 1)

    def inputs(x: Tensor) -> Tensor:
        return F.pad(standardise(x), (0, 1), value=1.0)

    for epoch in range(epochs):
        for number, batch in enumerate(
            rows[keyed.permutation(len(rows), seed, "probe", epoch)].tensor_split(per_epoch)
        ):
            x, wanted = inputs(features[batch]).to(device), F.one_hot(labels[batch], classes).to(device)
            velocity.mul_(0.9).add_(x.T @ ((x @ weights).softmax(2) - wanted), alpha=1 / len(batch))
            weights.addcmul_(velocity, peak, value=-(1 + math.cos(math.pi * (epoch + number / per_epoch) / epochs)) / 2)

    def classifier(weight: Tensor) -> Classifier:
        return lambda x: inputs(x) @ weight

    return [classifier(weight) for weight in weights.cpu()]


def linear_probe(
    features: Tensor, labels: Tensor, groups: np.ndarray, classes: int, seed: int, device: torch.device
) -> tuple[Classifier, float]:
    """The rate that does best on a tenth of each class, kept aside; then trained with it on all the images."""
    aside = torch.from_numpy(draw_groups(groups, labels.numpy(), keyed.key(seed, "aside", np.arange(len(groups))), 0.1))
    rate = 1e-2  # With one group in each class there is nothing to choose on.
    if aside.any():
        trials = _descend(features, labels, torch.where(~aside)[0], classes, RATES, seed, device)

        def merit(trial: Classifier) -> tuple[int, float]:
            right, loss = 0, 0.0
            for rows in torch.where(aside)[0].split(rows_at_once(classes)):
                right += int(((scores := trial(features[rows])).argmax(1) == labels[rows]).sum())
                loss += float(F.cross_entropy(scores, labels[rows], reduction="sum"))
            return right, -loss

        rate = max(zip(map(merit, trials), RATES, strict=True))[1]
    return _descend(features, labels, torch.arange(len(labels)), classes, [rate], seed, device)[0], rate


@torch.enable_grad()
def logistic_weights(
    x: Tensor, labels: Tensor, start: Tensor, strength: float = 1.0, class_weights: Tensor | None = None
) -> Tensor:
    """Minimise the summed cross-entropy plus `strength` times half the squared weights.

    `start` and the result are (classes, width + 1), with the biases last.
    """
    weights, rows = start.clone().requires_grad_(), rows_at_once(len(start))
    total = len(x) if class_weights is None else class_weights[labels].sum()
    optimizer = torch.optim.LBFGS([weights], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        terms = [strength * weights[:, :-1].square().sum() / (2 * len(x))]
        terms[0].backward()
        for some, truth in zip(x.split(rows), labels.split(rows), strict=True):
            terms.append(F.cross_entropy(affine(some, weights), truth, class_weights, reduction="sum") / total)
            terms[-1].backward()
        return torch.stack(terms).detach().sum()

    optimizer.step(objective)
    return weights.detach()


def affine(x: Tensor, weights: Tensor) -> Tensor:
    return F.linear(x, weights[:, :-1], weights[:, -1])


def logistic_regression(features: Tensor, labels: Tensor, classes: int, device: torch.device) -> Classifier:
    x = features.to(device)
    weights = logistic_weights(x, labels.to(device), x.new_zeros(classes, x.shape[1] + 1)).cpu()
    return lambda queries: affine(queries, weights)


def few_label(
    features: Tensor, labels: Tensor, queries: Tensor, classes: int, shots: int, seed: int, device: torch.device
) -> list[Ranking]:
    """The queries' classes for each of several draws of `shots` labels a class. Standardising needs no labels."""
    standardise = standardiser(features)
    chosen = (place_in_class(labels, seed, "shots", draw) < shots for draw in range(DRAWS))
    return [
        ranked(
            logistic_regression(standardise(features[rows]), labels[rows], classes, device),
            standardise(queries),
            classes,
        )
        for rows in chosen
    ]
