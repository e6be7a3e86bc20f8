"""Fitting into a folder that holds a fit already. With more or corrected targets it is the same fit again."""

import contextlib
from dataclasses import replace

import numpy as np

from tutee.commands.named_model import NamedModel
from tutee.data.catalogue.split import Split
from tutee.data.catalogue.stored import Kept
from tutee.data.sources.source import Source
from tutee.runs.fitted import Fit, FittedRun
from tutee.runs.folder import RunFolder
from tutee.system.errors import InputError


def split_to_keep(model: NamedModel, run: FittedRun, share: float | None) -> Kept | None:
    """Return the split of the model's own run; or else that of an earlier fit in `run` with the same share."""
    kept = model.kept_split()
    if kept and (kept.share or kept.taught):
        return kept
    earlier = _earlier_split(run)
    if share and earlier and earlier.share == share:
        return replace(earlier, taught=False)
    return kept


def check_same_fit(run: FittedRun, earlier: Fit, new: Fit, split: Split, classes: list[str]) -> None:
    """Refuse to replace the fit of another model, task, set of images or set of classes."""
    if (earlier.model, earlier.task, earlier.finetune) != (new.model, new.task, new.finetune):
        other = f"{earlier.model}, {'fine-tuned' if earlier.finetune else 'frozen'}, for {earlier.task}"
    elif _has_other_images(_earlier_split(run), split):
        other = "a model that was fitted on other images"
    elif classes and earlier.classes and set(earlier.classes).isdisjoint(classes):
        other = "a classifier of other classes"
    else:
        return
    raise run.output(overwrite=False).refusal(f"{run.path} holds {other}")


def listed_for_training(run: FittedRun, images: Source) -> np.ndarray | None:
    """Return the images on which a fine-tuning of format 1 began, if all of them are still among these."""
    training = RunFolder(run.training)
    listed = training.listed_images() if training.started else None
    numbers = {name: number for number, name in enumerate(images.index.names())}
    if listed is None or not numbers.keys() >= set(listed):
        return None
    return np.array([numbers[name] for name in listed])


def _earlier_split(run: FittedRun) -> Kept | None:
    with contextlib.suppress(InputError):  # It is about to be written again.
        return run.kept_split()
    return None


def _has_other_images(earlier: Kept | None, split: Split) -> bool:
    """Return whether fewer than half of the smaller set of images are in the other too."""
    if earlier is None:
        return False
    digests = split.grouping().digests
    known = 0
    for entry, digest in zip(earlier.recognised(split.catalogue.source, digests), digests.tolist(), strict=True):
        if entry is not None and entry.digest in (0, digest):
            known += 1
    return 2 * known < min(len(earlier.entries), int(split.catalogue.pictures.sum()))
