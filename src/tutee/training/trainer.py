"""The one training loop: fetch, step, log, checkpoint, evaluate."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from tutee.data.augment.views import Batch
from tutee.parallel.stopping import stop_requests
from tutee.runs import checkpoints
from tutee.runs.loggers import read_metrics
from tutee.runs.summary import Status
from tutee.system import terminal
from tutee.system.errors import Collapsed, Stopped, TrainingError
from tutee.training.build import StepInputs
from tutee.training.clock import Every, Pace
from tutee.training.memory import explaining_exhaustion
from tutee.training.monitors.base import FinishedStep, LiveRun, Metrics, Monitor
from tutee.training.step import Outcome

logger = logging.getLogger(__name__)


class _Votes(NamedTuple):
    """What one rank wants after a step. Whatever any rank wants, all ranks do."""

    stop: bool
    save: bool
    evaluate: bool
    list_unreadable: bool
    cool_down: bool


class Trainer:
    """Runs the steps, decides after each what else is due, and tells the monitors."""

    def __init__(self, run: LiveRun, monitors: Sequence[Monitor]) -> None:
        self.run = run
        self.monitors = monitors
        self.train_step = run.train_step
        self.progress = run.progress
        self.settings = run.resolved.settings
        self.length = run.train_step.length
        self._first_step = run.progress.step
        self._skips_in_a_row = 0
        self._saver = checkpoints.Saver(run.folder.checkpoints)
        self._pace = Pace(self.settings.train.batch_size, run.train_step.plan.spans)
        self._saving = Every(self.settings.checkpoint.every)
        self._evaluating = Every(self.settings.monitor.eval_every)

    def train(self, inputs: Iterator[StepInputs]) -> None:
        """Run the remaining steps, ending with a checkpoint and an evaluation. The monitors learn how it ended."""
        for monitor in self.monitors:
            monitor.start()
        try:
            if self.run.is_at_end:
                self._evaluate_again()
            else:
                self._loop(inputs)
            self._end("finished")
        except BaseException as error:
            self._fail(error)
            raise
        self._close(None)

    def _end(self, status: Status) -> None:
        for monitor in self.monitors:
            monitor.end(status)

    def _close(self, error: BaseException | None) -> None:
        with contextlib.ExitStack() as closing:  # It closes the last monitor first, and goes on after a failure.
            for monitor in self.monitors:
                closing.callback(monitor.close, error)

    def _fail(self, error: BaseException) -> None:
        try:
            with contextlib.suppress(TrainingError):  # The run's lock must outlast the writer of its checkpoint.
                self._saver.wait()
            with contextlib.suppress(OSError):
                self._end(_status_after(error))
        finally:
            self._close(error)
        # The ranks decide these together. The launcher ends them all when one exits, so they wait for the first.
        if isinstance(error, Stopped | Collapsed):
            self.run.world.gather(None)

    def _evaluate_again(self) -> None:
        """Make the results of a run whose last checkpoint is there already."""
        losses = {row["step"]: row.get("loss") for row in read_metrics(self.run.folder.metrics)}
        self.run.loss = losses.get(self.progress.step)
        self._evaluate()

    def _loop(self, inputs: Iterator[StepInputs]) -> None:
        self._saving.reset()
        self._evaluating.reset()
        with (
            explaining_exhaustion(self.settings, self.train_step.plan.layout.replicas),
            stop_requests(patient=self.run.world.size > 1) as stop,
            contextlib.closing(inputs),  # type: ignore[type-var]
        ):
            if self.progress.step == self.length.cooldown_from and self.progress.cooldown_from is None:
                self._begin_cooldown()
            while not self.run.is_at_end:
                outcome = self._step(inputs, stop.is_set)
                self._do_what_is_due(outcome)

    def _step(self, inputs: Iterator[StepInputs], wants_to_stop: Callable[[], bool]) -> Outcome:
        for monitor in self.monitors:
            monitor.before_step()
        began = time.perf_counter()
        with self.train_step.plan.spans("data"):
            batch, upcoming = self._fetch(inputs)
        outcome = self.train_step.step(self.progress.step, batch, upcoming, lambda: self._vote(batch, wants_to_stop()))
        seconds = time.perf_counter() - began
        self.progress.step += 1
        self.progress.seconds += seconds
        self._pace.add_step(seconds)
        self.run.budget.stepped()

        votes = _Votes(*outcome.flags)
        if votes.cool_down:
            self.length.end = self.length.end_for(self.progress.step)
        self.run.planned_steps = self._expected_end()
        self._count_skips(outcome)
        finished = FinishedStep(batch, votes.list_unreadable, is_sound=not self._skips_in_a_row, is_stopping=votes.stop)
        for monitor in self.monitors:
            monitor.after_step(finished)
        return outcome

    def _fetch(self, inputs: Iterator[StepInputs]) -> StepInputs:
        """Between steps the state is whole, so a failing input costs no work. One rank of several cannot save alone."""
        try:
            return next(inputs)
        except Exception:
            has_trained = self.progress.step > self._first_step
            if has_trained and self.run.world.size == 1 and not self._skips_in_a_row:
                self.save(wait=True)
            raise

    def _vote(self, batch: Batch, stop: bool) -> _Votes:
        """Called within a step, before that step is counted."""
        done = self.progress.step + 1
        return _Votes(
            stop=stop,
            save=self._saving.due(done) or self._saver.failed,  # The next save is where every rank learns of a failure.
            evaluate=self._evaluating.due(done),
            list_unreadable=any(path not in self.progress.unreadable for path in batch.unreadable),
            cool_down=self.run.budget.must_cool_down(self.length, done, self._seconds_to_finish()),
        )

    def _do_what_is_due(self, outcome: Outcome) -> None:
        votes = _Votes(*outcome.flags)
        evaluating = self.run.is_at_end or (votes.evaluate and not votes.stop)

        row: dict[str, float] = {}
        if evaluating or votes.stop or self._is_logged_step():
            row = self._step_metrics(outcome)
            self._add_measurements(row, evaluating)
            if self._stops_collapsed and not evaluating:  # The run is to end here, so it gets a last evaluation.
                evaluating = True
                self._add_measurements(row, evaluating)
            self._log(row, provisional=evaluating)

        self._save_if_due(votes, evaluating)  # An evaluation is long and may fail, so the save comes first.
        if evaluating:
            self._evaluate_and_log(row)
        if not self.run.is_at_end:
            self._stop_if_asked(votes.stop)

    def _is_logged_step(self) -> bool:
        step = self.progress.step
        return step == self._first_step + 1 or step % self.settings.monitor.log_every == 0

    def _save_if_due(self, votes: _Votes, evaluating: bool) -> None:
        if self.progress.step == self.length.cooldown_from:
            self._begin_cooldown()
        # Weights that give no finite loss must not push the last good checkpoint out.
        wants_checkpoint = (votes.save or evaluating) and not self._skips_in_a_row
        if self.run.is_at_end or votes.stop or wants_checkpoint:
            self.save(wait=evaluating or votes.stop)
            self._saving.reset()

    @property
    def _stops_collapsed(self) -> bool:
        return self.settings.monitor.stop_on_collapse and self.progress.collapse is not None

    def _stop_if_asked(self, stop: bool) -> None:
        if not (stop or self._stops_collapsed):
            return
        place = f"step {self.progress.step:,} of {self.run.planned_steps:,}"
        if stop:
            raise Stopped(f"Stopped at {place}. The same command resumes from here.")
        raise Collapsed(f"{self.progress.collapse} The run was stopped at {place}.")

    def _step_metrics(self, outcome: Outcome) -> dict[str, float]:
        step = self.progress.step
        extra_metrics = self.train_step.method.extra_metrics(outcome.statistics)
        return {"step": step, **outcome.metrics(extra_metrics), **self._pace.read(self.run.planned_steps - step)}

    def _add_measurements(self, row: dict[str, float], evaluating: bool) -> None:
        for monitor in self.monitors:
            row.update(monitor.measure(row, evaluating))

    def _log(self, row: Metrics, provisional: bool = False) -> None:
        self.run.loss = row["loss"]
        for monitor in self.monitors:
            monitor.log(row, provisional)

    def _evaluate(self) -> dict[str, float]:
        scores: dict[str, float] = {}
        with terminal.waiting("Evaluating"):
            for monitor in self.monitors:
                scores.update(monitor.evaluate())
        return scores

    def _evaluate_and_log(self, row: dict[str, float]) -> None:
        self._log(row | self._evaluate())
        if not (self.run.is_at_end or self._stops_collapsed):
            for monitor in self.monitors:
                monitor.after_evaluation()
            self.run.world.gather(None)  # The other ranks wait here, and not in the next step's collective.
        self._evaluating.reset()

    def _seconds_to_finish(self) -> float:
        return sum(monitor.seconds_to_finish() for monitor in self.monitors)

    def _expected_end(self) -> int:
        if self.length.end is not None:
            return self.length.end
        done = self.progress.step
        steps_left = self.run.budget.steps_left(self._seconds_to_finish())
        expected = self.run.planned_steps if steps_left is None else done + int(steps_left)
        return max(expected, self.length.end_for(done + 1))

    def _begin_cooldown(self) -> None:
        """Store the end, and keep this step's checkpoint for a longer run to continue from."""
        self.progress.cooldown_from = self.progress.step
        self.progress.end = self.length.end
        self.run.write_settings()
        self.save(wait=False)

    def _count_skips(self, outcome: Outcome) -> None:
        if not outcome.skipped:
            self._skips_in_a_row = 0
            return
        self.progress.skipped_steps += 1
        if outcome.overflow:
            return
        self._skips_in_a_row += 1
        logger.warning(f"Step {self.progress.step} was skipped: {outcome.culprit()} is not finite.")

        limit = self.settings.runtime.max_skips
        if self.run.is_at_end:  # No later step can show that the weights have recovered.
            limit = min(limit, 2)
        if self._skips_in_a_row >= limit:
            self._give_up(outcome)

    def _give_up(self, outcome: Outcome) -> None:
        last_sound_step = self.progress.step - self._skips_in_a_row
        self.run.world.on_first(self._saver.wait)
        self.run.world.on_first(lambda: checkpoints.set_aside(self.run.folder.checkpoints, last_sound_step))
        raise TrainingError(
            f"{outcome.culprit()} was not finite in {self._skips_in_a_row} steps in a row; the last good "
            "checkpoint is kept. Try a lower --lr in a new run, or resume with --precision bf16 or fp32"
        )

    def save(self, wait: bool) -> None:
        """Write a checkpoint. Unless told to `wait`, one process writes it while the training goes on."""
        train_step = self.train_step
        world = self.run.world
        self.progress.loss_scale = asdict(train_step.loss_scale) if train_step.loss_scale else None
        self.progress.spent = self.run.budget.spent
        keep = self.settings.checkpoint.keep
        if self._skips_in_a_row:  # This one must not take the place of a sound one.
            keep += 1

        if train_step.plan.splits_state:
            checkpoints.save_parts(self._saver.folder, train_step.own_state(), self.progress, keep, world)
            return
        world.on_first(self._saver.wait)  # So that there is one copy of the state at a time.
        state = train_step.state(everywhere=False)
        world.on_first(lambda: self._saver.start(state, self.progress, keep))
        if wait:
            world.on_first(self._saver.wait)


def _status_after(error: BaseException) -> Status:
    if isinstance(error, Stopped | KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, Collapsed):
        return "collapsed"
    return "failed"
