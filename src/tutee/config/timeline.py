"""A run's length in steps."""

import math
from dataclasses import dataclass
from fractions import Fraction

from tutee.config.settings import Settings, Train


@dataclass(frozen=True)
class Timeline:
    """The length that a run's schedules are sized for. A run that holds its rate may end earlier or later."""

    steps: int
    steps_per_epoch: int

    @classmethod
    def of(cls, train: Train, images: int) -> "Timeline":
        per_epoch = min(images, train.images or images) // train.batch_size
        return cls(train.horizon or train.steps or (train.epochs or 1) * per_epoch, per_epoch)

    @property
    def epochs(self) -> float:
        return self.steps / self.steps_per_epoch


@dataclass
class Length:
    """Where a run ends, and so where a held rate starts to cool down."""

    end: int | None
    """None until a time budget has decided."""
    hold_from: int | None
    cooldown: float

    @classmethod
    def of(cls, settings: Settings, timeline: Timeline) -> "Length":
        train = settings.train
        end = train.steps or (train.epochs or 1) * timeline.steps_per_epoch
        return cls(end, train.hold_from, settings.optimizer.cooldown)

    @property
    def _held_share(self) -> Fraction:
        return 1 - Fraction(str(self.cooldown))

    @property
    def cooldown_from(self) -> int | None:
        if self.end is None or self.hold_from is None:
            return None
        return self.hold_from + math.floor((self.end - self.hold_from) * self._held_share)

    def end_for(self, cooldown_from: int) -> int:
        """The end of a run that starts to cool down at this step."""
        start = self.hold_from or 0
        return start + math.ceil((cooldown_from - start) / self._held_share)
