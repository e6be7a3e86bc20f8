"""The one form in which a model is used outside training: its weights, and the way in which it sees images."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tutee.data.preprocess import Crops, Preprocessing
from tutee.features.cost import Cost, cost_of
from tutee.features.network import FeatureSpec
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import adaptor_for, fitted
from tutee.nets.backbones.vit import ViTAdaptor

_BATCH_NORM_BATCHES = 16


class Backbone:
    """Weights as they were read from a file, with the preprocessing that they are to be used with.

    The preprocessing may have another size or number of channels than the weights were made for. The timm model is
    built for it when it is first needed, unless the caller has one and gives it as `module`.
    """

    def __init__(
        self, weights: Pretrained, preprocessing: Preprocessing | None = None, module: nn.Module | None = None
    ) -> None:
        self.weights = weights
        self.preprocessing = preprocessing or weights.preprocessing
        self._module = module

    @classmethod
    def of_module(
        cls, name: str, architecture: Architecture, module: nn.Module, preprocessing: Preprocessing
    ) -> "Backbone":
        """Wrap a timm model that exists already. The backbone shares its weights."""
        return cls(Pretrained(name, architecture, module.state_dict(), preprocessing), module=module.eval())

    @property
    def name(self) -> str:
        return self.weights.name

    @property
    def size(self) -> tuple[int, int]:
        return self.preprocessing.size

    @property
    def channels(self) -> int:
        return self.preprocessing.pixel_format.channels

    @property
    def architecture(self) -> Architecture:
        return fitted(self.weights.architecture, self.size, self.channels)

    @property
    def cost(self) -> Cost:
        return cost_of(self.weights.architecture, self.size, self.channels)

    @property
    def width(self) -> int:
        """Of the pooled feature."""
        return self._meta_adaptor.width

    @property
    def all_depths(self) -> FeatureSpec:
        """The means of some earlier stages, and then the pooled feature. A model that is one stage has only that."""
        return FeatureSpec("pooled", self._meta_adaptor.pooled_depths() or None)

    @property
    def dense_depths(self) -> tuple[str, ...] | None:
        """The earlier stages that boxes and anomalies read: three of a ViT, or None for the usual scales."""
        adaptor = self._meta_adaptor
        return adaptor.pooled_depths() if isinstance(adaptor, ViTAdaptor) else None

    @property
    def is_cut_into_stages(self) -> bool:
        """Whether its family is known, and with that the sizes which it takes."""
        return self._meta_adaptor.family != Adaptor.family

    @property
    def _meta_adaptor(self) -> Adaptor:
        model = self.architecture.meta_model
        return adaptor_for(model)(model, self.size)

    @property
    def module(self) -> Any:
        """The timm model, in evaluation mode."""
        if self._module is None:
            self._module = self.weights.create(self.size, self.channels)
        return self._module

    def showing_all(self, size: tuple[int, int]) -> "Backbone":
        """Return the same weights, seeing the whole of each image squashed to `size`."""
        return Backbone(self.weights, self.preprocessing.showing_all(size))

    def stored(self) -> Pretrained:
        """Return the weights as they are written to a file: rebuilt for this input, and on the CPU."""
        state = {name: tensor.cpu() for name, tensor in self.module.state_dict().items()}
        return replace(self.weights, architecture=self.architecture, state=state, preprocessing=self.preprocessing)

    def untrained(self, batches: Iterable[Crops], seed: int, device: torch.device) -> "Backbone":
        """Return the same architecture with random weights, and with BatchNorm's statistics of these images."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = self.architecture.create()
            if self.architecture.own_maker:  # It was built with whatever weights the user's object has.
                module.forget_weights()
        random = Backbone.of_module("untrained", self.architecture, module, self.preprocessing)
        return random.with_statistics_of(batches, device)

    def with_statistics_of(self, batches: Iterable[Crops], device: torch.device) -> "Backbone":
        """Fit the BatchNorm of an untrained model to these images, in place, and return the result."""
        fit_batch_norm(self.module.to(device), batches, self.preprocessing)
        return Backbone.of_module(self.name, self.architecture, self.module, self.preprocessing)


@torch.no_grad()
def fit_batch_norm(model: nn.Module, batches: Iterable[Crops], preprocessing: Preprocessing) -> None:
    """Give an untrained model's BatchNorm the data's statistics. Without them any training looks good beside it."""
    layers: list[Any] = [module for module in model.modules() if getattr(module, "running_mean", None) is not None]
    if not layers:
        return
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.reset_running_stats()
        layer.train()

    usable = (crops for crops in batches if len(crops.numbers) > 1)
    for count, crops in enumerate(itertools.islice(usable, _BATCH_NORM_BATCHES), start=1):
        for layer in layers:
            layer.momentum = 1 / count  # This makes the running statistics a plain mean of the batches.
        model(preprocessing.inputs(crops.pixels, next(model.parameters())))

    for layer, momentum in zip(layers, momenta, strict=True):
        layer.momentum = momentum
        layer.eval()
