"""Choosing the bank and the threshold from good images alone."""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.data.windows import PATCHES, ShapedWindows
from tutee.evaluation.conformal import Bound, upper_bound
from tutee.features.backbone import Backbone
from tutee.features.extractor import Extractor
from tutee.features.input_size import has_fixed_input, nearest_size, size_step
from tutee.features.network import FeatureSpec
from tutee.system import keyed, terminal
from tutee.system.errors import InputError
from tutee.tasks.anomalies.bank import DepthBank, PatchBank, covering_rows, window_scores
from tutee.tasks.anomalies.patches import Patches
from tutee.tasks.anomalies.truth import good_images
from tutee.tasks.base import HeadJob
from tutee.tasks.judge import sampling_order
from tutee.tasks.windowed import WindowedImages

logger = logging.getLogger(__name__)

FALSE_ALARMS = 0.05
BANK_PATCHES = 12_000
_ROUGH_PATCHES = 3000
_CANDIDATES = 60_000
_SAMPLE = 16_000
_MOST_ZOOM = 2.0

# Components that were found on few images suit those better than new ones, which would lower the threshold.
_COMPONENTS = 96
_COMPONENTS_OF_FEW = 384
_FEW_GROUPS = 40

# A suspect's score lies this many robust deviations above the median, and so many times as high.
_SUSPECT_DEVIATIONS = 3.5
_SUSPECT_FACTOR = 1.5
_LEAST_FOR_SUSPECTS = 8


class FittedBank(NamedTuple):
    """What fitting gave."""

    backbone: Backbone
    bank: PatchBank
    windows: ShapedWindows
    threshold: Bound
    train_images: int
    suspects: dict[int, float]
    """The training images that do not look good, by number, each with its score in usual ones."""


def choose_windows(backbone: Backbone, sizes: list[tuple[int, int]], asked: bool, shrink: int | None) -> ShapedWindows:
    """Small images are enlarged, and large ones keep their scale unless `shrink` gives their shorter side."""
    architecture = backbone.weights.architecture
    step = size_step(architecture)
    is_fixed = has_fixed_input(architecture, backbone.size) or not backbone.is_cut_into_stages
    size = backbone.size
    if not (asked or is_fixed):
        side = math.isqrt(PATCHES) * min(step, 16) // step * step
        size = nearest_size(architecture, (side, side))
    longer = float(np.quantile(np.max(sizes, axis=1), 0.9))
    zoom = max(1, min(min(size) / longer, math.inf if asked else _MOST_ZOOM))
    if shrink:
        zoom = min(zoom, shrink / float(np.median(np.min(sizes, axis=1))))
    height, width = (max(1, round(side / zoom)) for side in size)
    return ShapedWindows(size=size, span=(height, width), step=None if is_fixed else step)


def fit_bank(job: HeadJob) -> FittedBank:
    order = sampling_order(job.train)
    numbers = order[good_images(job.train, job.data.good, job.data.limits)[order]]
    if not len(numbers):
        raise InputError(f"every image of {job.train.location} has a defect, and this task learns from good ones")
    windows = choose_windows(job.backbone, job.survey.sizes, job.size_was_asked, job.data.shrink)
    backbone = job.backbone.showing_all(windows.size)
    extractor = Extractor(backbone, job.placement, FeatureSpec("dense", backbone.dense_depths))
    images = WindowedImages(job.train, numbers, backbone.preprocessing, windows, job.placement.workers, job.unreadable)
    with terminal.counting("Embedding", len(numbers)) as advance:
        patches = Patches.of(extractor, images, advance)
    if patches.numbers[-1] != numbers[-1] and job.train.path(numbers[-1]) not in job.unreadable:
        logger.info(f"It learns from a random {len(patches.numbers):,} of the {len(numbers):,} good images.")

    groups = job.train.groups()[patches.numbers]
    with terminal.waiting("Choosing the bank"):
        fitter = _BankFitter(patches, groups, job.seed, job.placement.device)
        bank, threshold, suspects = fitter.fit(job.quick)
    return FittedBank(backbone, bank.cpu(), windows, threshold, len(patches.numbers) - len(suspects), suspects)


@dataclass
class _BankFitter:
    """Scores each image by the entries from other groups alone, as if it were new."""

    patches: Patches
    groups: np.ndarray
    seed: int
    device: torch.device

    def fit(self, quick: bool) -> tuple[PatchBank, Bound, dict[int, float]]:
        """A rough bank of random patches finds the suspects, since it holds hardly any of their few odd patches."""
        shuffled = keyed.permutation(len(self.patches.values), self.seed, "patches")
        bank = PatchBank([self._depth_bank(sample) for sample in self.patches.take(shuffled[:_SAMPLE], self.device)])
        rough = shuffled[:_ROUGH_PATCHES]
        self._fill(bank, rough, shuffled)
        if quick:
            return bank, Bound(1.0, 1.0), {}
        scores = self._image_scores(bank, rough)
        is_suspect = _stand_out(scores)
        if len(np.unique(self.groups[~is_suspect])) == 1 < len(np.unique(self.groups)):
            is_suspect[:] = False  # One group would be left, with no other to be judged by.
        suspects = dict(
            zip(self.patches.numbers[is_suspect].tolist(), scores[is_suspect] / np.median(scores), strict=True)
        )

        sound = shuffled[~is_suspect[self.patches.owners(shuffled)]]
        candidates = sound[:_CANDIDATES]
        chosen = candidates[covering_rows(self._points(bank, candidates), BANK_PATCHES).cpu().numpy()]
        self._fill(bank, chosen, sound)
        scores = self._image_scores(bank, chosen)[~is_suspect]
        groups = self.groups[~is_suspect]
        if len(np.unique(groups)) == 1:
            return bank, Bound(float(scores.max()), 1.0), suspects
        return bank, upper_bound(scores, groups, FALSE_ALARMS), suspects

    def _depth_bank(self, sample: Tensor) -> DepthBank:
        mean = sample.mean(0)
        centred = (sample - mean).cpu().double()
        count = _COMPONENTS if len(np.unique(self.groups)) >= _FEW_GROUPS else _COMPONENTS_OF_FEW
        axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -count:].float().contiguous().to(self.device)
        return DepthBank(mean, axes, axes.new_empty(0, axes.shape[1]), mean.new_ones(()))

    def _points(self, bank: PatchBank, rows: np.ndarray) -> Tensor:
        """Return these patches with all depths side by side, each weighted as in the score."""
        pieces = []
        for some in np.array_split(rows, math.ceil(len(rows) / _SAMPLE)):
            own = zip(bank.each_depth(), self.patches.take(some, self.device), strict=True)
            pieces.append(torch.cat([depth.coordinates(patches) / depth.usual.sqrt() for depth, patches in own], 1))
        return torch.cat(pieces)

    def _fill(self, bank: PatchBank, entries: np.ndarray, shuffled: np.ndarray) -> None:
        """Put these patches into the bank, and measure each depth's usual distance on some of the `shuffled` ones."""
        sample = shuffled[-_ROUGH_PATCHES:]
        sides = self._sides(sample)
        entry_sides = self._sides(entries)
        own_patches = (self.patches.take(rows, self.device) for rows in (entries, sample))
        for depth, kept, others in zip(bank.each_depth(), *own_patches, strict=True):
            depth.entries = depth.coordinates(kept)
            depth.usual.fill_(1)
            distances = [depth(others[sides == side], entry_sides == side) for side in sides.unique()]
            # Identical images have no distance, and then any scale will do.
            depth.usual.copy_(torch.cat(distances).median().nan_to_num(posinf=1).clamp_min(1e-4 * others.shape[1]))

    def _sides(self, rows: np.ndarray) -> Tensor:
        """Return a number for each patch, such that equal ones must not judge each other.

        It is the patch's group. Where there is only one, the two halves of each window judge each other.
        """
        owners = self.patches.owners(rows)
        sides = self.groups[owners]
        if len(np.unique(self.groups)) == 1:
            sizes = np.array(self.patches.window_sizes)[owners]
            sides = 2 * ((rows - self.patches.starts[owners]) % sizes) // sizes
        return torch.from_numpy(sides).to(self.device)

    def _image_scores(self, bank: PatchBank, entries: np.ndarray) -> np.ndarray:
        entry_sides = self._sides(entries)
        scores = np.zeros(len(self.groups))
        for place in range(len(scores)):
            for window in self.patches.windows(place):
                patches = self.patches.take(window, self.device)
                sides = self._sides(np.arange(window.start, window.stop))
                parts = [
                    bank.scores([own[sides == side] for own in patches], entry_sides == side) for side in sides.unique()
                ]
                scores[place] = max(scores[place], float(window_scores(torch.cat(parts)[None])))
        return scores


def _stand_out(scores: np.ndarray) -> np.ndarray:
    if len(scores) < _LEAST_FOR_SUSPECTS or not np.isfinite(scores).all():
        return np.zeros(len(scores), bool)
    logs = np.log(scores.clip(min=1e-6))
    above = logs - np.median(logs)
    deviation = 1.4826 * np.median(np.abs(above))
    return above > max(_SUSPECT_DEVIATIONS * deviation, math.log(_SUSPECT_FACTOR))
