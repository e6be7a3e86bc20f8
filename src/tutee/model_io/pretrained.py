"""Trained weights with their architecture and preprocessing, and loading them whole or not at all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.layers import resize_rel_pos_bias_table
from timm.models import adapt_input_conv
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from tutee.config.defaults import round_size
from tutee.config.settings import Data
from tutee.data.images.pixels import PixelFormat
from tutee.data.preprocess import Preprocessing
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import adaptor_for, fitted
from tutee.nets.layers.positions import ResizedOnce, resize_positions, whole_patches
from tutee.system.errors import InputError, some
from tutee.system.tensor_files import checksum

SMALLEST_FAIR_SIDE = 112  # Public models see little in fewer pixels.
_LARGEST_FAIR_SIDE = 224


def mismatch(name: str, *, missing: Any = (), unexpected: Any = (), reshaped: Any = ()) -> InputError:
    kinds = {"missing": missing, "unexpected": unexpected, "of another shape": reshaped}
    found = "; ".join(f"{kind}: {some(sorted(keys))}" for kind, keys in kinds.items() if keys)
    return InputError(f"the weights of {name} do not fit the backbone ({found})")


@dataclass(frozen=True)
class Pretrained:
    """A model that was read from a run, a folder or the hub."""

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
    notices: tuple[str, ...] = ()
    """What had to be assumed in reading it."""
    revision: str | None = None
    """The commit that it was downloaded at."""

    @property
    def channels(self) -> int:
        return self.preprocessing.pixel_format.channels

    def checksum(self) -> int:
        return checksum(self.state)

    def load_into(self, model: Any) -> None:
        """Adapt positions to the model's size and the first layer to its channels; refuse any other difference."""
        state, wanted = dict(self.state), model.state_dict()
        grids = [
            getattr(getattr(m, "patch_embed", None), "grid_size", None) for m in (self.architecture.meta_model, model)
        ]
        first_layer = next((key for key, x in wanted.items() if x.ndim == 4 and key.endswith("weight")), None)
        for key in state.keys() & wanted.keys():
            have, want = state[key], wanted[key]
            if key == "pos_embed" and all(grids) and have.ndim == 3:
                state[key] = resize_positions(have.double(), grids[0], grids[1], self.antialias)  # type: ignore[arg-type]
            elif key == first_layer and have.ndim == 4 and have.shape[1] == 3 != want.shape[1]:
                state[key] = adapt_input_conv(want.shape[1], have)
            elif key.endswith("relative_position_bias_table") and len(have) != len(want):  # Swin, in a smaller window.
                window = model.get_submodule(key.rpartition(".")[0]).window_size
                state[key] = resize_rel_pos_bias_table(have, new_window_size=window, new_bias_shape=want.shape)
        missing = [key for key in wanted.keys() - state.keys() if not key.endswith("num_batches_tracked")]
        reshaped = [key for key in state.keys() & wanted.keys() if state[key].shape != wanted[key].shape]
        if missing or reshaped or state.keys() - wanted.keys():
            raise mismatch(self.name, missing=missing, unexpected=state.keys() - wanted.keys(), reshaped=reshaped)
        model.load_state_dict(wanted | state)

    def create(self, size: tuple[int, int] | None = None, channels: int | None = None) -> Any:
        """The timm model in evaluation mode, for its own input or for another size or number of channels."""
        with torch.random.fork_rng(devices=[]):
            model = fitted(self.architecture, size or self.preprocessing.size, channels or self.channels).create()
        self.load_into(model)
        return model.eval()

    def as_seen(self, preprocessing: Preprocessing) -> "Pretrained":
        """The same model, rebuilt for this input."""
        size, channels = preprocessing.size, preprocessing.pixel_format.channels
        architecture, state = fitted(self.architecture, size, channels), self.create(size, channels).state_dict()
        return replace(self, architecture=architecture, state=state, preprocessing=preprocessing)

    def create_for_any_size(self) -> Any:
        """As `create`, and at other input sizes it still gives the source library's features."""
        model, own = self.create(), self.architecture.meta_model
        if isinstance(model, VisionTransformer) and model.pos_embed is not None and model.dynamic_img_size:
            grids = own.patch_embed.grid_size, model.patch_embed.grid_size
            if not self.antialias:
                model.patch_embed.register_forward_pre_hook(whole_patches)
            if grids[0] != grids[1] or not self.antialias:
                tables = self.state["pos_embed"].float(), model.pos_embed.detach().clone()
                model.patch_embed.register_forward_hook(ResizedOnce(tables, grids, self.antialias))
        return model

    @property
    def size_step(self) -> int:
        return adaptor_for(self.architecture.meta_model).size_step(self.architecture.meta_model)

    def rounded(self, size: tuple[float, float]) -> tuple[int, int]:
        """The nearest size that the model takes."""
        model = self.architecture.meta_model
        return round_size(size, adaptor_for(model).multiple(model))

    def fair_size(self, image_side: int) -> tuple[int, int]:
        """A size that loses nothing of such images and is not too small for the model; at most its own, or 224."""
        side = math.ceil(min(max(image_side, SMALLEST_FAIR_SIDE), _LARGEST_FAIR_SIDE) / self.size_step) * self.size_step
        return self.preprocessing.size if side >= min(self.preprocessing.size) else self.rounded((side, side))

    def preprocessing_for(self, data: Data, size: tuple[int, int]) -> Preprocessing:
        """How the model sees the whole of a run's images. Its first layer is spread over any further bands."""
        own, reading = self.preprocessing.showing_all(size), PixelFormat.of(data)
        if data.channels == self.channels or {data.channels, self.channels} == {1, 3}:
            return replace(own, pixel_format=replace(reading, channels=self.channels))
        return replace(own, mean=data.mean, std=data.std, pixel_format=reading)
