"""A model named by the user, the run behind it if there is one, and how it reads new images."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np
import torch

from tutee.config.limits import LIMITS
from tutee.config.settings import Data, Layout, Reading
from tutee.config.tables import validate
from tutee.data.catalogue.stored import Kept
from tutee.data.images.depth import check_depth
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.data.windows import Windows
from tutee.evaluation.features import CropSet, fit_batch_norm
from tutee.model_io.fitted_folder import read_head
from tutee.model_io.kept_copy import is_whole_copy, open_copy
from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.families import fitted
from tutee.request import Request
from tutee.runs.fitted import FittedRun
from tutee.runs.folder import RunFolder
from tutee.system.errors import InputError

_READING = ("bands", "range", *LIMITS)
Opened = TypeVar("Opened")
_COLUMNS = ("image_column", "label_column", "label_type")


class LoadedModel:
    """The weights that a command was given, with what their run knows of them."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        size: tuple[int, int] | None = None,
        backbone: Mapping[str, Any] | None = None,
    ) -> None:
        """At another `size` a run's backbone keeps the run's way of cropping, and any other sees the whole image."""
        self.weights = weights = open_pretrained(model, backbone)
        self.size = weights.rounded(size) if size else weights.preprocessing.size
        self.architecture = fitted(weights.architecture, self.size, weights.channels)
        self.run = RunFolder.behind(model)
        self.settings = self.run.readable_settings()
        self.summary = self.run.read_summary() if self.settings else None
        self.head = read_head(weights.name)
        self.notices = [*weights.notices, *self.run.notices]
        self._preprocessing = replace(weights.preprocessing, size=self.size)
        if size and not weights.made_by_tutee:
            self._preprocessing = weights.preprocessing.showing_all(self.size)
        if size and self.size != size:
            self.notices.append(f"{weights.name} takes whole patches, so it sees {self.size[0]}x{self.size[1]} pixels.")
        if (summary := self.summary) and summary.status != "finished" and summary.backbone_step:
            self.notices.append(
                f"The run is {summary.status}: these are its weights at step {summary.backbone_step:,} "
                f"of {summary.planned_steps:,}."
            )
        if summary and summary.collapse:
            self.notices.append(summary.collapse)

    def show_as_in_a_verdict(self, image_side: int, data: Data | None, size: tuple[int, int] | None) -> None:
        """Let a public model see the whole image at a fair size, read by these settings of a run."""
        if self.weights.made_by_tutee:
            return
        self.size = self.size if size else self.weights.fair_size(image_side)
        own = self.weights.preprocessing.showing_all(self.size)
        self._preprocessing = self.weights.preprocessing_for(data, self.size) if data else own
        self.architecture = fitted(self.weights.architecture, self.size, self._preprocessing.pixel_format.channels)

    def prepare_for(self, images: Source, request: Request) -> tuple[Preprocessing, Survey]:
        """As in a verdict, with a public model reading the images by their measured depth and bands."""
        given = request.given.get("data", {})
        survey, data = Survey.of(images, Reading.of(given)), None
        if not self.weights.made_by_tutee:
            data = validate(
                Data,
                survey.measure(Reading.of(given)) | {name: given[name] for name in _READING if name in given},
                "data",
            )
        self.show_as_in_a_verdict(max(survey.typical_size), data, request.asked("views.size"))
        return self.preprocessing(images, given), survey

    def windows(self, survey: Survey, request: Request) -> Windows:
        """For segmenting such images. A segmenter keeps its own."""
        size, shrink = request.asked("views.size") and self.size, request.asked("data.shrink")
        if self.head and self.head.task.windows and not (size or shrink):
            return self.head.task.windows
        windows = Windows.choose(survey.typical_size, self.weights.size_step, size, shrink)
        return windows.model_copy(update={"size": self.weights.rounded(windows.size)})

    def create(self) -> Any:
        """The timm model in evaluation mode."""
        return self.weights.create(self.size, self._preprocessing.pixel_format.channels)

    def untrained(self, crops: CropSet, seed: int, device: torch.device) -> Any:
        """The same architecture with random weights, and BatchNorm's statistics of these images."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.settings.train.seed if self.settings else seed)
            model = self.architecture.create().to(device).eval()
        fit_batch_norm(model, crops, crops.preprocessing)
        return model

    def start(self, name: str) -> Pretrained:
        """The weights that its run began with."""
        if is_whole_copy(self.run.init_copy):
            return open_copy(self.run.init_copy)
        if (init := open_pretrained(name)).checksum() != self.run.read_origin()["checksums"]["--init"]:
            raise InputError(f"{init.name} has changed since the run began")
        return init

    def own_data(self) -> dict[str, Any]:
        """The `data` settings by which its run found its images; none for a model that has no run."""
        if self.settings:
            return self.settings.data.model_dump(include=set(Layout.model_fields), exclude_none=True)
        return fit.data if self.head and (fit := FittedRun(self.run.path).readable()) else {}

    def by_its_rules(
        self, given: dict[str, Any], opening: Callable[[dict[str, Any]], Opened], columns: bool = False
    ) -> Opened:
        """Open images with the run's rule for groups, and perhaps its choice of `columns`, wherever those fit them."""
        own = {name: value for name, value in self.own_data().items() if name not in given}
        group = {name: own[name] for name in ("group",) if name in own}
        chosen = {name: own[name] for name in _COLUMNS if name in own and columns}
        tries = [rules for rules in (group | chosen, group, chosen) if rules]
        for rules in tries:
            with contextlib.suppress(InputError):
                opened = opening(given | rules)
                break
        else:
            opened, rules = opening(given), {}
        if group and "group" not in rules:
            self.notices.append(f"The run's groups (data.group = '{own['group']}'): not checked, as these have none.")
        return opened

    def kept(self) -> Kept | None:
        """Its run's groups and held-out share."""
        if self.settings:
            return self.run.kept_split()
        return FittedRun(self.run.path).kept_split() if self.head else None

    def data_settings(self, request: Request) -> dict[str, Any]:
        """How to read images: as the model's run did, unless the request says otherwise."""
        size = self.settings.data.tile if self.settings else self.head and self.head.task.tile
        tile = {"tile": size} if size else {}
        own = self.weights.preprocessing.pixel_format
        return (
            {name: getattr(own, name) for name in (*LIMITS, "channels")}
            | ({"bands": own.bands} if own.bands else {})
            | tile
            | request.given.get("data", {})
        )

    def preprocessing(self, images: Source, given: Mapping[str, Any]) -> Preprocessing:
        """The model's own, once a sample has shown that it does not turn these images black."""
        own = self._preprocessing
        reading = replace(own.pixel_format, **{name: given[name] for name in _READING if name in given})
        survey = Survey.of(images, Reading.of(asdict(reading) | {"max_unreadable": 1.0}))
        samples = list(survey.thumbnails.values())
        if "range" not in given:
            remedy = "say what is black and white with --set data.range=[black,white]"
            self.notices += check_depth(samples, reading, self.weights.name, remedy)
        elif all(x.dtype == np.uint8 for x in samples):
            raise InputError("data.range is for files deeper than 8 bits, and these are 8-bit")
        return replace(own, pixel_format=reading)
