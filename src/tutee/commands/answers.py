"""One pass of a fitted model over some images: its answers, and its score on those that have targets."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from tutee import tasks
from tutee.commands.named_model import NamedModel
from tutee.config.settings import Reading
from tutee.data.catalogue.split import Images, open_images
from tutee.data.sources.source import Source
from tutee.data.sources.tiles import Tiled
from tutee.data.words import Role
from tutee.evaluation.scores import HeldOut
from tutee.features.crops import none_readable
from tutee.features.extractor import Extractor
from tutee.runs.seen_images import SeenImages
from tutee.system import terminal
from tutee.tasks.base import Task
from tutee.tasks.tally import Answer, Scored, Tally

logger = logging.getLogger(__name__)


class Answering:
    """Gives the answers. After `score_on`, it also counts them as they pass."""

    def __init__(self, task: Task, extractor: Extractor, images: Source, data: Reading) -> None:
        self.task = task
        self.images = images
        self.unreadable: dict[str, str] = {}
        self.tally: Tally | None = None
        self._extractor = extractor
        self._data = data
        self._scorable = np.zeros(len(images), bool)
        self._illustrated = False

    def score_on(self, scorable: np.ndarray, held_out: HeldOut, illustrated: bool = False) -> None:
        """Count the answers for these images. If `illustrated`, the tally keeps examples for a report."""
        self._scorable = scorable
        self._illustrated = illustrated
        self.tally = self.task.tally(self.images, held_out, self._data, self._extractor.backbone.preprocessing)

    def answers(self, numbers: np.ndarray, activity: str) -> Iterator[Answer]:
        """Yield the answer for each of these images that can be read, and show the progress as `activity`."""
        any_read = False
        with terminal.counting(activity, len(numbers)) as advance:
            for answer in self.task.answers(self._extractor, self.images, numbers, self.unreadable):
                any_read = True
                counted = self.tally and self._scorable[answer.number] and self.tally.add(answer)
                if self.tally and counted and self._illustrated:
                    self.tally.keep_example(answer)
                yield answer
                advance(1)
        if not any_read:
            raise none_readable(self.images, self.unreadable)

    def score(self, activity: str) -> Scored | None:
        """Pass over the images that are scored and no others, and return the result."""
        for _ in self.answers(np.flatnonzero(self._scorable), activity):
            pass
        return self.scored()

    def scored(self) -> Scored | None:
        return self.tally.result() if self.tally else None

    @property
    def failure(self) -> str | None:
        """Why the targets gave no score, if they were found not to fit the model."""
        return self.tally.failure if self.tally else None

    @property
    def why_no_score(self) -> str | None:
        return self.tally.failure or self.tally.why_no_score if self.tally else None

    def result_fields(self, scored: Scored | None) -> dict[str, Any]:
        """Return the fields of a `ScoredResult`."""
        return {
            "task": self.task.name,
            "scores": scored and scored.scores,
            "with_twins": scored and scored.with_twins,
            "verdict": scored and scored.sentence("labelled images"),
            "skip_reasons": self.unreadable,
        }


def open_for(model: NamedModel, data: Reading, handed: Source | None) -> Images:
    """Open images as a fitted model reads them: with its classes, and grouped by the same column or pattern."""
    task = model.required_task()
    tasks.check_settings(type(task), data)

    def opening(rules: Reading) -> Images:
        return open_images(tasks.reading_for(type(task), rules), handed, task.classes, lone_masks=not task.reads_masks)

    return model.open_by_its_rules(data, opening, columns=True)


def scored_part(images: Images) -> np.ndarray:
    """Return whether each image is in the data's val part; or else its test part; or else, all of them."""
    roles = images.catalogue.roles[images.rows.numbers]
    chosen = roles < Role.MASK
    for role in (Role.TEST, Role.VAL):
        if (roles == role).any():
            chosen = roles == role
    return chosen[_whole_images(images.source)]


def look_for_twins(
    model: NamedModel, images: Source, scorable: np.ndarray, data: Reading, workers: int | None
) -> HeldOut:
    """Return the groups of new images, and which of them have a twin among those that the model was fitted on."""
    seen = None
    if model.fitted_run.seen.is_file():
        seen = SeenImages.load(model.fitted_run.seen)
    else:
        logger.info("Twins of the training images: not checked, as the model has no record of those.")

    whole = images.whole if isinstance(images, Tiled) else images
    whole_numbers = _whole_images(images)
    sketched = np.unique(whole_numbers[scorable])
    found = SeenImages.of(whole, sketched, data.limits, workers).beside(seen)
    # An image that is not scored gets a neighbour's values, which nothing reads.
    places = np.searchsorted(sketched, whole_numbers).clip(max=len(sketched) - 1)
    return HeldOut(found.groups[places], found.twinned[places])


def _whole_images(images: Source) -> np.ndarray:
    """Return the number of the image that each tile was cut from, or else each image's own."""
    return images.images if isinstance(images, Tiled) else np.arange(len(images))
