"""`tutee fit` from start to finish: open, choose the task, fit, and write the model and its report."""

import contextlib
import os
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from tutee.commands.fit.classification import fit_classifier
from tutee.commands.fit.job import Job
from tutee.commands.fit.segmentation import fit_segmenter
from tutee.commands.loaded_model import LoadedModel
from tutee.commands.placement import place_of
from tutee.config.limits import Limits
from tutee.config.tables import OPTIONS, flatten
from tutee.data.catalogue.split import Split, check_classes, open_split, tiled
from tutee.data.catalogue.stored import Kept
from tutee.data.sources.derived import Tiled
from tutee.errors import InputError, unknown
from tutee.files import check_writable, replacing_file, replacing_folder, write_bytes
from tutee.model_io.fitted_folder import TaskName, write_fitted
from tutee.model_io.locate import lasting_name
from tutee.model_io.model_card import public_name
from tutee.request import Request
from tutee.runs.fitted import Fit, FittedRun
from tutee.runs.report.page import unreadable_notes, write_page
from tutee.runs.report.thumbnails import class_colours
from tutee.runs.seen_images import SeenImages
from tutee.runs.terminal import Terminal

_ALWAYS = re.compile(
    r"data\..*|backbone\.(name|args\..*)|train\.seed|views\.size|runtime\.(device|fast|precision|workers)"
)


def _training_settings(request: Request, finetune: bool) -> list[str]:
    names = [name for name in flatten(request.given) if not _ALWAYS.fullmatch(name)]
    spelt = {setting: f"--{option.replace('_', '-')}" for option, setting in OPTIONS.items()}
    for name in names:
        if name in ("method.name", "backbone.init", "monitor.baselines") or name.startswith("teacher."):
            raise InputError(f"{spelt.get(name, name)} is for pretrain and adapt; leave it out here")
        if not finetune:
            raise InputError(f"{spelt.get(name, name)} is for --finetune")
    return names


def _task(asked: str | None, request: Request, split: Split, notices: list[str]) -> TaskName:
    about_masks = request.asked("data.ignore") or request.asked("data.masks") not in (None, ("none",))
    if asked == "segmentation" or (about_masks and not asked and not request.asked("data.labels")):
        return "segmentation"
    if asked or not len(split.train.masked()):
        return "classification"
    if len(split.train.classes) < 2:
        return "segmentation"
    notices.append("The images have both labels and masks. This fits the labels; --task segmentation fits the masks.")
    return "classification"


def _kept(loaded: LoadedModel, run: FittedRun, given: Mapping[str, Any]) -> Kept | None:
    """The split of the model's run, or else that of an earlier fit with the same share in the same folder."""
    if (kept := loaded.kept()) and (kept.share or kept.taught):
        return kept
    with contextlib.suppress(InputError):  # It is about to be written again.
        if (earlier := run.kept_split()) and earlier.share and earlier.share == given.get("val_share"):
            return replace(earlier, taught=False)
    return kept


def _seen(split: Split, given: Mapping[str, Any], request: Request) -> SeenImages:
    """The images that the head learns from, with the rest of their groups."""
    train = split.train.whole if isinstance(split.train, Tiled) else split.train
    taught = train.has_mask() | (train.index.column("label").codes >= 0)
    numbers = np.flatnonzero(np.isin(train.groups(), train.groups()[taught]))
    return SeenImages.of(train, numbers, Limits.among(given), request.asked("runtime.workers"))


def fit(
    model: str, request: Request, out: Path, task: str | None, finetune: bool, terminal: Terminal
) -> dict[str, Any]:
    if task is not None and task not in get_args(TaskName):
        raise unknown("task", task, get_args(TaskName))
    training, run, (device, workers) = _training_settings(request, finetune), FittedRun(out), place_of(request)
    with terminal.waiting("Opening the model and the images"):
        began, loaded = time.time(), LoadedModel(model, request.asked("views.size"), request.given.get("backbone"))
        request.began += time.time() - began  # A download is not part of a time budget.
        given = loaded.data_settings(request, [*training, "data.shrink"])
        if request.train is None and not given.get("train"):
            raise InputError("name the labelled images")
        kept = _kept(loaded, run, given)
        split = loaded.by_its_rules(
            given | {"tile": None},
            lambda own: open_split(own, request.train, request.val, kept, request.asked("runtime.workers")),
        )
        notices = [*loaded.notices, *split.notices]
        record = Fit(
            model=lasting_name(model), task=_task(task, request, split, notices), finetune=finetune, taught=finetune
        )
        run.check_free_for(record)
        if record.task == "classification" and given.get("shrink"):
            raise InputError("data.shrink is for segmentation here; a classifier takes --image-size")
        if record.task == "segmentation" and request.asked("data.tile"):
            raise InputError("a segmenter covers large images with windows by itself; leave out data.tile")
        if record.task == "classification" and given.get("tile"):
            split.train, split.val = tiled(split.train, given), split.val and tiled(split.val, given)
        if record.task == "classification":
            check_classes(split.train, given)
        preprocessing, survey = loaded.prepare_for(split.train, request)
        notices += [n for n in loaded.notices if n not in notices]
    check_writable(run.record if out.is_dir() else out)
    job = Job(request, loaded, split, survey, preprocessing, device, workers, run, record, terminal)
    for notice in notices:
        job.note(notice)
    backbone, head, pictures = (fit_segmenter if record.task == "segmentation" else fit_classifier)(job)
    if not terminal.first:
        return {}
    with terminal.waiting("Writing the model and its report"):
        record.size, record.skipped_files = backbone.preprocessing.size, sorted(record.skip_reasons)
        seen, start = _seen(split, given, request), FittedRun(loaded.run.path)
        if loaded.head and (earlier := start.readable()) and earlier.taught:
            record.taught, seen = True, seen.after(SeenImages.load(start.seen))
        record.data = split.layout.model_dump(mode="json", exclude_none=True)
        run.write(record)
        write_bytes(run.catalogue, split.stored())
        with replacing_file(run.seen) as file:
            seen.save(file)
        with replacing_folder(run.backbone) as draft:
            if not write_fitted(draft, backbone, head) and record.task == "classification":
                job.note("timm has no linear classifier for this model, so it loads the backbone alone.")
        record.status = "finished"
        write_page(
            run.report,
            "fit.html",
            name=os.path.basename(os.path.abspath(out)),
            model=public_name(model),
            fit=record,
            pictures=pictures,
            colours=class_colours(len(record.classes)),
            notices=[*record.notices, *unreadable_notes(record.skip_reasons)],
        )
        run.write(record)
    return record.model_dump(mode="json") | {"out": os.fspath(out), "verdict": record.verdict.sentence}
