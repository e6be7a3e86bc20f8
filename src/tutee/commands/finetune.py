"""Fine-tuning through the one trainer, for `tutee fit --finetune` and `tutee eval --probe finetune`."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from tutee.config.tables import Table
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.methods.base import Method
from tutee.model_io.pretrained import Pretrained


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """A run of the `supervised` method."""

    method: type[Method[Any]]
    start: Pretrained
    """The weights to start from."""
    images: Source
    """The training images alone, each with its target."""
    folder: Path | None = None
    """Where it trains or resumes. None keeps nothing."""
    survey: Survey | None = None
    """If given, the augmentation is chosen to suit these images, as `adapt` chooses it."""
    defaults: Table = field(default_factory=dict)
    """The settings that the task chose, among them the method's options."""
    given: Table = field(default_factory=dict)
    """The user's own settings, which win. A resume refuses a change of these."""
    overwrite: bool = False
    began: float = field(default_factory=time.time)
    """When the command started, which is where a time budget counts from."""
    images_after: int = 0
    """Forward passes that the caller still has to make, for which a time budget leaves room."""


class Tuned(NamedTuple):
    """What fine-tuning gives."""

    backbone: Pretrained
    head: dict[str, Tensor]
