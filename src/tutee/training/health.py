"""Watching a run for collapse: the method's own signs at each logged step, and the backbone's features now and then."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from tutee.evaluation.health import feature_symptom
from tutee.methods.base import Method
from tutee.runs.checkpoints import Progress
from tutee.training.evaluator import Evaluator

# Between two looks at the features, the run trains on this many images for each one looked at. A training image
# costs several forward passes, which keeps the looks under 2% of the time without reading a clock.
_TRAINED_FOR_EACH = 60
_MOST_LOOKS = 100
# Healthy runs pass through near-collapse as they start, so a symptom counts only when it has lasted.
_LASTING_STEPS, _LASTING_SHARE = 100, 0.05


class Health:
    """Keeps the run's symptom and collapse in `progress` up to date."""

    def __init__(
        self,
        method: Method[Any],
        evaluator: Evaluator,
        progress: Progress,
        backbone: Callable[[], Mapping[str, Tensor]],
    ) -> None:
        self.method, self.evaluator, self.progress, self.backbone = method, evaluator, progress, backbone
        settings, steps = method.settings, method.timeline.steps
        self.enabled, logged = settings.monitor.health_images > 0, settings.monitor.log_every
        apart = max(steps / _MOST_LOOKS, _TRAINED_FOR_EACH * settings.monitor.health_images / settings.train.batch_size)
        self._every = logged * math.ceil(apart / logged)
        self._patience = max(_LASTING_STEPS, _LASTING_SHARE * steps)

    def look(self) -> dict[str, float]:
        began = time.perf_counter()
        found = self.evaluator.health(self.backbone()) if self.enabled else {}
        self.progress.health_seconds += time.perf_counter() - began
        return found

    def begin(self) -> None:
        """Call while the weights are still the starting ones."""
        self.progress.health_at_start = self.progress.health_at_start or self.look()

    def check(self, row: Mapping[str, float], evaluating: bool) -> dict[str, float]:
        """Set or clear `progress.collapse` from a logged step, and return any new metrics."""
        progress = self.progress
        found = self.look() if evaluating or progress.step % self._every == 0 else {}
        progress.health = found or progress.health
        if not self.enabled or not math.isfinite(row["loss"]):
            return found
        symptom = self.method.symptom(row)
        if not symptom and self.method.trains_pooled and progress.health and progress.health_at_start:
            symptom = feature_symptom(progress.health, progress.health_at_start)
        symptom = self.evaluator.world.gather(symptom)[0]  # Ranks on other hardware could round to another answer.
        if symptom is None:
            progress.ailing_since = progress.symptom = progress.collapse = None
            return found
        progress.ailing_since = progress.ailing_since or progress.step
        progress.symptom = f"since step {progress.ailing_since:,}: {symptom.finding}. Try {symptom.remedy}."
        if not progress.collapse and progress.step - progress.ailing_since >= self._patience:
            progress.collapse = f"Collapsed {progress.symptom}"
        return found
