"""Keeping a method's own metrics apart from those that every run logs."""

import re
from collections.abc import Iterable

_TAKEN = re.compile(
    r"step|loss|grad_norm|lr|weight_decay|momentum|images_per_s|data_wait|seconds_left|effective_rank|feature_spread"
    r"|knn|val_.*|(data|copy|teacher|student|loss|backward|optimiser|ema|communication)_ms"
)


def own_metrics(named: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The values by name. A name that is already in use gets "method_" before it."""
    metrics: dict[str, float] = {}
    for name, value in named:
        while name in metrics or _TAKEN.fullmatch(name):
            name = f"method_{name}"
        metrics[name] = value
    return metrics
