"""The folder that `tutee fit` writes, and fit.json: what was fitted, and how well it does."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tutee.errors import InputError
from tutee.evaluation.calibration import Calibration
from tutee.files import check_format, check_holds_weights, is_draft, write_json
from tutee.methods.assessment import Verdict
from tutee.model_io.fitted_folder import TaskName

FORMAT = 1
MOST_CONFUSED = 100


class ClassScore(BaseModel):
    """Of one class on the held-out images."""

    count: int
    """Its images, or its pixels."""
    recall: float | None
    precision: float | None
    iou: float


class Scores(BaseModel):
    """On held-out images, which chose nothing."""

    images: int
    accuracy: float
    """Of images, or of labelled pixels."""
    balanced_accuracy: float
    miou: float | None = None
    interval: tuple[float, float]
    """At 95%, of a segmenter's mIoU or a classifier's accuracy."""
    commonest: float
    """That same score for always answering the commonest training class."""
    per_class: dict[str, ClassScore]
    confusion: list[list[int]] | None
    """By true and then by predicted class; None for very many classes."""
    calibration: Calibration


class Fit(BaseModel):
    """The content of fit.json."""

    format: int = FORMAT
    status: Literal["running", "finished"] = "running"
    model: str
    task: TaskName
    finetune: bool
    classes: list[str] = []
    train_images: int = 0
    size: tuple[int, int] = (0, 0)
    regularisation: float | None = None
    """What the training images chose for a frozen backbone's head: the L2 strength, or a segmenter's dropout."""
    cross_validated: float | None = None
    """A classifier's accuracy on training images that it was not fitted to."""
    scores: Scores | None = None
    skipped_files: list[str] = []
    skip_reasons: dict[str, str] = {}
    notices: list[str] = []

    @property
    def verdict(self) -> Verdict:
        if (scores := self.scores) is None:
            tried = "" if self.cross_validated is None else f" Cross-validation suggests {self.cross_validated:.0%}."
            return Verdict("unsure", f"Nothing was held out, so the score is unknown; --val 0.2 measures it.{tried}")
        name, score = ("Accuracy", scores.accuracy) if scores.miou is None else ("mIoU", scores.miou)
        low, high = scores.interval
        sentence = f"{name} is {score:.1%} (95% interval {low:.1%} to {high:.1%}) on {scores.images:,} held-out images"
        if scores.miou is None:
            sentence += f", and {scores.balanced_accuracy:.1%} with every class counted alike"
        sentence += f". Always answering the commonest class gives {scores.commonest:.1%}."
        return Verdict("good" if low > scores.commonest else "bad" if score <= scores.commonest else "unsure", sentence)


class FittedRun:
    """The paths of its files."""

    def __init__(self, path: Path) -> None:
        self.path, self.record, self.report = path, path / "fit.json", path / "report.html"
        self.backbone, self.training = path / "backbone", path / "training"

    def read(self) -> Fit | None:
        if not self.record.is_file():
            return None
        try:
            stored = json.loads(self.record.read_bytes())
            check_format(self.record, stored["format"], FORMAT)
            return Fit.model_validate(stored)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.record} is damaged; the model beside it still loads. To fit again, give a new --out"
            ) from None

    def check_free_for(self, fit: Fit) -> None:
        """The same model and task may be fitted again, as after correcting labels."""
        check_holds_weights(self.path)
        if earlier := self.read():
            if (earlier.model, earlier.task, earlier.finetune) != (fit.model, fit.task, fit.finetune):
                how = "fine-tuned" if earlier.finetune else "frozen"
                raise InputError(f"{self.path} holds {earlier.model}, {how}, for {earlier.task}; give a new --out")
        elif self.path.exists() and not (self.path.is_dir() and all(map(is_draft, self.path.iterdir()))):
            raise InputError(f"{self.path} exists and was not made by `tutee fit`; give a new --out")

    def write(self, fit: Fit) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.record, fit.model_dump(mode="json"))
