"""The folder that `tutee fit` writes, and fit.json: what was fitted, and how well it does."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from tutee.data.catalogue.stored import Kept
from tutee.evaluation.scores import Scored, Scores, WithTwins
from tutee.methods.assessment import Verdict
from tutee.model_io.fitted_folder import TaskName
from tutee.system.errors import InputError, LaterFormat
from tutee.system.files import check_format, check_holds_weights, write_json
from tutee.system.outputs import OutputFolder

FORMAT = 2
_ALIKE = "images of this same collection. Another day, place or camera may score far lower"


class Fit(BaseModel):
    """The content of fit.json."""

    format: int = FORMAT
    status: Literal["running", "finished"] = "running"
    model: str
    revision: str | None = None
    """The commit that it was downloaded at."""
    task: TaskName
    finetune: bool
    taught: bool = False
    """Whether the backbone has learned from labels, here or in the fitted run that it came from."""
    classes: list[str] = []
    train_images: int = 0
    size: tuple[int, int] = (0, 0)
    regularisation: float | None = None
    """What the training images chose for a frozen backbone's head: the L2 strength, or a segmenter's dropout."""
    cross_validated: float | None = None
    """A classifier's accuracy on training images that it was not fitted to."""
    scores: Scores | None = None
    with_twins: WithTwins | None = None
    data: dict[str, Any] = {}
    """The settings that find its images again."""
    skipped_files: list[str] = []
    skip_reasons: dict[str, str] = {}
    notices: list[str] = []

    @property
    def verdict(self) -> Verdict:
        if not (self.scores or self.with_twins):
            sentence = "Nothing was held out, so the score is unknown; --val 0.2 measures it."
            if self.cross_validated is not None:
                sentence += f" Cross-validation suggests {self.cross_validated:.0%}, as an estimate for other {_ALIKE}."
            return Verdict("unsure", sentence)
        sentence = Scored(self.scores, self.with_twins).sentence()
        if (scores := self.scores) is None:
            return Verdict("unsure", sentence)
        if self.data.get("val_share"):
            sentence += f" The score is an estimate for other {_ALIKE}."
        if scores.interval[0] > scores.commonest:
            return Verdict("good", sentence)
        return Verdict("bad" if scores.headline <= scores.commonest else "unsure", sentence)


class FittedRun:
    """The paths of its files."""

    def __init__(self, path: Path) -> None:
        self.path, self.record, self.report = path, path / "fit.json", path / "report.html"
        self.backbone, self.training = path / "backbone", path / "training"
        self.catalogue, self.seen = path / "catalogue.jsonl.gz", path / "seen.safetensors"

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
                f"{self.record} is damaged; the model beside it still loads. To fit again, give --overwrite"
            ) from None

    def readable(self) -> Fit | None:
        """For using the model, which does not need it."""
        try:
            return self.read()
        except LaterFormat:
            raise
        except InputError:
            return None

    def kept_split(self) -> Kept | None:
        """None for a run of format 1, which stored none."""
        if not ((fit := self.readable()) and fit.data):
            return None
        kept = Kept.read(self.catalogue, "restore it, or fit again with a new --out")
        kept.trains_all, kept.taught = False, fit.finetune
        return kept

    def output(self, overwrite: bool) -> OutputFolder:
        """A run of format 1 has no record of its files, and may still be fitted again."""
        check_holds_weights(self.path)
        if (self.path / "run.json").is_file():
            raise InputError(f"{self.path} is a training run, and was not made by `tutee fit`; give a new --out")
        first_format = bool((fit := self.readable()) and fit.format == 1)
        return OutputFolder(self.path, "fit", overwrite, adopts=first_format, keeps=(self.training.name,))

    def write(self, fit: Fit) -> None:
        write_json(self.record, fit.model_dump(mode="json"))
