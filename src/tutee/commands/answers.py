"""A fitted model's answers for some images, and its score on those among them that have labels or masks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.nn import functional as F

from tutee.commands.loaded_model import LoadedModel
from tutee.commands.placement import devices_of, place_of
from tutee.config.limits import Limits
from tutee.config.settings import Reading
from tutee.data.catalogue.split import Images, open_images
from tutee.data.masks.survey import ignoring
from tutee.data.sources.derived import Tiled
from tutee.data.sources.source import Source
from tutee.data.words import Role, folded
from tutee.evaluation.features import CropSet, model_encoder
from tutee.evaluation.predictors import segmenter
from tutee.evaluation.replicas import on_devices
from tutee.evaluation.scores import Answers, MaskTally, Scored, score_classes
from tutee.evaluation.segmenter import Windowed, WindowedImages
from tutee.model_io.fitted_folder import Head, no_head
from tutee.request import Request
from tutee.runs.fitted import FittedRun
from tutee.runs.seen_images import Resemblance, SeenImages
from tutee.system.errors import InputError, UnreadableImage, some

Advance = Callable[[int], None]


class Said(NamedTuple):
    """A classifier's answer for one image."""

    number: int
    name: str
    confidence: float


def head_of(loaded: LoadedModel) -> Head:
    if loaded.head is None:
        raise no_head(loaded.weights.name)
    return loaded.head


def open_for(loaded: LoadedModel, given: Mapping[str, Any], handed: Source | None) -> Images:
    """As the fitted model reads them: with its classes, and grouped by the same column or pattern."""
    task = head_of(loaded).task
    if task.windows and given.get("tile"):
        raise InputError("a segmenter covers large images with windows by itself; leave out data.tile")
    if given.get("ignore") and not task.windows:
        raise InputError("--ignore is for masks, and this is a classifier; leave it out")
    return loaded.by_its_rules(
        dict(given),
        lambda own: open_images(Reading.of(own), handed, task.classes, lone_masks=not task.windows),
        columns=True,
    )


def scored_part(images: Images) -> np.ndarray:
    """As with --val: the data's val part, or else its test part, or else all of it."""
    roles = images.catalogue.roles[images.rows.numbers]
    chosen = next((roles == role for role in (Role.VAL, Role.TEST) if (roles == role).any()), roles < Role.MASK)
    return chosen[images.source.images] if isinstance(images.source, Tiled) else chosen


class Answering:
    """One pass of a fitted model over a source. `scored` becomes known when the pass has ended."""

    def __init__(self, loaded: LoadedModel, source: Source, given: Mapping[str, Any], request: Request) -> None:
        self.loaded, self.head, self.source, self.given = loaded, head_of(loaded), source, given
        self.workers, self.devices = place_of(request)[1], devices_of(request)
        self.asked_workers = request.asked("runtime.workers")
        self.preprocessing = loaded.preprocessing(source, given)
        self.notices: list[str] = []
        self.unreadable: dict[str, str] = {}
        self.scored: Scored | None = None
        self.why_unscored = f"no image of {source.location} has a {'mask' if self.head.task.windows else 'label'}"
        self._truth = np.full(len(source), -1)
        self._resemblance = Resemblance(np.arange(len(source)), np.zeros(len(source), bool))

    @property
    def to_score(self) -> np.ndarray:
        return np.flatnonzero(self._truth >= 0)

    def _labels(self, chosen: np.ndarray) -> np.ndarray:
        classes, own = self.head.task.classes, self.source.index.column("label").without(~chosen)
        spelt = {folded(name): name for name in classes} | {name: name for name in classes}
        known = own.renamed(lambda name: spelt.get(name) or spelt.get(folded(name)))
        strangers = sorted(name for name in own.names if not (name in spelt or folded(name) in spelt))
        if strangers and not known.names:
            self.why_unscored = f"no label ({some(strangers)}) is one of the model's classes ({some(classes)})"
        elif strangers:
            self.notices.append(
                f"The score leaves out {int(((own.codes >= 0) & (known.codes < 0)).sum()):,} images whose classes the "
                f"model does not have, and so cannot get right: {some(strangers)}."
            )
        return known.places(classes)

    def score_on(self, chosen: np.ndarray, resemblance: Resemblance | None = None) -> None:
        """Those of the chosen images that have targets. Unless it is given, their twins are looked for."""
        if self.head.task.windows:
            self._truth = np.where(chosen & self.source.has_mask(), 0, -1)
        else:
            self._truth = self._labels(chosen)
        if len(self.to_score):
            self._resemblance = resemblance or self._look_for_twins()

    def _look_for_twins(self) -> Resemblance:
        whole = self.source.whole if isinstance(self.source, Tiled) else self.source
        image = self.source.images if isinstance(self.source, Tiled) else np.arange(len(whole))
        numbers, run = np.unique(image[self.to_score]), FittedRun(self.loaded.run.path)
        earlier = SeenImages.load(run.seen) if run.seen.is_file() else None
        if earlier is None:
            self.notices.append("Twins of the training images: not checked, as the model has no record of those.")
        found = SeenImages.of(whole, numbers, Limits.among(self.given), self.asked_workers).beside(earlier)
        places = np.searchsorted(numbers, image).clip(max=len(numbers) - 1)
        return Resemblance(found.groups[places], found.twinned[places])

    def classes(self, numbers: np.ndarray, advance: Advance) -> Iterator[Said]:
        """For each of these images that can be read, in their order."""
        task, crops = self.head.task, CropSet(self.source, numbers, self.preprocessing, self.workers, keep=False)
        self.unreadable = crops.unreadable
        said, confidence = np.full(len(self.source), -1), np.zeros(len(self.source), np.float32)
        for batch, features in crops.through(self.loaded.create(), self.devices, model_encoder):
            chances = F.linear(features, self.head.state["weight"], self.head.state["bias"]).softmax(1)
            confidence[batch.numbers], said[batch.numbers] = (x.numpy() for x in chances.max(1))
            yield from (Said(n, task.classes[said[n]], float(confidence[n])) for n in batch.numbers.tolist())
            advance(len(batch.numbers))
        if (said < 0).all():
            raise crops.none_readable()
        if (rows := (said >= 0) & (self._truth >= 0)).any():
            answers = Answers(self._truth[rows], said[rows], confidence[rows])
            groups, twinned = (values[rows] for values in self._resemblance)
            self.scored = score_classes(answers, groups, twinned, task.classes, task.commonest)

    def masks(self, numbers: np.ndarray, advance: Advance) -> Iterator[tuple[int, np.ndarray]]:
        """Each readable image's number and classes. A mask that does not fit the model stops the score alone."""
        task = self.head.task
        assert task.windows and task.code
        images = WindowedImages(self.source, numbers, self.preprocessing, task.windows, workers=self.workers)
        code = ignoring(task.code, self.given.get("ignore", ()))
        truths = WindowedImages(self.source, numbers, self.preprocessing, task.windows, code)
        tally: MaskTally | None = MaskTally(task.classes, *self._resemblance)
        self.unreadable, counted = images.unreadable, False

        def prepare(own: nn.Module) -> Callable[[Windowed], tuple[np.ndarray, np.ndarray]]:
            model = segmenter(own, self.preprocessing, self.head)
            return lambda image: model.segment(image.crops, image.shape)

        for image, (said, confidence) in on_devices(self.loaded.create(), self.devices, prepare, images):
            if tally and self._truth[image.number] >= 0:
                try:
                    tally.add(image.number, truths.classes(image.number, image.shape), said, confidence)
                    counted = True
                except UnreadableImage as error:
                    self.notices.append(f"The score leaves out {self.source.path(image.number)}: {error}.")
                except InputError as error:
                    tally, self.why_unscored = None, str(error)
            yield image.number, said
            advance(1)
        if tally and counted:
            self.scored = tally.result(task.commonest)

    def score(self, advance: Advance) -> None:
        """The pass without its answers."""
        for _ in (self.masks if self.head.task.windows else self.classes)(self.to_score, advance):
            pass

    def result(self) -> dict[str, Any]:
        scores, with_twins = self.scored or (None, None)
        return {
            "task": self.head.task.name,
            "scores": scores and scores.model_dump(mode="json"),
            "with_twins": with_twins and with_twins.model_dump(),
            "verdict": self.scored and self.scored.sentence("labelled images"),
            "skipped_files": sorted(self.unreadable),
            "skip_reasons": self.unreadable,
        }
