"""A trained backbone ready to use: `tutee.load`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.config.request import validate
from tutee.config.settings import Settings, Timeline
from tutee.data.decode import Pixels, full_scale, read_image
from tutee.data.pixels import as_pixels, to_unit
from tutee.engine.setup import method_options
from tutee.errors import InputError
from tutee.methods.inpaint import Inpaint, InpaintOptions
from tutee.nets.backbone import adaptor_for
from tutee.nets.stage import Context
from tutee.outputs.run_folder import RunFolder
from tutee.pretrained.locate import open_pretrained
from tutee.pretrained.weights import Pretrained


def _pixels(image: Any) -> Pixels:
    return read_image(image) if isinstance(image, str | os.PathLike) else as_pixels(image)


class Model(nn.Module):
    """A backbone with its preprocessing. Calling it on a (N, C, H, W) batch gives (N, num_features)."""

    def __init__(self, source: Pretrained, run: RunFolder) -> None:
        super().__init__()
        self.backbone: nn.Module = source.create()
        """The timm model."""
        self.num_features: int = adaptor_for(self.backbone)(self.backbone, source.preprocessing.size).width
        self._preprocessing, self._name = source.preprocessing, source.name
        self._painter = self._load_painter(run) if run.decoder.is_file() else None
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def preprocess(self, image: Any) -> Tensor:
        """A path, Pillow image, (H, W, C) array or (C, H, W) tensor as the (C, H, W) input of this model."""
        crop = torch.from_numpy(self._preprocessing.crop(_pixels(image)).copy())
        return self._preprocessing.normalise(to_unit(crop[None]))[0]

    def _load_painter(self, run: RunFolder) -> Inpaint:
        settings = validate(Settings, run.read_settings())
        options = method_options(Inpaint, settings.method)
        assert isinstance(options, InpaintOptions)
        with torch.random.fork_rng(devices=[]):
            painter = Inpaint(
                options, settings, Timeline(1, 1), adaptor_for(self.backbone)(self.backbone, settings.views.size)
            )
        self._decoder = painter.student.stages[-1]
        self._decoder.load_state_dict(load_file(run.decoder))
        return painter

    @torch.no_grad()
    def inpaint(self, image: Any, mask: Any) -> Pixels:
        """Fill the pixels where `mask` is not zero, and return an (H, W, C) array of the image's own type.

        The fill is painted at the run's image size and enlarged. All other pixels stay as they are.
        """
        if self._painter is None:
            raise InputError(f"{self._name} cannot inpaint: only a run of --method inpaint keeps a decoder")
        pixels, hidden = _pixels(image), _pixels(mask).astype(bool).max(2)
        pixel_format, size = self._preprocessing.pixel_format, self._preprocessing.size
        if hidden.shape != pixels.shape[:2]:
            raise InputError(
                f"the mask is {hidden.shape[0]}x{hidden.shape[1]} and the image {pixels.shape[0]}x{pixels.shape[1]}"
            )
        weight = next(self.parameters())
        unit = to_unit(torch.from_numpy(pixel_format.conform(pixels)[None]), weight.dtype).to(weight.device)
        known = torch.from_numpy(~hidden)[None, None].to(weight)
        # What is under the mask must not leak into its border, and the network has only seen whole patches hidden.
        small = F.interpolate(unit * known, size, mode="area") / F.interpolate(known, size, mode="area").clamp_min(1e-6)
        holes = F.interpolate(F.adaptive_max_pool2d(1 - known, self._painter.grid), size) > 0
        self._painter.student.eval()
        painted = self._painter.paint(small, holes, Context(0, 0, np.arange(1), weight.device))
        self.train(self.training)
        fill = (
            F.interpolate(painted, hidden.shape, mode="bicubic", antialias=True)
            .clamp(0, 1)[0]
            .permute(1, 2, 0)
            .cpu()
            .numpy()
        )
        black, white = (
            pixel_format.range if pixel_format.range and pixels.dtype != np.uint8 else (0, full_scale(pixels.dtype))
        )
        fill = black + fill * (white - black)
        filled = pixels.copy()
        bands = list(pixel_format.bands or range(pixels.shape[2]))
        fill = fill.mean(2, keepdims=True) if len(bands) == 1 else fill
        filled[..., bands] = np.where(
            hidden[..., None], fill if pixels.dtype.kind == "f" else np.rint(fill), pixels[..., bands]
        )
        return filled


def load(model: str | os.PathLike[str]) -> Model:
    """A run, a timm name, a Hugging Face id or a model folder as an `nn.Module` in evaluation mode."""
    return Model(open_pretrained(model), RunFolder(Path(model).expanduser()))
