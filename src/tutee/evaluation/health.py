"""Whether features are alive, judged without labels."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_SPREAD = 0.01


class Symptom(NamedTuple):
    """A sign of collapse, in words."""

    finding: str
    remedy: str


def effective_rank(features: Tensor) -> float:
    """RankMe (Garrido et al. 2023): the exponential of the entropy of the singular values."""
    values = torch.linalg.svdvals(features.double())
    return float(torch.special.entr(values / values.sum().clamp_min(1e-300)).sum().exp())


def spread(features: Tensor) -> float:
    """The RMS distance of the L2-normalised features from their mean: 0 if all point one way, and at most 1."""
    return float(F.normalize(features.double(), dim=1).var(0, correction=0).sum().sqrt())


def measure(features: Tensor) -> dict[str, float]:
    features = features.nan_to_num(0, 0, 0)
    return {"effective_rank": effective_rank(features), "feature_spread": spread(features)}


def feature_symptom(now: Mapping[str, float], start: Mapping[str, float]) -> Symptom | None:
    """Some untrained networks give nearly one feature for all images, so the start is part of the measure."""
    if now["feature_spread"] >= min(_LEAST_SPREAD, start["feature_spread"] / 10):
        return None
    return Symptom(
        f"the backbone gives nearly the same feature for every image (spread {now['feature_spread']:.2g}, "
        f"from {start['feature_spread']:.2g} at the start)",
        "a lower --lr",
    )
