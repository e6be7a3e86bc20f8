"""Dividing a time budget: the settings that follow the measured speed. They are printed and stored with the run."""

import contextlib
import math
import time
from typing import NamedTuple

from tutee.config.limits import Limits
from tutee.config.tables import Table, merge
from tutee.evaluation.cost import cost_of
from tutee.evaluation.labelled import match_classes
from tutee.nets.backbones.blocks import block_count
from tutee.nets.backbones.families import adaptor_for
from tutee.request import Request
from tutee.system.errors import UnreadableImage
from tutee.training import adapting
from tutee.training.baselines import alternatives, start_fair_size
from tutee.training.build import BuiltRun
from tutee.training.estimate import Estimate, estimate, matrix_speed
from tutee.training.inputs import OpenedInputs
from tutee.training.mask_monitor import masks_can_judge, probe_size
from tutee.training.resolve import ResolvedRun, resolve
from tutee.training.targets import TEACHERS_SHARE, teachers_gflop

_EVALUATION_SHARE = 0.2
_MASKS_SHARE, _LEAST_MASKS = 0.12, 16
_PICTURES_SHARE = 0.01
_CHOICES = 3  # How many checkpoints compete with the start, the last one among them.
_LEAST_BANK, _LEAST_QUERIES = 200, 100


class Planned(NamedTuple):
    """What a budget came to."""

    chosen: Table
    gflop: float
    """The work that the budget affords."""
    estimate: Estimate


def beneath(chosen: Table, request: Request) -> Table:
    """The request's settings over those chosen for it. Its time gives way to the steps that were chosen from it."""
    given = merge(request.given)
    given.get("train", {}).pop("time", None)
    return merge(chosen, given)


def untimed_choices(request: Request, inputs: OpenedInputs, gflop: float | None = None) -> Table:
    """What `adapt` chooses from the data alone, or with `gflop` also from the work that it can afford."""
    if not (request.adapting and inputs.init):
        return {}
    size = request.asked("views.size") or adapting.choose_size(inputs.init, inputs.survey, gflop)
    seen = adapting.images_afforded(inputs.init, inputs.init.rounded(size), gflop) if gflop else None
    return {
        "views": adapting.choose_augmentation(inputs.survey) | {"size": size},
        "train": {"batch_size": adapting.choose_batch_size(inputs, seen)},
        "monitor": {"resize_start": not request.asked("views.size")},
    }


def _reading_seconds(resolved: ResolvedRun, workers: int) -> float:
    """To decode one image."""
    source, began = resolved.inputs.train, time.perf_counter()
    for number in (numbers := list(source.spread(8))):
        with contextlib.suppress(UnreadableImage):
            source.read(number, Limits.among(dict(resolved.settings.data)))
    return 1.5 * (time.perf_counter() - began) / len(numbers) / max(workers, 1)


class EvaluationCost(NamedTuple):
    """Seconds for one image, over all the evaluations of a run."""

    bank: float
    query: float
    own: float
    """One pass of the run's own backbone."""


def evaluation_cost(resolved: ResolvedRun, speed: float, workers: int) -> EvaluationCost:
    settings, reading = resolved.settings, _reading_seconds(resolved, workers)
    own = cost_of(resolved.architecture, settings.views.size, settings.data.channels).gflop / speed
    model, trained = resolved.architecture.meta_model, settings.backbone.trained_blocks
    again = own if trained == "all" or adaptor_for(model).family == "other" else own * trained / block_count(model)
    bank = query = 2 * reading + own + again
    if resolved.inputs.init:
        bank += (_CHOICES - 1) * again
    for other in alternatives(resolved):
        seconds = cost_of(other.model.architecture, other.size, other.model.channels).gflop / speed
        bank, query = bank + reading + (0 if other.made_targets else seconds), query + reading + seconds
    return EvaluationCost(bank, query, own + reading)


def _mask_seconds(resolved: ResolvedRun, speed: float) -> float:
    """For each of `monitor.mask_images`, over all the segmentation probes of a run."""
    if not masks_can_judge(resolved):
        return 0.0
    settings = resolved.settings
    size = probe_size(resolved, resolved.architecture, settings.views.size)
    passes = 3 + _CHOICES + 2 * len([other for other in alternatives(resolved) if other.role != "start"])
    return passes * (cost_of(resolved.architecture, size, settings.data.channels).gflop / speed + 0.02)


def _evaluation(resolved: ResolvedRun, cost: EvaluationCost, seconds: float) -> tuple[Table, float]:
    """The images that the evaluations can afford, and the time that they will take."""
    base, shown = resolved.settings.monitor, max(32, int(_PICTURES_SHARE * seconds / cost.own))
    monitor = {"sample": min(base.sample, shown), "health_images": min(base.health_images, max(32, shown // 3))}
    spent = cost.own * (monitor["sample"] + 2 * monitor["health_images"])
    labelled = match_classes(resolved.inputs.train, resolved.inputs.val)
    if labelled is None or not (len(labelled.queries) or (resolved.inputs.init and base.select)):
        return monitor, spent
    allowance = _EVALUATION_SHARE * seconds
    queries = min(len(labelled.queries), max(_LEAST_QUERIES, int(0.4 * allowance / cost.query)))
    most = min(len(labelled.bank), len(resolved.trained_on), base.bank)
    bank = min(most, max(_LEAST_BANK, 5 * len(labelled.classes), int((allowance - queries * cost.query) / cost.bank)))
    queries = min(len(labelled.queries), max(queries, int((allowance - bank * cost.bank) / cost.query)))
    monitor |= {"bank": bank} | ({"queries": queries} if queries < len(labelled.queries) else {})
    return monitor, spent + bank * cost.bank + queries * cost.query


def plan_time(request: Request, built: BuiltRun, deadline: float) -> Planned:
    """`built` is the run as it would be without a budget."""
    inputs, device = built.resolved.inputs, built.device
    speed = matrix_speed(device) * (1 if device.type == "cpu" else built.layout.devices)
    seconds = max(deadline - time.time(), 1.0)
    gflop = speed * seconds
    for_training = gflop * (1 - _EVALUATION_SHARE)
    chosen = untimed_choices(request, inputs, for_training)

    def resolved_so_far() -> ResolvedRun:
        return resolve(request, inputs, beneath(chosen, request), gflop)

    resolved = resolved_so_far()
    fair = start_fair_size(resolved) if chosen and not request.asked("views.size") else None
    if fair and inputs.init and adapting.fair_size_is_clearly_better(resolved, fair, device, gflop):
        batch_size = adapting.choose_batch_size(inputs, adapting.images_afforded(inputs.init, fair, for_training))
        chosen = merge(chosen, {"views": {"size": fair}, "train": {"batch_size": batch_size}})
        resolved = resolved_so_far()
    before_and_after = 0.0
    if stored := resolved.stored_targets:
        each = teachers_gflop(inputs, stored.size)
        affordable = max(int(TEACHERS_SHARE * gflop / each), 4 * resolved.settings.train.batch_size)
        if affordable < len(resolved.trained_on):
            chosen = merge(chosen, {"train": {"images": affordable}})
            resolved = resolved_so_far()
        before_and_after += len(resolved.trained_on) * each / speed

    def sized_for(steps: float) -> Table:
        return {"train": {"steps": (whole := max(2, math.ceil(steps))), "horizon": whole, "hold_from": 0}}

    if inputs.init:  # The blocks that train depend on the run's length, and what a step costs depends on them.
        seen = adapting.images_afforded(inputs.init, resolved.settings.views.size, for_training)
        chosen = merge(chosen, sized_for(seen / resolved.settings.train.batch_size))
        blocks = resolved_so_far().settings.backbone.trained_blocks
        chosen = merge(chosen, {"backbone": {"trained_blocks": blocks}})
        resolved = resolved_so_far()
    monitor, evaluating = _evaluation(resolved, evaluation_cost(resolved, speed, built.workers), seconds)
    if each_mask := _mask_seconds(resolved, speed):
        affordable = max(_LEAST_MASKS, int(_MASKS_SHARE * seconds / each_mask))
        monitor["mask_images"] = min(resolved.settings.monitor.mask_images, affordable)
        evaluating += monitor["mask_images"] * each_mask
    cost = estimate(BuiltRun(resolved, built.method, device, built.layout, built.workers))
    length = sized_for((deadline - time.time() - before_and_after - evaluating) / cost.step_seconds)
    if inputs.init:
        monitor["select_every"] = length["train"]["steps"] // _CHOICES
    saving = {"checkpoint": {"every": f"{round(min(600, max(20, seconds / 8)))}s"}}
    chosen = merge(chosen, length, {"monitor": monitor}, saving)
    return Planned(chosen, gflop, cost)


def expected_seconds(built: BuiltRun, cost: Estimate, steps: int) -> float:
    """For a run without a budget: its steps, the teachers' pass and its evaluations."""
    resolved, speed = (
        built.resolved,
        matrix_speed(built.device) * (1 if built.device.type == "cpu" else built.layout.devices),
    )
    seconds, monitor = steps * cost.step_seconds, resolved.settings.monitor
    if stored := resolved.stored_targets:
        seconds += len(resolved.trained_on) * teachers_gflop(resolved.inputs, stored.size) / speed
    each = evaluation_cost(resolved, speed, built.workers)
    if (labelled := match_classes(resolved.inputs.train, resolved.inputs.val)) and len(labelled.queries):
        seconds += (
            len(labelled.bank[: monitor.bank]) * each.bank + len(labelled.queries[: monitor.queries]) * each.query
        )
    seconds += min(monitor.mask_images, len(resolved.inputs.train)) * _mask_seconds(resolved, speed)
    return seconds + each.own * min(len(resolved.inputs.train), monitor.sample + 2 * monitor.health_images)
