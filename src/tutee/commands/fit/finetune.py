"""Fine-tuning through the one trainer, for `tutee fit --finetune` and `tutee eval --probe finetune`."""

import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutee.commands.fit.job import Job
from tutee.commands.pretrain import pretrain
from tutee.config.limits import LIMITS
from tutee.config.tables import Table, merge
from tutee.data.sources.derived import Subset
from tutee.data.sources.source import Source
from tutee.evaluation.cost import cost_of
from tutee.evaluation.linear_head import class_weights
from tutee.methods.base import Method
from tutee.methods.supervised import Classify
from tutee.model_io.kept_copy import keep_copy
from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.request import Request
from tutee.runs.folder import RunFolder
from tutee.system.files import wait_until_visible
from tutee.system.tensor_files import load_checked
from tutee.training.adapting import choose_augmentation
from tutee.training.estimate import matrix_speed

Tuned = tuple[Pretrained, dict[str, Tensor]]
"""The backbone, and its head's state."""

_READING = ("bands", "range", *LIMITS, "max_unreadable")
_TURNS = {"flip", "vertical_flip", "quarter_turns"}
_WRITING_SECONDS = 4.0


def class_options(images: Source, numbers: np.ndarray, classes: Sequence[str]) -> Table:
    labels = images.labels(classes)[numbers]
    weights = class_weights(torch.from_numpy(labels), len(classes)).double().numpy().round(4).tolist()
    return {"classes": list(classes), "weights": weights, "labels_checksum": zlib.crc32(labels.tobytes())}


def _trained(request: Request, folder: Path, quiet: bool) -> Tuned:
    pretrain(request, folder, quiet, inner=True)
    run = RunFolder(folder)
    wait_until_visible(run.decoder, run.backbone)
    head = {name.removeprefix("head."): x.float() for name, x in load_checked(run.decoder, run.remedy).tensors.items()}
    return open_pretrained(folder), head


def _request(method: type[Method[Any]], images: Source, numbers: np.ndarray, *layers: Table) -> Request:
    given = merge({"method": {"name": method.name}}, *layers, {"data": {"splits": False, "masks": ("none",)}})
    return Request(given, own_method=method, train=Subset(images, numbers))


def finetune(job: Job, method: type[Method[Any]], numbers: np.ndarray, chosen: Table, passes_after: int) -> Tuned:
    """Train in the run's own folder, or resume there. A time budget leaves room for `passes_after` forward passes."""
    request, loaded, preprocessing = job.request, job.loaded, job.preprocessing
    views = choose_augmentation(job.survey) | {"size": preprocessing.size, "area": (0.5, 1.0)}
    views |= loaded.settings.views.model_dump(include=_TURNS) if loaded.settings else {}
    if preprocessing.crop_mode != "squash":
        views |= {"fit": "crop", "eval_crop": preprocessing.crop_pct}
    data = {name: value for name, value in request.given.get("data", {}).items() if name in _READING}
    start = {"views": views, "backbone": {"init": loaded.weights.name}}
    inner = _request(method, job.split.train, numbers, start, chosen, request.given | {"data": data})
    reserve = 0.0
    if request.asked("train.time"):
        gflop = cost_of(loaded.weights.architecture, preprocessing.size, preprocessing.pixel_format.channels).gflop
        reserve = 1.2 * passes_after * gflop / matrix_speed(job.device) + _WRITING_SECONDS
    inner = replace(inner, spelt_out=request.spelt_out, overwrite=request.overwrite, began=request.began - reserve)
    return _trained(inner, job.run.training, job.terminal.console.quiet)


def finetune_probe(
    start: Pretrained, images: Source, numbers: np.ndarray, classes: Sequence[str], settings: Table, quiet: bool
) -> Tuned:
    """For `tutee eval`, which keeps nothing."""
    with tempfile.TemporaryDirectory(prefix="tutee-") as scratch:
        keep_copy(copy := Path(scratch, "start"), start)
        own = {"method": class_options(images, numbers, classes), "backbone": {"init": str(copy)}}
        request = _request(Classify, images, numbers, own, {"checkpoint": {"every": 0}}, settings)
        backbone, head = _trained(request, Path(scratch, "run"), quiet)
        return backbone.as_seen(start.preprocessing), head
