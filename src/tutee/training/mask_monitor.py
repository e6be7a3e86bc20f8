"""Judging a run whose data has masks, by a segmentation probe on some of them."""

import math
import time
import zlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tutee.data.masks.survey import survey_masks
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.windows import Windows
from tutee.evaluation.comparison import Role
from tutee.evaluation.iou import MaskComparison, MaskPredictions, compare_masks
from tutee.evaluation.mask_probe import MaskProbe, Part
from tutee.evaluation.segmenter import WindowedImages
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import adaptor_for, fitted
from tutee.nets.backbones.levels import dense_levels
from tutee.parallel.world import World
from tutee.runs.terminal import Terminal
from tutee.system import keyed
from tutee.training.resolve import ResolvedRun

_LEAST_MASKS, _LARGEST_SIDE, _MOST_PATCHES = 4, 224, 16
_IN_THE_MASKS = {"labels", "ignored_labels", "instances"}  # The masks' own checksum and the values cover these.


def _sample(source: Source | None, most: int) -> Part | None:
    if source is None or not len(numbers := source.masked()):
        return None
    numbers = numbers[keyed.permutation(len(numbers), "masks")]
    twinned = source.twinned()[numbers]
    return None if twinned.all() else (source, np.sort(numbers[np.argsort(twinned, kind="stable")][:most]))


def masks_can_judge(resolved: ResolvedRun) -> bool:
    """Whether there are masks, and something for them to decide: the verdict, or which weights are kept."""
    inputs, monitor = resolved.inputs, resolved.settings.monitor
    if monitor.mask_images < _LEAST_MASKS or len(inputs.train.masked()) < _LEAST_MASKS:
        return False
    return bool((inputs.init and monitor.select) or (inputs.val and len(inputs.val.masked())))


def probe_size(resolved: ResolvedRun, architecture: Architecture, own: tuple[int, int]) -> tuple[int, int]:
    """Whatever size a model was trained at, a segmenter would show it more, so all are judged at about the same."""
    model = architecture.meta_model
    if adaptor_for(model).size_args(model, own).keys() == {"img_size"}:
        return own
    step = adaptor_for(model).size_step(model)
    side = min(max(resolved.inputs.survey.typical_size), _LARGEST_SIDE, _MOST_PATCHES * step)
    return (max(2, math.ceil(side / step)) * step,) * 2


class MaskMonitor:
    """The first rank measures for all. Masks that cannot be used raise an `InputError` at once."""

    def __init__(self, resolved: ResolvedRun, workers: int, terminal: Terminal) -> None:
        self.resolved, self.terminal, settings = resolved, terminal, resolved.settings
        self.preprocessing = Preprocessing.of(settings)
        train, val = (
            _sample(part, settings.monitor.mask_images) for part in (resolved.inputs.train, resolved.inputs.val)
        )
        assert train
        masks = survey_masks(train[0], train[1].tolist(), settings.data)
        size = probe_size(resolved, resolved.architecture, settings.views.size)
        model = fitted(resolved.architecture, size, settings.data.channels).meta_model
        dense_levels(adaptor_for(model)(model, size), settings.data.channels)
        self.probe = MaskProbe(train, val, masks, 0, torch.device("cpu"), workers, aside=1 / 3)
        self.checksum = zlib.crc32(masks.code.model_dump_json(exclude=_IN_THE_MASKS).encode(), masks.checksum)
        """Of the training masks."""
        self.checksum_with_held_out = 0
        for part in filter(None, (train, val)):
            for image in WindowedImages(*part, self.preprocessing, Windows(size=(8, 8)), masks.code, strict=False):
                assert image.classes is not None
                self.checksum_with_held_out = zlib.crc32(image.classes.numpy().data, self.checksum_with_held_out)
        self.seconds = 0.0
        """What the last measurement of the run's own architecture took."""

    def measure(self, world: World, role: Role, model: Pretrained, held_out: bool = True) -> MaskPredictions:
        size = probe_size(self.resolved, model.architecture, model.preprocessing.size)
        preprocessing, self.probe.device = model.preprocessing_for(self.resolved.settings.data, size), world.device

        def measured() -> MaskPredictions:
            with self.terminal.counting("Probing with the masks", self.probe.images(held_out)) as advance:
                return self.probe.measure(role, model, preprocessing, Windows(size=size), advance, held_out)

        began, found = time.perf_counter(), world.on_first(measured)
        if held_out and role in ("start", "untrained"):
            self.seconds = time.perf_counter() - began
        return found

    def of_weights(
        self, world: World, role: Role, state: Mapping[str, Tensor], held_out: bool = True
    ) -> MaskPredictions:
        name = "untrained" if role == "untrained" else "this run"
        return self.measure(
            world, role, Pretrained(name, self.resolved.architecture, state, self.preprocessing), held_out
        )

    def compare(self, models: list[MaskPredictions]) -> MaskComparison | None:
        if self.probe.val is None:
            return None
        val, classes = self.probe.val[0], self.probe.masks.code.names
        return compare_masks(models, val.groups(), classes, len(self.probe.train[1]), val.twinned())
