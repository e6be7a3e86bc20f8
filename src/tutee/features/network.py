"""Which features are wanted of a backbone, and the network that gives them."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tutee.data.preprocess import Preprocessing
from tutee.nets.backbones.adaptor import grid_of
from tutee.nets.backbones.families import adaptor_for
from tutee.nets.backbones.levels import carried_levels, dense_levels, dense_stages, levels_in, stages_carrying
from tutee.nets.backbones.vit import ViTAdaptor
from tutee.nets.inference import for_inference
from tutee.nets.stage import Context, Flow, Network
from tutee.system.errors import InputError

STREAM = "x"
"""The name under which the images, and then their features, pass between the stages."""


class FeatureSpec(NamedTuple):
    """What is read from a backbone. Features are always a list of tensors, with one row for each input."""

    kind: Literal["pooled", "patches", "dense"]
    """`pooled` is one (rows, width) tensor. `patches` adds the last (rows, h, w, width) grid to it. `dense` is one
    normalised grid for each depth, and then the last."""
    depths: tuple[str, ...] | None = None
    """The stages that are read before the last, such as "backbone.blocks.5". Pooled features begin with their means.
    If None, dense features come from the two that suit the backbone's family, and the others from none."""


POOLED = FeatureSpec("pooled")
PATCHES = FeatureSpec("patches")
DENSE = FeatureSpec("dense")


class FeatureNetwork(nn.Module):
    """Takes normalised images to the features of `spec`.

    With `fast` it runs a rearranged twin of the model, so it must be made again when the model's weights change.
    """

    def __init__(self, model: Any, preprocessing: Preprocessing, spec: FeatureSpec, fast: bool) -> None:
        super().__init__()
        self.spec = spec
        self._model_name = getattr(model, "title", type(model).__name__)
        if fast:
            model = for_inference(model)
        adaptor = adaptor_for(model)(model, preprocessing.size, fast=fast)
        self.grid_shapes: list[tuple[int, ...]] = []
        if spec.kind == "dense":
            stages, self.grid_shapes = dense_levels(adaptor, preprocessing.pixel_format.channels, depths=spec.depths)
        else:
            stages = stages_carrying(adaptor, spec.depths or (), grid=spec.kind == "patches", means=True)
        self.network = Network(stages).eval()
        self._adaptor = adaptor

    def forward(self, images: Tensor) -> list[Tensor]:
        """Dense features may be asked of images of another size, if the model takes those."""
        network = self.network
        if self.spec.kind == "dense" and isinstance(self._adaptor, ViTAdaptor):  # Its stages know their grid.
            own = self._adaptor
            resized = type(own)(own.model, (images.shape[2], images.shape[3]), fast=own.fast)
            network = Network(dense_stages(resized, own.level_ends() if self.spec.depths is None else self.spec.depths))
        return self.features_in(network({STREAM: images}, inference_context(images)))

    def features_in(self, flow: Flow) -> list[Tensor]:
        """Pick the features out of the last stage's output."""
        if self.spec.kind == "dense":
            return levels_in(flow, STREAM)

        pooled = flow[STREAM]
        if earlier := carried_levels(flow):
            pooled = torch.cat([*(flow[name] for name in earlier), pooled], dim=1)
        if self.spec.kind == "pooled":
            return [pooled]

        grid = flow[grid_of(STREAM)]
        if not isinstance(grid, Tensor) or grid.ndim != 4:
            raise InputError(f"{self._model_name} gives no grid of patch features")
        return [pooled, grid]


class PooledFeatures(FeatureNetwork):
    """The same for pooled features alone, as the one tensor that a head takes."""

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        (pooled,) = super().forward(images)
        return pooled


def inference_context(images: Tensor) -> Context:
    """Stages need a context, but only training draws random numbers from it."""
    return Context(0, 0, np.arange(1), images.device)
