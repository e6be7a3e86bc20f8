"""Training a segmentation head on stored features. They are too many for the solver, so this takes small batches."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tutee.data.masks.survey import MaskSurvey
from tutee.evaluation.confusion import confusion, mean_iou, overlaps
from tutee.nets.layers.resizing import bilinear
from tutee.nets.segmentation_head import HIDDEN, SegmentationHead, pixel_loss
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
        return BestHead(self._train(np.arange(len(self.features.stored)), HIDDEN, dropout, steps), dropout)

    def _steps(self, epochs: float, at_least: int) -> int:
        return round(min(max(epochs * len(self.features.stored) / _BATCH, at_least), MAX_STEPS))

    @torch.enable_grad()
    def _train(self, rows: np.ndarray, hidden: int, dropout: float, steps: int) -> SegmentationHead:
        """Train on standardised features with some channels dropped. The result takes the features as they are."""
        sample = rows[keyed.permutation(len(rows), "moments")[: 4 * _BATCH]]
        standardisers = self.features.stored.standardisers(sample, self.device)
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
            for grid, standardiser in zip(grids, standardisers, strict=True):
                standardiser.apply_dropping(grid, dropout, random)
            loss = pixel_loss(head(*grids), truth, class_weights) / truth.numel()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        head.eval().requires_grad_(False)
        for projection, standardiser in zip(head.projections, standardisers, strict=True):
            standardiser.fold_into(projection)
        return head

    def _miou(self, head: SegmentationHead, rows: np.ndarray) -> float:
        counts = []
        for some in np.array_split(rows, math.ceil(len(rows) / _BATCH)):
            grids, truth = self.features.batch(some, self.device)
            logits = bilinear(head(*grids), truth.shape[1:])
            counts.append(confusion(truth.cpu().numpy(), logits.argmax(1).cpu().numpy(), logits.shape[1]))
        return mean_iou(overlaps(np.sum(counts, axis=0)))
