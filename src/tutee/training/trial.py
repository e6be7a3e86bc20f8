"""A few steps from the middle of a run, as `align` and `bench` need them.

A run's first steps hide faults: the learning rate is near zero, the teacher equals the student, some layers are
frozen or start at zero and stop all gradients, and a method's own schedules have not begun.
"""

from dataclasses import replace
from typing import Any

import torch

from tutee.config.timeline import Timeline
from tutee.data.sources.memory import Noise
from tutee.methods.base import Method
from tutee.system.errors import InputError
from tutee.training.given import Given
from tutee.training.inputs import open_inputs
from tutee.training.request import TrainingRequest
from tutee.training.resolve import ResolvedRun, resolve

_RANDOM_IMAGES = 10_000


def resolve_trial(request: TrainingRequest) -> ResolvedRun:
    """Resolve the request's set-up, on seeded random images if it names none."""
    if request.given.time:
        raise InputError("--time is for pretrain and adapt; leave it out here")
    if request.train is None and not request.given.reading.train:
        request = replace(request, train=_random_images(request.given))
    return resolve(request, open_inputs(request))


def _random_images(given: Given) -> Noise:
    """They are a little larger than the views, as real images are."""
    height, width = given.size or (224, 224)
    count = max(_RANDOM_IMAGES, given.batch_size or 0)
    return Noise(count, (height * 8 // 7, width * 8 // 7), given.reading.channels or 3, given.seed or 0)


def middle_steps(timeline: Timeline, count: int) -> range:
    start = max(0, min(timeline.steps // 2, timeline.steps - count))
    return range(start, start + count)


@torch.no_grad()
def perturb(method: Method[Any]) -> None:
    """Move the student and the teacher apart, and away from their start."""
    generator = torch.Generator().manual_seed(method.settings.train.seed)
    for network in filter(None, (method.student, method.teacher)):
        for _, weight in sorted(network.weights().items()):
            spread = float(weight.std(correction=0))
            strength = 0.25 * spread or 0.05  # A constant weight has no spread to go by.
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=strength)
