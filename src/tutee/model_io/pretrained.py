"""Trained weights with their architecture and preprocessing, and loading them whole or not at all."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.layers import resize_rel_pos_bias_table
from timm.models import adapt_input_conv
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from tutee.config.settings import Data
from tutee.data.images.pixels import PixelFormat
from tutee.data.preprocess import Preprocessing
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import fitted
from tutee.nets.layers.positions import ResizedOnce, resize_positions, whole_patches
from tutee.system.errors import InputError, some
from tutee.system.tensor_files import checksum


def mismatch(name: str, *, missing: Any = (), unexpected: Any = (), reshaped: Any = ()) -> InputError:
    kinds = {"missing": missing, "unexpected": unexpected, "of another shape": reshaped}
    found = "; ".join(f"{kind}: {some(sorted(keys))}" for kind, keys in kinds.items() if keys)
    return InputError(f"the weights of {name} do not fit the backbone ({found})")


def _patch_grid(model: Any) -> tuple[int, int] | None:
    return getattr(getattr(model, "patch_embed", None), "grid_size", None)


@dataclass(frozen=True)
class Pretrained:
    """What a run, a folder, a file or the hub holds of a model. `features.backbone.Backbone` puts it to use."""

    name: str
    architecture: Architecture
    state: Mapping[str, Tensor]
    """Under timm's names, without a classifier."""
    preprocessing: Preprocessing
    projection: Tensor | None = None
    """CLIP's map into the space that it shares with text."""
    antialias: bool = True
    """How the source library resizes positions: timm filters them, transformers does not."""
    made_by_tutee: bool = False
    revision: str | None = None
    """The commit that it was downloaded at."""

    @property
    def channels(self) -> int:
        return self.preprocessing.pixel_format.channels

    def checksum(self) -> int:
        return checksum(self.state)

    def load_into(self, model: Any) -> None:
        """Adapt positions to the model's size and the first layer to its channels; refuse any other difference."""
        wanted = model.state_dict()
        first_layer = next((key for key, x in wanted.items() if x.ndim == 4 and key.endswith("weight")), None)
        state = dict(self.state)
        shared = state.keys() & wanted.keys()
        for key in shared:
            state[key] = self._adapted(key, wanted[key], model, is_first_layer=key == first_layer)

        missing = [key for key in wanted.keys() - shared if not key.endswith("num_batches_tracked")]
        unexpected = state.keys() - shared
        reshaped = [key for key in shared if state[key].shape != wanted[key].shape]
        if missing or unexpected or reshaped:
            raise mismatch(self.name, missing=missing, unexpected=unexpected, reshaped=reshaped)
        model.load_state_dict(wanted | state)

    def _adapted(self, key: str, wanted: Tensor, model: Any, is_first_layer: bool) -> Tensor:
        own = self.state[key]
        if key == "pos_embed" and own.ndim == 3:
            own_grid = _patch_grid(self.architecture.meta_model)
            if own_grid and (grid := _patch_grid(model)):
                return resize_positions(own.double(), own_grid, grid, self.antialias)
        if is_first_layer and own.ndim == 4 and own.shape[1] == 3 != wanted.shape[1]:
            return adapt_input_conv(wanted.shape[1], own)
        if key.endswith("relative_position_bias_table") and len(own) != len(wanted):  # Swin, in a smaller window.
            window = model.get_submodule(key.rpartition(".")[0]).window_size
            return resize_rel_pos_bias_table(own, new_window_size=window, new_bias_shape=wanted.shape)
        return own

    def create(self, size: tuple[int, int] | None = None, channels: int | None = None) -> Any:
        """The timm model in evaluation mode, for its own input or for another size or number of channels."""
        with torch.random.fork_rng(devices=[]):
            model = fitted(self.architecture, size or self.preprocessing.size, channels or self.channels).create()
        self.load_into(model)
        return model.eval()

    def create_for_any_size(self) -> Any:
        """As `create`, and at other input sizes it still gives the source library's features."""
        model = self.create()
        own = self.architecture.meta_model
        if isinstance(model, VisionTransformer) and model.pos_embed is not None and model.dynamic_img_size:
            grids = own.patch_embed.grid_size, model.patch_embed.grid_size
            if not self.antialias:
                model.patch_embed.register_forward_pre_hook(whole_patches)
            if grids[0] != grids[1] or not self.antialias:
                tables = self.state["pos_embed"].float(), model.pos_embed.detach().clone()
                model.patch_embed.register_forward_hook(ResizedOnce(tables, grids, self.antialias))
        return model

    def preprocessing_for(self, data: Data, size: tuple[int, int]) -> Preprocessing:
        """How the model sees the whole of a run's images. Its first layer is spread over any further bands."""
        own = self.preprocessing.showing_all(size)
        reading = PixelFormat.of(data)
        if data.channels == self.channels or {data.channels, self.channels} == {1, 3}:
            return replace(own, pixel_format=replace(reading, channels=self.channels))
        return replace(own, mean=data.mean, std=data.std, pixel_format=reading)
