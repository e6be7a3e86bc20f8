"""A backbone's features at several scales or depths, for dense heads."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.nets.backbones.adaptor import Adaptor, grid_of
from tutee.nets.layers.norms import evaluating
from tutee.nets.stage import Context, Flow, Network, Stage
from tutee.system.errors import InputError, unknown

_LEVEL = "_level."


def levels_in(flow: Flow, stream: str) -> list[Tensor]:
    """Return the (rows, h, w, width) levels of a flow, from the finest to the last, which is the stream itself."""
    return [*(flow[name] for name in carried_levels(flow)), flow[stream]]


def carried_levels(flow: Flow) -> list[str]:
    names = (name for name in flow if name.startswith(_LEVEL))
    return sorted(names, key=lambda name: int(name.removeprefix(_LEVEL)))


def _normed(grid: Tensor) -> Tensor:
    return F.layer_norm(grid, grid.shape[-1:])


class _Carry(Stage):
    """Carries the stream's present features along."""

    def __init__(self, prefix: str, number: int, as_grid: Callable[[Tensor], Tensor]) -> None:
        super().__init__(f"{prefix}.level.{number}", {})
        self.entry = f"{_LEVEL}{number}"
        self.as_grid = as_grid

    def run(self, stream: str, flow: Flow) -> Flow:
        return {self.entry: _normed(self.as_grid(flow[stream]))}


def is_carrier(stage: Stage) -> bool:
    return isinstance(stage, _Carry)


class _CarryMean(_Carry):
    """Carries only their mean over the grid."""

    def run(self, stream: str, flow: Flow) -> Flow:
        return {self.entry: super().run(stream, flow)[self.entry].mean((1, 2))}


class _Last(Stage):
    """Puts the last grid of features in the place of the pooled one."""

    def run(self, stream: str, flow: Flow) -> Flow:
        return {stream: _normed(flow[grid_of(stream)])}

    def spent(self, stream: str) -> tuple[str, ...]:
        return (grid_of(stream),)


class _Intermediates(Stage):
    """A model that is not cut into stages gives its last three levels through timm's own function."""

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        model: Any = self.chain[0]
        maps = model.forward_intermediates(x, indices=3, norm=True, output_fmt="NCHW", intermediates_only=True)
        return [_normed(level.permute(0, 2, 3, 1)) for level in maps]

    def run(self, stream: str, flow: Flow) -> Flow:
        *finer, last = self.compute(flow[stream])
        return {f"{_LEVEL}{number}": level for number, level in enumerate(finer)} | {stream: last}


class Levels(NamedTuple):
    """The stages that give a backbone's levels, and the shape of each level for one image."""

    stages: list[Stage]
    shapes: list[tuple[int, ...]]

    @property
    def widths(self) -> list[int]:
        return [shape[-1] for shape in self.shapes]


def _tried(backbone: Adaptor, stages: list[Stage], channels: int, training: bool) -> Levels:
    """Run the stages on one image to find the levels' shapes. For `training`, freeze the weights that go unused."""
    images = next(backbone.model.parameters()).new_zeros(1, channels, *backbone.size)
    with evaluating(backbone.model), torch.set_grad_enabled(training):
        levels = levels_in(Network(stages)({"x": images}, Context(0, 0, np.arange(1), images.device)), "x")
    if outputs := [level for level in levels if level.requires_grad]:
        weights = [weight for weight in backbone.model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(outputs, weights, list(map(torch.ones_like, outputs)), allow_unused=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.requires_grad_(gradient is not None)
    return Levels(stages, [tuple(level.shape[1:]) for level in levels])


def stages_carrying(backbone: Adaptor, depths: Sequence[str], grid: bool, means: bool = False) -> list[Stage]:
    """Return the backbone's stages, with the grids of those named in `depths`, or their `means`, carried to the end."""
    carry = _CarryMean if means else _Carry
    own = backbone.stages(grid=grid)
    readable = [stage.name for stage in own[:-1]]
    stages = []
    for name in depths:
        if name not in readable:
            raise unknown("depth", name, readable)
    for stage in own:
        stages.append(stage)
        if stage.name in depths:
            stages.append(carry(backbone.prefix, depths.index(stage.name), backbone.as_grid))
    return stages


def dense_stages(backbone: Adaptor, depths: Sequence[str]) -> list[Stage]:
    return [*stages_carrying(backbone, depths, grid=True), _Last(f"{backbone.prefix}.level.last", {})]


def dense_levels(
    backbone: Adaptor, channels: int, training: bool = False, depths: Sequence[str] | None = None
) -> Levels:
    """Return the stages that give the grids of `depths`, or of the family's usual ones, and then the last grid.

    For `training`, the weights that only serve the pooled feature are frozen, as DDP would wait for them.
    """
    prefix = backbone.prefix
    if depths is None:
        depths = backbone.level_ends()
        if backbone.family == Adaptor.family:
            # These errors say that the model has no such function, or fewer levels.
            with contextlib.suppress(AttributeError, AssertionError, TypeError):
                return _tried(backbone, [_Intermediates(prefix, {prefix: backbone.model})], channels, training)

    levels = _tried(backbone, dense_stages(backbone, depths), channels, training)
    if len(levels.shapes[-1]) != 3:
        title = getattr(backbone.model, "title", type(backbone.model).__name__)
        raise InputError(f"{title} gives no grid of features; take a ViT or a convolutional model")
    return levels
