"""Classifiers that measure frozen features. None of them sees a held-out label."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.evaluation.knn import knn_rankings
from tutee.evaluation.ranking import Ranking
from tutee.evaluation.solver import QUICK, Linear, cross_validated, logistic_regression, place_in_class
from tutee.features.components import Moments

SHOTS = (1, 5, 10, 50)
"""The numbers of labels a class that the few-label probe tries."""
DRAWS = 5


class LinearProbe(NamedTuple):
    """The queries' classes, and the L2 strength that the training images chose."""

    ranking: Ranking
    strength: float


class Probes(NamedTuple):
    """The features and labels of the training images, and the features of the held-out ones."""

    features: Tensor
    labels: Tensor
    groups: np.ndarray
    queries: Tensor
    classes: int
    seed: int
    device: torch.device

    def knn(self) -> dict[int, Ranking]:
        """Return the queries' classes for each number of neighbours."""
        return knn_rankings(self.features, self.labels, self.queries.to(self.device), self.classes)

    def linear(self) -> LinearProbe:
        """Fit the classifier of `tutee fit`, with a shorter search and with every image counting alike."""
        fitted = cross_validated(
            self.features,
            self.labels,
            self.groups,
            self.classes,
            seed=self.seed,
            device=self.device,
            effort=QUICK,
            balanced=False,
        )
        return LinearProbe(fitted.layer.rank(self.queries), fitted.strength)

    def few_label(self, shots: int) -> list[Ranking]:
        """Return the queries' classes for each of several draws of `shots` labels a class."""
        # Standardising needs no labels, so it uses all the training images.
        moments = Moments.of(self.features)
        queries = moments.standardise(self.queries)

        rankings = []
        for draw in range(DRAWS):
            chosen = place_in_class(self.labels, self.seed, "shots", draw) < shots
            inputs = moments.standardise(self.features[chosen])
            weight, bias = logistic_regression(
                inputs.to(self.device), self.labels[chosen].to(self.device), self.classes
            )
            rankings.append(Linear(weight.cpu(), bias.cpu()).rank(queries))
        return rankings
