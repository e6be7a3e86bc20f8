"""Fine-tuning through the one trainer, for `tutee fit --finetune` and `tutee eval --probe finetune`."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutee.commands import finetune as tuning
from tutee.commands.fit.job import Job
from tutee.config.tables import Table, merge
from tutee.data.sources.derived import Subset
from tutee.data.sources.source import Source
from tutee.evaluation.linear_head import class_weights
from tutee.methods.base import Method
from tutee.methods.supervised import Classify
from tutee.model_io.pretrained import Pretrained
from tutee.system import terminal

Tuned = tuple[Pretrained, dict[str, Tensor]]
"""The backbone, and its head's state."""

_TURNS = {"flip", "vertical_flip", "quarter_turns"}


def class_options(images: Source, numbers: np.ndarray, classes: Sequence[str]) -> Table:
    labels = images.labels(classes)[numbers]
    weights = class_weights(torch.from_numpy(labels), len(classes)).double().numpy().round(4).tolist()
    return {"classes": list(classes), "weights": weights, "labels_checksum": zlib.crc32(labels.tobytes())}


def finetune(job: Job, method: type[Method[Any]], numbers: np.ndarray, chosen: Table, passes_after: int) -> Tuned:
    """Train in the run's own folder, or resume there. A time budget leaves room for `passes_after` forward passes."""
    views: Table = {"size": job.preprocessing.size}
    if job.loaded.settings:
        views |= job.loaded.settings.views.model_dump(include=_TURNS)
    if job.preprocessing.crop_mode != "squash":
        views |= {"fit": "crop", "eval_crop": job.preprocessing.crop_pct}
    run = tuning.FineTuning(
        method=method,
        start=job.loaded.weights,
        images=Subset(job.split.train, numbers),
        folder=job.run.training,
        survey=job.survey,
        defaults=merge({"views": views}, chosen),
        given=job.request.given,
        overwrite=job.request.overwrite,
        began=job.request.began,
        images_after=passes_after,
    )
    with terminal.showing(job.terminal.console.quiet, stderr=True):
        return tuning.finetune(run)


def finetune_probe(
    start: Pretrained, images: Source, numbers: np.ndarray, classes: Sequence[str], settings: Table, quiet: bool
) -> Tuned:
    """For `tutee eval`, which keeps nothing."""
    defaults = merge({"method": class_options(images, numbers, classes)}, settings)
    run = tuning.FineTuning(method=Classify, start=start, images=Subset(images, numbers), defaults=defaults)
    with terminal.showing(quiet, stderr=True):
        return tuning.finetune(run)
