"""`tutee fit` from start to finish: open, choose the task, fit, and write the model and its report."""

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from tutee.commands.accepted import not_accepted, spelt
from tutee.commands.fit.classification import fit_classifier
from tutee.commands.fit.job import Fitted, Job
from tutee.commands.fit.segmentation import fit_segmenter
from tutee.commands.loaded_model import LoadedModel
from tutee.commands.placement import place_of
from tutee.config.settings import Reading
from tutee.data.catalogue.split import Split, check_classes, open_split, tiled
from tutee.data.catalogue.stored import Kept
from tutee.data.sources.derived import Tiled
from tutee.model_io.fitted_folder import TaskName, write_fitted
from tutee.model_io.locate import check_architecture_is_needed, lasting_name
from tutee.model_io.model_card import public_name
from tutee.request import Request
from tutee.runs.fitted import Fit, FittedRun
from tutee.runs.report.page import unreadable_notes, write_page
from tutee.runs.report.thumbnails import class_colours
from tutee.runs.seen_images import SeenImages
from tutee.runs.terminal import Terminal
from tutee.system.errors import InputError, unknown


def _check_settings(request: Request, finetune: bool) -> None:
    for name in not_accepted("fit", request):
        if name in ("method.name", "backbone.init", "monitor.baselines") or name.startswith(("teacher.", "data.")):
            raise InputError(f"{spelt(name)} is for pretrain and adapt; leave it out here")
        if not finetune:
            raise InputError(f"{spelt(name)} is for --finetune")


def _task(asked: str | None, request: Request, split: Split, notices: list[str]) -> TaskName:
    about_masks = any(
        request.asked(f"data.{name}") not in (None, ("none",)) for name in ("ignore", "masks", "mask_values")
    )
    if asked == "segmentation" or (about_masks and not asked and not request.asked("data.labels")):
        return "segmentation"
    if asked or not len(split.train.masked()) or (request.asked("data.labels") and split.catalogue.no_classes):
        return "classification"
    if len(split.train.classes) < 2:
        return "segmentation"
    notices.append("The images have both labels and masks. This fits the labels; --task segmentation fits the masks.")
    return "classification"


def _earlier_split(run: FittedRun) -> Kept | None:
    with contextlib.suppress(InputError):  # It is about to be written again.
        return run.kept_split()
    return None


def _kept(loaded: LoadedModel, earlier: Kept | None, given: Mapping[str, Any]) -> Kept | None:
    """The split of the model's run, or else that of an earlier fit with the same share in the same folder."""
    kept = loaded.kept()
    if not (kept and (kept.share or kept.taught)) and earlier and earlier.share == given.get("val_share", 0):
        return replace(earlier, taught=False)
    return kept


def _unrelated(earlier: Fit, kept: Kept | None, fit: Fit, split: Split) -> str | None:
    """Why this is not the same fit again, as it is with more labels or corrected ones."""
    if (earlier.model, earlier.task, earlier.finetune) != (fit.model, fit.task, fit.finetune):
        return f"{earlier.model}, {'fine-tuned' if earlier.finetune else 'frozen'}, for {earlier.task}"
    if kept:
        catalogue, digests = split.catalogue, split.grouping().digests
        pairs = zip(kept.recognised(catalogue.source, digests), digests.tolist(), strict=True)
        known = sum(entry is not None and (not entry.digest or entry.digest == digest) for entry, digest in pairs)
        if 2 * known < min(len(kept.entries), int(catalogue.pictures.sum())):
            return "a model that was fitted on other images"
    if fit.task == "classification" and earlier.classes and set(earlier.classes).isdisjoint(split.train.classes):
        return "a classifier of other classes"
    return None


def _open(model: str, request: Request, run: FittedRun, task: str | None, finetune: bool, terminal: Terminal) -> Job:
    (device, workers), began = place_of(request), time.time()
    loaded = LoadedModel(model, request.asked("views.size"), request.given.get("backbone"))
    request.began += time.time() - began  # A download is not part of a time budget.
    given, earlier_split = loaded.data_settings(request), _earlier_split(run)
    if request.train is None and not given.get("train"):
        raise InputError("name the labelled images")
    kept = _kept(loaded, earlier_split, given)
    split = loaded.by_its_rules(
        given | {"tile": None},
        lambda own: open_split(Reading.of(own), request.train, request.val, kept, request.asked("runtime.workers")),
    )
    notices = [*loaded.notices, *split.notices]
    record = Fit(
        model=lasting_name(model),
        revision=loaded.weights.revision,
        task=_task(task, request, split, notices),
        finetune=finetune,
        taught=finetune,
        data=split.layout.model_dump(mode="json", exclude_none=True),
    )
    earlier = None if request.overwrite else run.read()
    if earlier and (other := _unrelated(earlier, earlier_split, record, split)):
        raise run.output(False).refusal(f"{run.path} holds {other}")
    if earlier:  # The same fit again may start its training again. The earlier model stands until that ends.
        request = replace(request, overwrite=True)
    if record.task == "segmentation" and request.asked("data.tile"):
        raise InputError("a segmenter covers large images with windows by itself; leave out data.tile")
    if record.task == "classification":
        if given.get("shrink"):
            raise InputError("data.shrink is for segmentation here; a classifier takes --image-size")
        if given.get("ignore") or given.get("mask_values"):
            raise InputError("--ignore and data.mask_values are for masks; give --task segmentation, or leave them out")
        split.train, split.val = (
            tiled(split.train, Reading.of(given)),
            split.val and tiled(split.val, Reading.of(given)),
        )
        check_classes(split.train, Reading.of(given))
    preprocessing, survey = loaded.prepare_for(split.train, request)
    job = Job(request, loaded, split, survey, preprocessing, device, workers, run, record, terminal)
    for notice in dict.fromkeys([*notices, *loaded.notices]):
        job.note(notice)
    return job


def _seen(job: Job) -> SeenImages:
    """The images that the head learns from, with the rest of their groups; and those that the backbone has."""
    train = job.split.train.whole if isinstance(job.split.train, Tiled) else job.split.train
    taught = train.has_mask() | (train.index.column("label").codes >= 0)
    numbers = np.flatnonzero(np.isin(train.groups(), train.groups()[taught]))
    limits = job.split.grouping.limits
    seen, start = SeenImages.of(train, numbers, limits, job.split.grouping.workers), FittedRun(job.loaded.run.path)
    if job.loaded.head and (earlier := start.readable()) and earlier.taught:
        job.fit.taught = True
        return seen.after(SeenImages.load(start.seen))
    return seen


def _write(job: Job, fitted: Fitted, draft: FittedRun) -> None:
    record, (backbone, head, pictures) = job.fit, fitted
    record.size, record.skipped_files = backbone.preprocessing.size, sorted(record.skip_reasons)
    record.status = "finished"
    _seen(job).save(draft.seen)
    draft.catalogue.write_bytes(job.split.stored())
    draft.backbone.mkdir()
    if not write_fitted(draft.backbone, backbone, head) and record.task == "classification":
        job.note("timm has no linear classifier for this model, so it loads the backbone alone.")
    write_page(
        draft.report,
        "fit.html",
        name=os.path.basename(os.path.abspath(job.run.path)),
        model=public_name(record.model),
        fit=record,
        pictures=pictures,
        colours=class_colours(len(record.classes)),
        notices=[*record.notices, *unreadable_notes(record.skip_reasons)],
    )
    draft.write(record)


def fit(
    model: str, request: Request, out: Path, task: str | None, finetune: bool, terminal: Terminal
) -> dict[str, Any]:
    if task is not None and task not in get_args(TaskName):
        raise unknown("task", task, get_args(TaskName))
    _check_settings(request, finetune)
    if not finetune:
        check_architecture_is_needed([model], request.given.get("backbone"))
    run = FittedRun(out)
    output = run.output(request.overwrite)
    with output.claimed() if terminal.first else contextlib.nullcontext():
        with terminal.waiting("Opening the model and the images"):
            job = _open(model, request, run, task, finetune, terminal)
        fitted = (fit_segmenter if job.fit.task == "segmentation" else fit_classifier)(job)
        if not terminal.first:
            return {}
        with terminal.waiting("Writing the model and its report"), output.writing() as draft:
            _write(job, fitted, FittedRun(draft))
    return job.fit.model_dump(mode="json") | {"out": os.fspath(out), "verdict": job.fit.verdict.sentence}
