"""Keeping report.html up to date."""

import logging
from collections.abc import Callable

from tutee.runs.report.page import write_report
from tutee.system import terminal
from tutee.system.errors import TrainingError, first_line
from tutee.training.monitors.base import LiveRun, Metrics, Monitor
from tutee.training.monitors.evaluation import EvaluationMonitor

logger = logging.getLogger(__name__)


class ReportMonitor(Monitor):
    """Draws the pictures at each evaluation, and writes the page once the metrics and the summary are in."""

    def __init__(self, run: LiveRun, evaluation: EvaluationMonitor, overwrite: bool) -> None:
        """With `overwrite`, a report that the user has edited is replaced."""
        self._run = run
        self._evaluation = evaluation
        self._overwrite = overwrite

    def evaluate(self) -> Metrics:
        self._attempt(self._write_gallery)
        return {}

    def after_evaluation(self) -> None:
        self._attempt(self._write_page)

    def close(self, error: BaseException | None) -> None:
        if error is None or isinstance(error, TrainingError):
            self._attempt(self._write_page)

    def _write_gallery(self) -> None:
        self._run.folder.write_gallery(self._evaluation.draw_gallery())

    def _write_page(self) -> None:
        write_report(self._run.folder, self._overwrite)

    def _attempt(self, write: Callable[[], None]) -> None:
        if not (self._run.world.first and self._run.resolved.settings.monitor.report):
            return
        try:
            with terminal.waiting("Writing the report"):
                write()
        except Exception as error:  # The weights matter more than their report, so the training goes on.
            logger.warning(f"The report could not be refreshed: {type(error).__name__}: {first_line(error)}")
