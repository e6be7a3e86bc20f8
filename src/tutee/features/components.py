"""The main components of a table of features, in which neighbours are sought and heads are fitted quickly."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

GRAPH_COMPONENTS = 128
"""How many components neighbours are sought in."""
_SPARE_COMPONENTS = 16
_POWER_ITERATIONS = 3


class Moments(NamedTuple):
    """Each channel's mean and deviation."""

    mean: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "Moments":
        deviation, mean = torch.std_mean(features.float(), 0, correction=0)
        # A channel that is nearly dead must not become the loudest.
        return cls(mean, deviation.clamp_min(1e-2 * float(deviation.mean()) + 1e-12))

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation


class Components(NamedTuple):
    """A linear map from features to their coordinates along the main axes, the strongest first."""

    mean: Tensor
    axes: Tensor
    """(width, components). They include each channel's scale, so that an image's coordinates have a length near 1."""
    deviations: Tensor

    @classmethod
    def of(cls, features: Tensor, count: int) -> "Components":
        """Standardise each channel, and find up to `count` components."""
        mean, deviation = Moments.of(features)
        scale = 1 / (deviation * features.shape[1] ** 0.5)
        count = min(count, *features.shape)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _, singular, axes = torch.svd_lowrank(
                (features.float() - mean) * scale, min(count + _SPARE_COMPONENTS, *features.shape), _POWER_ITERATIONS
            )
        return cls(mean, axes[:, :count] * scale[:, None], singular[:count] / len(features) ** 0.5)

    def coordinates(self, features: Tensor) -> Tensor:
        return (features.float() - self.mean) @ self.axes

    def for_neighbours(self, features: Tensor) -> Tensor:
        """Return unit vectors in which near images are alike.

        They are whitened halfway, since otherwise a few strong components, such as brightness, decide what is near.
        """
        deviations = self.deviations[:GRAPH_COMPONENTS].clamp_min(1e-3 * float(self.deviations[0]) + 1e-12)
        return F.normalize(self.coordinates(features)[:, :GRAPH_COMPONENTS] / deviations.sqrt(), dim=1)
