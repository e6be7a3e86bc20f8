"""`tutee fit`: open the model and the images, choose the task, fit its head, score it, and write the run."""

import contextlib
import logging
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tutee import tasks
from tutee.commands.accepted import not_accepted
from tutee.commands.answers import Answering
from tutee.commands.fine_tuner import FineTuner
from tutee.commands.named_model import NamedModel
from tutee.commands.options import SharedOptions
from tutee.commands.placement import placement_of, running_backbones
from tutee.commands.refitting import check_same_fit, listed_for_training, split_to_keep
from tutee.config.settings import Reading
from tutee.data.catalogue.split import Split, open_split, tiled
from tutee.data.sources.source import Source
from tutee.data.sources.tiles import Tiled
from tutee.data.survey import Survey
from tutee.evaluation.scores import HeldOut, compare
from tutee.features.backbone import Backbone
from tutee.features.extractor import Extractor
from tutee.model_io.fitted_folder import write_fitted
from tutee.model_io.locate import check_architecture_is_needed, lasting_name
from tutee.runs.fitted import Fit, FittedRun, RivalScore
from tutee.runs.report.page import write_fit_report
from tutee.runs.seen_images import SeenImages
from tutee.runs.to_label import can_be_labelled, free_table, write_to_label
from tutee.system import messages, terminal
from tutee.system.errors import InputError
from tutee.tasks.base import FitJob, Fitted, Task
from tutee.tasks.panels import ReportPanel
from tutee.tasks.tally import Scored, Tally

logger = logging.getLogger(__name__)

_TRAINING_EXAMPLES = 4
_FOR_PRETRAINING = ("method.name", "backbone.init", "monitor.baselines", "teacher.", "data.")


@dataclass(frozen=True)
class FitOptions:
    """The backbone, the run's folder, and what is to be learned."""

    model: str
    out: Path
    task: str | None
    finetune: bool
    unlabelled: int | None
    """The most images without a target to learn from."""
    shared: SharedOptions
    began: float = field(default_factory=time.time)
    """When the command started, which is where a time budget counts from."""


class FitResult(NamedTuple):
    """The run's record, and its folder."""

    record: Fit
    out: Path

    def as_dict(self) -> dict[str, Any]:
        return self.record.stored() | {"out": os.fspath(self.out), "verdict": self.record.verdict.sentence}


class _Opened(NamedTuple):
    model: NamedModel
    task: type[Task]
    job: FitJob
    record: Fit


class _Judged(NamedTuple):
    scored: Scored | None
    examples: list[ReportPanel]
    rivals: list[RivalScore]
    why_no_score: str | None = None


def fit(options: FitOptions) -> FitResult | None:
    """Return the result. Where several ranks fine-tune, all but the first return None."""
    _check_options(options)
    shared = options.shared
    output = FittedRun(options.out).output(shared.overwrite)
    with contextlib.ExitStack() as stack:
        stack.enter_context(running_backbones(shared.runtime, training=options.finetune))
        stack.enter_context(terminal.printing_messages())
        said = stack.enter_context(messages.recorded())
        if terminal.is_first_rank():
            stack.enter_context(output.claimed())

        with terminal.waiting("Opening the model and the images"):
            opened = _open(options)
        fitted = opened.task.fit(opened.job)
        if not terminal.is_first_rank():
            return None
        judged = _judge(opened.job, fitted)
        to_label = None
        if fitted.to_label and can_be_labelled(opened.job.split.layout):
            to_label = free_table(options.out)
        with terminal.waiting("Writing the model and its report"), output.writing() as folder:
            draft = FittedRun(folder)
            _write_model(draft, opened, fitted)
            record = _completed(opened, fitted, judged, said.texts)
            record.to_label = to_label.name if to_label else None
            write_fit_report(draft.report, options.out, record, [*judged.examples, *fitted.panels])
            draft.write(record)
        if to_label and fitted.to_label:  # It is the user's to edit, and so no part of the folder's own files.
            split = opened.job.split
            write_to_label(to_label, split.train, split.val, fitted.to_label, split.layout)
    return FitResult(record, options.out)


def _check_options(options: FitOptions) -> None:
    shared = options.shared
    if options.task is not None:
        tasks.named(options.task)
    others = not_accepted("fit", shared)
    for_pretraining = [name for name in others if name.startswith(_FOR_PRETRAINING)]
    shared.refuse(for_pretraining, "is for pretrain and adapt; leave it out here")
    if not options.finetune:
        shared.refuse(others, "is for --finetune")
        check_architecture_is_needed([options.model], shared.architecture)
    elif options.unlabelled is not None:
        raise InputError("--unlabelled is for a frozen backbone; leave it out with --finetune")
    if (options.unlabelled or 0) < 0:
        raise InputError(f"--unlabelled is a number of images, and cannot be {options.unlabelled}")
    if not shared.names_images:
        raise InputError("name the labelled images")


def _open(options: FitOptions) -> _Opened:
    shared = options.shared
    run = FittedRun(options.out)
    before_download = time.time()
    model = NamedModel(options.model, shared.image_size, shared.architecture)
    download_seconds = time.time() - before_download

    data = model.reading(shared.data)
    if options.task:
        data = tasks.reading_for(tasks.named(options.task), data)
    split = _open_whole_images(model, run, data, shared)
    task = tasks.named(options.task) if options.task else tasks.choose(split, data)
    tasks.check_settings(task, shared.data)
    if options.finetune and task.objective is None:
        raise InputError(f"{task.name} has no loss to fine-tune with; leave out --finetune")
    record = Fit(
        model=lasting_name(options.model),
        revision=model.weights.revision,
        task=task.name,
        finetune=options.finetune,
        taught=options.finetune or _has_learned_from_targets(model),
        data=split.layout.model_dump(mode="json", exclude_none=True),
    )
    earlier = None if shared.overwrite else run.read()
    if earlier:
        check_same_fit(run, earlier, record, split, task.classes_in(split.train))

    if "tile" not in task.own_settings:
        data = data.model_copy(update={"tile": None})
    split = replace(split, train=tiled(split.train, data), val=split.val and tiled(split.val, data))
    survey = Survey.of(split.train, shared.data)
    interrupted = earlier is not None and earlier.status == "running"
    fine_tuner = FineTuner(
        pretraining=model.settings,
        given=shared.given,
        folder=run.training,
        survey=survey,
        # A finished fit may start its training again, since its model stands until that ends.
        overwrite=shared.overwrite or (earlier is not None and not interrupted),
        began=options.began + download_seconds,
    )
    backbone = model.fair_backbone_for(split.train, shared.data, survey)
    job = FitJob(
        split=split,
        train=split.train,
        data=data,
        survey=survey,
        backbone=backbone,
        size_was_asked=shared.image_size is not None,
        earlier=model.task,
        placement=placement_of(shared.runtime, training=True),
        seed=shared.seed,
        fine_tuner=fine_tuner if options.finetune else None,
        # A time budget is for the training, and not for a comparison.
        download=None if "time" in shared.given.get("train", {}) else model.download_behind(backbone, survey),
        unlabelled=options.unlabelled,
        resumed_images=listed_for_training(run, split.train) if interrupted else None,
    )
    return _Opened(model, task, job, record)


def _open_whole_images(model: NamedModel, run: FittedRun, data: Reading, shared: SharedOptions) -> Split:
    """Whether they are cut into tiles depends on the task, which depends on them."""
    kept = split_to_keep(model, run, data.val_share)

    def opening(rules: Reading) -> Split:
        return open_split(rules, shared.train, shared.val, kept, shared.runtime.workers)

    return model.open_by_its_rules(data.model_copy(update={"tile": None}), opening)


def _has_learned_from_targets(model: NamedModel) -> bool:
    earlier = model.fitted_run.readable() if model.task else None
    return bool(earlier and earlier.taught)


def _judge(job: FitJob, fitted: Fitted) -> _Judged:
    """Score the held-out images. Without any, a few training images may still illustrate the report."""
    task = fitted.task
    val = job.split.val
    why_no_score = None
    if val and task.has_targets(val).any():
        images = val
        scorable = task.scorable(val, np.ones(len(val), bool))
    else:
        if val:
            why_no_score = f"the held-out images have no {task.plural()}"
            logger.info(f"The held-out images have no {task.plural()}, so they are not scored.")
        images = job.split.train
        candidates = np.flatnonzero(task.has_targets(images))[: len(job.unreadable) + _TRAINING_EXAMPLES]
        readable = [number for number in candidates.tolist() if images.path(number) not in job.unreadable]
        scorable = np.isin(np.arange(len(images)), readable[:_TRAINING_EXAMPLES])
    rivals = [RivalScore(title=rival.title, cross_validated=rival.cross_validated) for rival in fitted.rivals]
    if not scorable.any():
        return _Judged(None, [], rivals, why_no_score)

    tally = _tally(job, task, fitted.backbone, images, scorable)
    scored = tally.result() if images is val else None
    if scored and scored.scores and rivals:
        tallies = [tally, *(_tally(job, rival.task, rival.backbone, images, scorable) for rival in fitted.rivals)]
        _, *rows = compare([each.counted() for each in tallies], task.metric, tally.held_out)
        for rival, row in zip(rivals, rows, strict=True):
            rival.score = row.score.value
            rival.lead = row.lead
    return _Judged(scored, tally.examples(held_out=images is val), rivals, why_no_score or tally.why_no_score)


def _tally(job: FitJob, task: Task, backbone: Backbone, images: Source, scorable: np.ndarray) -> Tally:
    answering = Answering(task, Extractor(backbone, job.placement, task.features, cached=True), images, job.data)
    answering.score_on(scorable, HeldOut(images.groups(), images.twinned()), illustrated=True)
    answering.score("Scoring")
    job.unreadable.update(answering.unreadable)
    if answering.failure:
        raise InputError(answering.failure)
    assert answering.tally
    return answering.tally


def _write_model(draft: FittedRun, opened: _Opened, fitted: Fitted) -> None:
    _seen_images(opened, fitted).save(draft.seen)
    draft.catalogue.write_bytes(opened.job.split.stored())
    draft.backbone.mkdir()
    classifier = fitted.task.timm_classifier()
    timm_loads_head = write_fitted(draft.backbone, fitted.backbone.stored(), fitted.task.stored(), classifier)
    if classifier and not timm_loads_head:
        logger.info("timm has no linear classifier for this model, so it loads the backbone alone.")


def _seen_images(opened: _Opened, fitted: Fitted) -> SeenImages:
    """Return the images that have targets or have taught the model, with the rest of their groups."""
    split = opened.job.split
    train = split.train
    unlabelled: np.ndarray = np.array(fitted.unlabelled, np.int64)
    if isinstance(train, Tiled):
        unlabelled = train.images[unlabelled]
        train = train.whole
    taught = np.any([opened.task.learns_from(train), *(task.has_targets(train) for task in tasks.TASKS)], axis=0)
    taught[unlabelled] = True
    numbers = np.flatnonzero(np.isin(train.groups(), train.groups()[taught]))
    seen = SeenImages.of(train, numbers, split.grouping.limits, split.grouping.workers)
    if _has_learned_from_targets(opened.model):
        return seen.after(SeenImages.load(opened.model.fitted_run.seen))
    return seen


def _completed(opened: _Opened, fitted: Fitted, judged: _Judged, notices: list[str]) -> Fit:
    found = {
        "status": "finished",
        "classes": fitted.task.classes,
        "train_images": fitted.train_images,
        "size": fitted.backbone.size,
        "regularisation": fitted.regularisation,
        "cross_validated": fitted.cross_validated,
        "description": fitted.description,
        "rivals": judged.rivals,
        "scores": judged.scored and judged.scored.scores,
        "with_twins": judged.scored and judged.scored.with_twins,
        "why_no_score": judged.why_no_score,
        "skipped_files": sorted(opened.job.unreadable),
        "skip_reasons": opened.job.unreadable,
        "notices": notices,
    }
    return opened.record.model_copy(update=found)
