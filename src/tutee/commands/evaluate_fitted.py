"""`tutee eval FITTED --val DATA`: the fitted model itself, with no training image at hand."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tutee import tasks
from tutee.commands.answers import Answering, look_for_twins, open_for, scored_part
from tutee.commands.evaluation_result import FIRST, EvalResult, result_key
from tutee.commands.named_model import NamedModel
from tutee.commands.options import SharedOptions
from tutee.commands.placement import placement_of
from tutee.commands.results import ScoredResult
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_split
from tutee.data.sources.source import Source
from tutee.evaluation.scores import Difference, HeldOut, compare
from tutee.features.extractor import Extractor
from tutee.system import terminal
from tutee.system.errors import InputError
from tutee.tasks.probe_table import lead_text
from tutee.tasks.tally import Tally

_FOR_PROBES = ("views.size", "train.seed", "data.val_share", "data.mask_values")


class _ToScore(NamedTuple):
    images: Source
    data: Reading
    scorable: np.ndarray
    held_out: HeldOut


def score_fitted(models: Sequence[NamedModel], options: SharedOptions) -> EvalResult:
    options.refuse(_FOR_PROBES, "is for a --probe; a fitted model is scored as it is")
    results = {}
    verdicts = {}
    panels = []
    tallies = []
    for place, model in enumerate(models):
        found, tally = _score(model, options)
        tallies.append(tally)
        results[result_key(place, model.name)] = {"model": model.name} | found.model_dump(exclude={"notices"})
        if place and (lead := _lead(tallies[0], tally)):
            sentence = (
                f"{found.verdict} On the same images, {models[0].name} differs by {lead_text(lead, tally.metric)}."
            )
            results[result_key(place, model.name)] |= {"lead": lead.model_dump(), "verdict": sentence}
        verdicts[model.name] = results[result_key(place, model.name)]["verdict"]
        for panel in found.scores.panels(model.required_task().classes) if found.scores else ():
            title = f"{panel.title}: {model.name}" if len(models) > 1 else panel.title
            panels.append(panel._replace(title=title))
    return EvalResult(
        model=models[0].name,
        results=results,
        headline=results[FIRST],
        verdicts=verdicts,
        panels=panels,
        skip_reasons=results[FIRST]["skip_reasons"],
    )


def _lead(first: Tally, other: Tally) -> Difference | None:
    """Return the first model's score less the other's, if both were scored on the same images and in the same way."""
    paths = [[tally.images.path(number) for number in tally.counted().images] for tally in (first, other)]
    if first.metric != other.metric or paths[0] != paths[1] or len(first.images) != len(other.images):
        return None
    held_out = first.held_out._replace(twinned=first.held_out.twinned | other.held_out.twinned)
    try:
        return compare([first.counted(), other.counted()], first.metric, held_out)[1].lead
    except InputError:  # Between them, the two have trained on twins of nearly all.
        return None


def _score(model: NamedModel, options: SharedOptions) -> tuple[ScoredResult, Tally]:
    task = model.required_task().scored_by(options.data)
    with terminal.waiting("Opening the images"):
        if options.data.val or options.val:
            images, data, scorable, held_out = _new_images(model, options)
        else:
            images, data, scorable, held_out = _its_held_out_images(model, options)
        extractor = Extractor(model.backbone_for(images, options.data), placement_of(options.runtime), task.features)

    answering = Answering(task, extractor, images, data)
    answering.score_on(scorable, held_out)
    scored = answering.score(f"Scoring {model.name}")
    if scored is None:
        raise _unscorable(model, answering.why_no_score or f"no {task.target} of {images.location} can be read")
    assert answering.tally
    return ScoredResult(**answering.result_fields(scored)), answering.tally


def _new_images(model: NamedModel, options: SharedOptions) -> _ToScore:
    task = model.required_task().scored_by(options.data)
    data = model.reading(options.data).model_copy(update={"train": options.data.val, "val": ()})
    opened = open_for(model, data, options.val)
    chosen = scored_part(opened)
    scorable = task.scorable(opened.source, chosen)
    if not scorable.any():
        raise _unscorable(model, opened.catalogue.no_classes or task.why_unscorable(opened.source, chosen))
    held_out = look_for_twins(model, opened.source, scorable, data, options.runtime.workers)
    return _ToScore(opened.source, data, scorable, held_out)


def _its_held_out_images(model: NamedModel, options: SharedOptions) -> _ToScore:
    task = model.required_task().scored_by(options.data)
    tasks.check_settings(type(task), options.data)
    fit = model.fitted_run.read()
    if not (fit and fit.data.get("train") and (fit.scores or fit.with_twins)):
        raise InputError(f"give labelled images to score {model.weights.name} on with --val")
    data = Reading.of(fit.data | model.reading(options.data).stated())
    val = open_split(data, kept=model.kept_split(), workers=options.runtime.workers).val
    if val is None:
        raise InputError(f"the images that {model.weights.name} held out are gone; give others with --val")

    chosen = np.ones(len(val), bool)
    scorable = task.scorable(val, chosen)
    if not scorable.any():
        raise _unscorable(model, task.why_unscorable(val, chosen))
    return _ToScore(val, data, scorable, HeldOut(val.groups(), val.twinned()))


def _unscorable(model: NamedModel, reason: str) -> InputError:
    return InputError(f"{model.name} cannot be scored: {reason}")
