"""Keeping the list of images that a run has had to skip."""

import logging
from collections.abc import Mapping

from tutee.system.errors import TrainingError, some
from tutee.training.monitors.base import FinishedStep, LiveRun, Monitor

logger = logging.getLogger(__name__)

_NAMED_FILES = 10


class UnreadableMonitor(Monitor):
    """Warns of the first few unreadable images, and ends a run that has too many."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run

    def after_step(self, step: FinishedStep) -> None:
        if step.met_unreadable:
            self.add(step.batch.unreadable)

    def add(self, reasons: Mapping[str, str]) -> None:
        """Take this rank's unreadable images, each path with its reason. All ranks must call it."""
        known = self._run.progress.unreadable
        count_before = len(known)
        for of_one_rank in self._run.world.gather(reasons):
            for path, reason in of_one_rank.items():
                if path not in known:
                    self._note(path, reason)
        if len(known) > count_before:
            self._check_limit()

    def _note(self, path: str, reason: str) -> None:
        known = self._run.progress.unreadable
        known[path] = reason
        if len(known) <= _NAMED_FILES:
            logger.warning(f"Skipping {path}: {reason}")
        elif len(known) == _NAMED_FILES + 1:
            logger.warning("More images are unreadable; summary.json will list them.")

    def _check_limit(self) -> None:
        known = self._run.progress.unreadable
        inputs = self._run.resolved.inputs
        total = len(inputs.train) + len(inputs.val or ())
        limit = self._run.resolved.settings.data.max_unreadable
        if len(known) > limit * total:
            raise TrainingError(
                f"{len(known)} of {total} images are unreadable ({some(known, 2)}), which is over "
                f"data.max_unreadable = {limit:g}"
            )
