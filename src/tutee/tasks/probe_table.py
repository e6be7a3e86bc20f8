"""Backbones side by side under one task's probe: the table that `tutee eval` and a run's verdict both print."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel

from tutee.evaluation.knn import TrainingScore
from tutee.evaluation.scores import ACCURACY, Difference, Metric
from tutee.features.backbone import Backbone
from tutee.model_io.model_card import public_name
from tutee.system.columns import aligned
from tutee.tasks.panels import ReportPanel

Role = Literal["model", "trained", "start", "teacher", "baseline", "untrained", "pixels"]
"""`trained` is a run's last weights, where others were kept in their place."""

ALL_TWINNED = (
    "every held-out image has a twin in training, so no score would be true. Hold out other images, or give all of "
    "them as DATA with --val 0.2 and --set data.splits=false"
)
_ROLE_REMARKS = {"trained": "not kept", "start": "start", "teacher": "teacher"}


def size_text(size: tuple[int, int]) -> str:
    height, width = size
    return f"{height} px" if height == width else f"{height}x{width} px"


def lead_text(lead: Difference | None, metric: Metric = ACCURACY) -> str:
    """Return a difference and its interval, in points if the score is a share; or nothing for the first row."""
    if lead is None:
        return ""
    if not metric.number_format.endswith("%"):
        return f"{lead.mean:+.3g} ({lead.low:+.3g} to {lead.high:+.3g})"
    return f"{100 * lead.mean:+.1f} ({100 * lead.low:+.1f} to {100 * lead.high:+.1f})"


class Contender(BaseModel):
    """A model at one input size."""

    role: Role
    name: str
    size: tuple[int, int]
    gflop: float
    """For one image."""
    parameters: int
    depths: int = 1
    """From how many depths its pooled features are read."""

    @staticmethod
    def of(role: Role, name: str, backbone: Backbone) -> "Contender":
        return Contender(role=role, name=name, size=backbone.size, **backbone.cost._asdict())

    def identity(self) -> dict[str, Any]:
        """Return the fields above, for building a record that extends them."""
        return self.model_dump(include=set(Contender.model_fields))

    @property
    def title(self) -> str:
        if self.role in _ROLE_REMARKS:
            return f"{public_name(self.name)} ({_ROLE_REMARKS[self.role]}{self.reading})"
        return public_name(self.name)

    @property
    def reading(self) -> str:
        """A clause on how it is read, unless that is the usual way."""
        return f", read at {self.depths} depths" if self.depths > 1 else ""

    def cost_cells(self) -> list[str]:
        if not self.parameters:
            return ["", ""]
        return [f"{self.gflop:.3g}", f"{self.parameters / 1e6:.1f}M"]


class Measurement(Contender):
    """What a probe found for one model. Each task adds what it said of each of the held-out `images`."""

    images: list[int] = []
    training: TrainingScore | None = None
    """The score by the training targets alone, where that was measured. Only this may choose between weights."""


class Standing(NamedTuple):
    """One row of any table, as the verdict reads it."""

    contender: Contender
    score: float
    lead: Difference | None
    """The first row's lead over this one."""
    other_leads: dict[str, Difference]
    """The same by any further probes, each under a name that fits into a sentence."""


class ProbeTable(BaseModel, ABC):
    """A comparison on the held-out images that all models could read. The others are compared with the first."""

    key: ClassVar[str]
    """Where summary.json and the result of `tutee eval` hold it."""
    measure: ClassVar[str]
    """The name of the score in `standings`."""
    counted: ClassVar[str]
    """What its images are called, in the plural."""
    reads_pooled: ClassVar[bool] = True
    """Whether its probe reads the pooled feature, which some methods do not train."""

    train_images: int
    val_images: int
    twinned: int = 0
    """Held-out images that have a twin in training, and are not among `val_images`."""
    sampled_from: tuple[int, int] | None = None
    """How many training and held-out images have its targets, if it used only some of them."""

    @abstractmethod
    def standings(self) -> Sequence[Standing]: ...

    @abstractmethod
    def interval(self) -> tuple[float, float]:
        """Return the 95% interval of the first row's score."""

    @abstractmethod
    def caption(self) -> str: ...

    @abstractmethod
    def rows(self) -> list[list[str]]:
        """Return the table as text, with its headings first."""

    @abstractmethod
    def panels(self) -> list[ReportPanel]: ...

    def lines(self) -> list[str]:
        return [self.caption(), *aligned(self.rows())]

    def sample_sentence(self) -> str:
        """Return what a verdict says of the images that were not used."""
        if self.sampled_from is None:
            return ""
        train, val = self.sampled_from
        return (
            f" That rests on {self.train_images:,} of the {train:,} training and {self.val_images + self.twinned:,} of "
            f"the {val:,} held-out {self.counted}; `tutee eval` uses all."
        )

    def twins_sentence(self, with_twins: float | None) -> str:
        """Return what a caption says of the twins, given the first row's score with them."""
        if not self.twinned:
            return ""
        return (
            f" Another {self.twinned:,} have a twin in training and are left out; with them the first row's "
            f"{self.measure} would seem to be {with_twins:.1%}."
        )
