"""How a task measures any frozen backbone for `tutee eval`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tutee.config.settings import Reading
from tutee.config.tuning import Tuning
from tutee.data.catalogue.split import Split
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.features.backbone import Backbone
from tutee.features.placement import Placement
from tutee.tasks.objective import FineTuner
from tutee.tasks.probe_table import ProbeTable, Role

if TYPE_CHECKING:
    from tutee.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class ProbeJob:
    """What is the same for every model."""

    split: Split
    val: Source
    data: Reading
    survey: Survey
    probes: Collection[str]
    """The names that the user asked for. If there are none, the default ones are meant."""
    size_was_asked: bool
    placement: Placement
    seed: int
    tuning: Tuning
    unreadable: dict[str, str] = field(default_factory=dict)
    """The prober adds the images that it had to skip."""


class Probed(NamedTuple):
    """What a prober found."""

    table: ProbeTable
    results: list[dict[str, Any]]
    """The figures of each model that was measured, by probe."""
    headline: dict[str, Any]
    """Any further keys for the top of the command's result."""


class Prober(ABC):
    """Is given one model after another, and then compares them. It refuses data that it cannot use when it is made."""

    probes: ClassVar[tuple[str, ...]]
    """The names under which --probe asks for it."""
    default_probes: ClassVar[tuple[str, ...]] = ()
    table_type: ClassVar[type[ProbeTable]]
    needs_whole_images: ClassVar[bool] = False
    """Whether a public model sees the whole image even when it stands alone, and not its own central crop."""

    train_numbers: np.ndarray
    """The training images that it uses, in an order in which any first few are a fair sample."""

    def __init__(self, job: ProbeJob) -> None:
        self.job = job
        self.wanted = job.probes or self.default_probes

    @abstractmethod
    def measure(
        self, role: Role, name: str, backbone: Backbone, fitted: "Task | None", fine_tuner: FineTuner | None
    ) -> None:
        """Probe one more model. `fitted` is the head that it came with, if any.

        There is a `fine_tuner` only if a probe that fine-tunes was asked for.
        """

    @abstractmethod
    def conclude(self) -> Probed: ...

    @classmethod
    @abstractmethod
    def lines(cls, result: Mapping[str, Any]) -> list[str]:
        """Return what the terminal shows of this prober's part in the command's result."""
