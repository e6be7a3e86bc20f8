"""Fitting a segmenter, on a frozen backbone or by fine-tuning."""

import logging
import math
from typing import NamedTuple

from torch import Tensor

from tutee.config.tables import Table
from tutee.data.masks.survey import MaskSurvey
from tutee.data.sources.derived import Subset
from tutee.data.windows import STRETCH, Windows
from tutee.features.backbone import Backbone
from tutee.features.extractor import Extractor
from tutee.features.network import DENSE
from tutee.system import keyed, terminal
from tutee.tasks.base import FitJob
from tutee.tasks.masks.head_fitter import HeadFitter
from tutee.tasks.masks.images import MaskedParts
from tutee.tasks.masks.objective import PixelCrossEntropy
from tutee.tasks.masks.segmenting import choose_windows
from tutee.tasks.masks.window_features import WindowFeatures
from tutee.tasks.objective import FineTuner, TuningPlan
from tutee.tasks.stored_grids import SCRATCH_BYTES

logger = logging.getLogger(__name__)

# A default fine-tuning sees this many windows, in at least five passes over all of them and at most 200 epochs.
_WINDOWS_SEEN = 4000
_MIN_PASSES = 5
_MAX_EPOCHS = 200
_MAX_BATCH = 8
_IMAGES_SHOWN = 4


class FittedSegmenter(NamedTuple):
    """What fitting gave."""

    backbone: Backbone
    head: dict[str, Tensor]
    masks: MaskSurvey
    windows: Windows
    train_images: int
    dropout: float | None = None


def fit_segmenter(job: FitJob) -> FittedSegmenter:
    windows = choose_windows(job.backbone, job.survey, job.size_was_asked, job.data.shrink, job.earlier)
    backbone = job.backbone.showing_all(windows.size)
    parts = MaskedParts.of(job.split)
    parts.check(backbone.preprocessing, job.placement.workers, job.unreadable)
    if job.fine_tuner:
        return _fine_tuned(job, job.fine_tuner, backbone, parts, windows)
    return _on_frozen_backbone(job, backbone, parts, windows)


def _on_frozen_backbone(job: FitJob, backbone: Backbone, parts: MaskedParts, windows: Windows) -> FittedSegmenter:
    numbers = parts.train.numbers
    shuffled = parts.train._replace(numbers=numbers[keyed.permutation(len(numbers), "masks")])
    images = shuffled.windowed(backbone.preprocessing, windows, job.placement.workers, job.unreadable)
    with terminal.counting("Embedding", len(numbers)) as advance:
        features = WindowFeatures.of(Extractor(backbone, job.placement, DENSE), images, advance)
    if not features.complete:
        logger.info(
            f"The head learns from {len(features.stored):,} windows, whose features fill {SCRATCH_BYTES // 2**30} GB; "
            "--finetune uses all the data."
        )

    with terminal.waiting("Fitting the head"):
        head, dropout = HeadFitter(features, parts.survey, job.seed, job.placement.device).best()
    train_images = len(set(features.images.tolist()))
    return FittedSegmenter(backbone, head.cpu().state_dict(), parts.survey, windows, train_images, dropout)


def _fine_tuned(
    job: FitJob, fine_tuner: FineTuner, backbone: Backbone, parts: MaskedParts, windows: Windows
) -> FittedSegmenter:
    count = len(parts.train.numbers)
    windows_per_image = len(windows.boxes(job.survey.typical_size))
    epochs = max(_MIN_PASSES * windows_per_image, min(_MAX_EPOCHS, math.ceil(_WINDOWS_SEEN / count)))
    masks = parts.survey
    plan = TuningPlan(
        start=backbone,
        objective=PixelCrossEntropy(code=masks.code, weights=tuple(masks.weights), labels_checksum=masks.checksum),
        images=Subset(parts.train.source, parts.train.numbers),
        settings={
            "views": _views_like(windows, job.survey.typical_size),
            "train": {"epochs": epochs, "batch_size": min(_MAX_BATCH, count)},
        },
        images_after=windows_per_image * (len(job.split.val or ()) or _IMAGES_SHOWN),
    )
    tuned, head = fine_tuner(plan)
    return FittedSegmenter(tuned.showing_all(windows.size), head, masks, windows, count)


def _views_like(windows: Windows, typical_size: tuple[int, int]) -> Table:
    """Return the settings under which a training crop shows about as much of an image as a window does."""
    if windows.span is None or len(windows.boxes(typical_size)) == 1:
        return {"fit": "squash", "eval_crop": 1.0}
    share = math.prod(map(min, windows.span, typical_size)) / math.prod(typical_size)
    return {"fit": "crop", "eval_crop": 1.0, "area": (0.6 * share, min(1.0, STRETCH * share))}
