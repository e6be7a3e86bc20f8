"""Sending metrics and pictures to the run's files, and to any other loggers."""

import uuid
from collections.abc import Sequence

import torch
from torch import Tensor

from tutee.runs.loggers import JsonLines, Logger, PictureFiles, TensorBoard, WeightsAndBiases
from tutee.runs.pictures import contact_sheet
from tutee.training.monitors.base import FinishedStep, LiveRun, Metrics, Monitor

_SHOWN_IMAGES = 8


class LogMonitor(Monitor):
    """Feeds the loggers, which only the first rank has."""

    def __init__(self, run: LiveRun, further_loggers: Sequence[Logger]) -> None:
        self._run = run
        self._further_loggers = further_loggers
        self._metrics_file: JsonLines | None = None
        self._loggers: list[Logger] = []

    def start(self) -> None:
        run = self._run
        if run.world.first:
            self._metrics_file = JsonLines(run.folder.metrics, run.progress.step)
            self._loggers = [
                self._metrics_file,
                TensorBoard(run.folder.tensorboard, run.progress.step),
                PictureFiles(run.folder.pictures),
                *self._further_loggers,
            ]
        if run.resolved.settings.monitor.wandb:
            run.world.on_first(self._join_wandb)

    def _join_wandb(self) -> None:
        run = self._run
        if not run.progress.wandb_id:
            run.progress.wandb_id = uuid.uuid4().hex[:12]
        self._loggers.append(WeightsAndBiases(run.folder.path, run.resolved.settings, run.progress.wandb_id))

    def after_step(self, step: FinishedStep) -> None:
        """Show the views of the run's first few images, with a row for each view."""
        if self._run.progress.step != 1 or not self._loggers:
            return
        views = step.batch.views(slice(_SHOWN_IMAGES), torch.float32)
        rows: list[Tensor] = []
        for name, pixels in step.batch.pixels.items():
            rows += views[name].chunk(pixels.shape[1])
        self.picture("views", contact_sheet(rows))

    def log(self, row: Metrics, provisional: bool) -> None:
        if not provisional:
            for logger in self._loggers:
                logger.metrics(row)
        elif self._metrics_file:  # Only this file can replace a row by the full one.
            self._metrics_file.metrics(row)

    def picture(self, name: str, image: Tensor) -> None:
        for logger in self._loggers:
            logger.picture(name, image, self._run.progress.step)

    def close(self, error: BaseException | None) -> None:
        for logger in self._loggers:
            if error is not None:
                logger.failed()
            logger.close()
