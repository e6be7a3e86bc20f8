"""What a run's evaluations will cost, and how many images they can afford under a time budget."""

import contextlib
import time

from tutee.config.tables import Table
from tutee.features.cost import cost_of
from tutee.nets.backbones.blocks import block_count
from tutee.nets.backbones.families import adaptor_for
from tutee.system.errors import UnreadableImage
from tutee.tasks.judge import Affordable, PassCosts
from tutee.training.allowance import Allowance
from tutee.training.judges import alternatives, judges_for
from tutee.training.resolve import ResolvedRun

CANDIDATES = 3
"""How many checkpoints of a timed run compete with its start, the last one among them."""

_PICTURES_SHARE = 0.01
_LEAST_PICTURES = 32
_IMAGES_TIMED = 8
_GUARD_TRIALS = 2  # How many shares of the change it usually tries.


def affordable_evaluations(resolved: ResolvedRun, allowance: Allowance, workers: int) -> Affordable:
    """Return the `monitor` settings that keep the evaluations within their share of a time budget."""
    costs = _pass_costs(resolved, allowance.speed, workers)
    parts = [_affordable_pictures(resolved, costs, allowance.seconds)]
    parts += [judge.afford(costs, allowance.seconds) for judge in judges_for(resolved, workers, {})]
    parts.append(Affordable({}, _guard_seconds(resolved, costs)))

    monitor: Table = {}
    for part in parts:
        monitor |= part.monitor
    return Affordable(monitor, sum(part.seconds for part in parts))


def evaluation_seconds(resolved: ResolvedRun, speed: float, workers: int) -> float:
    """Return the time that the evaluations take under the run's settings, at `speed` GFLOP a second."""
    costs = _pass_costs(resolved, speed, workers)
    monitor = resolved.settings.monitor
    pictures = costs.single_pass * min(len(resolved.inputs.train), monitor.sample + 2 * monitor.health_images)
    judging = sum(judge.expected_seconds(costs) for judge in judges_for(resolved, workers, {}))
    return pictures + judging + _guard_seconds(resolved, costs)


def _guard_seconds(resolved: ResolvedRun, costs: PassCosts) -> float:
    images = min(len(resolved.inputs.train), resolved.settings.monitor.guard_images)
    return images * costs.single_pass * (1 + _GUARD_TRIALS * _share_run_again(resolved))


def _affordable_pictures(resolved: ResolvedRun, costs: PassCosts, budget: float) -> Affordable:
    monitor = resolved.settings.monitor
    affordable = max(_LEAST_PICTURES, int(_PICTURES_SHARE * budget / costs.single_pass))
    sample = min(monitor.sample, affordable)
    health_images = min(monitor.health_images, max(_LEAST_PICTURES, affordable // 3))
    seconds = costs.single_pass * (sample + 2 * health_images)
    return Affordable({"sample": sample, "health_images": health_images}, seconds)


def _pass_costs(resolved: ResolvedRun, speed: float, workers: int) -> PassCosts:
    settings = resolved.settings
    reading = _reading_seconds(resolved, workers)
    first_pass = cost_of(resolved.architecture, settings.input_size, settings.data.channels).gflop / speed
    later_pass = first_pass * _share_run_again(resolved)

    held_out_image = 2 * reading + first_pass + later_pass
    train_image = held_out_image
    if resolved.inputs.init:
        # The start is read in two ways.
        held_out_image += later_pass
        train_image += CANDIDATES * later_pass
    others = alternatives(resolved)
    for other in others:
        other_pass = cost_of(other.model.architecture, other.size, other.model.channels).gflop / speed
        held_out_image += reading + other_pass
        train_image += reading
        if not other.made_targets:
            train_image += other_pass
    return PassCosts(
        single_pass=first_pass + reading,
        train_image=train_image,
        held_out_image=held_out_image,
        speed=speed,
        checkpoints=CANDIDATES,
        rivals=sum(other.role != "start" for other in others),
        trained_images=len(resolved.trained_on),
    )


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
