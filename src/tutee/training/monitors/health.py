"""Watching a run for collapse: the method's own signs at each logged step, and the backbone's features now and then."""

import logging
import math
from collections.abc import Callable

from tutee.evaluation.health import Symptom, feature_symptom
from tutee.system import terminal
from tutee.training.monitors.base import LiveRun, Metrics, Monitor

logger = logging.getLogger(__name__)

# Between two looks at the features, the run trains on this many images for each one looked at. A training image
# costs several forward passes, which keeps the looks under 2% of the time without reading a clock.
_TRAINED_FOR_EACH = 60
_MOST_LOOKS = 100
# Healthy runs pass through near-collapse as they start, so a symptom counts only when it has lasted.
_LASTING_STEPS = 100
_LASTING_SHARE = 0.05


class HealthMonitor(Monitor):
    """Keeps the symptom and the collapse in the run's progress up to date."""

    def __init__(self, run: LiveRun, feature_health: Callable[[], dict[str, float]]) -> None:
        """`feature_health` measures the features of the present weights."""
        self._run = run
        self._feature_health = feature_health
        settings = run.resolved.settings
        steps = run.resolved.timeline.steps
        self._enabled = settings.monitor.health_images > 0
        self._patience = max(_LASTING_STEPS, _LASTING_SHARE * steps)

        affordable_gap = _TRAINED_FOR_EACH * settings.monitor.health_images / settings.train.batch_size
        gap = max(steps / _MOST_LOOKS, affordable_gap)
        log_every = settings.monitor.log_every
        self._look_every = log_every * math.ceil(gap / log_every)

    def prepare(self) -> None:
        progress = self._run.progress
        if self._enabled and not progress.health_at_start:
            progress.health_at_start = self._feature_health()

    def measure(self, row: Metrics, evaluating: bool) -> Metrics:
        if not self._enabled:
            return {}
        progress = self._run.progress
        health = {}
        if evaluating or progress.step % self._look_every == 0:
            health = self._feature_health()
        if health:
            progress.health = health

        if math.isfinite(row["loss"]):
            symptom = self._symptom(row)
            if symptom is None:
                self._note_health()
            else:
                self._note_symptom(symptom)
        return health

    def _symptom(self, row: Metrics) -> Symptom | None:
        method = self._run.train_step.method
        progress = self._run.progress
        symptom = method.symptom(row)
        if not symptom and method.trains_pooled and progress.health and progress.health_at_start:
            symptom = feature_symptom(progress.health, progress.health_at_start)
        # The first rank decides, as ranks on other hardware could round to another answer.
        return self._run.world.gather(symptom)[0]

    def _note_health(self) -> None:
        progress = self._run.progress
        if progress.collapse:
            terminal.say(f"The run has recovered from its collapse by step {progress.step:,}.")
        progress.ailing_since = None
        progress.symptom = None
        progress.collapse = None

    def _note_symptom(self, symptom: Symptom) -> None:
        progress = self._run.progress
        progress.ailing_since = progress.ailing_since or progress.step
        progress.symptom = f"since step {progress.ailing_since:,}: {symptom.finding}. Try {symptom.remedy}."
        if not progress.collapse and progress.step - progress.ailing_since >= self._patience:
            progress.collapse = f"Collapsed {progress.symptom}"
            logger.warning(progress.collapse)
