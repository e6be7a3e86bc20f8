"""Learning from unlabelled images: a few labels spread over the graph of neighbours, and a head learns the result."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.evaluation.calibration import best_sharpness
from tutee.evaluation.solver import CrossValidated, Linear
from tutee.features.components import Components
from tutee.features.neighbours import nearest_others

TRUSTS = (0.0, 0.25, 0.5, 0.75, 1.0)
"""The weights that cross-validation tries for the graph's head, against the head from the labels alone."""

_COMPONENTS = 512
_NEIGHBOURS = 6
_POISSON_STEPS = 40
_ROUNDS = 5
_SMOOTHING_STEPS = 2
_SINKHORN_STEPS = 30
_RIDGE_STRENGTH = 1.0
# Factors that turn standardised scores, and a ridge head's outputs, into logits.
_SCORE_SHARPNESS = 3.0
_RIDGE_SHARPNESS = 8.0


def with_unlabelled(
    alone: CrossValidated, features: Tensor, labels: Tensor, groups: Tensor
) -> tuple[CrossValidated, float]:
    """Return a classifier that has learnt from all the rows, and the trust that the labels put in the graph.

    Args:
        alone: The classifier of the labelled rows. It must have judged some of them.
        features: Those of the labelled rows, in the order of `labels`, and then those of the unlabelled ones.
        groups: One for each row. A fold's groups leave the graph altogether, as new images are not in it either.
    """
    learner = _Learner(features, labels, len(alone.layer.bias))
    truth = labels[alone.judged]
    pieces = []
    for fold in alone.folds:
        seen = ~torch.isin(groups, groups[: len(labels)][~fold.trained])
        pieces.append(learner.head(seen, fold.layer)(features[fold.judged]))
    graph_logits = torch.cat(pieces)
    graph_factor = best_sharpness(graph_logits, truth).factor

    blends = [torch.lerp(alone.logits, graph_logits * graph_factor, trust) for trust in TRUSTS]
    calibrations = [best_sharpness(logits, truth) for logits in blends]
    best = min(range(len(TRUSTS)), key=lambda place: calibrations[place].loss)
    trust = TRUSTS[best]
    if not trust:
        return alone, trust

    graph_layer = learner.head(torch.ones(len(features), dtype=torch.bool), alone.layer).times(graph_factor)
    layer = Linear(*(torch.lerp(own, other, trust) for own, other in zip(alone.layer, graph_layer, strict=True)))
    factor = calibrations[best].factor
    return alone._replace(layer=layer.times(factor), logits=blends[best] * factor, folds=[]), trust


class _Graph:
    """Joins each image that is seen to its nearest ones that are seen too."""

    def __init__(self, neighbours: Tensor, seen: Tensor) -> None:
        count = int(seen.sum())
        places = seen.cumsum(0) - 1
        starts, ranks = (seen[:, None] & seen[neighbours]).nonzero().unbind(1)
        edges = torch.stack([places[starts], places[neighbours[starts, ranks]]])
        edges = torch.cat([edges, edges.flip(0)], 1)
        self._weights = torch.sparse_coo_tensor(
            edges, torch.ones(edges.shape[1]), (count, count), check_invariants=False
        ).coalesce()
        self._degrees = edges[0].bincount(minlength=count)[:, None]

    def poisson(self, labelled: Tensor, one_hot: Tensor) -> Tensor:
        """Return each image's score for each class, by Poisson learning (Calder et al. 2020)."""
        sources = one_hot.new_zeros(len(self._degrees), one_hot.shape[1])
        sources[labelled] = one_hot - one_hot.mean(0)
        scores = torch.zeros_like(sources)
        for _ in range(_POISSON_STEPS):
            scores = (sources + self._weights @ scores) / self._degrees.clamp_min(1)
        return scores

    def smoothed(self, values: Tensor) -> Tensor:
        return (values + self._weights @ values) / (self._degrees + 1)


class _Learner:
    """Holds what all folds share. Nothing of that depends on a label."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self._features = features
        self._one_hot = F.one_hot(labels, classes).float()
        self._components = Components.of(features, _COMPONENTS)
        self._coordinates = self._components.coordinates(features)
        self._neighbours = nearest_others(self._components.for_neighbours(features), _NEIGHBOURS, features.device).rows

    def head(self, seen: Tensor, alone: Linear) -> Linear:
        """Return the head that the `seen` rows give. `alone` is the head from their labels alone."""
        graph = _Graph(self._neighbours, seen)
        ridge = _Ridge(self._coordinates[seen])
        one_hot = self._one_hot[seen[: len(self._one_hot)]]
        labelled = torch.arange(len(one_hot))

        by_labels = alone(self._features)[seen]
        by_graph = graph.poisson(labelled, one_hot)
        # The classes may be far from even, and the labels may have been chosen class by class. So neither tells the
        # classes' shares, and they are estimated from the answers for all the images.
        shares = (_shares(by_labels) + _shares(by_graph)) / 2
        beliefs = (_SCORE_SHARPNESS * (_standardised(by_labels) + _standardised(by_graph))).softmax(1)

        for _ in range(_ROUNDS):
            targets = F.one_hot(_with_shares(beliefs, shares).argmax(1), len(shares)).float()
            targets[labelled] = one_hot
            layer = ridge.fit(targets)
            beliefs = (_RIDGE_SHARPNESS * layer(ridge.inputs)).softmax(1)
            for _ in range(_SMOOTHING_STEPS):
                beliefs[labelled] = one_hot
                beliefs = graph.smoothed(beliefs)

        weight = layer.weight @ self._components.axes.T
        return Linear(weight, layer.bias - weight @ self._components.mean)


class _Ridge:
    """Ridge regression from fixed inputs to any targets."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs
        self._mean = inputs.mean(0)
        self._centred = inputs - self._mean
        scatter = self._centred.T @ self._centred
        self._factor = torch.linalg.cholesky(scatter.double() + _RIDGE_STRENGTH * torch.eye(len(scatter)))

    def fit(self, targets: Tensor) -> Linear:
        weight = torch.cholesky_solve((self._centred.T @ targets).double(), self._factor).T.float()
        return Linear(weight, targets.mean(0) - weight @ self._mean)


def _standardised(scores: Tensor) -> Tensor:
    centred = scores - scores.mean(1, keepdim=True)
    return centred / centred.std().clamp_min(1e-12)


def _shares(scores: Tensor) -> Tensor:
    counts = scores.argmax(1).bincount(minlength=scores.shape[1]) + 1
    return counts / counts.sum()


def _with_shares(beliefs: Tensor, shares: Tensor) -> Tensor:
    """Scale the rows and columns of the beliefs until the classes have these shares (Sinkhorn and Knopp 1967)."""
    for _ in range(_SINKHORN_STEPS):
        beliefs = F.normalize(beliefs * (shares / beliefs.mean(0).clamp_min(1e-12)), p=1, dim=1)
    return beliefs
