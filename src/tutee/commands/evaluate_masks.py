"""`tutee eval --probe segmentation`."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from tutee.commands.loaded_model import LoadedModel
from tutee.commands.masked_parts import masked_parts
from tutee.commands.placement import devices_of, place_of
from tutee.data.catalogue.split import Split
from tutee.data.preprocess import Preprocessing
from tutee.evaluation.comparison import Role
from tutee.evaluation.features import CropSet
from tutee.evaluation.iou import MaskComparison, compare_masks
from tutee.evaluation.labelled import ALL_TWINNED
from tutee.evaluation.mask_probe import MaskProbe
from tutee.model_io.pretrained import Pretrained
from tutee.request import Request
from tutee.runs.terminal import Terminal
from tutee.system.errors import InputError


class ByMasks(NamedTuple):
    """The comparison, and each of its entries' key in the results."""

    comparison: MaskComparison
    keys: list[str]
    unreadable: dict[str, str]
    notices: list[str]


def result_key(place: int, name: str) -> str:
    return "model" if not place else f"./{name}" if name == "model" else name


def _baselines(
    loaded: LoadedModel, preprocessing: Preprocessing, probe: MaskProbe, notices: list[str]
) -> Iterator[tuple[str, Role, Pretrained, Preprocessing]]:
    model = loaded.untrained(CropSet(*probe.train, preprocessing), probe.seed, torch.device("cpu"))
    untrained = Pretrained("untrained", loaded.architecture, model.state_dict(), preprocessing)
    yield "untrained", "untrained", untrained, preprocessing
    if loaded.settings and loaded.settings.backbone.init:
        try:
            start = loaded.start(loaded.settings.backbone.init)
        except InputError as error:
            notices.append(f"The --init weights are left out: {error}.")
            return
        yield "init", "start", start, start.preprocessing_for(loaded.settings.data, preprocessing.size)


def by_masks(
    models: Mapping[str, LoadedModel], split: Split, request: Request, baselines: bool, terminal: Terminal
) -> ByMasks:
    (device, workers), probe = place_of(request), None
    keys, found, notices = [], [], split.notices
    for place, (name, loaded) in enumerate(models.items()):
        preprocessing, survey = loaded.prepare_for(split.train, request)
        windows = loaded.windows(survey, request)
        if probe is None:
            train, val, masks = masked_parts(split, preprocessing, windows, workers, terminal)
            if val is None:
                raise InputError("no held-out image has a mask; give their folder with --masks too")
            if val.source.twinned()[val.numbers].all():
                raise InputError(ALL_TWINNED)
            parts, seed = [(part.source, part.numbers) for part in (train, val)], request.asked("train.seed") or 0
            probe = MaskProbe(parts[0], parts[1], masks, seed, device, workers, devices=devices_of(request))
            notices += masks.notices
        role: Role = "baseline" if place else "model"
        contenders = [(result_key(place, name), role, loaded.weights, preprocessing)]
        if baselines and len(models) == 1:
            contenders += _baselines(loaded, preprocessing, probe, notices)
        for key, role, model, seen in contenders:
            with terminal.counting(f"Segmenting with {model.name}", probe.images()) as advance:
                found.append(probe.measure(role, model, seen, windows, advance))
            keys.append(key)
        notices += loaded.notices
    assert probe
    assert split.val
    comparison = compare_masks(
        found, split.val.groups(), probe.masks.code.names, len(probe.train[1]), split.val.twinned()
    )
    return ByMasks(comparison, keys, probe.unreadable, notices)
