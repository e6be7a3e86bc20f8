"""The task itself. Its parts are in the other files of this folder."""

import zlib
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tutee.config.settings import Reading
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.tables.headings import PREDICTION
from tutee.evaluation.conformal import groups_needed, upper_bound
from tutee.evaluation.scores import HeldOut
from tutee.evaluation.solver import Linear
from tutee.system.errors import InputError
from tutee.tasks.answer_files import AnswerTable, Row
from tutee.tasks.base import FitJob, Fitted, HeadJob
from tutee.tasks.head_probe.measuring import probed_by_its_head
from tutee.tasks.linear import Known, LinearTask, Solved
from tutee.tasks.numbers.fitting import HuberLoss, solve_numbers
from tutee.tasks.numbers.tally import MEAN_ERROR, R_SQUARED, NumberScores, NumberTally
from tutee.tasks.numbers.values import values_of
from tutee.tasks.objective import Objective

_OUTSIDE = 0.1  # The share of new numbers that may lie outside their intervals.
_COLUMNS = (PREDICTION, "low", "high")


@probed_by_its_head
class Regression(LinearTask):
    """A linear layer whose three outputs are the prediction and the ends of its 90% interval."""

    name = "regression"
    target = "number"
    evidence = "numbers"
    column = "number"
    label_type = "number"
    metric = MEAN_ERROR
    probe_metric = R_SQUARED
    writer = AnswerTable(dict.fromkeys(_COLUMNS, float))
    scores_type = NumberScores
    output_names = ("prediction_low_high",)
    objective = HuberLoss

    mean: float
    """Of the training numbers."""
    unit: str

    @classmethod
    def check_targets(cls, images: Source, data: Reading) -> None:
        numbers = values_of(images).numbers
        known = cls.has_targets(images)
        if not known.any():
            raise InputError(f"no image of {images.location} has a number; give a table of them with --labels")
        if np.ptp(numbers[known]) == 0:
            raise InputError(f"every training image has the number {numbers[known][0]:g}, so there is nothing to learn")
        _check_groups(images.groups()[known], "training images")

    @classmethod
    def check_aside(cls, groups: np.ndarray) -> None:
        _check_groups(groups, "images that fine-tuning sets aside")

    @classmethod
    def fit(cls, job: FitJob) -> Fitted:
        if job.split.val:  # A bad cell is refused before the work.
            values_of(job.split.val)
        return super().fit(job)

    @classmethod
    def targets(cls, train: Source) -> Tensor:
        return torch.from_numpy(values_of(train).numbers)[:, None]

    @classmethod
    def solve(cls, features: Tensor, targets: Tensor, folds: list[Tensor]) -> Solved:
        return solve_numbers(features, targets, folds)

    @classmethod
    def objective_for(cls, train: Source, targets: Tensor) -> HuberLoss:
        checksum = zlib.crc32(targets.numpy().tobytes())
        return HuberLoss(mean=float(targets.mean()), deviation=float(targets.std()) or 1.0, labels_checksum=checksum)

    @classmethod
    def tuned_layer(cls, layer: Linear, objective: Objective) -> Linear:
        assert isinstance(objective, HuberLoss)
        weight, bias = layer.times(objective.deviation)
        return Linear(weight, bias + objective.mean)

    @classmethod
    def finished(cls, solved: Solved, known: Known, job: HeadJob) -> tuple[Self, float]:
        errors = (solved.unseen - known.targets).abs()[:, 0].numpy()
        margin = upper_bound(errors, known.groups, _OUTSIDE).value
        weight, bias = solved.layer
        state = {"weight": weight.repeat(3, 1), "bias": bias + torch.tensor([0, -margin, margin])}
        numbers, unit = values_of(job.train)
        return cls(state=state, tile=job.data.tile, mean=float(np.nanmean(numbers)), unit=unit), float(errors.mean())

    def describe(self, output: Tensor) -> Row:
        return dict(zip(_COLUMNS, output.tolist(), strict=True))

    def tally(self, images: Source, held_out: HeldOut, data: Reading, preprocessing: Preprocessing) -> NumberTally:
        return NumberTally(images, held_out, self.mean, self.unit, preprocessing.pixel_format)

    def onnx_metadata(self) -> dict[str, Any]:
        return {"unit": self.unit}

    def onnx_usage(self, preprocessing: Preprocessing) -> str:
        return f"def predict(image):\n    return dict(zip({_COLUMNS!r}, run(image)[0]))"

    def purpose(self) -> str:
        unit = f" in {self.unit}" if self.unit else ""
        return f"A model, exported by tutee, that gives a number{unit} and the ends of its 90% interval."


def _check_groups(groups: np.ndarray, which: str) -> None:
    count = len(np.unique(groups))
    if count < groups_needed(_OUTSIDE):
        raise InputError(
            f"a 90% interval takes {groups_needed(_OUTSIDE)} independent images or groups, and the {which} have {count}"
        )
