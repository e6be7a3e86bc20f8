"""Fitting a segmentation head to a frozen backbone's features, which wait in a scratch file."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutee.data.augment.render_mask import pick
from tutee.data.masks.survey import MaskSurvey
from tutee.evaluation.iou import confusion, mean_iou, overlaps
from tutee.evaluation.replicas import on_devices
from tutee.evaluation.segmenter import WINDOWS_AT_ONCE, Segmenter, WindowedImages
from tutee.nets.segmentation_head import HIDDEN, SegmentationHead, enlarged, loss_size, pixel_loss
from tutee.system import keyed
from tutee.system.errors import InputError

SCRATCH_BYTES = 4 * 2**30
DROPOUTS = (0.0, 0.25, 0.5)
_BATCH = 8


@dataclass
class WindowFeatures:
    """The features and the masks of the training windows."""

    rows: np.ndarray
    """(windows, values) in fp16, with each window's levels one after another."""
    shapes: list[tuple[int, ...]]
    classes: Tensor
    images: np.ndarray
    """The number of each window's image."""
    groups: np.ndarray
    complete: bool
    """Whether every window fitted into the scratch file."""

    @classmethod
    def of(
        cls,
        segmenter: Segmenter,
        images: WindowedImages,
        advance: Callable[[int], None],
        devices: Sequence[torch.device] = (),
    ) -> "WindowFeatures":
        """Where there are too many windows, each image gives a random part of its own."""
        shapes, size = segmenter.levels.shapes, loss_size(segmenter.windows.size)
        room, complete = max(_BATCH, SCRATCH_BYTES // (2 * sum(map(math.prod, shapes)))), True
        targets, numbers = list[np.ndarray](), list[int]()

        def chosen() -> Iterator[Tensor]:
            nonlocal complete
            for place, image in enumerate(images):
                assert image.classes is not None
                masks = [pick(image.classes.numpy()[box.seen], size) for box in segmenter.windows.boxes(image.shape)]
                labelled = [n for n in keyed.permutation(len(masks), "windows", image.number) if masks[n].max() >= 0]
                taken = labelled[: math.ceil((room - len(targets)) / (len(images.numbers) - place))]
                complete &= len(taken) == len(labelled)
                yield from image.crops[taken].split(WINDOWS_AT_ONCE) if taken else ()
                targets.extend(masks[n] for n in taken)
                numbers.extend([image.number] * len(taken))
                advance(1)

        def prepare(own: Any) -> Callable[[Tensor], Tensor]:
            return lambda crops: torch.cat([x.flatten(1) for x in own.features(crops)], 1).half().cpu()

        with tempfile.TemporaryFile() as file:
            for _, found in on_devices(segmenter, devices or [segmenter.device], prepare, chosen()):
                file.write(found.numpy().data)
            if not targets:
                raise InputError("the training masks have no labelled pixel")
            file.flush()
            rows = np.memmap(file, np.float16, "r").reshape(len(targets), -1)
        groups = images.source.groups()[numbers]
        return cls(rows, shapes, torch.from_numpy(np.stack(targets)), np.array(numbers), groups, complete)

    def batch(self, rows: np.ndarray, device: torch.device) -> tuple[list[Tensor], Tensor]:
        levels = torch.from_numpy(self.rows[rows]).to(device).split([math.prod(shape) for shape in self.shapes], 1)
        shaped = [level.float().unflatten(1, shape) for level, shape in zip(levels, self.shapes, strict=True)]
        return shaped, self.classes[rows].to(device).long()

    def set_aside(self, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The windows to fit on, and those to judge on. With only one group, there are none to judge on."""
        distinct = np.unique(self.groups)
        count = min(math.ceil(share * len(distinct)), len(distinct) - 1)
        aside = np.isin(self.groups, distinct[keyed.permutation(len(distinct), seed, "aside")[:count]])
        return np.flatnonzero(~aside), np.flatnonzero(aside)

    @torch.no_grad()
    def score(self, head: SegmentationHead, rows: np.ndarray) -> float:
        device, counts = next(head.parameters()).device, []
        for some in np.array_split(rows, math.ceil(len(rows) / _BATCH)):
            levels, truth = self.batch(some, device)
            logits = enlarged(head(*levels), truth.shape[1:])
            counts.append(confusion(truth.cpu().numpy(), logits.argmax(1).cpu().numpy(), logits.shape[1]))
        return float(mean_iou(overlaps(np.sum(counts, 0))))


@dataclass
class HeadFitter:
    """Trains heads on one set of features."""

    features: WindowFeatures
    masks: MaskSurvey
    seed: int
    device: torch.device

    def _steps(self, epochs: float, least: int) -> int:
        return round(min(max(epochs * len(self.features.rows) / _BATCH, least), 5000))

    @torch.enable_grad()
    def _train(self, rows: np.ndarray, hidden: int, dropout: float, steps: int) -> SegmentationHead:
        """On standardised features, of which a share of the channels is dropped. The head takes them as they are."""
        features, device = self.features, self.device
        sample, _ = features.batch(rows[keyed.permutation(len(rows), "moments")[: 4 * _BATCH]], device)
        moments = [torch.var_mean(level.flatten(0, 2), 0, correction=0) for level in sample]
        gains = [(variance + 0.01 * variance.mean() + 1e-8).rsqrt() for variance, _ in moments]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            head = SegmentationHead([len(gain) for gain in gains], len(self.masks.pixels), hidden).to(device)
        optimizer, peak = torch.optim.AdamW(head.parameters(), weight_decay=0.05), 3e-3
        weights, random = torch.tensor(self.masks.weights, device=device), np.random.default_rng(self.seed)
        order = np.concatenate([random.permutation(rows) for _ in range(math.ceil(steps * _BATCH / len(rows)))])
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = peak * min((step + 1) / (0.05 * steps), 1 - step / steps)
            levels, truth = features.batch(order[step * _BATCH :][: min(_BATCH, len(rows))], device)
            for level, (_, mean), gain in zip(levels, moments, gains, strict=True):
                kept = torch.from_numpy(random.random((len(level), 1, 1, len(gain))) >= dropout).to(device)
                level.sub_(mean).mul_(gain * kept / (1 - dropout))
            (pixel_loss(head(*levels), truth, weights) / truth.numel()).backward()
            optimizer.step()
            optimizer.zero_grad()
        for projection, (_, mean), gain in zip(head.projections, moments, gains, strict=True):
            weight, bias = (x.data for x in projection.parameters())
            bias.sub_(weight.mul_(gain) @ mean)
        return head.eval().requires_grad_(False)

    def probe(self, aside: float = 0.0) -> tuple[SegmentationHead, float]:
        """A linear head, and its mIoU on the share of the training images that is kept aside from it."""
        rows, judged = self.features.set_aside(aside, self.seed)
        head = self._train(rows, 0, 0.0, self._steps(6, 100))
        return head, self.features.score(head, judged) if len(judged) else 0.0

    def best(self) -> tuple[SegmentationHead, float]:
        """The head to keep, and the dropout that did best in short trials on a part of the training images."""
        rows, judged = self.features.set_aside(0.2, self.seed)
        steps = self._steps(12, 300)
        dropout = DROPOUTS[1]
        if len(judged):
            dropout = max(DROPOUTS, key=lambda p: self.features.score(self._train(rows, HIDDEN, p, steps // 4), judged))
        return self._train(np.arange(len(self.features.rows)), HIDDEN, dropout, steps), dropout
