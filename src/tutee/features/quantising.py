"""`--precision int8`: a backbone that is calibrated on some of the user's images, and checked on others."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch.nn import functional as F

from tutee.data.sources.source import Source
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet, none_readable
from tutee.nets.inference import for_inference
from tutee.nets.layers.integer import adds_up_in_32_bits, use_integers
from tutee.system.errors import InputError

logger = logging.getLogger(__name__)

_IMAGES = 32
"""Half of them calibrate, and the others measure the agreement."""
_LEAST_MEDIAN = 0.9


class Agreement(BaseModel):
    """The cosine between an image's features in int8 and in fp32."""

    median: float
    least: float
    images: int

    def sentence(self) -> str:
        return (
            f"In int8, the features' cosine to fp32 is {self.median:.4f} at the median and {self.least:.4f} at the "
            f"least, on {self.images} images."
        )


class Quantised(NamedTuple):
    """A backbone with integer layers."""

    backbone: Backbone
    agreement: Agreement | None
    """None if it has no layer that int8 is for."""


@torch.no_grad()
def quantised(backbone: Backbone, images: Source, portable: bool = False) -> Quantised:
    """Return the backbone in int8, and say how well it agrees. A `portable` one is right on any processor."""
    inputs = _sample(backbone, images)
    calibrating = inputs[::2]
    checking = inputs[1::2] if len(inputs) > 1 else inputs

    model = for_inference(backbone.module)
    expected = model(checking)
    if not use_integers(model, calibrating, 127 if adds_up_in_32_bits() and not portable else 63):
        logger.info(
            f"int8 is for wide linear layers in timm's models, and {backbone.name} has none, so it runs in fp32."
        )
        return Quantised(Backbone(backbone.weights, backbone.preprocessing, model), None)
    cosines = F.cosine_similarity(model(checking), expected)
    agreement = Agreement(median=float(cosines.median()), least=float(cosines.min()), images=len(cosines))
    if not agreement.median >= _LEAST_MEDIAN:
        raise InputError(f"{agreement.sentence()} That is too little; leave out --precision int8")
    logger.info(agreement.sentence())
    return Quantised(Backbone(backbone.weights, backbone.preprocessing, model), agreement)


def _sample(backbone: Backbone, images: Source) -> torch.Tensor:
    crops = CropSet(images, np.fromiter(images.spread(_IMAGES), np.int64), backbone.preprocessing)
    pixels = [batch.pixels for batch in crops]
    if not pixels:
        raise none_readable(images, crops.unreadable)
    return backbone.preprocessing.inputs(torch.cat(pixels), next(backbone.module.parameters()))
