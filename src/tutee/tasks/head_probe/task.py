"""A task that needs no prober and no judge of its own."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from tutee.config.settings import Reading
from tutee.data.catalogue.split import Split
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.evaluation.scores import Metric
from tutee.features.backbone import Backbone
from tutee.tasks.base import Claim, Fitted, HeadJob, Task


class ProbedTask(Task):
    """Decorate a subclass with `probed_by_its_head`."""

    probe_metric: ClassVar[Metric]
    """A share for which higher is better. It takes the statistics of `metric`. Its title stands within a sentence."""
    column: ClassVar[str]
    """The catalogue's column of its targets."""
    evidence: ClassVar[str]
    """What its targets are called, in the plural."""

    @classmethod
    @abstractmethod
    def fit_head(cls, job: HeadJob) -> Fitted:
        """Fit a head on the frozen backbone."""

    @classmethod
    def has_targets(cls, images: Source) -> np.ndarray:
        return images.index.column(cls.column).codes >= 0

    @classmethod
    def claim(cls, split: Split, data: Reading) -> Claim:
        if data.labels and cls.has_targets(split.train).any():
            return Claim.ASKED
        return super().claim(split, data)

    @classmethod
    def check_targets(cls, images: Source, data: Reading) -> None:
        """Refuse, before any costly work, training images that no head could be fitted to."""

    @classmethod
    def varies(cls, images: Source, data: Reading) -> bool:
        """Return whether the targets of these images differ enough to give a score."""
        return len(images.index.column(cls.column).names) > 1

    @classmethod
    def targets_text(cls, images: Source) -> str:
        """Return text that changes when the targets do."""
        return ascii(list(images.index.column(cls.column)))

    @classmethod
    def can_judge(cls, train: Source, data: Reading) -> bool:
        """Return whether a run on these images is to be measured by this task."""
        return bool(cls.has_targets(train).any())

    @classmethod
    def with_targets(cls, aside: Source, data: Reading) -> Source:
        """Return images to score a head on, given some training images that it has not learnt from."""
        return aside

    @classmethod
    def probe_images(cls, train: Source, data: Reading) -> np.ndarray:
        """Return whether a probe has a use for each training image."""
        return cls.has_targets(train)

    @classmethod
    def probe_gflop(cls, backbone: Backbone, survey: Survey) -> float:
        """Return about what one image costs a probe."""
        return backbone.cost.gflop
