"""What the tasks share that fit one linear layer on pooled features: several labels, and numbers."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tutee.data.groups.held_out import split_by_group
from tutee.data.sources.derived import Subset
from tutee.data.sources.source import Source
from tutee.evaluation.solver import Linear, fold_numbers
from tutee.features.backbone import Backbone
from tutee.features.network import FeatureSpec
from tutee.model_io.model_card import public_name
from tutee.system import keyed, terminal
from tutee.system.errors import InputError
from tutee.tasks.base import FitJob, Fitted, HeadJob, Rival
from tutee.tasks.head_probe.task import ProbedTask
from tutee.tasks.objective import FineTuner, Objective, TuningPlan
from tutee.tasks.probe_table import size_text

_FOLDS = 5
# A default fine-tuning sees this many images, within these numbers of epochs.
_IMAGES_SEEN = 20_000
_MIN_EPOCHS = 3
_MAX_EPOCHS = 20
_MAX_BATCH = 32
_ASIDE = 0.2
_MOST_ASIDE = 1000
# A crop may cut off what was tagged or counted, and a flip or a colour may be what was measured.
_WHOLE_IMAGES = {
    "area": (1.0, 1.0),
    "aspect": (1.0, 1.0),
    "flip": 0.0,
    "vertical_flip": 0.0,
    "quarter_turns": False,
    "jitter": 0.0,
}


class Solved(NamedTuple):
    """A layer for the features as they are, and what it gives images that it has not learnt from."""

    layer: Linear
    unseen: Tensor
    loss: float
    """Of those outputs."""
    strength: float | None = None


class Known(NamedTuple):
    """The targets and the groups of the images behind `Solved.unseen`."""

    targets: Tensor
    groups: np.ndarray


class LinearTask(ProbedTask):
    """Cross-validation chooses between the pooled feature and several depths."""

    depths: tuple[str, ...] = ()
    """The stages whose means it reads before the pooled feature."""

    @classmethod
    @abstractmethod
    def targets(cls, train: Source) -> Tensor:
        """Return a row for each training image. Those of images without a target are not read."""

    @classmethod
    @abstractmethod
    def solve(cls, features: Tensor, targets: Tensor, folds: list[Tensor]) -> Solved:
        """Fit a layer. Each of the `folds` says whether each row is judged in it."""

    @classmethod
    @abstractmethod
    def objective_for(cls, train: Source, targets: Tensor) -> Objective:
        """Return the loss for fine-tuning on these targets."""

    @classmethod
    def tuned_layer(cls, layer: Linear, objective: Objective) -> Linear:
        """Return the layer that fine-tuning gave, with the outputs that `solve` would give."""
        return layer

    @classmethod
    @abstractmethod
    def finished(cls, solved: Solved, known: Known, job: HeadJob) -> tuple[Self, float]:
        """Return the head, and its score by `solved.unseen`."""

    @property
    def features(self) -> FeatureSpec:
        return FeatureSpec("pooled", self.depths or None)

    @classmethod
    def fit(cls, job: FitJob) -> Fitted:
        cls.check_targets(job.train, job.data)
        fitted = cls._fine_tuned(job, job.fine_tuner) if job.fine_tuner else cls.fit_head(job)
        if job.download is None or (job.download is job.backbone and not job.fine_tuner):
            return fitted
        plain = cls.fit_head(replace(job, backbone=job.download))
        title = f"the frozen {public_name(plain.backbone.name)} at {size_text(plain.backbone.size)}"
        return fitted._replace(rivals=[Rival(title, plain.task, plain.backbone, plain.cross_validated)])

    @classmethod
    def fit_head(cls, job: HeadJob) -> Fitted:
        backbone = job.backbone
        targets = cls.targets(job.train)
        numbers, features = job.pooled_features(
            np.flatnonzero(cls.has_targets(job.train)), backbone, backbone.all_depths
        )
        known = Known(targets[numbers], job.train.groups()[numbers])
        folds = fold_numbers(torch.zeros(len(numbers), dtype=torch.long), known.groups, _FOLDS, job.seed)
        judged = [folds == fold for fold in folds.unique()]
        if len(judged) < 2:
            raise InputError("the training images form one group, so nothing can be checked on others; add more")

        with terminal.waiting("Fitting the head"):
            solved = {depths: cls.solve(own, known.targets, judged) for depths, own in _readings(backbone, features)}
        depths = min(solved, key=lambda reading: solved[reading].loss)
        task, score = cls.finished(solved[depths], known, job)
        description = f"The head reads {len(depths) + 1} depths." if depths else "The head reads the pooled feature."
        task = task.model_copy(update={"depths": depths})
        return Fitted(task, backbone, len(numbers), solved[depths].strength, score, description)

    @classmethod
    def _fine_tuned(cls, job: FitJob, fine_tuner: FineTuner) -> Fitted:
        """Some groups are set aside, since the tuned backbone does too well on those that it has learnt."""
        numbers = np.flatnonzero(cls.has_targets(job.train))
        groups = job.train.groups()
        parts = split_by_group(
            groups[numbers], keyed.key(job.seed, "aside", numbers), share=_ASIDE, at_most=_MOST_ASIDE
        )
        train, aside = (numbers[part] for part in parts)
        cls.check_aside(groups[aside])
        targets = cls.targets(job.train)
        objective = cls.objective_for(job.train, targets[train])
        length = {
            "epochs": min(_MAX_EPOCHS, max(_MIN_EPOCHS, math.ceil(_IMAGES_SEEN / len(train)))),
            "batch_size": min(_MAX_BATCH, max(2, len(train) // 8)),
        }
        images_after = len(aside) + len(job.split.val or ())
        settings = {"train": length, "views": _WHOLE_IMAGES}
        backbone, head = fine_tuner(
            TuningPlan(job.backbone, objective, Subset(job.train, train), settings, images_after)
        )

        layer = cls.tuned_layer(Linear(**head), objective)
        aside, features = job.pooled_features(aside, backbone)
        task, _ = cls.finished(Solved(layer, layer(features), math.nan), Known(targets[aside], groups[aside]), job)
        return Fitted(task, backbone, len(train))

    @classmethod
    def check_aside(cls, groups: np.ndarray) -> None:
        """Refuse to fine-tune if too little can be set aside."""
        if not len(groups):
            raise InputError("fine-tuning must set some groups of images aside, and there are too few; add more")


def _readings(backbone: Backbone, features: Tensor) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    yield (), features[:, -backbone.width :]
    if backbone.all_depths.depths:
        yield backbone.all_depths.depths, features
