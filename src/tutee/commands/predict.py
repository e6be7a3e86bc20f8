"""`tutee predict`: a fitted run's answer for each image, written as it is made."""

import logging
import os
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
from tutee.features.extractor import Extractor
from tutee.system import messages, terminal
from tutee.system.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictOptions:
    """The fitted run, and where its answers go."""

    run: str
    out: Path
    shared: SharedOptions


class PredictResult(ScoredResult):
    """What was written."""

    out: str
    images: int


def predict(options: PredictOptions) -> PredictResult:
    check_accepted("predict", options.shared)
    with running_backbones(options.shared.runtime), messages.recorded() as said:
        result = _predict(options)
    return result.model_copy(update={"notices": said.texts})


def _predict(options: PredictOptions) -> PredictResult:
    shared = options.shared
    model = NamedModel(options.run)
    task = model.required_task()
    if not shared.names_images:
        raise InputError("name the images to predict")
    data = model.reading(shared.data)

    with task.writer.output(options.out, options.run, shared.overwrite).claimed() as output:
        with terminal.waiting("Opening the images"):
            opened = open_for(model, data, shared.train)
            images = opened.source
            check_not_among_inputs(options.out, data.train, images)
            extractor = Extractor(model.backbone_for(images, shared.data), placement_of(shared.runtime), task.features)
            answering = Answering(task, extractor, images, data)
            chosen = scored_part(opened)
            scorable = task.scorable(images, chosen)
            if scorable.any():
                answering.score_on(scorable, look_for_twins(model, images, scorable, data, shared.runtime.workers))

        answers = answering.answers(np.arange(len(images)), "Predicting")
        rows = ((answer.number, task.describe(answer.output)) for answer in answers)
        with output.writing() as draft:
            task.writer.write(draft, options.out, images, rows, task.classes)

    for caveat in task.caveats():
        logger.info(caveat)
    scored = answering.scored()
    if scored is None and (scorable.any() or data.labels):
        reason = opened.catalogue.no_classes or answering.failure or task.why_unscorable(images, chosen)
        logger.info(f"There is no score: {reason}.")
    written = len(images) - len(answering.unreadable)
    return PredictResult(out=os.fspath(options.out), images=written, **answering.result_fields(scored))
