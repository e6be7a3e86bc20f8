"""A time budget while the run trains. The clock chooses one thing: the step at which the cool-down starts."""

import time

from tutee.config.timeline import Length
from tutee.runs.checkpoints import Progress


class Budget:
    """Counts the seconds of this command on top of those that earlier ones used."""

    def __init__(self, began: float, progress: Progress) -> None:
        self.progress = progress
        self._origin = began - progress.spent
        self._first: tuple[int, float] | None = None
        self._step_seconds = 0.0

    @property
    def spent(self) -> float:
        return time.time() - self._origin

    def stepped(self) -> None:
        """Call after each step. The first, which may compile or start workers, does not count towards the pace."""
        if self._first is None:
            self._first = self.progress.step, time.time()
        else:
            self._step_seconds = (time.time() - self._first[1]) / (self.progress.step - self._first[0])

    def paused(self, seconds: float) -> None:
        """Leave out of the pace what will not happen in the cool-down."""
        if self._first:
            self._first = self._first[0], self._first[1] + seconds

    def steps_left(self, reserve: float) -> float | None:
        """The steps that fit before `reserve` seconds for the end; None until there is a pace."""
        if self.progress.budget is None or not self._step_seconds:
            return None
        return max(0.0, self.progress.budget - self.spent - reserve) / self._step_seconds

    def must_cool_down(self, length: Length, done: int, reserve: float) -> bool:
        """Whether a cool-down that starts after `done` steps would use up the rest."""
        left = self.steps_left(reserve)
        return length.end is None and left is not None and length.end_for(done) - done + 1 >= left
