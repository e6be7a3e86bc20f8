"""Fitting and scoring a segmenter."""

import heapq
import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from tutee.commands.fit.finetune import finetune
from tutee.commands.fit.job import Fitted, Job, MaskExample, Pictures
from tutee.commands.masked_parts import masked_parts
from tutee.data.masks.survey import MaskSurvey
from tutee.data.windows import STRETCH
from tutee.evaluation import predictors
from tutee.evaluation.dense_head import SCRATCH_BYTES, HeadFitter, WindowFeatures
from tutee.evaluation.scores import MaskTally, Scored
from tutee.evaluation.segmenter import Segmenter, WindowedImages
from tutee.methods.supervised import Segment
from tutee.model_io.fitted_folder import Head, Task
from tutee.model_io.pretrained import Pretrained
from tutee.runs.report.thumbnails import masks_over, viewable
from tutee.system import keyed

_SHOWN = 4
_WINDOWS_SEEN = 4000  # By a default fine-tuning, unless that is under five passes.


def _frozen(job: Job, images: WindowedImages, masks: MaskSurvey) -> tuple[Pretrained, dict[str, Tensor]]:
    backbone = job.loaded.weights.as_seen(job.preprocessing)
    segmenter = Segmenter(backbone.create().to(job.device), job.preprocessing, images.windows)
    shuffled = replace(images, numbers=images.numbers[keyed.permutation(len(images.numbers), "masks")])
    with job.terminal.counting("Embedding", len(images.numbers)) as advance:
        features = WindowFeatures.of(segmenter, shuffled, advance)
    if not features.complete:
        job.note(
            f"The head learns from {len(features.rows):,} windows, whose features fill {SCRATCH_BYTES // 2**30} GB; "
            "--finetune uses all the data."
        )
    with job.terminal.waiting("Fitting the head"):
        head, job.fit.regularisation = HeadFitter(features, masks, job.seed, job.device).best()
    job.fit.train_images = len(set(features.images.tolist()))
    return backbone, {name: x.cpu() for name, x in head.state_dict().items()}


def _finetuned(job: Job, images: WindowedImages, masks: MaskSurvey) -> tuple[Pretrained, dict[str, Tensor]]:
    """Its crops show about as much of an image as a window does."""
    typical, windows, count = job.survey.typical_size, images.windows, len(images.numbers)
    each, views = len(windows.boxes(typical)), {"fit": "squash", "eval_crop": 1.0}
    if each > 1 and windows.span:
        share = math.prod(map(min, windows.span, typical)) / math.prod(typical)
        views |= {"fit": "crop", "area": (0.6 * share, min(1.0, STRETCH * share))}
    length = {"epochs": max(5 * each, min(200, math.ceil(_WINDOWS_SEEN / count))), "batch_size": min(8, count)}
    options = {"code": masks.code.model_dump(mode="json"), "weights": masks.weights, "labels_checksum": masks.checksum}
    chosen = {"method": options, "views": views, "train": length}
    backbone, head = finetune(job, Segment, images.numbers, chosen, each * len(job.split.val or range(_SHOWN)))
    job.preprocessing, job.fit.train_images = backbone.preprocessing.showing_all(windows.size), count
    return replace(backbone, preprocessing=job.preprocessing), head


def _score(job: Job, segmenter: Segmenter, images: WindowedImages, commonest: int) -> tuple[Scored, Pictures]:
    names, source, pictures = job.fit.classes, images.source, Pictures()
    tally = MaskTally(names, source.groups(), source.twinned())
    typical = set(images.numbers[keyed.permutation(len(images.numbers), "shown")[:_SHOWN]].tolist())
    with job.terminal.counting("Scoring", len(images.numbers)) as advance:
        for image in images:
            assert image.classes is not None
            truth, (said, confidence) = image.classes.numpy(), segmenter.segment(image.crops, image.shape)
            wrong = tally.add(image.number, truth, said, confidence)
            among_worst = wrong > (pictures.worst[-1].wrong if len(pictures.worst) == _SHOWN else 0)
            if among_worst or image.number in typical:
                picture = viewable(source, image.number, job.preprocessing.pixel_format, 360)
                example = MaskExample(source.path(image.number), masks_over(picture, (truth, said), len(names)), wrong)
                if image.number in typical:
                    pictures.typical.append(example)
                if among_worst:
                    pictures.worst = heapq.nlargest(_SHOWN, [*pictures.worst, example], lambda e: e.wrong)
            advance(1)
    return tally.result(commonest), pictures


def fit_segmenter(job: Job) -> Fitted:
    fit, windows = job.fit, job.loaded.windows(job.survey, job.request)
    job.preprocessing = job.preprocessing.showing_all(windows.size)
    train, val, masks = masked_parts(job.split, job.preprocessing, windows, job.workers, job.terminal)
    for notice in masks.notices:
        job.note(notice)
    fit.classes = masks.code.names
    backbone, state = (_finetuned if fit.finetune else _frozen)(job, train, masks)
    commonest = int(np.argmax(masks.pixels))
    head = Head(
        Task(name="segmentation", classes=fit.classes, commonest=commonest, code=masks.code, windows=windows), state
    )
    segmenter = predictors.segmenter(backbone.create().to(job.device), job.preprocessing, head)
    readable = [n for n in train.numbers[:100].tolist() if train.source.path(n) not in train.unreadable]
    judged = replace(val or replace(train, numbers=np.array(readable[:_SHOWN])), preprocessing=job.preprocessing)
    scored, pictures = _score(job, segmenter, judged, commonest)
    if val:
        fit.scores, fit.with_twins = scored
    else:
        pictures.worst = []
    fit.skip_reasons |= train.unreadable | judged.unreadable
    return Fitted(backbone, head, pictures)
