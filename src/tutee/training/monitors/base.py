"""What a monitor is, and what it gets to see."""

from collections.abc import Mapping
from dataclasses import dataclass

from tutee.data.augment.views import Batch
from tutee.parallel.world import World
from tutee.runs.checkpoints import Progress
from tutee.runs.folder import RunFolder
from tutee.runs.summary import Status
from tutee.training.budget import Budget
from tutee.training.resolve import ResolvedRun
from tutee.training.step import TrainStep

Metrics = Mapping[str, float]


@dataclass
class LiveRun:
    """A run whose networks are placed on their devices. The loop and its monitors share it."""

    resolved: ResolvedRun
    folder: RunFolder
    train_step: TrainStep
    progress: Progress
    budget: Budget
    planned_steps: int
    """Under a time budget, this is an estimate that moves."""
    loss: float | None = None
    """That of the last logged step."""

    @property
    def world(self) -> World:
        return self.train_step.plan.world

    @property
    def is_at_end(self) -> bool:
        return self.progress.step == self.train_step.length.end

    def write_settings(self) -> None:
        """Write config.toml with the end that a time budget has chosen, so that it repeats the run without a clock."""
        settings = self.resolved.settings
        if self.progress.end:
            train = settings.train.model_copy(update={"steps": self.progress.end, "epochs": None})
            settings = settings.model_copy(update={"train": train})
        self.world.on_first(lambda: self.folder.write_settings(settings))


@dataclass(frozen=True)
class FinishedStep:
    """The step that `progress.step` has just counted."""

    batch: Batch
    """This rank's part of it."""
    met_unreadable: bool
    """Whether any rank met an unreadable image that the run did not know of."""
    is_sound: bool
    """False while the weights give a loss or a gradient that is not finite."""
    is_stopping: bool
    """Whether the run has been asked to stop here."""


class Monitor:
    """Ignores every event; a real monitor overrides those that it needs. They are listed in the order of a run.

    Every rank has the same monitors and calls them at the same steps, so a monitor may communicate.
    """

    def prepare(self) -> None:
        """Called while the weights are still the starting ones, before any checkpoint is restored."""

    def start(self) -> None:
        """Called before this command's first step."""

    def before_step(self) -> None:
        pass

    def seconds_to_finish(self) -> float:
        """Return the time that this monitor will need after the last step, for which a time budget leaves room."""
        return 0.0

    def after_step(self, step: FinishedStep) -> None:
        pass

    def measure(self, row: Metrics, evaluating: bool) -> Metrics:
        """Return further metrics for a row that is about to be logged."""
        return {}

    def log(self, row: Metrics, provisional: bool) -> None:
        """Take a row of metrics. A `provisional` one is logged again, with the scores of the evaluation that is due."""

    def evaluate(self) -> Metrics:
        """Do this monitor's part of an evaluation, and return any scores."""
        return {}

    def after_evaluation(self) -> None:
        """Called when an evaluation has been logged, and was not the run's last."""

    def end(self, status: Status) -> None:
        """Take the run's final status."""

    def close(self, error: BaseException | None) -> None:
        """Called last of all, with the error that has ended the run, if any."""
