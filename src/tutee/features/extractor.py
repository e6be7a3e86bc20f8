"""The one way from images to features, for everything but the training step."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.data.images.pixels import to_unit
from tutee.features.backbone import Backbone
from tutee.features.cache import FeatureCache
from tutee.features.crops import CropSet, FeatureTable
from tutee.features.network import POOLED, FeatureNetwork, FeatureSpec
from tutee.features.placement import Placement
from tutee.features.replicas import Replicas
from tutee.features.trunk import TrunkOutputs
from tutee.system.devices import inference_is_fast, inferring
from tutee.system.errors import TrainingError
from tutee.system.terminal import Advance

_RAW_PIXELS_SIDE = 32


class HasPixels(Protocol):
    """A batch of preprocessed crops."""

    @property
    def pixels(self) -> Tensor:
        """(rows, H, W, C), not yet normalised."""


Batch = TypeVar("Batch", bound=HasPixels)


class Extractor:
    """Runs a backbone over crops, and gives float32 features on the placement's first device.

    Args:
        spec: The features that are wanted.
        cached: Keep pooled features in the cache, by the weights and the pixels. They are then rounded to fp16
            whether or not the cache had them, so that no result depends on it.
        finite: Refuse features that are not finite. A run that is being watched may give such features.
    """

    def __init__(
        self,
        backbone: Backbone,
        placement: Placement,
        spec: FeatureSpec = POOLED,
        *,
        cached: bool = False,
        finite: bool = True,
    ) -> None:
        self.backbone = backbone
        self.placement = placement
        self.spec = spec
        self._finite = finite
        self._cache: FeatureCache | None = None
        if cached and spec.kind == "pooled":
            self._cache = FeatureCache(backbone, spec, placement.device)
        self._replicas = Replicas(lambda: backbone.module, placement.devices, self._network)

    def stream(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, list[Tensor]]]:
        """Yield each batch with its features, in order."""
        for batch, features in self._replicas.map(self._extract, batches):
            yield batch, self._checked(features)

    def table(self, images: CropSet, advance: Advance | None = None, trunk: TrunkOutputs | None = None) -> FeatureTable:
        """Return the pooled features of the readable images. `trunk` remembers what the frozen stages gave."""
        if trunk:
            batches = trunk.features(self._replicas.first(), images)
        else:
            batches = (FeatureTable(crops.numbers, pooled) for crops, (pooled,) in self.stream(images))
        on_cpu = (batch._replace(values=batch.values.float().cpu()) for batch in batches)
        return FeatureTable.gather(on_cpu, len(images), advance)

    def grid_shapes(self) -> list[tuple[int, ...]]:
        """Return the (h, w, width) of each dense feature, for one input."""
        return self._replicas.first().grid_shapes

    def _network(self, module: nn.Module) -> FeatureNetwork:
        with inferring(next(module.parameters()).device):
            return FeatureNetwork(module, self.backbone.preprocessing, self.spec, inference_is_fast.get())

    def _extract(self, network: Callable[[], FeatureNetwork], batch: HasPixels) -> list[Tensor]:
        if self._cache is None:
            return self._forward(network(), batch.pixels)
        return [self._cache.get(batch.pixels, lambda pixels: self._forward(network(), pixels)[0])]

    @torch.no_grad()
    def _forward(self, network: FeatureNetwork, pixels: Tensor) -> list[Tensor]:
        like = next(network.parameters())
        with inferring(like.device):
            return network(self.backbone.preprocessing.inputs(pixels, like))

    def _checked(self, features: list[Tensor]) -> list[Tensor]:
        features = [tensor.to(self.placement.device, torch.float32) for tensor in features]
        if self._finite and not all(tensor.sum().isfinite() for tensor in features):
            raise TrainingError(f"{self.backbone.name} gives features that are not finite")
        return features


def raw_pixels(images: CropSet, advance: Advance | None = None) -> FeatureTable:
    """Return the normalised pixels, averaged down to 32 a side. They are the baseline that needs no backbone."""
    size = [min(side, _RAW_PIXELS_SIDE) for side in images.preprocessing.size]

    def batches() -> Iterator[FeatureTable]:
        for crops in images:
            normalised = images.preprocessing.normalise(to_unit(crops.pixels))
            yield FeatureTable(crops.numbers, F.adaptive_avg_pool2d(normalised, (size[0], size[1])).flatten(1))

    return FeatureTable.gather(batches(), len(images), advance)
