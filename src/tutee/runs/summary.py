"""summary.json: how far a run has come, and what it has measured."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_serializer, model_validator

from tutee import tasks
from tutee.evaluation.health import feature_symptom
from tutee.methods.assessment import Findings
from tutee.system import migrations
from tutee.system.files import json_values
from tutee.tasks.probe_table import ProbeTable

Status = Literal["running", "finished", "interrupted", "collapsed", "failed"]


class Selection(BaseModel):
    """Which weights a run that continued a model has kept, by its training targets.

    It also has one count for each judge, of the training images behind its score, under that judge's `counted_as`.
    """

    model_config = ConfigDict(extra="allow")

    step: int
    """0 for the starting weights."""
    size: tuple[int, int]
    start: float
    trained: float
    """The score of the best trained weights."""

    @property
    def measure(self) -> str:
        measures = [judge.table_type.measure for judge in tasks.judges() if self._count(judge.counted_as)]
        if len(measures) == 1:
            return measures[0]
        return f"mean of {' and '.join(measures)}"

    @property
    def evidence(self) -> str:
        counts = {judge.evidence: self._count(judge.counted_as) for judge in tasks.judges()}
        return " and ".join(f"{count:,} training {kind}" for kind, count in counts.items() if count)

    def _count(self, name: str) -> int:
        return int(getattr(self, name, 0))


class Guarded(BaseModel):
    """How much of the change in the weights a run has kept, by the neighbours that its start gives some images."""

    share: float
    """From 0 for the starting weights to 1 for the trained ones."""
    surviving: float
    """The share of the start's firmest pairs of neighbours that are still near each other."""
    images: int


class Summary(BaseModel):
    """The file's content, in its order. Accuracies are fractions, and a number that was not finite is None."""

    status: Status
    method: str
    backbone: str
    images: int
    steps: int
    planned_steps: int
    train_seconds: float
    loss: float | None
    backbone_step: int | None
    """The step of the last evaluation, which wrote backbone/ and the next three fields."""
    knn: dict[str, float] = {}
    """By the number of neighbours."""
    knn_images: int = 0
    validation: dict[str, float | None]
    """The method's own scores."""
    held_out: bool
    init: str | None
    baselines: dict[str, float]
    health: dict[str, float]
    health_at_start: dict[str, float]
    health_seconds: float
    collapse: str | None
    symptom: str | None
    skipped_files: list[str]
    skip_reasons: dict[str, str]
    skipped_steps: int
    warnings: list[str]
    notices: list[str]
    selection: Selection | None = None
    guarded: Guarded | None = None
    """None where the training targets chose other weights, or nothing was checked."""
    to_label: str | None = None
    """The name of the table, in the run's folder, of the images whose labels would tell most."""
    time_budget: float | None = None
    judged_on: int | None = None
    """A checksum of the held-out images and of the targets behind the scores."""
    tables: list[ProbeTable] = Field(default=[], exclude=True)
    """One for each judge that had held-out images. The file holds each under its own key."""

    @model_validator(mode="before")
    @classmethod
    def _gather_tables(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "tables" in stored:
            return stored
        kinds = [judge.table_type for judge in tasks.judges()]
        return stored | {"tables": [kind.model_validate(stored[kind.key]) for kind in kinds if stored.get(kind.key)]}

    @model_serializer(mode="wrap")
    def _spread_tables(self, fields: Callable[["Summary"], dict[str, Any]]) -> dict[str, Any]:
        absent = {judge.table_type.key: None for judge in tasks.judges()}
        return fields(self) | absent | {table.key: table.model_dump() for table in self.tables}

    def stored(self) -> dict[str, Any]:
        return migrations.SUMMARY.stamped(json_values(self.model_dump()))

    @property
    def kept_step(self) -> int:
        """The step of the weights in backbone/, which is 0 for the starting weights."""
        if self.selection:
            return self.selection.step
        if self.guarded and not self.guarded.share:
            return 0
        return self.backbone_step or self.steps

    @property
    def start_knn(self) -> float | None:
        """The accuracy of the weights that the run began with."""
        return self.baselines.get("init" if self.init else "untrained")

    @property
    def findings(self) -> Findings:
        faded = self.health and self.health_at_start and feature_symptom(self.health, self.health_at_start)
        return Findings(self.validation, self.held_out, bool(faded))
