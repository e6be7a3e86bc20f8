"""Building a resolved run: its networks, its device and layout, and its stream of batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tutee.data.augment.views import Batch, ViewMaker, input_path
from tutee.data.images.pixels import PixelFormat
from tutee.data.loader import Loader
from tutee.data.masks.code import MaskCode
from tutee.data.order import GlobalOrder, ShardOrder
from tutee.data.workers import check_shared_memory
from tutee.methods.base import LABEL, STORED_TARGET, Method
from tutee.parallel.layout import Layout, plan_layout
from tutee.parallel.plan import Plan
from tutee.parallel.world import launched
from tutee.runs.messages import recipe_lines
from tutee.system import keyed
from tutee.system.devices import choose_device, configure_cuda, default_workers
from tutee.training.memory import check_batch_fits
from tutee.training.networks import build_in_parts, build_method, check_settings_apply, dry_run_networks
from tutee.training.resolve import ResolvedRun

_STAND_IN_TARGETS = 1024


@dataclass
class BuiltRun:
    """A run that has passed every check, with its networks still on the CPU."""

    resolved: ResolvedRun
    method: Method[Any]
    device: torch.device
    layout: Layout
    workers: int

    @property
    def needs_launch(self) -> bool:
        return self.layout.devices > 1 and not launched()

    def describe(self, budget: float | None = None) -> dict[str, str]:
        settings, inputs, method = self.resolved.settings, self.resolved.inputs, self.method
        runtime, (height, width) = settings.runtime, inputs.survey.typical_size
        weights = sum(w.numel() for name, w in method.student.weights().items() if name.startswith("backbone."))

        running = [
            str(self.device),
            runtime.precision,
            f"micro-batches of {settings.micro_batch_size}",
            f"{self.workers} workers",
        ]
        modes = {"compiled": runtime.compile, "recomputing": runtime.recompute, "plain paths": not runtime.fast}
        running += [name for name, on in modes.items() if on]
        slow = self.device.type == "cuda" and runtime.precision == "fp32"
        hint = "; --precision auto is usually much faster" if slow else ""
        return {
            "Data": f"{len(inputs.train):,} images of about {height}x{width}, "
            f"{settings.data.channels} x {settings.data.dtype}"
            + (f"; {len(inputs.val):,} held out" if inputs.val else ""),
            "Backbone": f"{settings.backbone.init or settings.backbone.name}, {weights / 1e6:.1f}M parameters",
            **recipe_lines(method, budget),
            "Runs on": ", ".join(running) + hint,
            **self.layout.describe(method),
        }


def build_run(resolved: ResolvedRun, in_parts: bool = False) -> BuiltRun:
    """With `in_parts`, nothing may read the weights before a plan has placed them."""
    runtime = resolved.settings.runtime
    device = choose_device(runtime.device, runtime.precision)
    configure_cuda(device, runtime.precision, runtime.deterministic)
    splits = runtime.plan in ("fsdp", "pipeline") or runtime.stages or runtime.schedule or runtime.cut
    copied_whole = resolved.method_type.validate is not Method.validate  # By the evaluator.
    method = (build_in_parts if in_parts and splits and not copied_whole else build_method)(resolved)
    check_settings_apply(resolved, method)
    dry_run_networks(method)
    layout = plan_layout(method, device)
    local = (launched() or (0, layout.devices))[1]
    workers = default_workers(device, local, layout.depth) if runtime.workers is None else runtime.workers
    loaders = max(1, local // layout.depth)
    loader = _loader(resolved, method, device, np.arange(resolved.settings.train.batch_size // layout.replicas))
    check_batch_fits(2 * loaders * loader.image_bytes * sum(map(len, loader.pieces)))  # Its pieces, and their join.
    check_shared_memory(loaders * loader.shared_bytes(workers))
    return BuiltRun(resolved, method, device, layout, workers)


def make_loader(resolved: ResolvedRun, plan: Plan) -> Loader:
    return _loader(resolved, plan.method, plan.device, plan.positions)


def _loader(resolved: ResolvedRun, method: Method[Any], device: torch.device, positions: np.ndarray) -> Loader:
    settings = resolved.settings
    path = input_path(settings, device)
    carried = {}
    if stored := resolved.stored_targets:
        # A trial of the step needs no real targets, and so no pass of the teachers.
        stand_in = keyed.uniform(keyed.key("targets", np.arange(_STAND_IN_TARGETS)), stored.width) - 0.5
        rows = np.arange(len(resolved.trained_on)) % _STAND_IN_TARGETS
        carried[STORED_TARGET] = (
            torch.from_numpy(stand_in).half()[rows] if resolved.targets is None else resolved.targets
        )
    supervision = method.supervision(method.options)
    if isinstance(supervision, Sequence):
        carried[LABEL] = torch.from_numpy(resolved.trained_on.labels(supervision))
    maker = ViewMaker(
        resolved.trained_on,
        method.views(),
        settings.views,
        PixelFormat.of(settings.data),
        settings.train.seed,
        path,
        settings.data.shrink,
        carried,
        supervision if isinstance(supervision, MaskCode) else None,
    )
    data, batch_size = settings.data, settings.train.batch_size
    if data.shuffle == "global":
        return Loader(maker, GlobalOrder(maker.source, batch_size, maker.seed), positions)
    return Loader(maker, ShardOrder(maker.source, batch_size, maker.seed, data.lanes, data.window), positions)


def step_inputs(resolved: ResolvedRun, plan: Plan, steps: range, workers: int) -> Iterator[tuple[Batch, Batch | None]]:
    """Each step's batch, and the next one's where the plan works ahead."""
    batches = (
        make_loader(resolved, plan).batches(steps, workers, plan.device, plan.spans)
        if plan.loads
        else (Batch() for _ in steps)
    )
    upcoming = next(batches, None) if plan.looks_ahead else None
    for _ in steps:
        batch = upcoming or next(batches)
        upcoming = next(batches, None) if plan.looks_ahead else None
        yield batch, upcoming
