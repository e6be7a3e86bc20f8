"""The folder that `tutee fit` writes, and fit.json: what was fitted, and how well it does."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, SerializeAsAny, ValidationInfo, field_validator

from tutee import tasks
from tutee.data.catalogue.stored import Kept
from tutee.evaluation.scores import Difference, WithTwins
from tutee.methods.assessment import Verdict
from tutee.system import migrations
from tutee.system.errors import InputError
from tutee.system.files import check_holds_weights, json_values, write_json
from tutee.system.outputs import OutputFolder
from tutee.system.stored import Damaged
from tutee.tasks.base import TIMM_RIVAL
from tutee.tasks.probe_table import lead_text
from tutee.tasks.tally import Scored, Scores

_ALIKE = "images of this same collection. Another day, place or camera may score far lower"


class RivalScore(BaseModel):
    """How a simpler model does with the same targets."""

    title: str
    cross_validated: float | None
    score: float | None = None
    """On the held-out images."""
    lead: Difference | None = None
    """The kept model's score less this one's."""


class Fit(BaseModel):
    """The content of fit.json."""

    status: Literal["running", "finished"] = "running"
    model: str
    revision: str | None = None
    """The commit that it was downloaded at."""
    task: str
    finetune: bool
    taught: bool = False
    """Whether the backbone has learned from labels, here or in the fitted run that it came from."""
    classes: list[str] = []
    train_images: int = 0
    size: tuple[int, int] = (0, 0)
    regularisation: float | None = None
    """What the training images chose for a frozen backbone's head: the L2 strength, or a segmenter's dropout."""
    cross_validated: float | None = None
    """The score on training images that the head was not fitted to."""
    description: str = ""
    """A sentence on what the head reads and has learnt from."""
    rivals: list[RivalScore] = []
    to_label: str | None = None
    """The name of the table, in the run's folder, of the images whose labels would tell most."""
    scores: SerializeAsAny[Scores] | None = None
    with_twins: WithTwins | None = None
    why_no_score: str | None = None
    """Why the held-out images gave none."""
    data: dict[str, Any] = {}
    """The settings that find its images again."""
    skipped_files: list[str] = []
    skip_reasons: dict[str, str] = {}
    notices: list[str] = []
    has_output_record: bool = Field(default=True, exclude=True)
    """False for a folder from before tutee kept a record of the files that it wrote."""

    @field_validator("scores", mode="before")
    @classmethod
    def _as_the_tasks_own(cls, scores: Any, info: ValidationInfo) -> Any:
        return scores and tasks.named(info.data.get("task", "")).scores_type.model_validate(scores)

    def stored(self) -> dict[str, Any]:
        return migrations.FIT.stamped(json_values(self.model_dump()))

    @property
    def verdict(self) -> Verdict:
        metric = tasks.named(self.task).metric
        if not (self.scores or self.with_twins):
            sentence = "Nothing was held out, so the score is unknown; --val 0.2 measures it."
            if self.why_no_score:
                sentence = f"The score is unknown: {self.why_no_score}."
            if self.cross_validated is not None:
                estimate = metric.text(self.cross_validated)
                sentence += f" Cross-validation suggests {estimate}, as an estimate for other {_ALIKE}."
            return Verdict("unsure", sentence)

        sentence = Scored(metric, self.scores, self.with_twins).sentence()
        if self.scores is None:
            return Verdict("unsure", sentence)
        if self.data.get("val_share"):
            sentence += f" The score is an estimate for other {_ALIKE}."
        if better := self._better_rival():
            return Verdict("unsure", f"{sentence} But {better.title} gives {metric.text(better.score or 0)}.")
        if all(metric.is_better(end, self.scores.commonest) for end in self.scores.interval):
            return Verdict("good", sentence)
        if metric.is_better(self.scores.score, self.scores.commonest):
            return Verdict("unsure", sentence)
        return Verdict("bad", sentence)

    def timm_sentence(self) -> str:
        """Return the verdict for those who load the model with timm, which may not run the head that was judged."""
        rival = next((rival for rival in self.rivals if rival.title == TIMM_RIVAL), None)
        if rival is None:
            return self.verdict.sentence
        text = tasks.named(self.task).metric.text
        sentence = "timm loads a classifier on the pooled feature alone"
        if rival.score is not None:
            sentence += f", which scores {text(rival.score)} on the held-out images"
        elif rival.cross_validated is not None:
            sentence += f", which scores {text(rival.cross_validated)} in cross-validation"
        return f"{sentence}. `tutee.load` runs a head that reads more depths. For that head: {self.verdict.sentence}"

    def _better_rival(self) -> RivalScore | None:
        """Return one that is ahead at 95% confidence."""
        metric = tasks.named(self.task).metric
        for rival in self.rivals:
            if rival.lead and all(metric.is_better(0, end) for end in (rival.lead.low, rival.lead.high)):
                return rival
        return None

    def comparison_rows(self) -> list[list[str]]:
        """Return a table of this model beside its rivals, with the headings first. It is empty without any."""
        metric = tasks.named(self.task).metric
        text = metric.text
        if self.scores and self.rivals:
            rows = [["", "held out", "this model's lead"], ["this model", text(self.scores.score), ""]]
            return rows + [
                [rival.title, text(rival.score or 0), lead_text(rival.lead, metric)] for rival in self.rivals
            ]

        estimates = {"this model": self.cross_validated} | {rival.title: rival.cross_validated for rival in self.rivals}
        rows = [[title, text(estimate)] for title, estimate in estimates.items() if estimate is not None]
        return [["", "cross-validated"], *rows] if len(rows) > 1 else []


class FittedRun:
    """The paths of its files, and the reading and writing of its record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "fit.json"
        self.report = path / "report.html"
        self.backbone = path / "backbone"
        self.training = path / "training"
        self.catalogue = path / "catalogue.jsonl.gz"
        self.seen = path / "seen.safetensors"

    def read(self) -> Fit | None:
        """Return None if the folder is not a fitted run."""
        if not self.record.is_file():
            return None
        return migrations.FIT.read(self.record, Fit, "the model beside it still loads. To fit again, give --overwrite")

    def readable(self) -> Fit | None:
        """Return None for a damaged record too. Using the model does not need it."""
        try:
            return self.read()
        except Damaged:
            return None

    def kept_split(self) -> Kept | None:
        """Return the run's groups and held-out share, if it stored them."""
        fit = self.readable()
        if not (fit and fit.data):
            return None
        kept = Kept.read(self.catalogue, "restore it, or fit again with --overwrite")
        kept.trains_all = False
        kept.taught = fit.finetune
        return kept

    def output(self, overwrite: bool) -> OutputFolder:
        check_holds_weights(self.path)
        if (self.path / "run.json").is_file():
            raise InputError(f"{self.path} is a training run, and was not made by `tutee fit`; give a new --out")
        fit = self.readable()
        adopts = fit is not None and not fit.has_output_record
        return OutputFolder(self.path, "fit", overwrite, adopts=adopts, keeps=(self.training.name,))

    def write(self, fit: Fit) -> None:
        write_json(self.record, fit.stored())
