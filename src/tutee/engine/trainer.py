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
from tutee.errors import Stopped, TrainingError


class Trainer:
    def __init__(self, learner: Learner, observer: Observer, progress: Progress) -> None:
        self.learner, self.observer, self.progress = learner, observer, progress
        self.settings = learner.settings
        self.steps = learner.method.timeline.steps
        self._skips_in_a_row = 0

    def train(self, batches: Iterator[Batch]) -> None:
        """Run the remaining steps, ending with an evaluation and a checkpoint."""
        settings, progress, observer = self.settings, self.progress, self.observer
        pace = Pace(settings.train.batch_size)
        saving, evaluating = Every(settings.checkpoint.every), Every(settings.monitor.eval_every)
        first = progress.step
        with stop_requests() as stop, contextlib.closing(batches):  # type: ignore[type-var]
            for step in range(first, self.steps):
                began = time.perf_counter()
                batch = next(batches)
                waited = time.perf_counter() - began
                outcome = self.learner.step(step, batch)
                progress.step = done = step + 1
                seconds = time.perf_counter() - began
                progress.seconds += seconds
                pace.add(seconds, waited)

                observer.saw(batch, first=step == 0)
                self._count_skips(outcome)
                last, stopping = done == self.steps, stop.is_set()
                evaluate = last or (evaluating.due(done) and not stopping)
                if evaluate or stopping or step == first or done % settings.monitor.log_every == 0:
                    row = {"step": done, **outcome.metrics(), **pace.read(self.steps - done)}
                    observer.log(row | (observer.evaluate() if evaluate else {}))
                if evaluate:
                    evaluating.reset()
                if last or stopping or saving.due(done):
                    self.save()
                    saving.reset()
                if stopping and not last:
                    raise Stopped(f"Stopped at step {done:,} of {self.steps:,}. The same command resumes from here.")

    def _count_skips(self, outcome: Outcome) -> None:
        if not outcome.skipped:
            self._skips_in_a_row = 0
            return
        self.progress.skipped_steps += 1
        if outcome.overflow:
            return
        self._skips_in_a_row += 1
        self.observer.terminal.warn(f"Step {self.progress.step} was skipped: {outcome.culprit()} is not finite.")
        if self._skips_in_a_row >= self.settings.runtime.max_skips:
            raise TrainingError(
                f"{outcome.culprit()} was not finite in {self._skips_in_a_row} steps in a row; the last good "
                "checkpoint is kept. Try a lower --lr in a new run, or resume with --precision bf16 or fp32"
            )

    def save(self) -> None:
        scale = self.learner.loss_scale
        self.progress.loss_scale = asdict(scale) if scale else None
        checkpoints.save(
            self.observer.run.checkpoints, self.learner.state(), self.progress, self.settings.checkpoint.keep
        )
