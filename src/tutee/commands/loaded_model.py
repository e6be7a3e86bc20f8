"""A model named by the user, the run behind it if there is one, and how it reads new images."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from tutee.config.settings import Data, Layout, Settings
from tutee.config.tables import flatten, validate
from tutee.data.images.picture import full_scale
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.devices import choose_device, default_workers, exact_convolutions
from tutee.errors import InputError, some
from tutee.model_io.locate import open_pretrained
from tutee.nets.backbones.families import fitted
from tutee.request import Request
from tutee.runs.folder import RunFolder

_READING = ("bands", "range", "max_pixels")
_SETTINGS = [f"data.{name}" for name in (*_READING, "tile", "splits", "group", "label_column")]
_OPTIONS = {
    *(f"data.{name}" for name in Layout.model_fields),
    "runtime.device",
    "runtime.workers",
    "train.seed",
    "views.size",
    "backbone.name",
}


class LoadedModel:
    """The weights that `eval`, `embed` or `export` was given, with what their run knows of them."""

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
        self.settings = validate(Settings, self.run.read_settings()) if self.run.started else None
        self.summary = self.run.read_summary() if self.settings else None
        self.notices = list(weights.notices)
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

    def create(self) -> Any:
        """The timm model in evaluation mode."""
        return self.weights.create(self.size, self._preprocessing.pixel_format.channels)

    def data_settings(self, request: Request) -> dict[str, Any]:
        """How to read images: as the model's run did, unless the request says otherwise."""
        if (
            idle := {name for name in flatten(request.given) if not name.startswith("backbone.args.")}
            - _OPTIONS
            - set(_SETTINGS)
        ):
            raise InputError(f"{some(sorted(idle))} has no effect here; the settings are {', '.join(_SETTINGS)}")
        tile = {"tile": self.settings.data.tile} if self.settings and self.settings.data.tile else {}
        own = self.weights.preprocessing.pixel_format
        return (
            {"max_pixels": own.max_pixels, "channels": own.channels}
            | ({"bands": own.bands} if own.bands else {})
            | tile
            | request.given.get("data", {})
        )

    def preprocessing(self, images: Source, given: Mapping[str, Any]) -> Preprocessing:
        """The model's own, once a sample has shown that it does not turn these images black."""
        own = self._preprocessing
        reading = replace(own.pixel_format, **{name: given[name] for name in _READING if name in given})
        survey = Survey.of(images, asdict(reading) | {"max_unreadable": 1.0})
        deep = [x for x in survey.thumbnails.values() if x.dtype != np.uint8]
        if "range" in given and not deep:
            raise InputError("data.range is for files deeper than 8 bits, and these are 8-bit")
        if deep and (ends := reading.range):
            clipped = np.mean([np.mean((x < ends[0]) | (x > ends[1])) for x in deep])
            if clipped > 0.2:
                self.notices.append(
                    f"{clipped:.0%} of the sampled values are clipped to {ends[0]:g}..{ends[1]:g}; see data.range."
                )
        deep = [x for x in deep if x.dtype.kind != "f"]
        if deep and reading.range is None and max(x.max() / full_scale(x.dtype) for x in deep) < 0.24:
            raise InputError(
                f"the {deep[0].dtype} images reach only {max(x.max() for x in deep)}, which {self.weights.name} would "
                "see as nearly black; say what is white with --set data.range=[black,white]"
            )
        return replace(own, pixel_format=reading)


def place_of(request: Request) -> tuple[torch.device, int]:
    """The request's device and its number of loading workers."""
    runtime = request.given.get("runtime", {})
    device = choose_device(runtime.get("device", "auto"))
    exact_convolutions(device)
    return device, runtime.get("workers", default_workers(device))
