"""A trained model as a frozen teacher, with its own normalisation and input size."""

from typing import Self

from torch import Tensor, nn
from torch.nn import functional as F

from tutee.config.defaults import round_size
from tutee.config.settings import Settings
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.adaptor import Size, grid_of
from tutee.nets.backbones.families import adaptor_for, check_size
from tutee.nets.stage import Flow, Stage
from tutee.system.errors import InputError, first_line

FROZEN = "_frozen"
"""The teacher's stream, ending as its pooled feature. The underscore keeps an EMA teacher's stages off it."""
FROZEN_GRID = grid_of(FROZEN)
_SMALLEST = 112  # Public models see little in fewer pixels.


class _Projection(Stage):
    """CLIP's projection, applied to the pooled feature and the grid."""

    def run(self, stream: str, flow: Flow) -> Flow:
        return {name: self.compute(flow[name]) for name in (FROZEN, FROZEN_GRID) if name in flow}


class FrozenTeacher:
    """The stages of a trained model that gives targets, and the way to its input."""

    def __init__(self, source: Pretrained, settings: Settings, size: Size, grid: bool) -> None:
        if settings.data.channels not in (1, source.channels):
            raise InputError(
                f"the teacher {source.name} takes {source.channels} channels and the images have "
                f"{settings.data.channels}; choose some with data.bands"
            )
        self.size = size
        self.channels = source.channels
        self.normalise = source.preprocessing.normalise
        model = source.create(size).requires_grad_(False)
        adaptor = adaptor_for(model)(model, size, fast=settings.runtime.fast, prefix="frozen")
        try:
            shape = adaptor.grid_shape(source.channels)
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"the teacher {source.name} cannot take {size[0]}x{size[1]} images: {first_line(error)}"
            ) from None

        self.width = adaptor.width
        self.grid: Size | None = None
        self.grid_width = 0
        if shape and grid:
            self.grid = shape[:2]
            self.grid_width = shape[2]
        self.stages = adaptor.stages(grid=bool(self.grid))
        if source.projection is not None:
            projection = nn.Linear(source.projection.shape[1], len(source.projection), bias=False).requires_grad_(False)
            projection.weight.copy_(source.projection)
            self.stages.append(_Projection("frozen.projection", {"frozen.projection": projection}))
            self.width = len(source.projection)
            if self.grid:
                self.grid_width = self.width
        for stage in self.stages:
            stage.eval()
            stage.is_frozen = True
            stage.only = FROZEN

    @classmethod
    def near(cls, source: Pretrained, settings: Settings, size: Size | None, grid: bool) -> Self:
        """At `size`, or by default at one close to the student's."""
        if size:
            check_size(source.architecture, size, "method.teacher_size")
            return cls(source, settings, size, grid)
        meta_model = source.architecture.meta_model
        height, width = settings.views.size
        short = min(height, width)
        zoom = min(max(short, _SMALLEST), min(source.preprocessing.size)) / short
        size = round_size((height * zoom, width * zoom), adaptor_for(meta_model).multiple(meta_model))
        return cls(source, settings, size, grid)

    @classmethod
    def with_grid(cls, source: Pretrained, settings: Settings, grid: Size) -> Self:
        """At the size where its patch grid is `grid`."""
        meta_model = source.architecture.meta_model
        patch = adaptor_for(meta_model).multiple(meta_model)
        if patch != (1, 1):
            frozen = cls(source, settings, (grid[0] * patch[0], grid[1] * patch[1]), grid=True)
            if frozen.grid == grid:
                return frozen
        raise InputError(f"the teacher {source.name} has no feature for each patch; use a ViT, or --method distill")

    def input(self, images: Tensor) -> Flow:
        if images.shape[2:] != self.size:
            shrinking = images.shape[2] > self.size[0] or images.shape[3] > self.size[1]
            images = F.interpolate(images, self.size, mode="bicubic", antialias=shrinking)
        return {FROZEN: self.normalise(images.expand(-1, self.channels, -1, -1))}
