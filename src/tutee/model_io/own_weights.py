"""The weights of a network that the user gave, or that torchvision publishes."""

import logging

from tutee.model_io.formats import from_timm, rounded_values
from tutee.model_io.given_networks import GIVEN_WEIGHTS
from tutee.model_io.hub import download_failed
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.own_makers import OWN, TORCHVISION
from tutee.system.errors import NetworkNeeded

logger = logging.getLogger(__name__)


def open_own(name: str) -> Pretrained:
    """Return the weights of a name that `is_own`."""
    if name.startswith(TORCHVISION):
        return _from_torchvision(name)
    if name not in GIVEN_WEIGHTS:
        raise NetworkNeeded(f"{name.removeprefix(OWN)} is a network of your own, which has to be given again")
    architecture = Architecture(name.partition("@")[0])
    weights = from_timm(name, architecture, {}, GIVEN_WEIGHTS[name])
    seen = weights.preprocessing
    logger.info(
        f"{architecture.meta_model.title} is taken to want {seen.size[0]}x{seen.size[1]} pixels, with a mean of "
        f"{rounded_values(seen.mean)} and a deviation of {rounded_values(seen.std)}. Its attribute `pretrained_cfg` "
        "can state others."
    )
    return weights


def _from_torchvision(name: str) -> Pretrained:
    from torchvision.models import get_model_weights

    architecture = Architecture.named(name)
    published = get_model_weights(name.removeprefix(TORCHVISION)).DEFAULT
    try:
        state = published.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except Exception as error:
        raise download_failed(name, error) from None
    steps = published.transforms()
    side = steps.crop_size[0]
    config = {
        "input_size": (3, side, side),
        "mean": steps.mean,
        "std": steps.std,
        "crop_pct": side / steps.resize_size[0],
        "crop_mode": "center",
        "interpolation": steps.interpolation.value,
    }
    return from_timm(name, architecture, config, architecture.held_state(state))
