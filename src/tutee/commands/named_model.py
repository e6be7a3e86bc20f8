"""A model that the user named: its weights, the run behind it if there is one, and how it reads new images."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np

from tutee import tasks
from tutee.config.limits import LIMITS
from tutee.config.settings import Data, Layout, Reading
from tutee.config.tables import Table, validate
from tutee.data.catalogue.stored import Kept
from tutee.data.images.depth import check_depth
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.features.backbone import Backbone
from tutee.features.input_size import input_size, nearest_size
from tutee.model_io.fitted_folder import no_head
from tutee.model_io.kept_copy import is_whole_copy, open_copy
from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.runs.fitted import FittedRun
from tutee.runs.folder import RunFolder
from tutee.system import messages
from tutee.system.errors import InputError
from tutee.tasks.base import Task

logger = logging.getLogger(__name__)

Opened = TypeVar("Opened")

_PIXEL_SETTINGS = ("bands", "range", *LIMITS)
_COLUMN_SETTINGS = ("image_column", "label_column", "label_type", "good")


class NamedModel:
    """What a command knows of a model before it has seen any image.

    Args:
        size: The input size that the user asked for.
        architecture: The `backbone` settings, for a checkpoint file.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        size: tuple[int, int] | None = None,
        architecture: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = os.fspath(name)
        self.weights = open_pretrained(name, architecture)
        self.task = tasks.fitted_task(self.weights.name)
        """Its head, if it was fitted."""
        self.run = RunFolder.behind(name)
        self.fitted_run = FittedRun(self.run.path)
        self.settings = self.run.readable_settings()
        self.summary = self.run.read_summary() if self.settings else None
        self._size = size and nearest_size(self.weights.architecture, size)
        if self._size and self._size != size:
            height, width = self._size
            logger.info(f"{self.weights.name} takes whole patches, so it sees {height}x{width} pixels.")
        self._log_state_of_run()

    def required_task(self) -> Task:
        if self.task is None:
            raise no_head(self.weights.name)
        return self.task

    def backbone_for(self, images: Source, data: Reading) -> Backbone:
        """Return the backbone with its own preprocessing.

        At a size that the user asked for, a run's backbone crops as before, and any other sees all of an image.
        """
        preprocessing = self.weights.preprocessing
        if self._size and self.weights.made_by_tutee:
            preprocessing = replace(preprocessing, size=self._size)
        elif self._size:
            preprocessing = preprocessing.showing_all(self._size)
        return self._checked(preprocessing, images, data)

    def fair_backbone_for(
        self, images: Source, data: Reading, survey: Survey, like: Data | None = None, at_least: int = 0
    ) -> Backbone:
        """Return the backbone as a verdict shows it images: a public model sees the whole of each, at its fair size.

        It reads their depth and bands by the settings of a run that are given as `like`, or else as they are measured.
        `at_least` is the side that the models beside it get.
        """
        weights = self.weights
        if weights.made_by_tutee:
            return self.backbone_for(images, data)
        side = max(*survey.typical_size, at_least)
        size = input_size(weights.architecture, weights.preprocessing.size, side, asked=self._size)
        return self._checked(weights.preprocessing_for(like or measured_data(survey, data), size), images, data)

    def start(self) -> Pretrained | None:
        """Return the weights that its run began with, or None if it began with none or they are gone."""
        if not (self.settings and self.settings.backbone.init):
            return None
        try:
            return self._open_start(self.settings.backbone.init)
        except InputError as error:
            logger.info(f"The --init weights are left out: {error}.")
            return None

    def download_behind(self, backbone: Backbone, survey: Survey) -> Backbone:
        """Return the model that it was adapted from, at a size that is fair to that; or else its own `backbone`."""
        with messages.held_back():  # Its loss is of no concern to a command that only wants a comparison.
            start = self.start()
        if not (start and self.settings):
            return backbone
        side = max(*survey.typical_size, *backbone.size)
        size = input_size(start.architecture, start.preprocessing.size, side, asked=self._size)
        reading = self.settings.data.model_copy(update=asdict(backbone.preprocessing.pixel_format))
        named = replace(start, name=self.settings.backbone.init or start.name)
        return Backbone(named, start.preprocessing_for(reading, size))

    def own_data(self) -> Table:
        """Return the `data` settings by which its run found its images. A model without a run has none."""
        if self.settings:
            return self.settings.data.model_dump(include=set(Layout.model_fields), exclude_none=True)
        if self.task and (fit := self.fitted_run.readable()):
            return fit.data
        return {}

    def kept_split(self) -> Kept | None:
        """Return its run's groups and held-out share."""
        if self.settings:
            return self.run.kept_split()
        return self.fitted_run.kept_split() if self.task else None

    def reading(self, given: Reading) -> Reading:
        """Return how images are opened for it: as its run did, unless the user says otherwise."""
        pixel_format = self.weights.preprocessing.pixel_format
        own = {name: getattr(pixel_format, name) for name in ("channels", "bands", *LIMITS)}
        if self.settings:
            own["tile"] = self.settings.data.tile
        elif self.task:
            own["tile"] = self.task.tile
        return Reading.of(own | given.stated())

    def open_by_its_rules(self, data: Reading, opening: Callable[[Reading], Opened], columns: bool = False) -> Opened:
        """Open images with its run's rule for groups, and with `columns` its choice of those, wherever they fit."""
        stated = data.stated()
        own = {name: value for name, value in self.own_data().items() if name not in stated}
        group_rule = {name: own[name] for name in ("group",) if name in own}
        column_rules = {name: own[name] for name in _COLUMN_SETTINGS if columns and name in own}

        for rules in filter(None, (group_rule | column_rules, group_rule, column_rules)):
            try:
                with messages.held_back() as said:
                    opened = opening(Reading.of(stated | rules))
            except InputError:
                continue
            said.pass_on()
            break
        else:
            rules = {}
            opened = opening(data)
        if group_rule and "group" not in rules:
            logger.info(f"The run's groups (data.group = '{own['group']}'): not checked, as these have none.")
        return opened

    def _log_state_of_run(self) -> None:
        summary = self.summary
        if summary is None:
            return
        if summary.status != "finished" and summary.backbone_step:
            logger.info(
                f"The run is {summary.status}: these are its weights at step {summary.backbone_step:,} "
                f"of {summary.planned_steps:,}."
            )
        if summary.collapse:
            logger.info(summary.collapse)

    def _open_start(self, name: str) -> Pretrained:
        if is_whole_copy(self.run.init_copy):
            return open_copy(self.run.init_copy)
        start = open_pretrained(name)
        if start.checksum() != self.run.origin().checksums["--init"]:
            raise InputError(f"{start.name} has changed since the run began")
        return start

    def _checked(self, preprocessing: Preprocessing, images: Source, data: Reading) -> Backbone:
        """Apply the user's settings for reading pixels, once a sample has shown that they leave the images visible."""
        pixel_format = replace(preprocessing.pixel_format, **_pixel_settings(data))
        with messages.held_back():  # Only its pixels are wanted here.
            survey = Survey.of(images, Reading.of(asdict(pixel_format) | {"max_unreadable": 1.0}))
        samples = list(survey.thumbnails.values())
        if data.range is None:
            remedy = "say what is black and white with --set data.range=[black,white]"
            check_depth(samples, pixel_format, self.weights.name, remedy)
        elif all(sample.dtype == np.uint8 for sample in samples):
            raise InputError("data.range is for files deeper than 8 bits, and these are 8-bit")
        return Backbone(self.weights, replace(preprocessing, pixel_format=pixel_format))


def measured_data(survey: Survey, given: Reading) -> Data:
    """Return the settings by which a run would read the surveyed images."""
    return validate(Data, survey.measure(given) | _pixel_settings(given), "data")


def _pixel_settings(given: Reading) -> Table:
    return {name: value for name, value in given.stated().items() if name in _PIXEL_SETTINGS}
