"""Holding a trained backbone's patch features near those that it started with, which dense tasks depend on."""

import copy
import itertools

from torch import Tensor
from torch.nn import functional as F

from tutee.methods.base import Sum
from tutee.nets.backbones.adaptor import Adaptor, grid_of
from tutee.nets.stage import PACKED, Flow, Stage

ANCHOR = "_anchor"
"""The stream of the frozen copy. The underscore keeps the student's own stages off it."""


class _Fork(Stage):
    """Starts the anchor's stream with each image's first view."""

    def __init__(self, stream: str, views: int) -> None:
        super().__init__("anchor.fork", {}, stream)
        self.views = views

    def run(self, stream: str, flow: Flow) -> Flow:
        rows = flow[stream]
        # What the trunk has made for the stream as a whole, such as rotary angles, serves the anchor too.
        shared = [name for name in flow if name.startswith(PACKED) and name.endswith(f".{stream}")]
        forked = {name.removesuffix(stream) + ANCHOR: flow[name].clone() for name in shared}
        return forked | {ANCHOR: rows[: len(rows) // self.views].clone()}


def anchored_stages(backbone: Adaptor, stream: str, views: int) -> list[Stage]:
    """Return the backbone's stages, with a frozen copy of those that train. Both share the frozen trunk's work."""
    stages = backbone.stages(grid=True)
    trunk = list(itertools.takewhile(is_frozen, stages))
    twin = type(backbone)(copy.deepcopy(backbone.model), backbone.size, fast=backbone.fast, prefix="anchor")
    copies = twin.stages(grid=True)[len(trunk) :]
    for stage in copies:
        stage.requires_grad_(False).eval()
        stage.only = ANCHOR
    return [*trunk, _Fork(stream, views), *copies, *stages[len(trunk) :]]


def is_frozen(stage: Stage) -> bool:
    return not any(weight.requires_grad for weight in stage.parameters())


def patch_drift(output: Flow, stream: str) -> Sum:
    """Return the cosine distance of the first views' patch features from the start's."""
    start = output[grid_of(ANCHOR)]
    present: Tensor = output[grid_of(stream)][: len(start)]
    distances = 1 - F.cosine_similarity(present, start, dim=-1)
    return Sum(distances.sum(), distances.numel())
