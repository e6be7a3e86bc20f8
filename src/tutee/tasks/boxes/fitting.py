"""Fitting a detector's head on a frozen backbone, and fine-tuning from there."""

import logging
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.config.tables import Table
from tutee.data.sources.derived import Subset
from tutee.data.windows import PaddedWindows
from tutee.features.backbone import Backbone
from tutee.features.extractor import Extractor
from tutee.features.network import FeatureSpec
from tutee.nets.box_head import BoxHead, box_losses
from tutee.system import keyed, terminal
from tutee.system.errors import InputError
from tutee.tasks.base import FitJob, HeadJob
from tutee.tasks.boxes.objective import BoxLoss
from tutee.tasks.boxes.scale import choose_windows
from tutee.tasks.boxes.truth import Annotated, class_names, padded, read_annotated
from tutee.tasks.boxes.views import Views
from tutee.tasks.objective import FineTuner, TuningPlan
from tutee.tasks.stored_grids import StoredGrids, room_for

logger = logging.getLogger(__name__)

MAX_STEPS = 6000
_LEAST_STEPS = 600
_QUICK_STEPS = 150
_EPOCHS = 16
_BATCH = 4
_PEAK_RATE = 2e-3
_WARM_UP = 0.05
_DROPOUT = 0.2
_VIEWS = 400  # Where the images give fewer windows, random ones make up for it.
_MOST_VIEWS_EACH = 10

# A default fine-tuning sees this many windows, within these numbers of epochs.
_WINDOWS_SEEN = 1200
_MIN_EPOCHS = 3
_MAX_EPOCHS = 60


class FittedDetector(NamedTuple):
    """What fitting gave."""

    backbone: Backbone
    head: dict[str, Tensor]
    depths: tuple[str, ...] | None
    windows: PaddedWindows
    classes: list[str]
    annotated: list[Annotated]


def on_frozen_backbone(job: HeadJob) -> FittedDetector:
    annotated = read_annotated(job.train, job.backbone.preprocessing.pixel_format, job.unreadable)
    classes = class_names(annotated)
    if not classes:
        raise InputError(f"no image of {job.train.location} has a box; the documentation lists the layouts of boxes")
    if unused := int((job.train.index.column("boxes").codes < 0).sum()):
        logger.info(f"{unused:,} training images have no annotation, not even an empty one, and are not used.")

    windows = choose_windows(job.backbone, annotated, job.size_was_asked)
    backbone = job.backbone.showing_all(windows.size)
    depths = backbone.dense_depths
    extractor = Extractor(backbone, job.placement, FeatureSpec("dense", depths))
    count = _view_count(annotated, windows, room_for(extractor), job.quick)
    with terminal.counting("Embedding", count) as advance:
        views = Views(job.train, annotated, classes, windows, backbone.preprocessing, count, job.seed, advance)
        stored = StoredGrids.of(extractor, views)

    steps = _QUICK_STEPS if job.quick else max(_LEAST_STEPS, _EPOCHS * count // _BATCH)
    head = _train(stored, views.targets, len(classes), min(steps, MAX_STEPS), job)
    return FittedDetector(backbone, head.cpu().state_dict(), depths, windows, classes, annotated)


def _view_count(annotated: Sequence[Annotated], windows: PaddedWindows, room: int, quick: bool) -> int:
    if quick:
        return min(len(annotated), room)
    covering = sum(len(windows.boxes(image.size)) for image in annotated)
    if covering > room:
        logger.info(f"The head learns from {room:,} of the {covering:,} windows; --finetune uses all the data.")
    return min(room, max(covering, min(_VIEWS, _MOST_VIEWS_EACH * covering)))


@torch.enable_grad()
def _train(stored: StoredGrids, targets: Sequence[np.ndarray], classes: int, steps: int, job: HeadJob) -> BoxHead:
    """Train on standardised features with some channels dropped. The result takes the features as they are."""
    device = job.placement.device
    standardisers = stored.standardisers(keyed.permutation(len(stored), "moments")[:32], device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.seed)
        head = BoxHead([shape[-1] for shape in stored.shapes], classes).to(device)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.05)
    usual_boxes = max(1.0, float(np.mean([len(own) for own in targets])))
    random = np.random.default_rng(job.seed)
    order = np.concatenate([random.permutation(len(stored)) for _ in range(math.ceil(steps * _BATCH / len(stored)))])

    with terminal.counting("Fitting the head", steps) as advance:
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _PEAK_RATE * min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
            rows = order[step * _BATCH :][:_BATCH]
            grids = stored.grids(rows, device)
            for grid, standardiser in zip(grids, standardisers, strict=True):
                standardiser.apply_dropping(grid, _DROPOUT, random)
            most = max(1, *(len(targets[row]) for row in rows))
            truth = torch.from_numpy(np.stack([padded(targets[row], most) for row in rows])).to(device)
            losses = box_losses(head(*grids), truth)
            (torch.stack(list(losses.values())).sum() / (usual_boxes * _BATCH)).backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 5.0)
            optimizer.step()
            optimizer.zero_grad()
            advance(1)

    head.eval().requires_grad_(False)
    for projection, standardiser in zip(head.projections, standardisers, strict=True):
        standardiser.fold_into(projection)
    return head


def fine_tuned(job: FitJob, fine_tuner: FineTuner, frozen: FittedDetector, images_after: int) -> FittedDetector:
    """Start from the frozen backbone's head, since a random one would scramble the backbone in so short a run."""
    annotated = frozen.annotated
    counts = [len(image.boxes.names) for image in annotated]
    objective = BoxLoss(
        classes=tuple(frozen.classes),
        depths=frozen.depths,
        most_boxes=max(counts),
        usual_boxes=math.ceil(np.mean(counts)),
        labels_checksum=zlib.crc32(
            ascii([(*image.boxes.names, image.boxes.corners.tolist()) for image in annotated]).encode()
        ),
    )
    each = len(frozen.windows.boxes(job.survey.typical_size))
    epochs = max(_MIN_EPOCHS * each, min(_MAX_EPOCHS, math.ceil(_WINDOWS_SEEN / len(annotated))))
    plan = TuningPlan(
        start=frozen.backbone,
        objective=objective,
        images=Subset(job.train, [image.number for image in annotated]),
        settings={
            "views": _views_like(frozen.windows, job.survey.typical_size),
            "train": {"epochs": epochs, "batch_size": min(_BATCH, len(annotated))},
            "optimizer": {"head_steps": 0, "head_lr_factor": 10.0},
        },
        images_after=each * images_after,
        head=frozen.head,
    )
    tuned, head = fine_tuner(plan)
    return frozen._replace(backbone=tuned.showing_all(frozen.windows.size), head=head)


def _views_like(windows: PaddedWindows, typical_size: tuple[int, int]) -> Table:
    """Return the settings under which a training crop shows about as much as a window does, and is never flipped."""
    share = math.prod(map(min, windows.span_for(typical_size), typical_size)) / math.prod(typical_size)
    crops = {"fit": "crop", "eval_crop": 1.0, "area": (0.6 * share, min(1.0, 1.3 * share)), "aspect": (0.9, 1.1)}
    return crops | {"flip": 0.0, "vertical_flip": 0.0, "quarter_turns": False}
