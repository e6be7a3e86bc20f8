"""summary.json: how far a run has come, and what it has measured."""

from typing import Any, Literal

from pydantic import BaseModel, model_validator

from tutee.evaluation.comparison import Comparison
from tutee.evaluation.health import feature_symptom
from tutee.evaluation.iou import MaskComparison
from tutee.methods.assessment import Findings

Status = Literal["running", "finished", "interrupted", "collapsed", "failed"]


class Selection(BaseModel):
    """Which weights a run that continued a model has kept, by its training labels and masks."""

    step: int
    """0 for the starting weights."""
    size: tuple[int, int]
    images: int
    start: float
    trained: float
    """The score of the best trained weights."""
    masks: int = 0

    @property
    def measure(self) -> str:
        return "kNN accuracy" if not self.masks else "mean of kNN accuracy and mIoU" if self.images else "mIoU"

    @property
    def evidence(self) -> str:
        counts = {"labels": self.images, "masks": self.masks}
        return " and ".join(f"{count:,} training {kind}" for kind, count in counts.items() if count)


class Summary(BaseModel):
    """The file's content, in its order. Accuracies are fractions, and a number that was not finite is None."""

    format: int = 2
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
    knn: dict[str, float]
    """By the number of neighbours."""
    knn_images: int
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
    comparison: Comparison | None = None
    selection: Selection | None = None
    time_budget: float | None = None
    segmentation: MaskComparison | None = None
    judged_on: int | None = None
    """A checksum of the held-out images, the labels and the masks behind the scores."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """The first release filed the score of `--init` under "untrained"."""
        if isinstance(stored, dict) and "comparison" not in stored and stored.get("init") and stored.get("baselines"):
            baselines = dict(stored["baselines"])
            baselines["init"] = baselines.pop("untrained", baselines.get("init"))
            return stored | {"baselines": baselines}
        return stored

    @property
    def start_knn(self) -> float | None:
        """The accuracy of the weights that the run began with."""
        return self.baselines.get("init" if self.init else "untrained")

    @property
    def findings(self) -> Findings:
        faded = self.health and self.health_at_start and feature_symptom(self.health, self.health_at_start)
        return Findings(self.validation, self.held_out, bool(faded))
