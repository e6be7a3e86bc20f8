"""A time budget while the run trains. The clock chooses one thing: the step at which the cool-down starts."""

import math
import time

from tutee.config.timeline import Length
from tutee.runs.checkpoints import Progress


class Budget:
    """Counts the seconds of this command on top of those that earlier ones used."""

    def __init__(
        self, progress: Progress, began: float, reserved_seconds: float = 0.0, most_steps: float = math.inf
    ) -> None:
        """`began` is when this command started. It must end `reserved_seconds` before the budget does.

        After `most_steps` the run ends, even with time to spare.
        """
        self._most_steps = most_steps
        self._progress = progress
        self._origin = began - progress.spent
        self._reserved_seconds = reserved_seconds
        self._first_step: int | None = None
        self._first_step_ended = 0.0
        self._step_seconds = 0.0

    @property
    def spent(self) -> float:
        return time.time() - self._origin

    def stepped(self) -> None:
        """Call after each step. The first, which may compile or start workers, does not count towards the pace."""
        if self._first_step is None:
            self._first_step = self._progress.step
            self._first_step_ended = time.time()
        else:
            self._step_seconds = (time.time() - self._first_step_ended) / (self._progress.step - self._first_step)

    def paused(self, seconds: float) -> None:
        """Leave out of the pace some work between steps that will not happen in the cool-down."""
        self._first_step_ended += seconds

    def steps_left(self, finish_seconds: float) -> float | None:
        """Return how many steps leave `finish_seconds` for the end. It is None without a budget, or a pace yet."""
        if self._progress.budget is None or not self._step_seconds:
            return None
        seconds_left = self._progress.budget - self.spent - finish_seconds - self._reserved_seconds
        return max(0.0, min(seconds_left / self._step_seconds, self._most_steps - self._progress.step))

    def must_cool_down(self, length: Length, done: int, finish_seconds: float) -> bool:
        """Whether a cool-down that starts after `done` steps would use up the rest."""
        steps_left = self.steps_left(finish_seconds)
        if length.end is not None or steps_left is None:
            return False
        return length.end_for(done) - done + 1 >= steps_left
