"""Masked autoencoding (He et al. 2022): an encoder sees a few patches, and a decoder reconstructs the rest."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tutee.methods import masks
from tutee.methods.masked import Masked, MaskedOptions
from tutee.nets.stage import Context, Flow
from tutee.system.errors import InputError


class MaeOptions(MaskedOptions):
    """The shape of the mask."""

    mask: Literal["random", "block", "regular"] = "random"
    """Leave visible: random patches, one rectangle, or one patch of each 2x2 cell."""


class Mae(Masked[MaeOptions]):
    """Masked reconstruction under a mask that takes no account of the image."""

    name = "mae"
    Options = MaeOptions
    shown_options = (*Masked.shown_options, "mask")

    def visible_count(self) -> int:
        options = self.options
        if options.mask == "regular" and (options.mask_ratio != 0.75 or self.grid[0] % 2 or self.grid[1] % 2):
            raise InputError(
                f"a regular mask needs method.mask_ratio 0.75 and an even grid of patches, "
                f"not {self.grid[0]}x{self.grid[1]}"
            )
        return (
            math.prod(masks.block_shape(self.grid, options.mask_ratio))
            if options.mask == "block"
            else super().visible_count()
        )

    def mask(self, guide: Flow, context: Context) -> Tensor:
        hidden: np.ndarray
        match self.options.mask:
            case "block":
                hidden = masks.block_mask(context.uniform("mask", 2), self.grid, self.options.mask_ratio)
            case "regular":
                hidden = masks.regular_mask(context.uniform("mask", 1), self.grid)
            case "random":
                return super().mask(guide, context)
        return context.tensor(hidden, torch.bool)
