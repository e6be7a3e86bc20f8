"""The one loop: fetch, step, observe, checkpoint."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import asdict

from tutee.data.views import Batch
from tutee.engine import checkpoints
from tutee.engine.checkpoints import Progress
from tutee.engine.clock import Every, Pace
from tutee.engine.learner import Learner, Outcome
from tutee.engine.observer import Observer
from tutee.engine.stopping import stop_requests
from tutee.errors import Collapsed, Stopped, TrainingError


class Trainer:
    def __init__(self, learner: Learner, observer: Observer, progress: Progress) -> None:
        self.learner, self.observer, self.progress = learner, observer, progress
        self.settings = learner.settings
        self.steps = learner.method.timeline.steps
        self._skips_in_a_row = 0
        self._saver = checkpoints.Saver(observer.run.checkpoints)

    def train(self, inputs: Iterator[tuple[Batch, Batch | None]]) -> None:
        """Run the remaining steps, ending with an evaluation and a checkpoint."""
        try:
            self._loop(inputs)
        except BaseException:
            with contextlib.suppress(TrainingError):  # The run's lock must outlast its writer.
                self._saver.wait()
            raise

    def _loop(self, inputs: Iterator[tuple[Batch, Batch | None]]) -> None:
        settings, progress, observer, plan = self.settings, self.progress, self.observer, self.learner.plan
        pace = Pace(settings.train.batch_size, plan.spans)
        saving, evaluating = Every(settings.checkpoint.every), Every(settings.monitor.eval_every)
        first = progress.step
        with stop_requests(patient=plan.world.size > 1) as stop, contextlib.closing(inputs):  # type: ignore[type-var]

            def wishes() -> list[bool]:
                done = progress.step + 1
                save = saving.due(done) or self._saver.failed  # The next save is where every rank learns of it.
                return [stop.is_set(), save, evaluating.due(done), observer.is_news(batch.unreadable)]

            for step in range(first, self.steps):
                observer.profile(step - first)
                began = time.perf_counter()
                with plan.spans("data"):
                    batch, upcoming = next(inputs)
                outcome = self.learner.step(step, batch, upcoming, wishes)
                progress.step = done = step + 1
                progress.seconds += pace.add(time.perf_counter() - began)

                stopping, save, evaluate, unreadable = outcome.wishes
                if unreadable:
                    observer.skipped(batch.unreadable)
                observer.saw(batch, first=step == 0)
                self._count_skips(outcome)
                last = done == self.steps
                evaluate = last or (evaluate and not stopping)
                row = None
                if evaluate or stopping or step == first or done % settings.monitor.log_every == 0:
                    signs = plan.method.signs(outcome.statistics)
                    row = {"step": done, **outcome.metrics(signs), **pace.read(self.steps - done)}
                    row |= observer.check_health(row, evaluate)
                    if progress.collapse and settings.monitor.stop_on_collapse and not evaluate:
                        evaluate = True
                        row |= observer.check_health(row, evaluate)
                    observer.log(row, provisional=evaluate)

                if last or stopping:
                    observer.profile(None)
                # Weights that give no finite loss must not push the last good checkpoint out. An evaluation is long
                # and may fail, so the save comes first.
                if last or stopping or ((save or evaluate) and not self._skips_in_a_row):
                    self.save(wait=evaluate or stopping)
                    saving.reset()
                collapsed = progress.collapse and settings.monitor.stop_on_collapse
                if row and evaluate:
                    observer.log(row | observer.evaluate())
                    if not (last or collapsed):  # The last one waits for the final status.
                        observer.report()
                    evaluating.reset()
                if stopping and not last:
                    raise Stopped(f"Stopped at step {done:,} of {self.steps:,}. The same command resumes from here.")
                if collapsed and not last:
                    raise Collapsed(f"{progress.collapse} The run was stopped at step {done:,} of {self.steps:,}.")

    def _count_skips(self, outcome: Outcome) -> None:
        if not outcome.skipped:
            self._skips_in_a_row = 0
            return
        self.progress.skipped_steps += 1
        if outcome.overflow:
            return
        self._skips_in_a_row += 1
        self.observer.terminal.warn(f"Step {self.progress.step} was skipped: {outcome.culprit()} is not finite.")
        limit = self.settings.runtime.max_skips
        if self._skips_in_a_row >= (min(limit, 2) if self.progress.step == self.steps else limit):
            began, folder = self.progress.step - self._skips_in_a_row, self.observer.run.checkpoints
            self.learner.plan.world.on_first(self._saver.wait)
            self.learner.plan.world.on_first(lambda: checkpoints.set_aside(folder, began))
            raise TrainingError(
                f"{outcome.culprit()} was not finite in {self._skips_in_a_row} steps in a row; the last good "
                "checkpoint is kept. Try a lower --lr in a new run, or resume with --precision bf16 or fp32"
            )

    def save(self, wait: bool) -> None:
        scale, world = self.learner.loss_scale, self.learner.plan.world
        self.progress.loss_scale = asdict(scale) if scale else None
        keep = self.settings.checkpoint.keep + bool(self._skips_in_a_row)
        world.on_first(self._saver.wait)  # So that there is one copy of the state at a time.
        state = self.learner.state(everywhere=False)
        world.on_first(lambda: self._saver.start(state, self.progress, keep))
        if wait:
            world.on_first(self._saver.wait)
