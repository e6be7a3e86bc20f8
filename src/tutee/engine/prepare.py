"""Everything that can be checked before training, and the plan in words."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tutee.data.feed import Feed
from tutee.data.pixels import PixelFormat
from tutee.data.views import Batch, ViewMaker, input_path
from tutee.engine.assemble import build_method, rehearse
from tutee.engine.layout import Layout, plan_layout
from tutee.engine.memory import check_shared_memory
from tutee.engine.plans.local import Plan
from tutee.engine.precision import choose_device
from tutee.engine.setup import Setup
from tutee.engine.world import default_workers, launched
from tutee.methods.base import Method
from tutee.outputs.messages import recipe_lines


@dataclass
class Prepared:
    setup: Setup
    method: Method[Any]
    device: torch.device
    layout: Layout
    workers: int

    @property
    def needs_launch(self) -> bool:
        return self.layout.devices > 1 and not launched()

    def describe(self) -> dict[str, str]:
        settings, sources, method = self.setup.settings, self.setup.sources, self.method
        runtime, (height, width) = settings.runtime, sources.survey.typical_size
        weights = sum(w.numel() for name, w in method.student.weights().items() if name.startswith("backbone."))
        views = Counter(group.size(settings.views) for group in method.views() for _ in group.roles)
        running = [
            str(self.device),
            runtime.precision,
            f"micro-batches of {settings.micro_batch_size}",
            f"{self.workers} workers",
        ]
        running += (
            ["compiled"] * runtime.compile + ["recomputing"] * runtime.recompute + ["plain paths"] * (not runtime.fast)
        )
        hint = "; --precision bf16 is usually much faster" * (
            self.device.type == "cuda" and runtime.precision == "fp32"
        )
        return {
            "Data": f"{len(sources.train):,} images of about {height}x{width}, "
            f"{settings.data.channels} x {settings.data.dtype}"
            + (f"; {len(sources.val):,} held out" if sources.val else ""),
            "Backbone": f"{settings.backbone.name}, {weights / 1e6:.1f}M parameters"
            + (f", from {settings.backbone.init}" if sources.init else ""),
            **recipe_lines(settings, self.setup.timeline, views, bool(method.teacher and method.teacher.weights())),
            "Runs on": ", ".join(running) + hint,
            **self.layout.describe(method),
        }


def prepare(setup: Setup) -> Prepared:
    runtime = setup.settings.runtime
    device = choose_device(runtime.device, runtime.precision)
    method = build_method(setup)
    rehearse(method)
    layout = plan_layout(method, device)
    local = (launched() or (0, layout.devices))[1]
    workers = default_workers(device, local, layout.stages) if runtime.workers is None else runtime.workers
    loaders = max(1, local // layout.stages)
    feed = _feed(setup, method, device, np.arange(setup.settings.train.batch_size // layout.replicas))
    check_shared_memory(loaders * feed.shared_bytes(workers))
    return Prepared(setup, method, device, layout, workers)


def make_feed(setup: Setup, plan: Plan) -> Feed:
    return _feed(setup, plan.method, plan.device, plan.positions)


def _feed(setup: Setup, method: Method[Any], device: torch.device, positions: np.ndarray) -> Feed:
    settings = setup.settings
    path = input_path(settings, device)
    maker = ViewMaker(
        setup.sources.train,
        method.views(),
        settings.views,
        PixelFormat.of(settings.data),
        settings.train.seed,
        path,
        settings.data.shrink,
    )
    return Feed(maker, settings.train.batch_size, positions)


def step_inputs(setup: Setup, plan: Plan, steps: range, workers: int) -> Iterator[tuple[Batch, Batch | None]]:
    """Each step's batch, and the next one's where the plan works ahead."""
    batches = (
        make_feed(setup, plan).batches(steps, workers, plan.device, plan.spans)
        if plan.loads
        else (Batch() for _ in steps)
    )
    upcoming = next(batches, None) if plan.looks_ahead else None
    for _ in steps:
        batch = upcoming or next(batches)
        upcoming = next(batches, None) if plan.looks_ahead else None
        yield batch, upcoming
