"""A few steps from the middle of a run, as `align` and `bench` need them.

A run's first steps hide faults: the learning rate is near zero, the teacher equals the student, DINO's last layer is
held, inpainting's zero head stops all gradients, and HPM has no hard patches.
"""

from dataclasses import replace
from typing import Any

import torch

from tutee.config.settings import Timeline
from tutee.data.memory import Noise
from tutee.engine.setup import Job, Setup, open_sources, resolve
from tutee.methods.base import Method

_RANDOM_IMAGES = 10_000


def trial_setup(job: Job) -> Setup:
    """The job's set-up, on seeded random images if it names none."""
    request = job.request
    if job.train is None and not request.get("data", {}).get("train"):
        height, width = request.get("views", {}).get("size", (224, 224))
        count = max(_RANDOM_IMAGES, request.get("train", {}).get("batch_size", 0))
        channels, seed = request.get("data", {}).get("channels", 3), request.get("train", {}).get("seed", 0)
        job = replace(job, train=Noise(count, (height * 8 // 7, width * 8 // 7), channels, seed))
    return resolve(job, open_sources(job))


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
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=0.25 * spread or 0.05)
