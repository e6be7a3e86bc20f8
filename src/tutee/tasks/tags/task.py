"""The task itself. Its parts are in the other files of this folder."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from tutee.config.settings import Reading
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.tables.headings import PREDICTION
from tutee.data.tables.label_cells import TAG_SEPARATOR
from tutee.evaluation.scores import HeldOut
from tutee.system.errors import InputError, some
from tutee.tasks.answer_files import AnswerTable, Columns, Row
from tutee.tasks.base import HeadJob, checked_probability
from tutee.tasks.head_probe.measuring import probed_by_its_head
from tutee.tasks.linear import Known, LinearTask, Solved
from tutee.tasks.tags.fitting import BinaryCrossEntropy, best_thresholds, solve_tags
from tutee.tasks.tags.names import names_in, tag_table
from tutee.tasks.tags.tally import MEAN_AP, TagScores, TagTally

_MOST_NAMES = 2000
_NAMES_ON_CARD = 20


class TagTable(AnswerTable):
    """Has a column for each name's probability."""

    def columns(self, names: Sequence[str]) -> Columns:
        headings = (f"{name} (probability)" if name in ("path", PREDICTION) else name for name in names)
        return {PREDICTION: str} | dict.fromkeys(headings, float)

    def lines(self, row: Row) -> Iterable[Iterable[Any]]:
        return [[row[PREDICTION], *row["probabilities"].values()]]


@probed_by_its_head
class MultiLabel(LinearTask):
    """A probability for each name, and the names whose own threshold it reaches."""

    name = "multi-label"
    target = "tag"
    evidence = "tagged images"
    column = "tags"
    label_type = "tags"
    metric = MEAN_AP
    probe_metric = MEAN_AP._replace(title="mean AP")
    writer = TagTable({})
    scores_type = TagScores
    output_names = ("probabilities",)
    objective = BinaryCrossEntropy

    thresholds: list[float]

    @classmethod
    def classes_in(cls, images: Source) -> list[str]:
        return names_in(images)

    @classmethod
    def check_targets(cls, images: Source, data: Reading) -> None:
        count = len(names_in(images))
        if not count:
            raise InputError(f"no image of {images.location} has a tag; give a table of them with --labels")
        if count > _MOST_NAMES:
            raise InputError(
                f"{count:,} different labels is over the limit of {_MOST_NAMES:,}; leave out the rare ones"
            )

    @classmethod
    def targets(cls, train: Source) -> Tensor:
        return torch.from_numpy(tag_table(train, names_in(train))).float()

    @classmethod
    def solve(cls, features: Tensor, targets: Tensor, folds: list[Tensor]) -> Solved:
        return solve_tags(features, targets, folds)

    @classmethod
    def objective_for(cls, train: Source, targets: Tensor) -> BinaryCrossEntropy:
        return BinaryCrossEntropy(classes=tuple(names_in(train)), labels_checksum=zlib.crc32(targets.numpy().tobytes()))

    @classmethod
    def finished(cls, solved: Solved, known: Known, job: HeadJob) -> tuple[Self, float]:
        probabilities = solved.unseen.sigmoid().numpy()
        truth = known.targets.numpy()
        thresholds = best_thresholds(probabilities, truth)
        task = cls(state=solved.layer._asdict(), classes=names_in(job.train), tile=job.data.tile, thresholds=thresholds)
        return task, MEAN_AP.of(np.stack([probabilities, truth], 1))

    def head(self) -> nn.Module:
        return nn.Sequential(super().head(), nn.Sigmoid())

    def with_threshold(self, threshold: float) -> Self:
        return self.model_copy(update={"thresholds": [checked_probability(threshold)] * len(self.classes)})

    def describe(self, output: Tensor) -> Row:
        probabilities = dict(zip(self.classes, output.tolist(), strict=True))
        given = [
            name for name, least in zip(self.classes, self.thresholds, strict=True) if probabilities[name] >= least
        ]
        return {PREDICTION: TAG_SEPARATOR.join(given), "probabilities": probabilities}

    def tally(self, images: Source, held_out: HeldOut, data: Reading, preprocessing: Preprocessing) -> TagTally:
        return TagTally(images, held_out, self.classes, self.thresholds, preprocessing.pixel_format)

    def onnx_metadata(self) -> dict[str, Any]:
        return {"classes": self.classes, "thresholds": self.thresholds}

    def onnx_usage(self, preprocessing: Preprocessing) -> str:
        return f"""
thresholds = {dict(zip(self.classes, self.thresholds, strict=True))!r}

def predict(image):
    probabilities = dict(zip(thresholds, run(image)[0]))
    names = [name for name in thresholds if probabilities[name] >= thresholds[name]]
    return {{'prediction': ';'.join(names), 'probabilities': probabilities}}
"""

    def hub_tag(self) -> str:
        return "image-classification"

    def purpose(self) -> str:
        names = some(self.classes, _NAMES_ON_CARD)
        return (
            f"A model, exported by tutee, that gives the probability of each of {len(self.classes)} labels ({names})."
        )
