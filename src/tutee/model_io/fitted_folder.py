"""A backbone with the head that `tutee fit` gave it: a timm folder, and head.safetensors beside its weights."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

from tutee.model_io.pretrained import Pretrained
from tutee.model_io.timm_folder import check_loads_back, write_timm_folder
from tutee.system import migrations
from tutee.system.errors import InputError
from tutee.system.files import standing
from tutee.system.stored import damaged
from tutee.system.tensor_files import load_checked, save_checked

REMEDY = "run `tutee fit` again, with --overwrite"
_FILE = "head.safetensors"


class StoredHead(NamedTuple):
    """The content of head.safetensors."""

    about: Mapping[str, Any]
    """The task's `name`, and whatever else that task stores."""
    state: Mapping[str, Tensor]


class TimmClassifier(NamedTuple):
    """A head that timm can load as its model's own classifier."""

    weight: Tensor
    bias: Tensor
    classes: Sequence[str]

    def layer(self) -> nn.Linear:
        layer = nn.Linear(self.weight.shape[1], len(self.bias), device="meta")
        layer.load_state_dict({"weight": self.weight, "bias": self.bias}, assign=True)
        return layer


@torch.no_grad()
def state_with_classifier(backbone: Pretrained, head: TimmClassifier) -> dict[str, Tensor] | None:
    """Return the state of timm's model with this classifier, or None for the few models whose own is not linear."""
    architecture = backbone.architecture
    if architecture.own_maker:
        return None
    with torch.random.fork_rng(devices=[]):
        model = timm.create_model(architecture.name, **{**architecture.args, "num_classes": len(head.bias)}).eval()
        images = torch.randn(2, backbone.channels, *backbone.preprocessing.size)

    state = dict(backbone.state)
    for name, wanted in model.state_dict().items():
        own = head.weight if wanted.ndim > 1 else head.bias
        if name not in state and own.numel() == wanted.numel():
            state[name] = own.reshape(wanted.shape).clone()
    if state.keys() != model.state_dict().keys():
        return None

    model.load_state_dict(state)
    expected = head.layer()(backbone.create()(images))
    if (model(images) - expected).norm() > 1e-3 * expected.norm():
        return None
    return state


def write_fitted(folder: Path, backbone: Pretrained, head: StoredHead, classifier: TimmClassifier | None) -> bool:
    """Write the folder, and return whether timm loads `classifier` with the backbone."""
    state = backbone.state
    classes: Sequence[str] = ()
    if classifier and (whole := state_with_classifier(backbone, classifier)):
        state = whole
        classes = classifier.classes
    write_timm_folder(folder, backbone.architecture, state, backbone.preprocessing, classes)
    check_loads_back(folder, backbone.architecture, state, backbone.preprocessing, len(classes))

    tensors = {name: tensor.float().cpu().contiguous() for name, tensor in head.state.items()}
    save_checked(tensors, folder / _FILE, {"task": json.dumps(migrations.HEAD.stamped(head.about))})
    return bool(classes)


def head_file(model: str) -> Path | None:
    """Return where a fitted run, its backbone/ or an export of it has its head; or None for any other model."""
    folder = standing(Path(model.removeprefix("local-dir:")).expanduser())
    if (inner := standing(folder / "backbone")).is_dir():
        folder = inner
    in_fitted_run = folder.name == "backbone" and folder.with_name("fit.json").is_file()
    if in_fitted_run or (folder / _FILE).is_file():
        return folder / _FILE
    return None


def read_head(file: Path) -> StoredHead:
    state, metadata = load_checked(file, REMEDY)
    try:
        about = json.loads(metadata["task"])
    except (ValueError, KeyError):
        raise damaged(file, REMEDY) from None
    return StoredHead(migrations.HEAD.upgrade(about, file, REMEDY), state)


def no_head(model: str) -> InputError:
    return InputError(f"{model} is a backbone without a head; give it one with `tutee fit {model} DATA --out RUN`")
