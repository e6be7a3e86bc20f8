"""`tutee eval FITTED --val DATA`: the fitted classifier or segmenter itself, with no training image at hand."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tutee.commands.accepted import spelt
from tutee.commands.answers import Answering, open_for, scored_part
from tutee.commands.evaluate_masks import result_key
from tutee.commands.loaded_model import LoadedModel
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_split
from tutee.request import Request
from tutee.runs.fitted import FittedRun
from tutee.runs.report.page import unreadable_notes, write_page
from tutee.runs.seen_images import Resemblance
from tutee.runs.terminal import Terminal
from tutee.system.errors import InputError

_FOR_PROBES = ("views.size", "train.seed", "data.val_share", "data.mask_values", "backbone.name")


def _on_new_images(loaded: LoadedModel, given: dict[str, Any], request: Request) -> Answering:
    images = open_for(loaded, given | {"train": given.get("val", ()), "val": ()}, request.val)
    answering = Answering(loaded, images.source, given, request)
    answering.notices += images.rows.notices
    answering.score_on(scored_part(images))
    answering.why_unscored = images.catalogue.no_classes or answering.why_unscored
    return answering


def _on_its_held_out_images(loaded: LoadedModel, given: dict[str, Any], request: Request) -> Answering:
    fit = FittedRun(loaded.run.path).read()
    if not (fit and fit.data.get("train") and (fit.scores or fit.with_twins)):
        raise InputError(f"give labelled images to score {loaded.weights.name} on with --val")
    given = fit.data | given
    split = open_split(Reading.of(given), kept=loaded.kept(), workers=request.asked("runtime.workers"))
    if split.val is None:
        raise InputError(f"the images that {loaded.weights.name} held out are gone; give others with --val")
    answering = Answering(loaded, split.val, given, request)
    answering.notices += split.notices
    answering.score_on(np.ones(len(split.val), bool), Resemblance(split.val.groups(), split.val.twinned()))
    return answering


def evaluate_fitted(
    models: Mapping[str, LoadedModel], request: Request, report: Path | None, terminal: Terminal
) -> dict[str, Any]:
    if idle := [spelt(name) for name in _FOR_PROBES if request.asked(name) is not None]:
        raise InputError(f"{idle[0]} is for a --probe; a fitted model is scored as it is")
    results: dict[str, dict[str, Any]] = {}
    scored, notices = {}, list[str]()
    for place, (name, loaded) in enumerate(models.items()):
        given = loaded.data_settings(request)
        with terminal.waiting("Opening the images"):
            opening = _on_new_images if given.get("val") or request.val else _on_its_held_out_images
            answering = opening(loaded, given, request)
        if len(answering.to_score):
            with terminal.counting(f"Scoring {name}", len(answering.to_score)) as advance:
                answering.score(advance)
        if answering.scored is None:
            raise InputError(f"{name} cannot be scored: {answering.why_unscored}")
        results[result_key(place, name)] = {"model": name} | answering.result()
        scored[name] = answering.scored, answering.head.task
        notices += [*loaded.notices, *answering.notices]
    notices = list(dict.fromkeys(notices))
    if report:
        notes = [*notices, *unreadable_notes(results["model"]["skip_reasons"])]
        write_page(report, "scores.html", name="Evaluation", scored=scored, notices=notes)
    return results["model"] | {"results": results, "notices": notices}
