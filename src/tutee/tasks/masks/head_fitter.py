"""Training a segmentation head on stored features. They are too many for the solver, so this takes small batches."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.data.masks.survey import MaskSurvey
from tutee.evaluation.confusion import confusion, mean_iou, overlaps
from tutee.nets.segmentation_head import HIDDEN, SegmentationHead, enlarged, pixel_loss
from tutee.system import keyed
from tutee.tasks.masks.window_features import WindowFeatures

MAX_STEPS = 5000
_DROPOUTS = (0.0, 0.25, 0.5)
_USUAL_DROPOUT = 0.25
_BATCH = 8
_PEAK_RATE = 3e-3
_WARM_UP = 0.05


class ProbeHead(NamedTuple):
    """A linear head, and its mIoU on the training images that it did not see."""

    head: SegmentationHead
    miou: float


class BestHead(NamedTuple):
    """The head to keep, and the dropout that it was trained with."""

    head: SegmentationHead
    dropout: float


class _Standardiser(NamedTuple):
    mean: Tensor
    gain: Tensor


@dataclass
class HeadFitter:
    """Trains heads on one set of features."""

    features: WindowFeatures
    masks: MaskSurvey
    seed: int
    device: torch.device

    def probe(self, aside: float = 0.0) -> ProbeHead:
        """Train a linear head on all but the share `aside` of the training groups."""
        rows, judged = self.features.set_aside(aside, self.seed)
        head = self._train(rows, hidden=0, dropout=0.0, steps=self._steps(epochs=6, at_least=100))
        return ProbeHead(head, self._miou(head, judged) if len(judged) else 0.0)

    def best(self) -> BestHead:
        """Choose the dropout in short trials on a part of the training images, and then train on all of them."""
        rows, judged = self.features.set_aside(0.2, self.seed)
        steps = self._steps(epochs=12, at_least=300)

        def trial(dropout: float) -> float:
            return self._miou(self._train(rows, HIDDEN, dropout, steps // 4), judged)

        dropout = max(_DROPOUTS, key=trial) if len(judged) else _USUAL_DROPOUT
        return BestHead(self._train(np.arange(len(self.features.rows)), HIDDEN, dropout, steps), dropout)

    def _steps(self, epochs: float, at_least: int) -> int:
        return round(min(max(epochs * len(self.features.rows) / _BATCH, at_least), MAX_STEPS))

    def _standardisers(self, rows: np.ndarray) -> list[_Standardiser]:
        sample = rows[keyed.permutation(len(rows), "moments")[: 4 * _BATCH]]
        grids, _ = self.features.batch(sample, self.device)
        standardisers = []
        for grid in grids:
            variance, mean = torch.var_mean(grid.flatten(0, 2), 0, correction=0)
            standardisers.append(_Standardiser(mean, (variance + 0.01 * variance.mean() + 1e-8).rsqrt()))
        return standardisers

    @torch.enable_grad()
    def _train(self, rows: np.ndarray, hidden: int, dropout: float, steps: int) -> SegmentationHead:
        """Train on standardised features with some channels dropped. The result takes the features as they are."""
        standardisers = self._standardisers(rows)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            head = SegmentationHead([len(own.gain) for own in standardisers], len(self.masks.pixels), hidden)
        head.to(self.device)
        optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.05)
        class_weights = torch.tensor(self.masks.weights, device=self.device)
        random = np.random.default_rng(self.seed)
        order = np.concatenate([random.permutation(rows) for _ in range(math.ceil(steps * _BATCH / len(rows)))])

        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _PEAK_RATE * min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
            grids, truth = self.features.batch(order[step * _BATCH :][: min(_BATCH, len(rows))], self.device)
            for grid, (mean, gain) in zip(grids, standardisers, strict=True):
                kept = torch.from_numpy(random.random((len(grid), 1, 1, len(gain))) >= dropout).to(self.device)
                grid.sub_(mean).mul_(gain * kept / (1 - dropout))
            loss = pixel_loss(head(*grids), truth, class_weights) / truth.numel()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        head.eval().requires_grad_(False)
        for projection, (mean, gain) in zip(head.projections, standardisers, strict=True):
            weight, bias = projection.parameters()
            weight.mul_(gain)
            bias.sub_(weight @ mean)
        return head

    def _miou(self, head: SegmentationHead, rows: np.ndarray) -> float:
        counts = []
        for some in np.array_split(rows, math.ceil(len(rows) / _BATCH)):
            grids, truth = self.features.batch(some, self.device)
            logits = enlarged(head(*grids), truth.shape[1:])
            counts.append(confusion(truth.cpu().numpy(), logits.argmax(1).cpu().numpy(), logits.shape[1]))
        return mean_iou(overlaps(np.sum(counts, axis=0)))
