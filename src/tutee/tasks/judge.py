"""How a task measures a run while it trains: to choose among its weights, and to give its verdict."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch

from tutee.config.settings import Settings
from tutee.config.tables import Table
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet
from tutee.features.trunk import TrunkOutputs
from tutee.nets.backbones.architecture import Architecture
from tutee.system import keyed
from tutee.tasks.probe_table import Measurement, ProbeTable, Role

Value = TypeVar("Value")


def sampling_order(images: Source) -> np.ndarray:
    """Return the images in one fixed random order. Whatever takes only some of them takes the first of these."""
    return keyed.permutation(len(images), "bank")


class Ranks(Protocol):
    """The processes of a run. All of them call a judge's methods together."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def gather(self, value: Value) -> list[Value]:
        """Return each rank's value."""

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Do the work on the first rank, and give all ranks its result."""


@dataclass(frozen=True, kw_only=True)
class JudgeJob:
    """The run that is to be judged."""

    train: Source
    val: Source | None
    survey: Survey
    settings: Settings
    architecture: Architecture
    selects: bool
    """Whether the training targets are to choose between the start and the trained weights."""
    workers: int
    unreadable: dict[str, str] = field(default_factory=dict)
    """The judges add the images that they had to skip."""


class Candidate(NamedTuple):
    """A model that is to be measured."""

    role: Role
    name: str
    backbone: Backbone
    trunk: TrunkOutputs | None = None
    """Is given if the model's frozen stages hold the run's starting weights."""
    cached: bool = False
    """Whether it was trained elsewhere, so that its features are worth keeping in the cache."""
    all_depths: bool = False
    """Whether pooled features are read from earlier depths too."""


class PassCosts(NamedTuple):
    """What the evaluations of a whole run cost, for planning a time budget."""

    single_pass: float
    """The seconds for one image under the run's own backbone, once."""
    train_image: float
    """The seconds for the pooled features of one training image, under all the models that are measured."""
    held_out_image: float
    speed: float
    """In GFLOP a second."""
    checkpoints: int
    """How many of the run's own weights compete."""
    rivals: int
    """The teachers and the user's baselines."""
    trained_images: int
    """How many images the run trains on."""


class Affordable(NamedTuple):
    """Limits on the evaluations, as `monitor` settings, and the time that they take within them."""

    monitor: Table
    seconds: float


class Judge(ABC):
    """Making one is cheap, so that planning can ask it for its cost. Only `prepare` reads any file."""

    table_type: ClassVar[type[ProbeTable]]
    measurement_type: ClassVar[type[Measurement]]
    curve: ClassVar[str]
    """The name of its score in metrics.jsonl."""
    evidence: ClassVar[str]
    """What its targets are called, in the plural."""
    counted_as: ClassVar[str]
    """The key of `train_images` in a summary's selection."""
    is_cheap: ClassVar[bool]
    """A cheap judge also measures the start at its fair size, and the untrained network beside a start."""

    has_held_out: bool
    train_images: int
    train_checksum: int
    """Changes when the training images that it uses do, or their targets."""
    checksum: int
    """Also covers the held-out ones."""
    final_seconds: float = 0.0
    """What its last measurement of the run will take, by what the same work took at the start."""

    def __init__(self, job: JudgeJob) -> None:
        self.job = job

    @classmethod
    @abstractmethod
    def for_run(cls, job: JudgeJob) -> Self | None:
        """Return None unless the images have its targets, and there is something for them to decide."""

    @abstractmethod
    def afford(self, costs: PassCosts, budget: float) -> Affordable:
        """Return the limits that keep it within its share of a budget of so many seconds."""

    @abstractmethod
    def expected_seconds(self, costs: PassCosts) -> float:
        """Return the time that it takes under the run's settings."""

    @abstractmethod
    def prepare(self) -> None:
        """Choose the images, and set the attributes above. An `InputError` says that its targets cannot be used."""

    @abstractmethod
    def training_sample(self) -> CropSet:
        """Return its training images, as the run sees them."""

    @abstractmethod
    def measure(
        self, ranks: Ranks, candidate: Candidate, held_out: bool = True, all_probes: bool = False
    ) -> Measurement:
        """Measure one model. Without `held_out`, only its score by the training targets is wanted."""

    def baselines_without_model(self, ranks: Ranks) -> list[Measurement]:
        """Return any further rows that the table always has."""
        return []

    @abstractmethod
    def compare(self, models: Sequence[Any]) -> ProbeTable:
        """Return the table of its own measurements, which all include the held-out images."""

    def levels(self, baselines: Sequence[Any]) -> dict[str, float]:
        """Return its part of `baselines` in summary.json."""
        return {}

    def summary_fields(self, kept: Any) -> dict[str, Any]:
        """Return any fields of summary.json that it fills from its measurement of the kept weights."""
        return {}
