"""Running a backbone over images that are not being trained on."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.data.images.pixels import to_unit
from tutee.data.preprocess import Crops, Preprocessing, read_crops
from tutee.data.sources.source import Source
from tutee.evaluation.replicas import on_devices
from tutee.nets.backbones.adaptor import grid_of
from tutee.nets.backbones.families import adaptor_for
from tutee.nets.inference import for_inference
from tutee.nets.stage import Context, Flow, Network, Stage
from tutee.system.devices import inference_is_fast, inferring
from tutee.system.errors import InputError

Encoder = Callable[[Tensor], Tensor]
"""(N, H, W, C) crops to (N, width) features on the CPU."""

Result = TypeVar("Result")
_KEPT_BYTES = 256 * 2**20


class CropSet:
    """Evaluation crops of some images. Small sets are decoded once and kept."""

    def __init__(
        self, source: Source, numbers: np.ndarray, preprocessing: Preprocessing, workers: int = 0, keep: bool = True
    ) -> None:
        self.keep = keep
        self.source, self.numbers, self.preprocessing, self.workers = source, numbers, preprocessing, workers
        self.unreadable: dict[str, str] = {}
        self._kept: list[Crops] | None = None

    def none_readable(self) -> InputError:
        path, reason = next(iter(self.unreadable.items()))
        return InputError(f"no image of {self.source.location} can be used; {path}: {reason}")

    def share(self, part: int, parts: int) -> "CropSet":
        return self if parts == 1 else CropSet(self.source, self.numbers[part::parts], self.preprocessing, self.workers)

    def __iter__(self) -> Iterator[Crops]:
        if self._kept is not None:
            yield from self._kept
            return
        kept: list[Crops] | None = [] if self.keep else None
        for crops in read_crops(self.source, self.numbers, self.preprocessing, self.workers):
            self.unreadable |= crops.unreadable
            if not len(crops.numbers):
                continue
            if kept is not None and crops.pixels[0].nbytes * len(self.numbers) <= _KEPT_BYTES:
                kept.append(crops._replace(pixels=crops.pixels.clone()))  # Out of the workers' shared memory.
            else:
                kept = None
            yield crops
        self._kept = kept

    def encode(
        self, *encoders: Encoder, advance: Callable[[int], None] | None = None
    ) -> tuple[np.ndarray, list[Tensor]]:
        """The numbers of the readable images, and their features under each encoder."""
        return self.joined(
            ((crops, [encoder(crops.pixels) for encoder in encoders]) for crops in self), len(encoders), advance
        )

    def through(
        self,
        model: nn.Module,
        devices: Sequence[torch.device],
        encoder_of: Callable[[nn.Module, Preprocessing], Callable[[Tensor], Result]],
    ) -> Iterator[tuple[Crops, Result]]:
        """Each batch with what the model makes of it on one of the devices."""

        def prepare(own: nn.Module) -> Callable[[Crops], Result]:
            encode = encoder_of(own, self.preprocessing)
            return lambda crops: encode(crops.pixels)

        return on_devices(model, devices, prepare, self)

    def joined(
        self, batches: Iterable[tuple[Crops, Sequence[Tensor]]], kinds: int, advance: Callable[[int], None] | None
    ) -> tuple[np.ndarray, list[Tensor]]:
        numbers, done = np.empty(len(self.numbers), np.int64), 0
        features = [torch.empty(0) for _ in range(kinds)]
        for crops, encoded in batches:
            rows = slice(done, done + len(crops.numbers))
            for place, found in enumerate(encoded):
                if not done:  # Filled in place: joining the pieces would need the memory twice.
                    features[place] = found.new_empty(len(numbers), found.shape[1])
                features[place][rows] = found
            numbers[rows], done = crops.numbers, rows.stop
            if advance:
                advance(len(crops.numbers))
        return numbers[:done], [found[:done] for found in features]


def backbone_stages(model: nn.Module, size: tuple[int, int], grid: bool = False) -> list[Stage]:
    """A timm model as stages, which can be run in part. They must be made again when its weights change."""
    model = for_inference(model) if (fast := inference_is_fast.get()) else model
    return [stage.eval() for stage in adaptor_for(model)(model, size, fast=fast).stages(grid)]


@torch.no_grad()
def run_stages(stages: Sequence[Stage], flow: Flow) -> Flow:
    """The images are the stream "x". What is carried beside it, such as rotary angles, matters to later stages."""
    with inferring((x := flow["x"]).device):
        return Network(stages)(flow, Context(0, 0, np.arange(len(x)), x.device))


def model_encoder(model: nn.Module, preprocessing: Preprocessing) -> Encoder:
    stages, like = backbone_stages(model, preprocessing.size), next(model.parameters())
    return lambda crops: run_stages(stages, {"x": preprocessing.inputs(crops, like)})["x"].float().cpu()


def patch_encoder(model: nn.Module, preprocessing: Preprocessing) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Crops to their pooled features and their last (N, h, w, width) grid of features."""
    stages, like = backbone_stages(model, preprocessing.size, grid=True), next(model.parameters())

    def encode(crops: Tensor) -> tuple[Tensor, Tensor]:
        flow = run_stages(stages, {"x": preprocessing.inputs(crops, like)})
        if not isinstance(grid := flow[grid_of("x")], Tensor) or grid.ndim != 4:
            raise InputError(f"{type(model).__name__} gives no grid of patch features")
        return flow["x"].float().cpu(), grid.float().cpu()

    return encode


def pixel_encoder(preprocessing: Preprocessing) -> Encoder:
    """The normalised pixels themselves, averaged down to 32 a side."""

    def encode(crops: Tensor) -> Tensor:
        images = preprocessing.normalise(to_unit(crops))
        return F.adaptive_avg_pool2d(images, (min(32, images.shape[2]), min(32, images.shape[3]))).flatten(1)

    return encode


@torch.no_grad()
def fit_batch_norm(model: nn.Module, batches: Iterable[Crops], preprocessing: Preprocessing, most: int = 16) -> None:
    """Give an untrained model's BatchNorm the data's statistics. Without them any training looks good beside it."""
    layers: list[Any] = [m for m in model.modules() if getattr(m, "running_mean", None) is not None]
    if not layers:
        return
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.reset_running_stats()
        layer.train()
    usable = (crops for crops in batches if len(crops.numbers) > 1)
    for seen, crops in enumerate(itertools.islice(usable, most), 1):
        for layer in layers:
            layer.momentum = 1 / seen
        model(preprocessing.inputs(crops.pixels, next(model.parameters())))
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.eval().momentum = momentum
