"""What a model folder holds beyond timm's layout when its backbone is the user's own network.

The folder has no code. network.json records what the network gave for a fixed image, so that another network with the
same layers is not taken for it.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor

from tutee.nets.backbones.architecture import Architecture
from tutee.system.errors import NetworkNeeded
from tutee.system.files import write_json
from tutee.system.migrations import OWN_NETWORK

RECORD_FILE = "network.json"
_RECORDED_FEATURES = 64
_TOLERANCE = 2e-3


class _Record(BaseModel):
    """The content of network.json."""

    input_size: tuple[int, int, int]
    features: list[float]


@torch.no_grad()
def fixed_image_features(
    architecture: Architecture, state: Mapping[str, Tensor], input_size: tuple[int, int, int]
) -> Tensor:
    """Return the first features of an image of fixed waves."""
    with torch.random.fork_rng(devices=[]):
        model = architecture.create()
        model.load_state_dict(state)
        image = torch.arange(torch.Size(input_size).numel(), dtype=torch.float64).mul(0.37).sin().float()
        return model.eval()(image.view(1, *input_size))[0, :_RECORDED_FEATURES].nan_to_num()


def write_record(
    folder: Path, architecture: Architecture, state: Mapping[str, Tensor], input_size: tuple[int, int, int]
) -> None:
    record = _Record(input_size=input_size, features=fixed_image_features(architecture, state, input_size).tolist())
    write_json(folder / RECORD_FILE, OWN_NETWORK.stamped(record.model_dump()))


def check_record(name: str, file: Path, architecture: Architecture, state: Mapping[str, Tensor]) -> None:
    """Refuse a network that makes other features of these weights than the one that they were stored from."""
    record = OWN_NETWORK.read(file, _Record)
    expected = torch.tensor(record.features)
    found = fixed_image_features(architecture, state, record.input_size)
    if found.shape != expected.shape or (found - expected).norm() > _TOLERANCE * expected.norm():
        raise NetworkNeeded(
            f"{architecture.meta_model.title} has the layers of {name}, and computes something else with them; "
            "give the network as it was when it was trained"
        )
