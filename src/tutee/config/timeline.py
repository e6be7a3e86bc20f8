"""A run's length in steps."""

import math
from dataclasses import dataclass
from fractions import Fraction

from tutee.config.settings import Settings, Train


def _planned_steps(train: Train, steps_per_epoch: int) -> int:
    return train.steps or (train.epochs or 1) * steps_per_epoch


@dataclass(frozen=True)
class Timeline:
    """The length that a run's schedules are sized for. A run that holds its rate may end earlier or later."""

    steps: int
    steps_per_epoch: int

    @classmethod
    def of(cls, train: Train, images: int) -> "Timeline":
        """Return the timeline of a run that has this many images to train on."""
        used_images = min(images, train.images or images)
        per_epoch = used_images // train.batch_size
        return cls(train.horizon or _planned_steps(train, per_epoch), per_epoch)

    @property
    def epochs(self) -> float:
        return self.steps / self.steps_per_epoch


@dataclass
class Length:
    """Where a run ends, and so where a held rate starts to cool down."""

    end: int | None
    """None until a time budget has decided."""
    hold_from: int | None
    """The step from which the rate is held, or None for a cosine to the end."""
    cooldown: float
    """The share of the steps from there on that is spent cooling down."""

    @classmethod
    def of(cls, settings: Settings, timeline: Timeline) -> "Length":
        end = _planned_steps(settings.train, timeline.steps_per_epoch)
        return cls(end, settings.train.hold_from, settings.optimizer.cooldown)

    @property
    def _held_share(self) -> Fraction:
        """An exact fraction, so that `end_for` and `cooldown_from` undo one another."""
        return 1 - Fraction(str(self.cooldown))

    @property
    def cooldown_from(self) -> int | None:
        if self.end is None or self.hold_from is None:
            return None
        return self.hold_from + math.floor((self.end - self.hold_from) * self._held_share)

    def end_for(self, cooldown_from: int) -> int:
        """Return the end of a run that starts to cool down at this step."""
        start = self.hold_from or 0
        return start + math.ceil((cooldown_from - start) / self._held_share)
