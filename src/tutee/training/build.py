"""The fourth stage: building a resolved run's networks, its layout over the devices, and its stream of batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutee.data.augment.views import Batch, ViewMaker, input_path
from tutee.data.images.pixels import PixelFormat
from tutee.data.loader import Loader
from tutee.data.order import GlobalOrder, ShardOrder
from tutee.data.workers import check_shared_memory
from tutee.methods.base import STORED_TARGET, Method
from tutee.parallel.layout import Layout, plan_layout
from tutee.parallel.plan import Plan
from tutee.parallel.world import launched
from tutee.system import keyed
from tutee.system.devices import choose_device, configure_cuda, default_workers
from tutee.training.memory import check_batch_fits
from tutee.training.networks import (
    build_in_parts,
    build_method,
    change_settings,
    check_settings_apply,
    dry_run_networks,
    is_built_in,
)
from tutee.training.resolve import ResolvedRun

_STAND_IN_TARGETS = 1024

StepInputs = tuple[Batch, Batch | None]
"""A step's batch, and the next step's where the plan works ahead."""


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
        return self.layout.needs_launch


def build_run(resolved: ResolvedRun, in_parts: bool = False) -> BuiltRun:
    """Build and check the run. With `in_parts`, nothing may read the weights before a plan has placed them."""
    runtime = resolved.settings.runtime
    device = choose_device(runtime.device, runtime.precision)
    configure_cuda(device, runtime.precision, runtime.deterministic)

    build = build_in_parts if in_parts and _is_held_in_parts(resolved) else build_method
    method = build(resolved)
    check_settings_apply(resolved, method)
    dry_run_networks(method)

    layout = plan_layout(method, device)
    workers = runtime.workers
    if workers is None:
        workers = default_workers(device, _local_ranks(layout), layout.depth)
    built = BuiltRun(resolved, method, device, layout, workers)
    _check_memory(built)
    return built


def with_settings(built: BuiltRun, resolved: ResolvedRun) -> BuiltRun:
    """Return the built run under settings that differ only in its length, and in what follows from that."""
    if not is_built_in(built.method):  # A user's method may have read the length while it built its networks.
        return build_run(resolved, in_parts=True)
    change_settings(built.method, resolved)
    check_settings_apply(resolved, built.method)
    return replace(built, resolved=resolved)


def _is_held_in_parts(resolved: ResolvedRun) -> bool:
    """Whether no rank needs all the weights. Evaluation keeps a whole copy of a method that validates itself."""
    runtime = resolved.settings.runtime
    is_pipeline = runtime.plan == "pipeline" or bool(runtime.stages or runtime.schedule or runtime.cut)
    validates = resolved.method_type.validate is not Method.validate
    return (is_pipeline or runtime.plan == "fsdp") and not validates


def _local_ranks(layout: Layout) -> int:
    """Return the number of ranks on this machine."""
    ranks = launched()
    return ranks.local if ranks else layout.devices


def _check_memory(built: BuiltRun) -> None:
    layout = built.layout
    positions = np.arange(built.resolved.settings.train.batch_size // layout.replicas)
    loader = _loader(built.resolved, built.method, built.device, positions)
    loaders = max(1, _local_ranks(layout) // layout.depth)
    batch_bytes = loader.image_bytes * sum(len(piece) for piece in loader.pieces)
    check_batch_fits(2 * loaders * batch_bytes)  # A batch is held in pieces, and once more joined.
    check_shared_memory(loaders * loader.shared_bytes(built.workers))


def make_loader(resolved: ResolvedRun, plan: Plan) -> Loader:
    """Return the loader of this process's part of each batch."""
    return _loader(resolved, plan.method, plan.device, plan.positions)


def _loader(resolved: ResolvedRun, method: Method[Any], device: torch.device, positions: np.ndarray) -> Loader:
    settings = resolved.settings
    source = resolved.trained_on
    pixel_format = PixelFormat.of(settings.data)
    carried = {}
    if resolved.stored_targets:
        carried[STORED_TARGET] = _targets(resolved, resolved.stored_targets.width)
    maker = ViewMaker(
        source,
        method.views(),
        settings.views,
        pixel_format,
        settings.train.seed,
        input_path(settings, device),
        settings.data.shrink,
        carried,
        method.supervision(source, pixel_format),
        _partners(resolved),
    )

    data = settings.data
    batch_size = settings.train.batch_size
    if data.shuffle == "global":
        return Loader(maker, GlobalOrder(maker.source, batch_size, maker.seed), positions)
    return Loader(maker, ShardOrder(maker.source, batch_size, maker.seed, data.lanes, data.window), positions)


def _targets(resolved: ResolvedRun, width: int) -> Tensor:
    if resolved.targets is not None:
        return resolved.targets
    # A trial of the step needs no real targets, and so no pass of the teachers.
    stand_ins = keyed.uniform(keyed.key("targets", np.arange(_STAND_IN_TARGETS)), width) - 0.5
    rows = np.arange(len(resolved.trained_on)) % _STAND_IN_TARGETS
    return torch.from_numpy(stand_ins).half()[rows]


def _partners(resolved: ResolvedRun) -> np.ndarray | None:
    wanted = resolved.partners
    if wanted is None:
        return None
    numbers = np.arange(len(resolved.trained_on), dtype=np.int32)[:, None]
    if resolved.neighbours is None:  # For a trial of the step, any other images will do.
        neighbours = (numbers + 1 + np.arange(wanted.neighbours)) % len(numbers)
    else:
        neighbours = resolved.neighbours.numpy()
    return np.hstack([numbers.repeat(wanted.own, 1), neighbours])


def step_inputs(resolved: ResolvedRun, plan: Plan, steps: range, workers: int) -> Iterator[StepInputs]:
    """Yield the inputs of each of the `steps`. A rank that reads no images gets empty batches."""
    if plan.loads:
        batches = make_loader(resolved, plan).batches(steps, workers, plan.device, plan.spans)
    else:
        batches = (Batch() for _ in steps)

    if not plan.looks_ahead:
        for _ in steps:
            yield next(batches), None
        return
    upcoming = next(batches, None)
    while upcoming is not None:
        batch = upcoming
        upcoming = next(batches, None)
        yield batch, upcoming
