"""The one training loop: fetch, step, log, evaluate, checkpoint."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import asdict

from tutee.data.augment.views import Batch
from tutee.parallel.stopping import stop_requests
from tutee.runs import checkpoints
from tutee.runs.checkpoints import Progress
from tutee.system.errors import Collapsed, Stopped, TrainingError
from tutee.training.budget import Budget
from tutee.training.clock import Every, Pace
from tutee.training.reporter import Reporter
from tutee.training.step import Outcome, TrainStep


class Trainer:
    """Runs the steps, and decides after each what else is due."""

    def __init__(self, train_step: TrainStep, reporter: Reporter, progress: Progress, budget: Budget) -> None:
        self.train_step, self.reporter, self.progress, self.budget = train_step, reporter, progress, budget
        self.settings, self.length = train_step.settings, train_step.length
        self._skips_in_a_row = 0
        self._saver = checkpoints.Saver(reporter.run.checkpoints)

    def train(self, inputs: Iterator[tuple[Batch, Batch | None]]) -> None:
        """Run the remaining steps, ending with an evaluation and a checkpoint."""
        try:
            self._loop(inputs)
        except BaseException:
            with contextlib.suppress(TrainingError):  # The run's lock must outlast its writer.
                self._saver.wait()
            raise

    def _loop(self, inputs: Iterator[tuple[Batch, Batch | None]]) -> None:
        settings, progress, reporter, plan = self.settings, self.progress, self.reporter, self.train_step.plan
        pace = Pace(settings.train.batch_size, plan.spans)
        saving, evaluating = Every(settings.checkpoint.every), Every(settings.monitor.eval_every)
        first = progress.step
        with stop_requests(patient=plan.world.size > 1) as stop, contextlib.closing(inputs):  # type: ignore[type-var]

            def flags() -> list[bool]:
                done = progress.step + 1
                save = saving.due(done) or self._saver.failed  # The next save is where every rank learns of it.
                cool = self.budget.must_cool_down(self.length, done, reporter.seconds_to_finish)
                return [stop.is_set(), save, evaluating.due(done), reporter.is_news(batch.unreadable), cool]

            if first == self.length.cooldown_from and progress.cooldown_from is None:
                self._begin_cooldown()
            for step in itertools.takewhile(lambda step: step != self.length.end, itertools.count(first)):
                reporter.profile(step - first)
                began = time.perf_counter()
                with plan.spans("data"):
                    batch, upcoming = self._fetch(inputs, unsaved=step > first)
                outcome = self.train_step.step(step, batch, upcoming, flags)
                progress.step = done = step + 1
                progress.seconds += pace.add(time.perf_counter() - began)

                stopping, save, evaluate, unreadable, cool = outcome.flags
                self.budget.stepped()
                if cool:
                    self.length.end = self.length.end_for(done)
                steps = reporter.planned_steps = self._expected_end()
                if unreadable:
                    reporter.skipped(batch.unreadable)
                reporter.saw(batch, first=step == 0)
                self._count_skips(outcome)
                last = done == self.length.end
                evaluate = last or (evaluate and not stopping)
                row = None
                if evaluate or stopping or step == first or done % settings.monitor.log_every == 0:
                    extra_metrics = plan.method.extra_metrics(outcome.statistics)
                    row = {"step": done, **outcome.metrics(extra_metrics), **pace.read(steps - done)}
                    row |= reporter.check_health(row, evaluate)
                    if progress.collapse and settings.monitor.stop_on_collapse and not evaluate:
                        evaluate = True
                        row |= reporter.check_health(row, evaluate)
                    reporter.log(row, provisional=evaluate)

                if last or stopping:
                    reporter.profile(None)
                if not last and self._is_a_candidate(done):
                    began = time.perf_counter()
                    reporter.consider()
                    self.budget.paused(time.perf_counter() - began)
                if done == self.length.cooldown_from:
                    self._begin_cooldown()
                # Weights that give no finite loss must not push the last good checkpoint out. An evaluation is long
                # and may fail, so the save comes first.
                if last or stopping or ((save or evaluate) and not self._skips_in_a_row):
                    self.save(wait=evaluate or stopping)
                    saving.reset()
                collapsed = progress.collapse and settings.monitor.stop_on_collapse
                if row and evaluate:
                    reporter.log(row | reporter.evaluate())
                    if not (last or collapsed):  # The last one waits for the final status.
                        reporter.report()
                        plan.world.gather(None)  # The others wait here, and not in the next step's collective.
                    evaluating.reset()
                if stopping and not last:
                    raise Stopped(f"Stopped at step {done:,} of {steps:,}. The same command resumes from here.")
                if collapsed and not last:
                    raise Collapsed(f"{progress.collapse} The run was stopped at step {done:,} of {steps:,}.")

    def _fetch(self, inputs: Iterator[tuple[Batch, Batch | None]], unsaved: bool) -> tuple[Batch, Batch | None]:
        """Between steps the state is whole, so a failing input costs no work. One rank of several cannot save alone."""
        try:
            return next(inputs)
        except Exception:
            if unsaved and self.train_step.plan.world.size == 1 and not self._skips_in_a_row:
                self.save(wait=True)
            raise

    def _expected_end(self) -> int:
        if self.length.end is not None:
            return self.length.end
        left, done = self.budget.steps_left(self.reporter.seconds_to_finish), self.progress.step
        return max(self.length.end_for(done + 1), self.reporter.planned_steps if left is None else done + int(left))

    def _is_a_candidate(self, done: int) -> bool:
        """None in a cool-down, which a longer run would not share."""
        every = self.settings.monitor.select_every
        return bool(every) and done % every == 0 and self.progress.cooldown_from is None and not self._skips_in_a_row

    def _begin_cooldown(self) -> None:
        """Store the end, and keep this step's checkpoint."""
        self.progress.cooldown_from, self.progress.end = self.progress.step, self.length.end
        self.reporter.write_settings()
        self.save(wait=False)

    def _count_skips(self, outcome: Outcome) -> None:
        if not outcome.skipped:
            self._skips_in_a_row = 0
            return
        self.progress.skipped_steps += 1
        if outcome.overflow:
            return
        self._skips_in_a_row += 1
        self.reporter.terminal.warn(f"Step {self.progress.step} was skipped: {outcome.culprit()} is not finite.")
        limit = self.settings.runtime.max_skips
        if self._skips_in_a_row >= (min(limit, 2) if self.progress.step == self.length.end else limit):
            began, folder = self.progress.step - self._skips_in_a_row, self.reporter.run.checkpoints
            self.train_step.plan.world.on_first(self._saver.wait)
            self.train_step.plan.world.on_first(lambda: checkpoints.set_aside(folder, began))
            raise TrainingError(
                f"{outcome.culprit()} was not finite in {self._skips_in_a_row} steps in a row; the last good "
                "checkpoint is kept. Try a lower --lr in a new run, or resume with --precision bf16 or fp32"
            )

    def save(self, wait: bool) -> None:
        scale, world = self.train_step.loss_scale, self.train_step.plan.world
        self.progress.loss_scale = asdict(scale) if scale else None
        self.progress.spent = self.budget.spent
        keep = self.settings.checkpoint.keep + bool(self._skips_in_a_row)
        if self.train_step.plan.splits_state:
            checkpoints.save_parts(self._saver.folder, self.train_step.own_state(), self.progress, keep, world)
            return
        world.on_first(self._saver.wait)  # So that there is one copy of the state at a time.
        state = self.train_step.state(everywhere=False)
        world.on_first(lambda: self._saver.start(state, self.progress, keep))
        if wait:
            world.on_first(self._saver.wait)
