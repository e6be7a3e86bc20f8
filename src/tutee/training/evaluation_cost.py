"""What a run's evaluations will cost, and how many images they can afford under a time budget."""

import contextlib
import time
from typing import NamedTuple

from tutee.config.tables import Table
from tutee.evaluation.cost import cost_of
from tutee.evaluation.labelled import Labelled, match_classes
from tutee.nets.backbones.blocks import block_count
from tutee.nets.backbones.families import adaptor_for
from tutee.system.errors import UnreadableImage
from tutee.training.allowance import EVALUATION_SHARE, Allowance
from tutee.training.baselines import alternatives
from tutee.training.mask_monitor import masks_can_judge, probe_size
from tutee.training.resolve import ResolvedRun

CANDIDATES = 3
"""How many checkpoints of a timed run compete with its start, the last one among them."""

_MASKS_SHARE = 0.12
_PICTURES_SHARE = 0.01
_QUERIES_SHARE = 0.4  # Of the time for the kNN monitor, at first. The queries also get what the bank leaves.
_LEAST_MASKS = 16
_LEAST_PICTURES = 32
_LEAST_BANK = 200
_LEAST_BANK_PER_CLASS = 5
_LEAST_QUERIES = 100
_IMAGES_TIMED = 8


class Affordable(NamedTuple):
    """Limits on the evaluations, and the time that they take within them."""

    monitor: Table
    seconds: float


class _ImageCost(NamedTuple):
    """The seconds that one image of each kind costs."""

    bank: float
    """A labelled training image, over all the evaluations of a run."""
    query: float
    """A held-out image, over all the evaluations of a run."""
    single_pass: float
    """One pass of the run's own backbone."""
    mask: float
    """Each of `monitor.mask_images`, over all the segmentation probes of a run. It is 0 where there are none."""


def affordable_evaluations(resolved: ResolvedRun, allowance: Allowance, workers: int) -> Affordable:
    """Return the `monitor` settings that keep the evaluations within their share of a time budget."""
    cost = _image_cost(resolved, allowance.speed, workers)
    parts = [_affordable_pictures(resolved, cost, allowance.seconds)]
    labelled = match_classes(resolved.inputs.train, resolved.inputs.val)
    selects = resolved.inputs.init is not None and resolved.settings.monitor.select
    if labelled and (len(labelled.queries) or selects):
        parts.append(_affordable_knn(resolved, labelled, cost, EVALUATION_SHARE * allowance.seconds))
    if cost.mask:
        parts.append(_affordable_masks(resolved, cost, allowance.seconds))

    monitor: Table = {}
    for part in parts:
        monitor |= part.monitor
    return Affordable(monitor, sum(part.seconds for part in parts))


def evaluation_seconds(resolved: ResolvedRun, speed: float, workers: int) -> float:
    """Return the time that the evaluations take under the run's settings, at `speed` GFLOP a second."""
    cost = _image_cost(resolved, speed, workers)
    monitor = resolved.settings.monitor
    images = len(resolved.inputs.train)
    seconds = cost.single_pass * min(images, monitor.sample + 2 * monitor.health_images)
    seconds += cost.mask * min(images, monitor.mask_images)

    labelled = match_classes(resolved.inputs.train, resolved.inputs.val)
    if labelled and len(labelled.queries):
        seconds += cost.bank * len(labelled.bank[: monitor.bank])
        seconds += cost.query * len(labelled.queries[: monitor.queries])
    return seconds


def _affordable_pictures(resolved: ResolvedRun, cost: _ImageCost, budget: float) -> Affordable:
    monitor = resolved.settings.monitor
    affordable = max(_LEAST_PICTURES, int(_PICTURES_SHARE * budget / cost.single_pass))
    sample = min(monitor.sample, affordable)
    health_images = min(monitor.health_images, max(_LEAST_PICTURES, affordable // 3))
    seconds = cost.single_pass * (sample + 2 * health_images)
    return Affordable({"sample": sample, "health_images": health_images}, seconds)


def _affordable_knn(resolved: ResolvedRun, labelled: Labelled, cost: _ImageCost, seconds: float) -> Affordable:
    all_queries = len(labelled.queries)
    queries = min(all_queries, max(_LEAST_QUERIES, int(_QUERIES_SHARE * seconds / cost.query)))

    least_bank = max(_LEAST_BANK, _LEAST_BANK_PER_CLASS * len(labelled.classes))
    most_bank = min(len(labelled.bank), len(resolved.trained_on), resolved.settings.monitor.bank)
    bank = min(most_bank, max(least_bank, int((seconds - queries * cost.query) / cost.bank)))
    queries = min(all_queries, max(queries, int((seconds - bank * cost.bank) / cost.query)))

    monitor = {"bank": bank}
    if queries < all_queries:
        monitor["queries"] = queries
    return Affordable(monitor, bank * cost.bank + queries * cost.query)


def _affordable_masks(resolved: ResolvedRun, cost: _ImageCost, budget: float) -> Affordable:
    affordable = max(_LEAST_MASKS, int(_MASKS_SHARE * budget / cost.mask))
    images = min(resolved.settings.monitor.mask_images, affordable)
    return Affordable({"mask_images": images}, images * cost.mask)


def _image_cost(resolved: ResolvedRun, speed: float, workers: int) -> _ImageCost:
    settings = resolved.settings
    reading = _reading_seconds(resolved, workers)
    first_pass = cost_of(resolved.architecture, settings.views.size, settings.data.channels).gflop / speed
    later_pass = first_pass * _share_run_again(resolved)

    query = 2 * reading + first_pass + later_pass
    bank = query
    if resolved.inputs.init:
        bank += (CANDIDATES - 1) * later_pass
    for other in alternatives(resolved):
        other_pass = cost_of(other.model.architecture, other.size, other.model.channels).gflop / speed
        query += reading + other_pass
        bank += reading
        if not other.made_targets:
            bank += other_pass
    return _ImageCost(bank, query, single_pass=first_pass + reading, mask=_mask_seconds(resolved, speed))


def _share_run_again(resolved: ResolvedRun) -> float:
    """A frozen trunk's outputs are kept, so a later evaluation runs only the blocks that train."""
    model = resolved.architecture.meta_model
    trained_blocks = resolved.settings.backbone.trained_blocks
    if trained_blocks == "all" or adaptor_for(model).family == "other":
        return 1.0
    return trained_blocks / block_count(model)


def _reading_seconds(resolved: ResolvedRun, workers: int) -> float:
    """Time the decoding of a few images, and return what one costs with all workers at it."""
    source = resolved.inputs.train
    numbers = list(source.spread(_IMAGES_TIMED))
    began = time.perf_counter()
    for number in numbers:
        with contextlib.suppress(UnreadableImage):
            source.read(number, resolved.settings.data.limits)
    decoding = (time.perf_counter() - began) / len(numbers)
    return 1.5 * decoding / max(workers, 1)  # Resizing adds about half.


def _mask_seconds(resolved: ResolvedRun, speed: float) -> float:
    if not masks_can_judge(resolved):
        return 0.0
    settings = resolved.settings
    size = probe_size(resolved, resolved.architecture, settings.views.size)
    one_pass = cost_of(resolved.architecture, size, settings.data.channels).gflop / speed + 0.02
    other_models = sum(other.role != "start" for other in alternatives(resolved))
    return one_pass * (3 + CANDIDATES + 2 * other_models)
