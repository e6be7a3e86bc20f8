"""Tracing a few steps, for Perfetto."""

from tutee.parallel.spans import trace
from tutee.system.files import write_json
from tutee.training.monitors.base import FinishedStep, LiveRun, Monitor

_WARM_UP_STEPS = 2


class ProfileMonitor(Monitor):
    """Writes `monitor.profile` steps of every rank to trace.json, after two that warm up."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._spans = run.train_step.plan.spans
        self._first_step = run.progress.step

    def before_step(self) -> None:
        resolved = self._run.resolved
        length = resolved.settings.monitor.profile
        steps_done = self._run.progress.step - self._first_step
        if length and steps_done == min(_WARM_UP_STEPS, resolved.timeline.steps - 1):
            self._spans.recorded = []
        elif steps_done == _WARM_UP_STEPS + length:
            self._write_trace()

    def after_step(self, step: FinishedStep) -> None:
        if step.is_stopping or self._run.is_at_end:
            self._write_trace()

    def _write_trace(self) -> None:
        if self._spans.recorded is None:
            return
        world = self._run.world
        ranks = world.gather(self._spans.recorded)
        self._spans.recorded = None
        world.on_first(lambda: write_json(self._run.folder.trace, trace(ranks)))
