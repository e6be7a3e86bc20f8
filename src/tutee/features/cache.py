"""A trained model's pooled features, kept in the cache by the model and the pixels."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tutee.features.backbone import Backbone
from tutee.features.network import FeatureSpec
from tutee.model_io.own_folder import fixed_image_features
from tutee.system import cache
from tutee.system.devices import inference_is_fast, inference_precision

_KIND = "features-3"


def identity_of(backbone: Backbone, spec: FeatureSpec, device: torch.device) -> bytes:
    """Return a digest of all that features depend on beside the image, under the precision that is in force."""
    weights = backbone.weights
    model = (weights.checksum(), weights.architecture, weights.antialias, backbone.preprocessing, spec)
    arithmetic = (device.type, inference_precision.get(), inference_is_fast.get())
    code = []
    if weights.architecture.own_maker:  # Its code may have changed in a way that its name does not show.
        input_size = (weights.channels, *weights.preprocessing.size)
        code = fixed_image_features(weights.architecture, weights.state, input_size).tolist()
    return hashlib.sha256(ascii((model, arithmetic, *code)).encode()).digest()


class FeatureCache:
    """The entries of one backbone, under the precision that is in force when this is made."""

    def __init__(self, backbone: Backbone, spec: FeatureSpec, device: torch.device) -> None:
        self._identity = identity_of(backbone, spec, device)

    def get(self, pixels: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the features of a batch of crops in fp16. `compute` is called unless the cache has all of them."""
        keys = [self._identity + hashlib.sha256(crop.numpy().tobytes()).digest() for crop in pixels]
        found = cache.get_many(_KIND, keys)
        if len(found) < len(set(keys)):
            # The whole batch is computed, since the last bit of a product depends on its shape.
            features = compute(pixels).half().cpu().numpy()
            found = {key: row.tobytes() for key, row in zip(keys, features, strict=True)}
            cache.put_many(_KIND, found)
        return torch.from_numpy(np.stack([np.frombuffer(found[key], np.float16) for key in keys]))
