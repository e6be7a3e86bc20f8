"""`tutee predict`: a fitted run's answer for each image, written as it is made."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tutee.commands.accepted import check_accepted
from tutee.commands.answers import Answering, look_for_twins, open_for, scored_part
from tutee.commands.named_model import NamedModel
from tutee.commands.options import SharedOptions
from tutee.commands.own_inputs import check_not_among_inputs
from tutee.commands.placement import placement_of, running_backbones
from tutee.commands.results import ScoredResult
from tutee.data.sources.source import Source
from tutee.features.extractor import Extractor
from tutee.features.quantising import Agreement, quantised
from tutee.model_io.locate import check_architecture_is_needed
from tutee.system import messages, terminal
from tutee.system.errors import InputError
from tutee.system.outputs import OutputFolder
from tutee.tasks.answer_files import picture_names
from tutee.tasks.base import Task
from tutee.tasks.tally import Answer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictOptions:
    """The fitted run, and where its answers go."""

    run: str
    out: Path
    shared: SharedOptions
    threshold: float | None = None
    maps: Path | None = None


class PredictResult(ScoredResult):
    """What was written."""

    out: str
    images: int
    agreement: Agreement | None


def predict(options: PredictOptions) -> PredictResult:
    check_accepted("predict", options.shared)
    with running_backbones(options.shared.runtime, quantises=True), messages.recorded() as said:
        result = _predict(options)
    return result.model_copy(update={"notices": said.texts})


def _predict(options: PredictOptions) -> PredictResult:
    shared = options.shared
    check_architecture_is_needed([options.run], shared.architecture)
    model = NamedModel(options.run)
    task = model.required_task().scored_by(shared.data)
    if options.threshold is not None:
        task = task.with_threshold(options.threshold)
    if shared.runtime.precision == "int8":
        task.check_takes_int8()
    if options.maps and not task.draws_maps:
        raise InputError(f"{task.name} has no heat maps; leave out --maps")
    if not shared.names_images:
        raise InputError("name the images to predict")
    data = model.reading(shared.data)

    with contextlib.ExitStack() as stack:
        output = task.writer.output(options.out, options.run, shared.overwrite)
        stack.enter_context(output.claimed())
        maps = _maps_output(options, options.maps) if options.maps else None
        if maps:
            stack.enter_context(maps.claimed())
        with terminal.waiting("Opening the images"):
            opened = open_for(model, data, shared.train)
            images = opened.source
            for place in filter(None, (options.out, options.maps)):
                check_not_among_inputs(place, data.train, images)
            backbone = model.backbone_for(images, shared.data)
            agreement = None
            if shared.runtime.precision == "int8":
                backbone, agreement = quantised(backbone, images)
            extractor = Extractor(backbone, placement_of(shared.runtime), task.features)
            answering = Answering(task, extractor, images, data)
            chosen = scored_part(opened)
            scorable = task.scorable(images, chosen)
            if scorable.any():
                answering.score_on(scorable, look_for_twins(model, images, scorable, data, shared.runtime.workers))

        answers = answering.answers(np.arange(len(images)), "Predicting")
        if maps:
            answers = _drawing_maps(answers, task, images, stack.enter_context(maps.writing()))
        rows = ((answer.number, task.describe(answer.output)) for answer in answers)
        with output.writing() as draft:
            task.writer.write(draft, options.out, images, rows, task.classes)

    for caveat in task.caveats():
        logger.info(caveat)
    scored = answering.scored()
    if scored is None and (scorable.any() or data.labels):
        reason = answering.why_no_score or opened.catalogue.no_classes or task.why_unscorable(images, chosen)
        logger.info(f"There is no score: {reason}.")
    written = len(images) - len(answering.unreadable)
    return PredictResult(
        out=os.fspath(options.out), images=written, agreement=agreement, **answering.result_fields(scored)
    )


def _maps_output(options: PredictOptions, folder: Path) -> OutputFolder:
    if options.out.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"--out lies within --maps {folder}, which is written as a whole; put it beside that folder")
    return OutputFolder(folder, "predict", options.shared.overwrite, "--maps", reads=[options.run])


def _drawing_maps(answers: Iterator[Answer], task: Task, images: Source, folder: Path) -> Iterator[Answer]:
    """Pass the answers on, and save each one's heat map."""
    names = picture_names(images)
    for answer in answers:
        file = folder / names[answer.number]
        file.parent.mkdir(parents=True, exist_ok=True)
        task.heat_map(answer.output).save(file)
        yield answer
